"""Trains 3 learning rates x 4 seeds on CartPole as one compiled program, and scores them."""

import jax
import jax.numpy as jnp

import jaxrl

env = jaxrl.make_env("CartPole-v1")


def score(learning_rate: jax.Array, key: jax.Array) -> jax.Array:
    agent = jaxrl.agents.PPO(learning_rate=learning_rate, num_envs=8, rollout_length=64)
    state, _ = jaxrl.train(agent, env, key, steps=100_000)
    return jaxrl.evaluate(agent, state, env, key, episodes=32)["return"].mean()


if __name__ == "__main__":
    rates, keys = jnp.array([1e-4, 3e-4, 1e-3]), jax.random.split(jax.random.key(0), 4)
    over_seeds = jax.vmap(score, (None, 0))
    returns = jax.jit(jax.vmap(over_seeds, (0, None)))(rates, keys)
    for rate, row in zip(rates, returns, strict=True):
        print(f"learning rate {rate:.0e}: returns {row.round().tolist()}")
