"""The manager and the worker of FeUdal Networks. Time is the first axis, in their memory too."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxrl.distributions import Perturbable
from jaxrl.losses.feudal import unit
from jaxrl.networks.heads import ValueHead, categorical
from jaxrl.networks.layers import Dense, orthogonal
from jaxrl.networks.memory import Core, clear, lstm_update, unroll
from jaxrl.spaces import Discrete, MultiDiscrete

# The LSTMs start by forgetting little, so that a cue outlasts the horizon, and by writing little,
# so that their cells do not saturate meanwhile.
_FORGET_BIAS, _WRITE_BIAS = 3.0, -2.0
# The gains that multiply the standard deviation of LeCun initialisation, by layer.
_GAINS = {"percept": 2.0, "state": 2.0}


class Pairs(NamedTuple):
    """The (hidden, cell) pair that a dilated LSTM wrote at each time step.

    The latest pairs are the LSTM's memory.
    """

    hidden: Array  # [time, ..., size]
    cell: Array  # [time, ..., size]
    seen: Array  # [time, ...]; the episode's time steps so far, capped at the memory's reach


def pool(x: Array, seen: Array, count: int) -> Array:
    """Averages the latest `count` entries of x at each of its last len(seen) time steps.

    Entries from before the start of the episode count as zero.
    """
    start = len(x) - len(seen)
    terms = [clear(x[start - lag : len(x) - lag], seen <= lag) for lag in range(count)]
    return functools.reduce(jnp.add, terms) / count


class Percept(nn.Module):
    """Computes z, the encoding of the observation that the manager and the worker share."""

    torso: nn.Module
    normalize: bool

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        z = self.torso(obs).astype(jnp.float32)
        return jax.nn.standardize(z) if self.normalize else z


class DilatedLSTM(nn.Module):
    """An LSTM that cycles through r (hidden, cell) pairs, with one set of parameters.

    Time step t continues from the pair written at t - r. Any r consecutive time steps are therefore
    independent, and T time steps take T / r iterations of the scan.
    """

    size: int
    dilation: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, past: Pairs, x: Array, first: Array) -> Pairs:
        """past [at least r, ...], x [T, ..., features], first [T, ...] -> [T, ...]."""
        projected = Dense(4 * self.size, 1.0, self.dtype)(x).astype(jnp.float32)
        kernel = self.param("recurrent", orthogonal(), (self.size, 4 * self.size))
        length, lanes, reach = len(x), min(len(x), self.dilation), len(past.seen) + 1

        def count(seen: Array, _: None) -> tuple[Array, Array]:
            return (jnp.minimum(seen + 1, reach),) * 2

        def step(pair: Any, gates: Array) -> tuple[Any, Any]:
            recurrent = pair[0].astype(self.dtype) @ kernel.astype(self.dtype)
            return (lstm_update(gates + recurrent, pair[1], _FORGET_BIAS),) * 2

        def in_turns(x: Array) -> Array:
            padding = [(0, -length % lanes)] + [(0, 0)] * (x.ndim - 1)
            return jnp.pad(x, padding).reshape(-1, lanes, *x.shape[1:])

        seen = unroll(count, past.seen[-1], None, first)[1]
        due = tuple(each[-self.dilation :][:lanes] for each in (past.hidden, past.cell))
        written = unroll(step, due, in_turns(projected), in_turns(seen <= self.dilation))[1]
        hidden, cell = (each.reshape(-1, *each.shape[2:])[:length] for each in written)
        return Pairs(hidden, cell, seen)


class Plan(NamedTuple):
    """The manager's outputs at each time step."""

    pairs: Pairs
    state: Array  # s, [T, ..., d]
    goal: Array  # g, [T, ..., d], of length 1
    value: Array  # [T, ...]


class Manager(nn.Module):
    """The manager, which sets goals as directions in its own latent state space."""

    size: int
    horizon: int
    dilation: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, past: Pairs, percept: Array, first: Array) -> Plan:
        """`past` must hold at least max(`horizon`, `dilation`) time steps."""
        state = nn.relu(Dense(self.size, dtype=self.dtype, name="state")(percept))
        pairs = DilatedLSTM(self.size, self.dilation, self.dtype, name="core")(past, state, first)
        outputs = jnp.concatenate([past.hidden, pairs.hidden])
        pooled = pool(outputs, pairs.seen, self.horizon)
        value = ValueHead(self.dtype, name="critic")(pooled)
        return Plan(pairs, state.astype(jnp.float32), unit(pooled), value)


class Worker(nn.Module):
    """The worker, whose policy is softmax(U w). Its LSTM gives U, and w embeds the recent goals."""

    space: Discrete | MultiDiscrete
    size: int
    embedding_size: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self,
        memory: Any,
        percept: Array,
        pooled_goal: Array,
        first: Array,
        action_mask: Array | None,
    ) -> tuple[Any, Perturbable, Array]:
        """Returns the memory after [T, ...] time steps, and the policy and value at each."""
        core = Core("lstm", self.size, self.dtype, _FORGET_BIAS, name="core")
        memory, output = core(memory, percept, first)
        # With a bias the worker could ignore the manager.
        w = nn.Dense(self.embedding_size, use_bias=False, name="embedding")(pooled_goal)
        u = Dense(self.space.choices * self.embedding_size, 1.0, self.dtype, name="actions")(output)
        logits = (u.reshape(*w.shape[:-1], self.space.choices, -1) * w[..., None, :]).sum(-1)
        # The intrinsic return depends on the goal, so the critic sees it.
        informed = jnp.concatenate([output, jax.lax.stop_gradient(w)], -1)
        value = ValueHead(self.dtype, name="critic")(informed)
        return memory, categorical(self.space, logits, action_mask), value


class FeudalNetwork(nn.Module):
    """The whole network, with parameters under "percept", "manager" and "worker"."""

    percept: Percept
    manager: Manager
    worker: Worker

    @nn.nowrap
    def initial_params(self, key: Array, use: Callable[["FeudalNetwork"], Any]) -> Any:
        """Initialises all the layers that `use` calls, with LeCun-normal kernels."""
        shapes = jax.eval_shape(lambda: self.init(key, method=use))["params"]
        leaves, structure = jax.tree.flatten_with_path(shapes)

        def draw(key: Array, path: tuple[Any, ...], shape: tuple[int, ...]) -> Array:
            names = [part.key for part in path]
            if len(shape) == 1:
                write_gates = shape[0] // 4 if "core" in names else 0
                return jnp.zeros(shape, jnp.float32).at[:write_gates].set(_WRITE_BIAS)
            gain = next((_GAINS[name] for name in names if name in _GAINS), 1.0)
            return gain * nn.initializers.lecun_normal()(key, shape, jnp.float32)

        keys = jax.random.split(key, len(leaves))
        drawn = [draw(keys[i], path, leaf.shape) for i, (path, leaf) in enumerate(leaves)]
        return jax.tree.unflatten(structure, drawn)
