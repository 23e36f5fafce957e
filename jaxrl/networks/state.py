"""A network's state besides its parameters, such as batch statistics, and how `fit` updates it.

The state is stored in the network's `params` under "module_state", so a loss function needs no
extra argument or result for it. During a gradient step, a recorder takes its place and collects
what flax's `mutable=` returns.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core.tracers import current_trace
from jax import Array

from jaxrl.errors import BadInput
from jaxrl.networks.own import SWITCHED

_NAME = "module_state"


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _Recorder:
    state: Any
    key: Array
    trace: Any = dataclasses.field(default_factory=current_trace)
    passes: list[Any] = dataclasses.field(default_factory=list)  # the state after each forward pass

    def change(self) -> Any:
        passes = self.passes or [self.state]
        return jax.tree.map(lambda old, *new: sum(new) / len(new) - old, self.state, *passes)


def init(network: nn.Module, key: Array, *inputs: Any) -> Any:
    """Initialises the parameters, plus "module_state" if the network has state or two modes."""
    variables = dict(network.init(key, *inputs))
    params, switched = variables.pop("params"), variables.pop(SWITCHED, None)
    for path, x in jax.tree.leaves_with_path(variables):
        if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            raise BadInput(f"A module's state must be floats, but {name} is not. Make it one.")
    return params | {_NAME: variables} if variables or switched else params


def apply(network: nn.Module, params: Any, *inputs: Any, method: str | None = None) -> Any:
    """Runs the network, in training mode inside `fit` and in evaluation mode elsewhere."""
    weights = dict(params)
    if not isinstance(recorder := weights.pop(_NAME, {}), _Recorder):
        return network.apply({"params": weights, **recorder}, *inputs, method=method)
    old = recorder.state
    if old and current_trace() != recorder.trace:
        raise BadInput(
            f"The module's {', '.join(old)} cannot be updated from within jit, vmap, scan or grad. "
            "Run the network directly in your loss."
        )
    rngs = dict(zip(("params", "dropout"), jax.random.split(recorder.key), strict=True))
    outputs, new = network.apply(
        {"params": weights, **old}, *inputs, rngs=rngs, mutable=list(old), method=method
    )
    if jax.tree.map(jnp.shape, new) != jax.tree.map(jnp.shape, old):
        raise BadInput(f"The module's {', '.join(old)} change shape in training. Keep them fixed.")
    recorder.passes.append(new)
    return outputs


def split(params: Any) -> tuple[Any, dict[str, Any]]:
    """Splits `params` into the trainable parameters and the networks' states, nested alike."""
    if type(params) is not dict:
        return params, {}
    parts = {name: split(part) for name, part in params.items() if name != _NAME}
    states = {name: state for name, (_, state) in parts.items() if state}
    own = {_NAME: params[_NAME]} if _NAME in params else {}
    return {name: weights for name, (weights, _) in parts.items()}, states | own


def joined(weights: Any, states: dict[str, Any]) -> Any:
    """The reverse of `split`."""
    inner = {k: x if k == _NAME else joined(weights[k], x) for k, x in states.items()}
    return weights | inner if states else weights


def in_training(loss: Callable[[Any], Any], weights: Any, states: Any, key: Array) -> Any:
    """Evaluates `loss(params)` in training mode. Returns (value, (metrics, change of `states`))."""

    def recorders(states: dict[str, Any], key: Array) -> dict[str, Any]:
        pairs = zip(states.items(), jax.random.split(key, len(states)), strict=True)
        return {k: (_Recorder if k == _NAME else recorders)(x, key) for (k, x), key in pairs}

    def changes(recorders: dict[str, Any]) -> dict[str, Any]:
        return {k: x.change() if k == _NAME else changes(x) for k, x in recorders.items()}

    recording = recorders(states, key) if states else {}
    value, metrics = loss(joined(weights, recording))
    return value, (metrics, changes(recording))
