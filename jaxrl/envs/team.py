"""The base class of multi-agent environments, which decides when an episode ends."""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl.errors import BadInput
from jaxrl.settings import static
from jaxrl.types import Env, PyTree, TimeStep

__all__ = ["TeamEnv"]


class TeamEnv(Env):
    """A base class for multi-agent environments.

    A subclass should pass `max_steps` to its `Spec` as the `horizon`.
    """

    max_steps: int = static(
        20, "The step limit of an episode, which counts as termination.", low=1, high=100_000
    )
    done_threshold: int = static(1, "How many agents must be done to end the episode.", low=1)

    def outcome(
        self,
        obs: PyTree,
        reward: ArrayLike,
        time: ArrayLike,
        done: ArrayLike = False,
        terminal_reward: ArrayLike = 0.0,
        **others: Any,
    ) -> TimeStep:
        """Builds the `TimeStep` that follows an action.

        The episode terminates once `done_threshold` agents are done or `time` reaches `max_steps`.

        Args:
            reward: The reward of each of the A agents, with shape [A].
            time: The number of steps taken so far, including this one.
            done: One flag for each agent, or a single flag for all of them.
            terminal_reward: A reward of shape [A] that is added if the episode ends on this step.
            others: The fields `alive`, `action_mask`, `stats` and `labels` of `TimeStep`.
        """
        reward, flags = jnp.asarray(reward), jnp.asarray(done, bool)
        if reward.ndim != 1 or flags.shape not in ((), reward.shape):
            raise BadInput(
                f"reward has shape {reward.shape} and done has {flags.shape}. Give one reward for "
                "each agent, and one flag for each or for all."
            )
        flags = jnp.broadcast_to(flags, reward.shape)
        if self.done_threshold > len(flags):
            raise BadInput(
                f"done_threshold is {self.done_threshold}, but there are only {len(flags)} agents. "
                "Lower it."
            )
        last = (flags.sum() >= self.done_threshold) | (jnp.asarray(time) >= self.max_steps)
        return TimeStep.after(obs, reward + jnp.where(last, terminal_reward, 0), last, **others)
