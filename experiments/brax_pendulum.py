"""Adapts Brax, and trains PPO on its inverted pendulum.

pip install brax 'mujoco<3.4' 'mujoco-mjx<3.4'
python experiments/brax_pendulum.py
"""

from typing import Any

import jax
from brax import envs
from jax import Array
from jax.typing import ArrayLike

import jaxrl
from jaxrl.settings import opaque
from jaxrl.spaces import Box
from jaxrl.types import Env, Spec, TimeStep


class BraxEnv(Env):
    """A Brax environment without Brax's wrappers: jaxrl batches, limits and resets it."""

    brax: Any = opaque()
    obs_size: int = opaque()  # kept, because Brax resets an environment each time it is asked

    @property
    def spec(self) -> Spec:
        return Spec(Box((self.obs_size,)), Box((self.brax.action_size,), low=-1, high=1))

    def reset(self, key: Array, progress: ArrayLike) -> tuple[Any, TimeStep]:
        state = self.brax.reset(key)
        return state, TimeStep.start(state.obs)

    def step(
        self, state: Any, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[Any, TimeStep]:
        state = self.brax.step(state, action)
        return state, TimeStep.after(state.obs, state.reward, terminated=state.done > 0)


def main() -> None:
    brax = envs.get_environment("inverted_pendulum", backend="spring")
    env = jaxrl.make_env(BraxEnv(brax, brax.observation_size), time_limit=1000)
    agent = jaxrl.agents.PPO(
        num_envs=32,
        rollout_length=64,
        epochs=8,
        minibatches=8,
        learning_rate=1e-3,
        anneal_learning_rate=True,
        entropy_weight=0.0,
    )
    train_key, test_key = jax.random.split(jax.random.key(0))
    state, _ = jaxrl.train(agent, env, train_key, steps=300_000)
    returns = jaxrl.evaluate(agent, state, env, test_key, episodes=32)["return"]
    print(f"Mean return of {len(returns)} episodes: {returns.mean():.1f} (the most is 1000)")


if __name__ == "__main__":
    main()
