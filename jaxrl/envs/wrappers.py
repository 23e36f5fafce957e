"""Wrappers that change a task. Each one is an environment that contains another."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl import spaces
from jaxrl.settings import opaque
from jaxrl.types import Env, PyTree, Spec, TimeStep

Play = tuple[PyTree, TimeStep]

# These labels describe a step and not a state, so they are combined over a repeated action.
_STEP_LABELS = {"completed": jnp.logical_or, "events": jnp.logical_or, "follows": jnp.logical_and}


class EnvWrapper(Env):
    """The base class of wrappers. It forwards everything to the wrapped environment."""

    env: Env

    @property
    def on_host(self) -> bool:
        return self.env.on_host

    @property
    def blank_stats(self) -> dict[str, np.ndarray]:
        """The `blank_stats` of a wrapped host environment: see `HostEnv`."""
        return getattr(self.env, "blank_stats", {})

    @property
    def is_scarce(self) -> bool:
        """The `is_scarce` of a wrapped host environment: see `HostEnv`."""
        return getattr(self.env, "is_scarce", False)

    @property
    def eval_episodes(self) -> int:
        return self.env.eval_episodes

    @property
    def spec(self) -> Spec:
        return self.env.spec

    def reset(self, key: Array, progress: ArrayLike) -> Play:
        return self.env.reset(key, progress)

    def step(self, state: PyTree, action: Array, key: Array, progress: ArrayLike) -> Play:
        return self.env.step(state, action, key, progress)

    def inner(self, state: PyTree) -> PyTree:
        """Returns the wrapped environment's state."""
        return state

    def render(self, state: PyTree, extras: PyTree = None) -> np.ndarray:
        return self.env.render(self.inner(state), extras)

    def describe(self, state: PyTree) -> str | None:
        return self.env.describe(self.inner(state))


class StatefulWrapper(EnvWrapper):
    """A wrapper whose state is the pair (the wrapped environment's state, its own state)."""

    def inner(self, state: PyTree) -> PyTree:
        return state[0]


class TimeLimit(StatefulWrapper):
    """Truncates episodes after `steps`."""

    steps: int = opaque()

    @property
    def spec(self) -> Spec:
        horizon = self.env.spec.horizon
        return dataclasses.replace(self.env.spec, horizon=horizon and min(horizon, self.steps))

    def reset(self, key: Array, progress: ArrayLike) -> Play:
        state, timestep = self.env.reset(key, progress)
        return (state, jnp.int32(0)), timestep

    def step(self, state: PyTree, action: Array, key: Array, progress: ArrayLike) -> Play:
        inner, timestep = self.env.step(state[0], action, key, progress)
        time = state[1] + 1
        return (inner, time), timestep.replace(last=timestep.last | (time >= self.steps))


class TerminalLimit(EnvWrapper):
    """Treats every time limit as termination, so that no value is bootstrapped after it."""

    def step(self, state: PyTree, action: Array, key: Array, progress: ArrayLike) -> Play:
        state, timestep = self.env.step(state, action, key, progress)
        return state, timestep.replace(terminated=(timestep.terminated.T | timestep.last).T)


class ImageLayout(EnvWrapper):
    """Declares the channel axis of images, for shapes that would suggest the wrong one."""

    channels_first: bool = opaque()

    @property
    def spec(self) -> Spec:
        def laid_out(x: spaces.Space) -> spaces.Space:
            if not isinstance(x, spaces.Box):
                return x
            return spaces.Box(x.shape, x.dtype, x.low, x.high, channels_first=self.channels_first)

        return dataclasses.replace(self.env.spec, obs=jax.tree.map(laid_out, self.env.spec.obs))


class TransformReward(EnvWrapper):
    """Transforms, scales and clips the reward for learning. Reported returns use the raw reward."""

    scale: float = 1.0
    clip: float | None = None
    function: Callable[[Array], Array] | None = opaque(None)

    @property
    def blank_stats(self) -> dict[str, np.ndarray]:
        agents = self.spec.agents
        each = {} if agents is None else {"agent_rewards": np.zeros(agents, np.float32)}
        return {**super().blank_stats, "reward": np.zeros((), np.float32), **each}

    def reset(self, key: Array, progress: ArrayLike) -> Play:
        state, timestep = self.env.reset(key, progress)
        return state, _with_raw_reward(timestep)

    def step(self, state: PyTree, action: Array, key: Array, progress: ArrayLike) -> Play:
        state, timestep = self.env.step(state, action, key, progress)
        reward = timestep.reward
        if self.function is not None:  # the function sees one environment, even in a host batch
            reward = (jax.vmap(self.function) if self.on_host else self.function)(reward)
        reward = self.scale * jnp.asarray(reward, jnp.float32)
        if self.clip is not None:
            reward = jnp.clip(reward, -self.clip, self.clip)
        return state, _with_raw_reward(timestep).replace(reward=reward)


class ActionRepeat(EnvWrapper):
    """Repeats each action and sums the rewards, stopping at the episode's end."""

    times: int = opaque()

    @property
    def spec(self) -> Spec:
        spec = self.env.spec
        horizon = spec.horizon and -(-spec.horizon // self.times)
        return dataclasses.replace(spec, horizon=horizon, stacks_or_repeats=True)

    def step(self, state: PyTree, action: Array, key: Array, progress: ArrayLike) -> Play:
        def repeat(play: Play, key: Array) -> tuple[Play, None]:
            state, before = play
            stepped, after = self.env.step(state, action, key, progress)
            labels = after.labels | {
                name: join(before.labels[name], after.labels[name]).astype(after.labels[name].dtype)
                for name, join in _STEP_LABELS.items()
                if name in after.labels
            }
            after = after.replace(reward=before.reward + after.reward, labels=labels)
            raw = {"reward", "agent_rewards"} & after.stats.keys()
            sums = {name: before.stats[name] + after.stats[name] for name in sorted(raw)}
            after = after.replace(stats=after.stats | sums)
            return optax.tree.where(before.last, play, (stepped, after)), None

        keys = jax.random.split(key, self.times)
        return jax.lax.scan(repeat, self.env.step(state, action, keys[0], progress), keys[1:])[0]


class TaskRepeat(ActionRepeat):
    """A task's built-in action repeat, which the option `action_repeat` replaces."""


class FrameStack(StatefulWrapper):
    """Stacks the latest observations, oldest first, on their last axis or an image's channels."""

    frames: int = opaque()

    @property
    def spec(self) -> Spec:
        def stacked(space: spaces.Space) -> spaces.Space:
            if isinstance(space, spaces.Box):
                low, high = (np.tile(x, self._copies(space)) for x in (space.low, space.high))
                return spaces.like(space, low.shape, space.dtype, low, high)
            sizes: Any = np.tile(np.reshape(spaces.sizes_of(space), space.shape), self.frames)
            return spaces.MultiDiscrete(sizes)

        obs = jax.tree.map(stacked, self.env.spec.obs)
        return dataclasses.replace(self.env.spec, obs=obs, stacks_or_repeats=True)

    def reset(self, key: Array, progress: ArrayLike) -> Play:
        state, timestep = self.env.reset(key, progress)
        obs = jax.tree.map(self._filled, self.env.spec.obs, timestep.obs)
        return (state, obs), timestep.replace(obs=obs)

    def step(self, state: PyTree, action: Array, key: Array, progress: ArrayLike) -> Play:
        inner, timestep = self.env.step(state[0], action, key, progress)
        push = functools.partial(self.push, first=timestep.first if self.on_host else None)
        obs = jax.tree.map(push, self.env.spec.obs, state[1], timestep.obs)
        return (inner, obs), timestep.replace(obs=obs)

    def push(self, space: spaces.Space, stack: Array, frame: Array, first: Array | None) -> Array:
        """Adds a frame and drops the oldest. An episode's first frame fills the whole stack."""
        new, axis = frame if space.shape else frame[..., None], -len(self._copies(space))
        kept = jax.lax.slice_in_dim(stack, new.shape[axis], None, axis=axis)
        joined = jnp.concatenate([kept.astype(new.dtype), new], axis)
        if first is None:
            return joined
        return jnp.where(first, self._filled(space, frame).T, joined.T).T

    def _filled(self, space: spaces.Space, frame: Array) -> Array:
        return jnp.tile(frame if space.shape else frame[..., None], self._copies(space))

    def _copies(self, space: spaces.Space) -> tuple[int, ...]:
        is_channels_first = isinstance(space, spaces.Box) and space.channels_first
        return (self.frames, 1, 1) if is_channels_first else (self.frames,)


class StickyActions(StatefulWrapper):
    """Repeats the previous action with some probability (Machado et al. 2018).

    The first action of an episode is never replaced.
    """

    probability: float

    def reset(self, key: Array, progress: ArrayLike) -> Play:
        state, timestep = self.env.reset(key, progress)
        previous = spaces.zeros(self.spec.action, *timestep.reward.shape)
        return (state, (previous, timestep.first)), timestep

    def step(self, state: PyTree, action: Array, key: Array, progress: ArrayLike) -> Play:
        inner, (previous, first) = state
        stick_key, step_key = jax.random.split(key)
        sticks = ~first & jax.random.bernoulli(stick_key, self.probability)
        action = jnp.where(sticks, previous, action)
        inner, timestep = self.env.step(inner, action, step_key, progress)
        return (inner, (action, timestep.first)), timestep


class RandomStarts(EnvWrapper):
    """Takes up to `most` random actions before each episode, and undoes any that would end it."""

    most: int = opaque()

    def reset(self, key: Array, progress: ArrayLike) -> Play:
        reset_key, count_key, key = jax.random.split(key, 3)

        def wander(index: Array, play: Play) -> Play:
            state, row = play
            action_key, step_key = jax.random.split(jax.random.fold_in(key, index))
            state, after = self.env.step(
                state, random_action(self.spec, action_key, row.action_mask), step_key, progress
            )
            moved = row.replace(
                obs=after.obs, action_mask=after.action_mask, alive=after.alive, labels=after.labels
            )
            return optax.tree.where(after.last, play, (state, moved))

        count = jax.random.randint(count_key, (), 0, self.most + 1)
        return jax.lax.fori_loop(0, count, wander, self.env.reset(reset_key, progress))


def layers(env: Env) -> list[Env]:
    """Lists the layers of an environment, from the outermost wrapper to the bare environment."""
    return [env, *layers(env.env)] if isinstance(env, EnvWrapper) else [env]


def random_action(spec: Spec, key: Array, mask: Array | None) -> Array:
    """Draws an allowed action uniformly at random, or one for each agent of a team."""
    if spec.agents is None:
        return spaces.sample(spec.action, key, mask)
    keys = jax.random.split(key, spec.agents)
    return jax.vmap(spaces.sample, (None, 0, 0))(spec.action, keys, mask)


def _with_raw_reward(timestep: TimeStep) -> TimeStep:
    each = {"agent_rewards": timestep.reward} if timestep.reward.ndim > timestep.last.ndim else {}
    return timestep.replace(stats={**each, **timestep.stats, "reward": timestep.score})
