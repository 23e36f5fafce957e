"""A task with a known best action, which can use the spaces of any environment."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl import spaces
from jaxrl.settings import opaque, traced
from jaxrl.training import init, iterate
from jaxrl.training.trainer import iterations_for
from jaxrl.types import Agent, Env, PyTree, Spec, TimeStep, TrainState

PASS_MARK = 0.75  # halfway between the best score and the best that ignores the observation
_ROUND_STEPS = 600  # the number of steps over which a score is averaged


class Probe(Env):
    """A one-step task. The observation is all low or all high, and the action must say which.

    The best action receives a reward of 1. The time steps have the same layout as those of `like`,
    so any agent that accepts that environment can run on the probe.
    """

    like: Env = opaque()
    flipped: float = traced(0.0, "1 makes the opposite action the best.")

    @property
    def spec(self) -> Spec:
        return self.like.spec

    def reset(self, key: Array, progress: ArrayLike) -> tuple[PyTree, TimeStep]:
        cue = jax.random.bernoulli(key)
        return cue, self.row(cue)

    def step(
        self, state: PyTree, action: Array, key: Array, progress: ArrayLike
    ) -> tuple[PyTree, TimeStep]:
        row, (low, high) = self.row(state), _two_values(self.spec.action)
        best = jnp.where(state != (self.flipped > 0.5), high, low)
        miss = jnp.minimum(jnp.abs(action - best) / np.where(high > low, high - low, 1), 1)
        reward = 1 - miss.reshape(*row.reward.shape, -1).mean(-1, jnp.float32)
        ended = {"first": ~row.first, "last": ~row.last, "terminated": ~row.terminated}
        return state, row.replace(reward=reward, **ended)

    def row(self, cue: Array) -> TimeStep:
        def shown(space: spaces.Space, blank: Array) -> Array:
            low, high = _two_values(space)
            return jnp.full_like(blank, jnp.where(cue, high, low))

        shapes = jax.eval_shape(lambda: self.like.reset(jax.random.key(0), 0.0)[1])
        blank = jax.tree.map(jnp.zeros_like, shapes)
        return TimeStep.start(
            jax.tree.map(shown, self.spec.obs, blank.obs),
            agents=self.spec.agents,
            alive=jax.tree.map(jnp.ones_like, blank.alive),
            action_mask=jax.tree.map(jnp.ones_like, blank.action_mask),
            stats={k: x for k, x in blank.stats.items() if k not in ("reward", "game_over")},
            labels=blank.labels,
        )


def probe_scores(agent: Agent, env: Env, steps: int) -> list[float]:
    """Returns the mean rewards on two opposite probes, once both pass or else after `steps`.

    The two runs share a seed, so an agent whose updates ignore the reward cannot pass both.
    """
    probes = [Probe(env, flipped) for flipped in (0.0, 1.0)]
    total, each = (iterations_for(agent, env, count) for count in (steps, _ROUND_STEPS))

    @jax.jit
    def play(probe: Probe, state: TrainState) -> tuple[TrainState, Array]:
        def update(state: TrainState, _: None) -> tuple[TrainState, Any]:
            state, metrics = iterate(agent, probe, state, jnp.minimum(state.updates / total, 1))
            return state, (metrics["episode_return"], metrics["episodes"])

        state, (returns, episodes) = jax.lax.scan(update, state, length=each)
        return state, jnp.nansum(returns * episodes) / episodes.sum()

    states = [jax.device_get(init(agent, probes[0], jax.random.key(0)))] * 2
    for _ in range(0, total, each):
        states, scores = zip(*jax.device_get(list(map(play, probes, states))), strict=True)  # type: ignore[assignment]
        if all(score >= PASS_MARK for score in scores):
            break
    return [float(score) for score in scores]


def _two_values(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """Returns a low and a high value of a space.

    These are the first two choices of a discrete space, or the bounds of a Box. Where a Box has no
    bounds, the values are two units apart.
    """
    if not isinstance(space, spaces.Box):
        sizes = np.resize(spaces.sizes_of(space), space.shape)
        return np.zeros(space.shape), np.minimum(np.subtract(sizes, 1), 1)
    if space.dtype.kind in "ub":
        return np.maximum(space.low, 0), np.where(space.high < 256, space.high, 255)
    has_low, has_high = space.low > -1e6, space.high < 1e6  # a huge bound counts as no bound
    low = np.where(has_low, space.low, np.where(has_high, space.high - 2, -1))
    return low, np.where(has_high, space.high, low + 2)
