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
    """Zeroes the memory where `first` is true. `first` has the leading axes of every array."""

    def cleared(x: Array) -> Array:
        return jnp.where(jnp.expand_dims(first, range(first.ndim, x.ndim)), jnp.zeros_like(x), x)

    return jax.tree.map(cleared, memory)


def unroll(
    step: Callable[[Any, Any], tuple[Any, Any]], memory: Any, inputs: Any, first: Array
) -> tuple[Any, Any]:
    """Scans `step(memory, input) -> memory, output` over time, clearing memory at `first` steps.

    Acting calls this with one time step and learning with a rollout, so the two always agree.
    """

    def cleared_step(memory: Any, row: tuple[Any, Array]) -> tuple[Any, Any]:
        return step(clear(memory, row[1]), row[0])

    return scans.scan(cleared_step, memory, (inputs, first), len(first), current().memory_unroll)


def lstm_update(gates: Array, cell: Array, forget_bias: float = 1.0) -> tuple[Array, Array]:
    """Returns the LSTM's new (hidden, cell) from [..., 4 * size] pre-activations."""
    write, forget, candidate, read = jnp.split(gates, 4, -1)
    cell = nn.sigmoid(forget + forget_bias) * cell + nn.sigmoid(write) * jnp.tanh(candidate)
    return nn.sigmoid(read) * jnp.tanh(cell), cell


def empty_memory(kind: CellKind, size: int) -> tuple[Array, ...]:
    """Returns the initial memory of a `Core` for one environment."""
    return (jnp.zeros(size, jnp.float32),) * {"none": 0, "gru": 1, "lstm": 2}[kind]


class Core(nn.Module):
    """A recurrent layer: a GRU, an LSTM or the identity.

    The inputs of all time steps are projected at once, outside the scan. flax's cells project them
    inside it, which makes the gradient over a rollout slower.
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
    """Wraps a custom recurrent core that is written for one environment.

    The core is either a flax cell or a module that takes a whole sequence.
    """

    module: Any

    @nn.compact
    def __call__(self, memory: Any, x: Array, first: Array) -> tuple[Any, Array]:
        """Takes and returns the same arrays as `Core`."""
        run: Any = _scan_cell if isinstance(self.module, nn.RNNCellBase) else _call
        for _ in first.shape[1:]:
            shared: Any = {"variable_axes": {"params": None}, "split_rngs": {"params": False}}
            run = nn.vmap(run, in_axes=(0, 1, 1), out_axes=(0, 1), **shared)
        return run(self.module, memory, x, first)


def initial_carry(module: Any, features: int) -> Any:
    """Returns a custom core's memory at the start of an episode, for one environment."""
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
