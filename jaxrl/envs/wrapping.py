"""The environment options that apply wrappers."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from jax import Array

from jaxrl.envs.simulators import PythonEnv
from jaxrl.envs.tracing import trace
from jaxrl.envs.wrappers import (
    ActionRepeat,
    FrameStack,
    ImageLayout,
    RandomStarts,
    StickyActions,
    TaskRepeat,
    TerminalLimit,
    TimeLimit,
    TransformReward,
)
from jaxrl.errors import BadInput
from jaxrl.settings import Settings, opaque, static, traced
from jaxrl.types import Env, Spec


class Wrapping(Settings):
    """The options that every environment accepts. The wrappers are applied in this order."""

    sticky_actions: float | None = traced(
        None, "The probability of repeating the previous action.", low=0, high=1
    )
    action_repeat: int | None = static(
        None,
        "Repeat each action for this many environment steps; none keeps the task's default.",
        low=1,
        high=1000,
    )
    random_starts: int = static(
        0, "Begin each episode with up to this many random actions.", low=0, high=100_000
    )
    time_limit: int | None = static(
        None, "Truncate episodes after this many actions.", low=1, below=2**31
    )
    terminal_limit: bool | None = static(
        None,
        "Treat a time limit as termination, with no bootstrapping; none keeps the task's default.",
    )
    frame_stack: int = static(
        1, "The number of consecutive observations to stack into one.", low=1, high=1000
    )
    reward_scale: float | None = traced(
        None, "Multiply the rewards that the agent learns from by this factor."
    )
    reward_clip: float | None = traced(
        None, "Clip the rewards that the agent learns from to plus or minus this value.", above=0
    )
    reward_transform: Callable[[Array], Array] | None = opaque(None)
    image_layout: Literal["auto", "channels-first", "channels-last"] = static(
        "auto", "The position of the channel axis in images; auto infers it from their shape."
    )
    worker_processes: int = static(
        0, "Step Gymnasium or PettingZoo environments in this many processes.", low=0, high=1024
    )

    def wrap(self, env: Env) -> Env:
        if self.worker_processes:
            if not isinstance(env, PythonEnv):
                raise BadInput(
                    "worker_processes is for Gymnasium and PettingZoo environments. Leave it out."
                )
            env = env.replace(workers=self.worker_processes)
        if self.action_repeat is not None and isinstance(env, TaskRepeat):
            env = env.env
        given = env
        if self.sticky_actions is not None:
            env = StickyActions(env, self.sticky_actions)
        if self.action_repeat is not None and self.action_repeat > 1:
            env = ActionRepeat(env, self.action_repeat)
        if self.random_starts:
            env = RandomStarts(env, self.random_starts)
        if self.time_limit is not None:
            env = TimeLimit(env, self.time_limit)
        if env.on_host and env is not given:
            raise BadInput(
                f"{type(env).__name__} works only on JAX environments. "
                "This one runs outside JAX, so use the host environment's own option for it."
            )
        laid_out = ImageLayout(env, self.image_layout == "channels-first")
        if self.image_layout != "auto" and laid_out.spec != env.spec:
            env = laid_out
        if self.frame_stack > 1:
            env = FrameStack(env, self.frame_stack)
        if self.terminal_limit:
            env = TerminalLimit(env)
        if self.reward_transform is not None:
            _check_transform(self.reward_transform, env.spec)
        if any(x is not None for x in (self.reward_scale, self.reward_clip, self.reward_transform)):
            scale = 1.0 if self.reward_scale is None else self.reward_scale
            env = TransformReward(env, scale, self.reward_clip, self.reward_transform)
        return env


def _check_transform(function: Callable[[Array], Array], spec: Spec) -> None:
    reward = np.zeros(() if spec.agents is None else spec.agents, np.float32)
    result, _ = trace("reward_transform", function, reward)
    if getattr(result, "shape", None) != reward.shape:
        raise BadInput(
            f"reward_transform returns {result}, but must keep the reward's shape {reward.shape}."
        )
