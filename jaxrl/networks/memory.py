"""Recurrent cores, and the one place where memory is cleared at an episode's start."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrl.networks.layers import Dense, orthogonal
from jaxrl.tuning import scans
from jaxrl.tuning.choice import current

CellKind = Literal["none", "gru", "lstm"]
MemoryKind = Literal["none", "gru", "lstm", "mingru"]


def clear(memory: Any, first: Array) -> Any:
    """Zeroes the memory where `first`, whose axes lead those of every array."""

    def cleared(x: Array) -> Array:
        return jnp.where(jnp.expand_dims(first, range(first.ndim, x.ndim)), jnp.zeros_like(x), x)

    return jax.tree.map(cleared, memory)


def unroll(
    step: Callable[[Any, Any], tuple[Any, Any]], memory: Any, inputs: Any, first: Array
) -> tuple[Any, Any]:
    """Scans `step(memory, input) -> memory, output` over time, clearing before each first row.

    Acting calls this with one row and learning with a window, so the two cannot disagree.
    """

    def cleared_step(memory: Any, row: tuple[Any, Array]) -> tuple[Any, Any]:
        return step(clear(memory, row[1]), row[0])

    return scans.scan(cleared_step, memory, (inputs, first), len(first), current().memory_unroll)


def lstm_update(gates: Array, cell: Array, forget_bias: float = 1.0) -> tuple[Array, Array]:
    """The new (hidden, cell) from [..., 4 * size] pre-activations."""
    write, forget, candidate, read = jnp.split(gates, 4, -1)
    cell = nn.sigmoid(forget + forget_bias) * cell + nn.sigmoid(write) * jnp.tanh(candidate)
    return nn.sigmoid(read) * jnp.tanh(cell), cell


def empty_memory(kind: CellKind, size: int) -> tuple[Array, ...]:
    """One environment's memory for a `Core`."""
    return (jnp.zeros(size, jnp.float32),) * {"none": 0, "gru": 1, "lstm": 2}[kind]


class Core(nn.Module):
    """A GRU, an LSTM or nothing. Inputs are projected for all rows at once, outside the scan.

    flax's cells project within it, which makes a window's gradient slower.
    """

    kind: CellKind
    size: int
    dtype: DTypeLike = jnp.float32
    forget_bias: float = 1.0

    @nn.compact
    def __call__(self, memory: Any, x: Array, first: Array) -> tuple[Any, Array]:
        """memory [...], x [T, ..., features], first [T, ...] -> memory, [T, ..., size]."""
        if self.kind == "none":
            return memory, x
        width = self.size * (3 if self.kind == "gru" else 4)
        projected = Dense(width, 1.0, self.dtype)(x).astype(jnp.float32)
        kernel = self.param("recurrent", orthogonal(), (self.size, width))

        def step(memory: Any, gates: Array) -> tuple[Any, Array]:
            recurrent = memory[0].astype(self.dtype) @ kernel.astype(self.dtype)
            if self.kind == "lstm":
                memory = lstm_update(gates + recurrent, memory[1], self.forget_bias)
            else:
                memory = (_gru_update(gates, recurrent, memory[0]),)
            return memory, memory[0]

        return unroll(step, memory, projected, first)


class OwnCore(nn.Module):
    """A user's core, which sees one environment: a flax cell, or a module that takes a window."""

    module: Any

    @nn.compact
    def __call__(self, memory: Any, x: Array, first: Array) -> tuple[Any, Array]:
        """As `Core`."""
        run: Any = _scan_cell if isinstance(self.module, nn.RNNCellBase) else _call
        for _ in first.shape[1:]:
            shared: Any = {"variable_axes": {"params": None}, "split_rngs": {"params": False}}
            run = nn.vmap(run, in_axes=(0, 1, 1), out_axes=(0, 1), **shared)
        return run(self.module, memory, x, first)


def initial_carry(module: Any, features: int) -> Any:
    """One environment's memory for a user's core, at the start of an episode."""
    return module.initialize_carry(jax.random.key(0), (features,))


def _call(module: Any, memory: Any, x: Array, first: Array) -> tuple[Any, Array]:
    return module(memory, x, first)


def _scan_cell(cell: Any, memory: Any, x: Array, first: Array) -> tuple[Any, Array]:
    start = initial_carry(cell, x.shape[-1])

    def step(cell: Any, memory: Any, x: Array, first: Array) -> tuple[Any, Array]:
        return cell(jax.tree.map(functools.partial(jnp.where, first), start, memory), x)

    scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
    return scan(cell, memory, x, first)


def _gru_update(from_input: Array, from_hidden: Array, hidden: Array) -> Array:
    x_reset, x_keep, x_candidate = jnp.split(from_input, 3, -1)
    h_reset, h_keep, h_candidate = jnp.split(from_hidden, 3, -1)
    keep = nn.sigmoid(x_keep + h_keep)
    candidate = jnp.tanh(x_candidate + nn.sigmoid(x_reset + h_reset) * h_candidate)
    return keep * hidden + (1 - keep) * candidate
