"""The network of CommNet and IC3Net. A, the agent axis, is the last one before the features."""

import math
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxrl.distributions import Categorical, Perturbable
from jaxrl.networks.communication import Communication, Linear, uniform_within
from jaxrl.networks.heads import PolicyHead, ValueHead
from jaxrl.networks.layers import affine
from jaxrl.networks.memory import clear, lstm_update, unroll
from jaxrl.networks.torsos import as_floats
from jaxrl.spaces import Box, Discrete, Space, sizes_of

CellKind = Literal["lstm", "rnn", "none"]
STATE_ARRAYS = {"lstm": 2, "rnn": 1, "none": 0}
_WIDEST_ONE_HOT = 128  # beyond this width, an embedding lookup is cheaper than a product


class Encoder(nn.Module):
    """An affine map of the flattened observation, in which wide one-hots are never built."""

    spaces: Any
    features: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        """[..., *space.shape] for each array -> [..., features]."""
        spaces = jax.tree.leaves(self.spaces)
        widths = [math.prod(s.shape) if isinstance(s, Box) else s.choices for s in spaces]
        uniform = uniform_within(sum(widths))
        kernel = self.param("kernel", uniform, (sum(widths), self.features))
        bias = self.param("bias", uniform, (self.features,))
        inputs, matrices, looked_up = [], [], []
        parts = zip(spaces, jax.tree.leaves(obs), jax.lax.split(kernel, widths), strict=True)
        for space, x, rows in parts:
            leading = x.shape[: x.ndim - len(space.shape)]
            if isinstance(space, Box) or space.choices <= _WIDEST_ONE_HOT:
                inputs.append(as_floats(space, x).reshape(*leading, len(rows)))
                matrices.append(rows)
                continue
            sizes = sizes_of(space)
            starts = np.cumsum((0, *sizes[:-1]))
            looked_up.append(rows[x.reshape(*leading, len(sizes)) + starts].sum(-2))
        if inputs:
            bias = affine(jnp.concatenate(inputs, -1), jnp.concatenate(matrices), bias, self.dtype)
        return sum(looked_up, bias.astype(jnp.float32))


class TeamCell(nn.Module):
    """One time step of all agents: `passes` rounds of receiving messages and updating the state."""

    kind: CellKind
    communicate: bool = True
    passes: int = 1
    share_weights: bool = False
    average: bool = True
    zero_init: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, state: tuple[Array, ...], encoded: Array, alive: Array, talking: Array
    ) -> tuple[tuple[Array, ...], Array]:
        """Returns the new state and the final hidden vectors, each [..., A, H]."""
        size = encoded.shape[-1]
        if self.kind == "none":
            hidden = encoded = jnp.tanh(encoded)
        else:
            hidden = state[0]
        for index in range(self.passes):
            own_weights = index == 0 or not self.share_weights
            if index == 0 or (own_weights and self.kind == "none"):
                width = 4 * size if self.kind == "lstm" else size
                update = Linear(width, self.dtype, name=f"update_{index}")
            x = encoded
            if self.communicate:
                if own_weights:
                    name = f"communication_{index}"
                    listen = Communication(self.average, self.zero_init, self.dtype, name=name)
                x += listen(hidden, alive, talking)
            if self.kind == "lstm":
                state = lstm_update(update(jnp.concatenate([x, hidden], -1)), state[1], 0.0)
                hidden = state[0]
            else:
                hidden = jnp.tanh(x + update(hidden))
        return (hidden,) if self.kind == "rnn" else state, hidden


class Rows(NamedTuple):
    """The network's inputs at T time steps."""

    obs: Any  # [T, ..., A, *shape]
    first: Array  # [T, ...]
    alive: Array  # [T, ..., A]
    talking: Array  # [T, ..., A]; the gates in force
    forget: Array | None  # [T, ..., A]; if given, these agents and dead ones lose their state
    detach: Array | None  # [T]; where true, no gradient flows back to earlier time steps
    action_mask: Array | None


class Outputs(NamedTuple):
    """The outputs of the network's heads, each [T, ..., A]."""

    policy: Perturbable
    gate: Categorical | None  # 1 is to talk on the next step
    values: Array


class TeamNetwork(nn.Module):
    """An encoder, a `TeamCell` scanned over time, and heads. All agents share the parameters."""

    encoder: Encoder
    cell: TeamCell
    action: Space
    gated: bool
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, state: tuple[Array, ...], rows: Rows) -> tuple[tuple[Array, ...], Outputs]:
        inputs = self.encoder(rows.obs), rows.alive, rows.talking
        if self.is_initializing():
            self.cell(state, *(x[0] for x in inputs))
        cell, weights = self.cell.unbind()

        def step(state: tuple[Array, ...], row: Any) -> Any:
            inputs, forget, detach = row
            if forget is not None:
                state = clear(state, forget)
            if detach is not None:
                state = tuple(jnp.where(detach, jax.lax.stop_gradient(x), x) for x in state)
            state, hidden = cell.apply(weights, state, *inputs)
            return state if forget is None else clear(state, ~inputs[1]), hidden

        state, hidden = unroll(step, state, (inputs, rows.forget, rows.detach), rows.first)
        policy = PolicyHead(self.action, dtype=self.dtype, name="policy")(hidden, rows.action_mask)
        gate: Any = None
        if self.gated:
            gate = PolicyHead(Discrete(2), dtype=self.dtype, name="gate")(hidden)
        return state, Outputs(policy, gate, ValueHead(self.dtype, name="value")(hidden))
