"""Recognises the observations that an episode has shown before."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.types import PyTree, TimeStep

SLOTS = 4096


class Visits(NamedTuple):
    """A hash table of recent observations for each environment.

    A hash includes the episode's number, so the table never has to be cleared. An observation is
    forgotten when another takes its slot, and then counts as new again.
    """

    hashes: Array  # [B, SLOTS]
    episode: Array  # [B]

    @classmethod
    def create(cls, count: int) -> Self:
        return cls(jnp.zeros((count, SLOTS), jnp.uint32), jnp.zeros(count, jnp.uint32))

    def record(self, steps: TimeStep) -> tuple["Visits", Array]:
        """Records [T + 1, B] time steps, and says which of the last T are new in their episode.

        The first time step is the previous call's last. If that one starts an episode, the episode
        gets a new number here, and the time step is recorded again.
        """
        episodes = self.episode + steps.first.cumsum(0, jnp.uint32)
        hashes, envs = _hashes((steps.obs, episodes), episodes.shape), jnp.arange(len(self.hashes))

        def visit(table: Array, row: Array) -> tuple[Array, Array]:
            return table.at[envs, row % SLOTS].set(row), table[envs, row % SLOTS] != row

        table, new = jax.lax.scan(visit, self.hashes, hashes)
        return Visits(table, episodes[-1]), new[1:]


def _hashes(arrays: PyTree, shape: tuple[int, ...]) -> Array:
    """Hashes all entries beyond the leading axes of this shape into one uint32."""
    total, start = jnp.zeros(shape, jnp.uint32), 1
    for x in jax.tree.leaves(arrays):
        if jnp.issubdtype(x.dtype, jnp.floating):
            x = jnp.where(x == 0, 0, x).astype(jnp.float32).view(jnp.uint32)  # -0.0 equals 0.0
        x = x.reshape(*shape, -1).astype(jnp.uint32)
        places = _mixed(jnp.arange(start, start := start + x.shape[-1], dtype=jnp.uint32))
        total += _mixed(x ^ places).sum(-1, jnp.uint32)
    return total


def _mixed(x: Array) -> Array:
    """A permutation of the uint32 values, in which every input bit affects every output bit."""
    for factor in (0x85EBCA6B, 0xC2B2AE35):  # MurmurHash3's constants
        x = (x ^ (x >> 16)) * jnp.uint32(factor)
    return x ^ (x >> 16)
