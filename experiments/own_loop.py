"""A linear policy on gymnax's CartPole, in a loop of its own that takes only our losses.

gymnax resets in the step that ends an episode, so the true successor comes from its `info`.
"""

import gymnax
import jax
import jax.numpy as jnp
import optax

from jaxrl import losses

ENVS, STEPS, UPDATES = 32, 32, 400
SCALE = jnp.array([2.4, 2.0, 0.2, 2.0])
env, _ = gymnax.make("CartPole-v1")
optimizer = optax.adam(0.05)


def value(params: dict, obs: jax.Array) -> jax.Array:
    """A quadratic form in the scaled observation and a constant."""
    x = jnp.concatenate([obs / SCALE, jnp.ones_like(obs[..., :1])], -1)
    return 10 * ((x @ params["value"]) * x).sum(-1)


def loss(params: dict, window: tuple) -> jax.Array:
    obs, actions, rewards, next_obs, terminated, truncated = window
    logits, values = obs / SCALE @ params["policy"], value(params, obs)
    advantages, targets = losses.gae(
        rewards, values, value(params, next_obs), terminated, truncated, gamma=0.98, lam=0.95
    )
    log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits), actions[..., None], -1)[..., 0]
    return (
        losses.policy_gradient_loss(log_probs, losses.standardize(advantages))
        + losses.value_loss(values, targets)
        - 0.01 * losses.categorical_entropy(logits).mean()
    )


def update(carry: tuple, key: jax.Array) -> tuple:
    params, optimizer_state, play = carry

    def step(play: tuple, key: jax.Array) -> tuple:
        (obs, state), keys = play, jax.random.split(key, ENVS + 1)
        actions = jax.random.categorical(keys[0], obs / SCALE @ params["policy"])
        *play, rewards, terminated, truncated, info = jax.vmap(env.step)(keys[1:], state, actions)
        return tuple(play), (
            obs,
            actions,
            rewards,
            info["final_observation"],
            terminated,
            truncated,
        )

    play, window = jax.lax.scan(step, play, jax.random.split(key, STEPS))
    updates, optimizer_state = optimizer.update(jax.grad(loss)(params, window), optimizer_state)
    endings = (window[-2] | window[-1]).sum()
    return (optax.apply_updates(params, updates), optimizer_state, play), endings


def main() -> None:
    reset_key, key = jax.random.split(jax.random.key(0))
    params = {"policy": jnp.zeros((4, 2)), "value": jnp.zeros((5, 5))}
    carry = params, optimizer.init(params), jax.vmap(env.reset)(jax.random.split(reset_key, ENVS))
    _, endings = jax.lax.scan(update, carry, jax.random.split(key, UPDATES))
    for part, counts in enumerate(jnp.split(endings, 5), 1):
        print(f"{20 * part}% of training: {ENVS * STEPS / counts.mean():.0f} steps an episode")


if __name__ == "__main__":
    main()
