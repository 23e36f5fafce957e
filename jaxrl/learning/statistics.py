"""Running and batch statistics, over the valid rows of all devices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.losses.masking import masked_moments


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
        """Adds the rows of x [..., *shape] that mask [...] selects."""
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


def explained_variance(values: Array, targets: Array, mask: Array, axis_name: str | None) -> Array:
    """1 - Var(targets - values) / Var(targets); NaN where the targets are constant."""
    both = jnp.stack([targets, targets - values])
    total, unexplained = jax.vmap(lambda x: masked_moments(x, mask, axis_name)[1])(both)
    return jnp.where(total > 0, 1 - unexplained / total, jnp.nan)
