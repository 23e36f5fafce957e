"""Runs a custom linen or NNX module as a torso.

The module is in training mode only during gradient steps, so only those apply dropout and update
batch statistics.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import flax.errors
import flax.linen as nn
import jax
from jax import Array

from jaxrl.errors import BadInput
from jaxrl.networks.torsos import as_floats

# The argument names by which modules take their mode, each with its value in training.
_SWITCHES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
_MISUSES = flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError
SWITCHED = "switched"  # the collection by which a torso tells `init` that it has two modes


def as_torso(spaces: Any, module: Any) -> nn.Module:
    """Makes a torso from a linen module, an NNX module, or a function from `nnx.Rngs` to one."""
    if isinstance(module, nn.Module):
        return OwnTorso(spaces, module.clone(_deep_clone=True))
    if not callable(module) or (isinstance(module, type) and issubclass(module, nn.Module)):
        raise BadInput(f"{module!r} is not a module. Give an instance, as in module=MyTorso().")
    return OwnTorso(spaces, _FromNNX(functools.partial(_fresh, module)))


class OwnTorso(nn.Module):
    """Runs a custom module on observations that are floats and have exactly one batch axis."""

    spaces: Any
    module: nn.Module

    @nn.compact
    def __call__(self, obs: Any) -> Array:
        spaces, (arrays, structure) = jax.tree.leaves(self.spaces), jax.tree.flatten(obs)
        leading = arrays[0].shape[: arrays[0].ndim - len(spaces[0].shape)]
        rows = [
            as_floats(space, x.reshape(math.prod(leading), *space.shape))
            for space, x in zip(spaces, arrays, strict=True)
        ]
        mode = _mode(self.module, training=self.has_rng("dropout"))
        if mode and self.is_initializing():
            self.put_variable(SWITCHED, "module", ())
        try:
            features = self.module(jax.tree.unflatten(structure, rows), **mode)
        except _MISUSES as error:
            raise BadInput(
                f"{type(self.module).__name__} does not turn its dropout or batch statistics off "
                "while acting. Give its __call__ an argument `train`, and pass that on to them."
            ) from error
        return features.reshape(*leading, -1)


class _FromNNX(nn.Module):
    make: Callable[[Array, bool], Any]

    @nn.compact
    def __call__(self, obs: Any, train: bool) -> Array:
        from flax import nnx  # slow to import

        # In other cases the key has no effect, as stored parameters replace those that it draws.
        key = self.make_rng() if train or self.is_initializing() else jax.random.key(0)
        make = functools.partial(self.make, key, train)
        bridge = nnx.bridge.ToLinen(make, skip_rng=True, metadata_fn=None, name="nnx")
        return bridge(obs, nnx_method=lambda module, obs: module(obs, **_mode(module, train)))


def _fresh(source: Any, key: Array, training: bool) -> Any:
    """Returns a private copy of an NNX module, in the given mode and with new random streams."""
    from flax import nnx

    module = source if isinstance(source, nnx.Module) else source(nnx.Rngs(key))
    if not isinstance(module, nnx.Module):
        raise BadInput(f"{source!r} must make an NNX module from nnx.Rngs, but gave {module!r}.")
    module = nnx.clone(module)
    streams = [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngKey)]
    for index, stream in enumerate(streams):
        stream.set_value(jax.random.split(jax.random.fold_in(key, ~index % 2**32), stream.shape))
    (module.train if training else module.eval)()
    return module


def _mode(module: Any, training: bool) -> dict[str, bool]:
    """Returns the arguments that set a module's mode, unless its constructor has fixed that."""
    parameters = inspect.signature(module.__call__).parameters
    taken = [name for name in parameters if not isinstance(getattr(module, name, None), bool)]
    return {name: value == training for name, value in _SWITCHES.items() if name in taken}
