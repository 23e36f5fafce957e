"""What a network keeps besides its weights, such as batch statistics, and how it changes.

It rides in `params`, so a loss needs no further argument or result for it. The new values come
back in the place of its gradient, as flax's FP8 layers do with their scales. They are thus averaged
over devices with the gradient, and a user's loss cannot forget to return them.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.errors import BadInput
from jaxrl.networks.own import SWITCHED

_NAME = "module_state"


class _Training(NamedTuple):
    """Stands in for the state during one gradient step."""

    state: Any
    passes: Array  # its gradient counts the passes whose new states were summed
    key: Array


def init(network: nn.Module, key: Array, *inputs: Any) -> Any:
    """The weights, with "module_state" beside them if the network has a state or two modes."""
    variables = dict(network.init(key, *inputs))
    params, switched = variables.pop("params"), variables.pop(SWITCHED, None)
    for path, x in jax.tree.leaves_with_path(variables):
        if not jnp.issubdtype(jnp.result_type(x), jnp.floating):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            raise BadInput(f"A module's state must be floats, but {name} is not. Make it one.")
    return params | {_NAME: variables} if variables or switched else params


def apply(network: nn.Module, params: Any, *inputs: Any) -> Any:
    """Runs the network: in training mode within `fit`, and otherwise not."""
    weights, state = split(params)
    if not isinstance(state, _Training):
        return network.apply({"params": weights, **(state or {})}, *inputs)
    old = jax.lax.stop_gradient(state.state)
    rngs = dict(zip(("params", "dropout"), jax.random.split(state.key), strict=True))
    outputs, new = network.apply({"params": weights, **old}, *inputs, rngs=rngs, mutable=list(old))
    if jax.tree.map(jnp.shape, new) != jax.tree.map(jnp.shape, old):
        raise BadInput(f"The module's {', '.join(old)} change shape in training. Keep them fixed.")
    leaves, structure = jax.tree.flatten(outputs)
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}
    arrays = _handing_back(arrays, (state.state, state.passes), (new, state.passes + 1))
    return jax.tree.unflatten(structure, [arrays.get(i, x) for i, x in enumerate(leaves)])


def split(params: Any) -> tuple[Any, Any]:
    """The weights that an optimiser trains, and the state, or None."""
    if not (isinstance(params, dict) and _NAME in params):
        return params, None
    return {name: part for name, part in params.items() if name != _NAME}, params[_NAME]


def joined(weights: Any, state: Any) -> Any:
    """The reverse of `split`."""
    return weights if state is None else weights | {_NAME: state}


def gradients(loss: Any, weights: Any, state: Any, key: Array, batch: Any) -> tuple[Any, Any, Any]:
    """What `loss(params, batch)` returns, its gradient, and the change of state for `updated`."""
    if state is None:
        return *jax.value_and_grad(loss, has_aux=True)(weights, batch), None

    def in_training(weights: Any, counted: tuple[Any, Array]) -> Any:
        return loss(joined(weights, _Training(*counted, key)), batch)

    differentiated = jax.value_and_grad(in_training, (0, 1), has_aux=True)
    result, (grads, change) = differentiated(weights, (state, jnp.float32(0)))
    return result, grads, change


def updated(state: Any, change: Any) -> Any:
    """The mean of the states that a step's passes through the network left, if there were any."""
    if state is None:
        return None
    sums, passes = change

    def mean(old: Array, total: Array) -> Array:
        return jnp.where(passes > 0, total / jnp.maximum(passes, 1), old).astype(old.dtype)

    return jax.tree.map(mean, state, sums)


@jax.custom_vjp
def _handing_back(outputs: Any, old: Any, new: Any) -> Any:
    """`outputs`, through which the gradient of `old` is `new`."""
    return outputs


_handing_back.defvjp(lambda outputs, old, new: (outputs, new), lambda new, g: (g, new, None))
