"""How several runs lie on several devices. Only this module calls `pmap`.

On the host every array is NumPy with a leading axis over runs, whatever the devices. That is the
form in which states are saved, so a checkpoint does not depend on how many devices wrote it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxrl.types import PyTree, TrainState

_AXIS = "devices"


class Sharding:
    """The devices split either each run's environments, or the runs."""

    def __init__(self, runs: int, devices: int, splits_envs: bool) -> None:
        self.runs, self.devices, self.splits_envs = runs, devices, splits_envs
        self.runs_on_a_device = runs if self.splits_envs else -(-runs // self.devices)
        self.parts_of_a_run = self.devices if self.splits_envs else 1
        self.axis_name = _AXIS if self.splits_envs else None
        self.local_devices = self.devices // jax.process_count()
        self.leading_axes = 1 + (self.devices > 1)  # that `scatter` puts before one run's arrays

    def mapped(self, function: Callable[..., Any], donated: tuple[int, ...] = ()) -> Any:
        """`function` of one device's share, for arguments from `scatter`."""
        if self.devices == 1:
            return jax.jit(function, donate_argnums=donated)
        processes = range(jax.process_count())
        devices = [d for p in processes for d in jax.local_devices(p)[: self.local_devices]]
        return jax.pmap(function, _AXIS, donate_argnums=donated, devices=devices)

    def repeated(self, x: np.ndarray) -> np.ndarray:
        """An argument that has no axis over runs."""
        return x if self.devices == 1 else np.stack([x] * self.local_devices)

    def scatter(self, tree: PyTree) -> PyTree:
        """[runs, ...] -> [local devices, runs on each, ...]; with one device, as it is."""
        if self.devices == 1:
            return jax.tree.map(np.array, tree)
        count, local = self.devices, self.local_devices

        def scatter(x: np.ndarray, is_per_env: bool) -> np.ndarray:
            if not self.splits_envs:
                # Devices need equal shares, so the first runs are repeated to fill the last one.
                x = x[np.resize(np.arange(self.runs), (count, self.runs_on_a_device))]
            else:
                x = np.stack(np.split(x, count, axis=1) if is_per_env else [x] * count)
            return x[jax.process_index() * local :][:local]

        return jax.tree.map(scatter, tree, _per_env(tree))

    def gather(self, tree: PyTree) -> PyTree:
        """The reverse of `scatter`. All processes must call it."""
        if jax.process_count() > 1:
            tree = multihost_utils.process_allgather(tree, tiled=True)

        def gather(array: Any, is_per_env: bool) -> np.ndarray:
            x = np.array(array)  # a copy, because a view would keep the buffer from being donated
            if self.devices == 1:
                return x
            if not self.splits_envs:
                return np.concatenate(x)[: self.runs]
            return np.concatenate(x, axis=1) if is_per_env else x[0]

        return jax.tree.map(gather, tree, _per_env(tree))

    def first_share(self, tree: PyTree) -> PyTree:
        """What this process's first device holds of its first run."""
        first = (0,) * self.leading_axes
        return jax.tree.map(lambda x: np.asarray(x.addressable_data(0))[first], tree)

    def where(self, chosen: np.ndarray, these: PyTree, others: PyTree) -> PyTree:
        """Takes the `chosen` runs from one scattered tree, and the rest from another."""
        return _where(self.scatter(chosen), these, others)

    def blank_share(self, state: TrainState) -> TrainState:
        """Zeros in the shape of one device's share of one run's state."""

        def share(x: Any, is_per_env: bool) -> jax.Array:
            shape = (x.shape[0] // self.parts_of_a_run, *x.shape[1:]) if is_per_env else x.shape
            return jnp.zeros(shape, x.dtype)

        return jax.tree.map(share, state, _per_env(state))


@jax.jit
def _where(chosen: jax.Array, these: PyTree, others: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.where(chosen.T, x.T, y.T).T, these, others)


def _flags(tree: PyTree, value: bool) -> PyTree:
    return jax.tree.map(lambda _: value, tree)


def _per_env(tree: PyTree) -> PyTree:
    """Which arrays have an axis over environments. Only a state has any."""
    flags = _flags(tree, False)
    if not isinstance(tree, TrainState):
        return flags
    agent = flags.agent.replace(per_env=_flags(tree.agent.per_env, True))
    return flags.replace(agent=agent, actors=_flags(tree.actors, True))
