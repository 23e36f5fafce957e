"""Targets and means over a `Trajectory`. `values` are [T + 1, B]: one for each of its rows."""

from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxrl import losses
from jaxrl.learning.fit import device_share
from jaxrl.types import Metrics, PyTree, Trajectory


def window_gae(
    window: Trajectory,
    values: Array,
    gamma: ArrayLike,
    lam: ArrayLike,
    rewards: Array | None = None,
) -> tuple[Array, Array]:
    """[T, B] advantages and value targets. `rewards` [T, B] replace the window's own."""
    after = window.after
    rewards = after.reward if rewards is None else rewards
    return losses.gae(
        rewards, values[:-1], values[1:], after.terminated, after.last, gamma=gamma, lam=lam
    )


def acted_on(rows: PyTree) -> Any:
    """Drops a window's final row, which only bootstraps."""
    return jax.tree.map(lambda x: x[:-1], rows)


def device_shares(means: Metrics, window: Trajectory, axis_name: str | None) -> Metrics:
    """Scales this device's means over valid rows, so that they average to those of all devices."""
    share = device_share(window.valid, axis_name)
    return {name: share * mean for name, mean in means.items()}
