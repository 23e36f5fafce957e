"""Running statistics over the valid samples of all devices.

Observations and rewards are divided by E[d^2] / E|d|, where d is the distance from the mean for
observations, and from 0 for rewards. For normally distributed data this is 1.25 standard
deviations. Unlike the standard deviation, it does not shrink when values become rare: the two
values of a binary feature always end up 2 apart, and rewards of 0 and 1 stay as they are. No
epsilon is added to it, since any constant would make the result depend on the data's units.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl.losses.masking import at_least_float32, masked_mean, masked_moments
from jaxrl.spaces import Box, Space
from jaxrl.types import PyTree

_FLAG_STEP = 2.0  # how far apart the two values of a two-valued feature end up
_REACH = 100.0  # outliers are clipped to this many units before they enter the statistics
_SMALLEST_IMAGE_SIDE, _MOST_IMAGE_CHANNELS = 11, 16


class RunningMoments(NamedTuple):
    """The mean and variance of everything seen so far (Chan, Golub and LeVeque 1979)."""

    mean: Array
    variance: Array
    rows: Array

    @staticmethod
    def create(shape: tuple[int, ...] = ()) -> "RunningMoments":
        zeros = jnp.zeros(shape, jnp.float32)
        return RunningMoments(zeros, zeros + 1, jnp.zeros((), jnp.float32))

    @property
    def std(self) -> Array:
        return jnp.sqrt(self.variance + 1e-8)

    def normalize(self, x: Array) -> Array:
        return (x - self.mean) / self.std

    def update(self, x: Array, mask: Array, axis_name: str | None) -> "RunningMoments":
        """Updates the statistics with the samples of x [..., *shape] that mask [...] selects."""
        columns = x.reshape(mask.size, self.mean.size)
        moments = jax.vmap(lambda column: masked_moments(column, mask.ravel(), axis_name), 1)
        mean, variance = (moment.reshape(self.mean.shape) for moment in moments(columns))
        count = mask.sum(dtype=jnp.float32)
        if axis_name is not None:
            count = jax.lax.psum(count, axis_name)
        new = count / jnp.maximum(self.rows + count, 1)
        shift = mean - self.mean
        variance = (1 - new) * self.variance + new * variance + new * (1 - new) * shift**2
        return RunningMoments(self.mean + new * shift, variance, self.rows + count)


class Spread(NamedTuple):
    """The running mean, and the mean squared and mean absolute distances from it."""

    mean: Array
    squared: Array
    absolute: Array
    rows: Array

    @staticmethod
    def create(shape: tuple[int, ...] = ()) -> "Spread":
        mean, squared, absolute = jnp.zeros((3, *shape), jnp.float32)
        return Spread(mean, squared, absolute, jnp.zeros((), jnp.float32))

    @property
    def unit(self) -> Array:
        """E[d^2] / E|d|, or 0 while nothing has varied."""
        return self.squared / jnp.where(self.absolute > 0, self.absolute, 1)

    def standardize(self, x: Array, clip: ArrayLike) -> Array:
        """Centres, scales and clips x.

        A feature that has never varied is treated as binary. Before any data, the result is 0.
        """
        varies = self.unit > 0
        factor = 1 / jnp.where(varies, self.unit, 1e-30)
        limit = jnp.where(varies, clip, jnp.minimum(clip, _FLAG_STEP) * (self.rows > 0))
        return jnp.clip((x - self.mean) * factor, -limit, limit)

    def update(self, x: Array, mask: Array, axis_name: str | None, centre: bool = True) -> "Spread":
        """Updates the statistics with the samples of x [..., *shape] that mask [...] selects."""
        x = at_least_float32(x).reshape(mask.size, self.mean.size)
        chosen = jnp.broadcast_to(mask.reshape(-1, 1), x.shape)

        def average(y: Array) -> Array:
            return masked_mean(y, chosen, axis_name, axis=0)

        count = mask.sum(dtype=jnp.float32)
        count = count if axis_name is None else jax.lax.psum(count, axis_name)
        share = count / jnp.maximum(self.rows + count, 1)
        before, squared, absolute = (part.ravel() for part in self[:3])
        mean = before
        if centre:
            reach = jnp.where(self.unit > 0, _REACH * self.unit, jnp.inf).ravel()
            x = jnp.clip(x, before - reach, before + reach)
            # Starting from a value in the data avoids rounding error for a constant feature.
            seen = jnp.where(chosen, x, -jnp.inf).max(0)
            seen = seen if axis_name is None else jax.lax.all_gather(seen, axis_name).max(0)
            start = jnp.where((self.rows > 0) | (count == 0), before, seen)
            mean = start + share * average(x - start)
        moved = jnp.where(self.rows > 0, mean - before, 0)
        squared, absolute = squared + moved**2, jnp.hypot(absolute, moved)  # an approximation
        squared += share * (average((x - mean) ** 2) - squared)
        absolute += share * (average(jnp.abs(x - mean)) - absolute)
        parts = [y.reshape(self.mean.shape).astype(jnp.float32) for y in (mean, squared, absolute)]
        return Spread._make([*parts, self.rows + count])


class Scales(NamedTuple):
    """An agent's running statistics of observations and rewards. None marks what is not scaled."""

    observations: PyTree  # a `Spread` or None for each array
    rewards: Spread | None
    returns: RunningMoments | None = None  # a copy, if the critic predicts standardised returns

    @property
    def reward_unit(self) -> Array | float:
        """The typical size of a non-zero reward, or 1 until there has been one."""
        if self.rewards is None:
            return 1.0
        return jnp.where(self.rewards.unit > 0, self.rewards.unit, 1)

    def return_unit(self, gamma: ArrayLike) -> Array | float:
        """A larger unit, in which discounted returns stay below 10 even with a reward each step."""
        if self.rewards is None:
            return 1.0
        horizon = 1 / jnp.maximum(1 - gamma, 1e-3)
        return self.reward_unit + self.rewards.absolute * horizon / 10

    def standardize(self, obs: PyTree, clip: ArrayLike) -> PyTree:
        def one(spread: Spread | None, x: Any) -> Any:
            return x if spread is None else spread.standardize(x, clip)

        return jax.tree.map(one, self.observations, obs, is_leaf=_is_entry)

    def update(self, obs: PyTree, rewards: Array, mask: Array, axis_name: str | None) -> "Scales":
        def one(spread: Spread | None, x: Any, centre: bool = True) -> Spread | None:
            return None if spread is None else spread.update(x, mask, axis_name, centre)

        observations = jax.tree.map(one, self.observations, obs, is_leaf=_is_entry)
        return Scales(observations, one(self.rewards, rewards, centre=False), self.returns)

    def for_learning(self, before: "Scales") -> "Scales":
        """Returns the statistics to learn with.

        Observations keep the statistics that the agent acted with, unless those were still empty.
        """

        def one(old: Spread | None, new: Spread | None) -> Spread | None:
            return jax.tree.map(lambda x, y: jnp.where(old.rows > 0, x, y), old, new)  # type: ignore[union-attr]

        observations = jax.tree.map(one, before.observations, self.observations, is_leaf=_is_entry)
        return self._replace(observations=observations)


def explained_variance(values: Array, targets: Array, mask: Array, axis_name: str | None) -> Array:
    """1 - Var(targets - values) / Var(targets); NaN where the targets are constant."""
    both = jnp.stack([targets, targets - values])
    total, unexplained = jax.vmap(lambda x: masked_moments(x, mask, axis_name)[1])(both)
    return jnp.where(total > 0, 1 - unexplained / total, jnp.nan)


def is_image(space: Space) -> bool:
    """Whether a space is a uint8 image, as opposed to a small grid or many binary planes."""
    if not isinstance(space, Box) or space.dtype != np.uint8 or len(space.shape) < 2:
        return False
    *_, height, width, channels = (*space.shape, 1) if len(space.shape) == 2 else space.shape
    if space.channels_first:
        channels, height, width = space.shape
    return min(height, width) >= _SMALLEST_IMAGE_SIDE and channels <= _MOST_IMAGE_CHANNELS


def _is_entry(node: Any) -> bool:
    return node is None or isinstance(node, Spread)
