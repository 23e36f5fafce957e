"""Distributes several runs over several devices. Only this module calls `pmap`.

On the host, every array is a NumPy array with a leading axis over runs, however many devices there
are. States are saved in that form, so a checkpoint does not depend on how many devices wrote it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl.types import PyTree, TrainState

_AXIS = "devices"


class Sharding:
    """A layout in which the devices divide either each run's environments or the runs."""

    def __init__(self, runs: int, devices: int, splits_envs: bool) -> None:
        self.runs, self.devices, self.splits_envs = runs, devices, splits_envs
        self.runs_on_a_device = runs if self.splits_envs else -(-runs // self.devices)
        self.parts_of_a_run = self.devices if self.splits_envs else 1
        self.axis_name = _AXIS if self.splits_envs else None
        self.local_devices = self.devices // jax.process_count()
        self.leading_axes = 1 + (self.devices > 1)  # the axes that `scatter` adds to a run's arrays
        self._where = functools.cache(functools.partial(self.mapped, _where))

    def mapped(self, function: Callable[..., Any], donated: tuple[int, ...] = ()) -> Any:
        """Maps `function` over the devices. The result takes arguments from `scatter`."""
        if self.devices == 1:
            return jax.jit(function, donate_argnums=donated)
        processes = range(jax.process_count())
        devices = [d for p in processes for d in jax.local_devices(p)[: self.local_devices]]
        return jax.pmap(function, _AXIS, donate_argnums=donated, devices=devices)

    def repeated(self, x: np.ndarray) -> np.ndarray:
        """Repeats, for each device, an argument that has no axis over runs."""
        return x if self.devices == 1 else np.stack([x] * self.local_devices)

    def scatter(self, tree: PyTree) -> PyTree:
        """Turns [runs, ...] into [local devices, runs on each, ...], unless there is one device."""
        if self.devices == 1:
            return jax.tree.map(np.array, tree)
        return jax.tree.map(lambda *x: np.stack(self._shares(*x)), tree, _per_env(tree))

    def put(self, tree: PyTree) -> PyTree:
        """Scatters straight onto the devices, so that a replay buffer is copied only once."""
        if self.devices == 1:
            return jax.block_until_ready(jax.device_put(tree))
        devices = jax.local_devices()[: self.local_devices]
        sharding = NamedSharding(Mesh(devices, (_AXIS,)), PartitionSpec(_AXIS))

        def put(x: np.ndarray, is_per_env: bool) -> jax.Array:
            shares = jax.device_put([each[None] for each in self._shares(x, is_per_env)], devices)
            shape = len(devices), *shares[0].shape[1:]
            return jax.make_array_from_single_device_arrays(shape, sharding, shares)

        return jax.block_until_ready(jax.tree.map(put, tree, _per_env(tree)))

    def gather(self, tree: PyTree) -> PyTree:
        """The reverse of `scatter`. All processes must call it."""

        # Each result is a copy, because a view would keep the buffer from being freed or donated.
        def gather(x: Any, is_per_env: bool) -> np.ndarray:
            if self.devices == 1:
                return np.array(x)
            if jax.process_count() > 1:
                x = multihost_utils.process_allgather(x, tiled=True)
            elif isinstance(x, jax.Array):
                shards = sorted(x.addressable_shards, key=lambda shard: shard.index[0].start or 0)
                x = [np.asarray(shard.data)[0] for shard in shards]
            if not self.splits_envs:
                return np.concatenate(x)[: self.runs]
            return np.concatenate(x, axis=1) if is_per_env else np.array(x[0])

        return jax.tree.map(gather, jax.block_until_ready(tree), _per_env(tree))

    def first_share(self, tree: PyTree) -> PyTree:
        """Returns the share of the first run that this process's first device holds."""
        first = (0,) * self.leading_axes
        return jax.tree.map(lambda x: np.asarray(x.addressable_data(0))[first], tree)

    def where(
        self, chosen: np.ndarray, these: PyTree, others: PyTree, in_place: bool = False
    ) -> PyTree:
        """Takes the `chosen` runs from `these` and the rest from `others`, both scattered.

        With `in_place`, the arrays of `these` are overwritten.
        """
        where = self._where((1,) if in_place else ())
        return jax.block_until_ready(where(self.scatter(chosen), these, others))

    def blank_share(self, state: TrainState) -> TrainState:
        """Returns zeros in the shape of one device's share of one run's state."""

        def share(x: Any, is_per_env: bool) -> jax.Array:
            shape = (x.shape[0] // self.parts_of_a_run, *x.shape[1:]) if is_per_env else x.shape
            return jnp.zeros(shape, x.dtype)

        return jax.tree.map(share, state, _per_env(state))

    def _shares(self, x: np.ndarray, is_per_env: bool) -> list[np.ndarray]:
        """Returns each local device's share of an array, as a view where possible."""
        first, each = jax.process_index() * self.local_devices, self.runs_on_a_device
        own = range(first, first + self.local_devices)
        if self.splits_envs:
            shares = np.split(x, self.devices, axis=1) if is_per_env else [x] * self.devices
            return [shares[device] for device in own]
        # Devices need equal shares, so the first runs are repeated to fill the last ones.
        return [
            x[start : start + each]
            if start + each <= self.runs
            else x[np.arange(start, start + each) % self.runs]
            for start in (device * each for device in own)
        ]


def _where(chosen: jax.Array, these: PyTree, others: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jax.vmap(jnp.where)(chosen, x, y), these, others)


def _flags(tree: PyTree, value: bool) -> PyTree:
    return jax.tree.map(lambda _: value, tree)


def _per_env(tree: PyTree) -> PyTree:
    """Flags the arrays that have an axis over environments. Only a `TrainState` has any."""
    flags = _flags(tree, False)
    if not isinstance(tree, TrainState):
        return flags
    agent = flags.agent.replace(per_env=_flags(tree.agent.per_env, True))
    return flags.replace(agent=agent, actors=_flags(tree.actors, True))
