"""Wrappers that change a task. Each is an environment around another."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl import spaces
from jaxrl.errors import BadInput
from jaxrl.settings import Settings, opaque, static, traced
from jaxrl.types import Env, PyTree, Spec, TimeStep

Play = tuple[PyTree, TimeStep]

# How the labels that describe a step, and not a state, are joined over several steps.
_STEP_LABELS = {"completed": jnp.logical_or, "events": jnp.logical_or, "follows": jnp.logical_and}


class EnvWrapper(Env):
    """Passes everything on."""

    env: Env

    @property
    def on_host(self) -> bool:
        return self.env.on_host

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
        """The wrapped environment's state."""
        return state

    def render(self, state: PyTree, extras: PyTree = None) -> np.ndarray:
        return self.env.render(self.inner(state), extras)

    def describe(self, state: PyTree) -> str | None:
        return self.env.describe(self.inner(state))


class StatefulWrapper(EnvWrapper):
    """Its state is (the wrapped environment's, its own)."""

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
    """Makes every time limit a true ending, after which nothing is bootstrapped."""

    def step(self, state: PyTree, action: Array, key: Array, progress: ArrayLike) -> Play:
        state, timestep = self.env.step(state, action, key, progress)
        return state, timestep.replace(terminated=timestep.terminated | timestep.last)


class TransformReward(EnvWrapper):
    """Transforms, scales and clips the reward that is learned from. Reports keep the raw one."""

    scale: float = 1.0
    clip: float | None = None
    function: Callable[[Array], Array] | None = opaque(None)

    def reset(self, key: Array, progress: ArrayLike) -> Play:
        state, timestep = self.env.reset(key, progress)
        return state, _with_raw_reward(timestep)

    def step(self, state: PyTree, action: Array, key: Array, progress: ArrayLike) -> Play:
        state, timestep = self.env.step(state, action, key, progress)
        reward = timestep.reward if self.function is None else self.function(timestep.reward)
        reward = self.scale * jnp.asarray(reward, jnp.float32)
        if self.clip is not None:
            reward = jnp.clip(reward, -self.clip, self.clip)
        return state, _with_raw_reward(timestep).replace(reward=reward)


class ActionRepeat(EnvWrapper):
    """Repeats each action and sums the rewards, stopping at the episode's end."""

    times: int = opaque()

    @property
    def spec(self) -> Spec:
        horizon = self.env.spec.horizon
        return dataclasses.replace(self.env.spec, horizon=horizon and -(-horizon // self.times))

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
            if "reward" in after.stats:
                after = after.replace(stats={**after.stats, "reward": before.score + after.score})
            return optax.tree.where(before.last, play, (stepped, after)), None

        keys = jax.random.split(key, self.times)
        return jax.lax.scan(repeat, self.env.step(state, action, keys[0], progress), keys[1:])[0]


class FrameStack(StatefulWrapper):
    """Joins the latest observations on their last axis, oldest first."""

    frames: int = opaque()

    @property
    def spec(self) -> Spec:
        def stacked(space: spaces.Space) -> spaces.Space:
            if isinstance(space, spaces.Box):
                low, high = np.tile(space.low, self.frames), np.tile(space.high, self.frames)
                return spaces.Box(low.shape, space.dtype, low, high)
            sizes = (space.n,) if isinstance(space, spaces.Discrete) else space.sizes
            return spaces.MultiDiscrete(sizes * self.frames)

        return dataclasses.replace(self.env.spec, obs=jax.tree.map(stacked, self.env.spec.obs))

    def reset(self, key: Array, progress: ArrayLike) -> Play:
        state, timestep = self.env.reset(key, progress)
        obs = jax.tree.map(lambda x: jnp.tile(x, self.frames), self._frame(timestep))
        return (state, obs), timestep.replace(obs=obs)

    def step(self, state: PyTree, action: Array, key: Array, progress: ArrayLike) -> Play:
        inner, timestep = self.env.step(state[0], action, key, progress)

        def push(old: Array, new: Array) -> Array:
            joined = jnp.concatenate([old[..., new.shape[-1] :], new], -1)
            if not self.on_host:
                return joined
            return jnp.where(timestep.first, jnp.tile(new, self.frames).T, joined.T).T

        obs = jax.tree.map(push, state[1], self._frame(timestep))
        return (inner, obs), timestep.replace(obs=obs)

    def _frame(self, timestep: TimeStep) -> PyTree:
        obs = self.env.spec.obs
        return jax.tree.map(lambda space, x: x if space.shape else x[..., None], obs, timestep.obs)


class StickyActions(StatefulWrapper):
    """Repeats the previous action with some probability (Machado et al. 2018), except at first."""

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
    """Takes up to `most` random actions before each episode. None of them may end it."""

    most: int = opaque()

    def reset(self, key: Array, progress: ArrayLike) -> Play:
        reset_key, count_key, key = jax.random.split(key, 3)

        def wander(index: Array, play: Play) -> Play:
            state, row = play
            action_key, step_key = jax.random.split(jax.random.fold_in(key, index))
            state, after = self.env.step(state, self._random(row, action_key), step_key, progress)
            moved = row.replace(
                obs=after.obs, action_mask=after.action_mask, alive=after.alive, labels=after.labels
            )
            return optax.tree.where(after.last, play, (state, moved))

        count = jax.random.randint(count_key, (), 0, self.most + 1)
        return jax.lax.fori_loop(0, count, wander, self.env.reset(reset_key, progress))

    def _random(self, row: TimeStep, key: Array) -> Array:
        space, agents = self.spec.action, self.spec.agents
        if agents is None:
            return spaces.sample(space, key, row.action_mask)
        keys = jax.random.split(key, agents)
        return jax.vmap(spaces.sample, (None, 0, 0))(space, keys, row.action_mask)


class Wrapping(Settings):
    """The options that any environment takes. They wrap it in this order."""

    sticky_actions: float | None = traced(
        None, "The probability of repeating the previous action.", low=0, high=1
    )
    action_repeat: int = static(1, "Environment steps for each action.", low=1, high=1000)
    random_starts: int = static(
        0, "Begin each episode with up to this many random actions.", low=0, high=100_000
    )
    time_limit: int | None = static(
        None, "Cut episodes after this many actions.", low=1, below=2**31
    )
    terminal_limit: bool | None = static(
        None, "Treat a time limit as a true ending; none leaves it to the task."
    )
    frame_stack: int = static(1, "Observations joined into one.", low=1, high=1000)
    reward_scale: float | None = traced(None, "Multiply the rewards that are learned from.")
    reward_clip: float | None = traced(None, "Clip those rewards to plus or minus this.", above=0)
    reward_transform: Callable[[Array], Array] | None = opaque(None)

    def wrap(self, env: Env) -> Env:
        given = env
        if self.sticky_actions is not None:
            env = StickyActions(env, self.sticky_actions)
        if self.action_repeat > 1:
            env = ActionRepeat(env, self.action_repeat)
        if self.random_starts:
            env = RandomStarts(env, self.random_starts)
        if self.time_limit is not None:
            env = TimeLimit(env, self.time_limit)
        if env.on_host and env is not given:
            raise BadInput(
                f"{type(env).__name__} works only on JAX environments. "
                "Use the host environment's own option for it."
            )
        if self.frame_stack > 1:
            env = FrameStack(env, self.frame_stack)
        if self.terminal_limit:
            env = TerminalLimit(env)
        if any(x is not None for x in (self.reward_scale, self.reward_clip, self.reward_transform)):
            scale = 1.0 if self.reward_scale is None else self.reward_scale
            env = TransformReward(env, scale, self.reward_clip, self.reward_transform)
        return env


def _with_raw_reward(timestep: TimeStep) -> TimeStep:
    return timestep.replace(stats={**timestep.stats, "reward": timestep.score})
