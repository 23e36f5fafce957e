"""`fit`, which runs every agent's epochs and minibatches and averages gradients over devices."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl.errors import BadInput, check_divides
from jaxrl.learning.statistics import Scales
from jaxrl.networks import state as module_state
from jaxrl.tuning import fitting, scans
from jaxrl.tuning.choice import current
from jaxrl.types import Metrics, PyTree, avoiding_names

__all__ = ["Model", "device_share", "fit"]

Loss = Callable[[PyTree, PyTree], tuple[Array, Metrics]]
Mask = Callable[[PyTree], Array]

# Whether `fit` already weights the loss being traced by each device's valid samples.
_is_weighed = jax.make_user_context(False)


class Model(NamedTuple):
    """A network's parameters, as an ordinary pytree, and the state of their optimiser."""

    params: PyTree
    optimizer_state: PyTree

    @staticmethod
    def create(params: PyTree, optimizer: optax.GradientTransformation) -> "Model":
        return Model(params, optimizer.init(module_state.split(params)[0]))


def fit(
    loss: Loss,
    model: Model,
    optimizer: optax.GradientTransformation,
    batch: PyTree,
    *,
    axis_name: str | None,
    key: Array | None = None,
    epochs: int = 1,
    minibatches: int = 1,
    axis: int = 0,
    stop: Callable[[Metrics], Array] | None = None,
    valid: Mask | None = None,
) -> tuple[Model, Metrics]:
    """Takes `epochs * minibatches` optimiser steps on `loss(params, minibatch) -> loss, metrics`.

    Gradients and metrics are averaged over the devices of `axis_name` before any gradient clipping.
    The optimiser also receives optax's extra arguments `value`, `grad` and `value_fn`.

    Args:
        key: The random key for shuffling the batch and for dropout. It is required for either.
        axis: The axis along which every array in `batch` is split into minibatches.
        stop: A function of a step's metrics. If it returns true, that step and all later ones are
            skipped.
        valid: A function that returns a minibatch's mask, over which the loss and the metrics are
            means. Each device is then weighted by its number of valid samples. Without it, all
            devices have equal weight.

    Returns:
        The new model, and the metrics averaged over the steps, with "loss" and "grad_norm" added.
    """
    if isinstance(model.params, dict) and isinstance(model.params.get("scales"), Scales):
        raise BadInput(
            "These parameters hold running statistics, which an optimiser must not train. Mark "
            "your `learn` with @jaxrl.learning.scaling.updates_scales."
        )
    (weights, states), steps = module_state.split(model.params), epochs * minibatches
    flatten, unflatten = fitting.flat_layout(optimizer, weights, steps)
    update = optax.with_extra_args_support(optimizer).update
    names: list[str] = []

    def step(carry: tuple[Any, ...], draw: tuple[Any, Any]) -> tuple[Any, Array]:
        (weights, optimizer_state, states, stopped), (rows, dropout_key) = carry, draw
        minibatch = batch if rows is None else _take(batch, rows, axis)

        def gradient(weights: PyTree) -> tuple[PyTree, Metrics, PyTree]:
            with _is_weighed(valid is not None):
                grads, *others = _gradient(loss, unflatten(weights), states, minibatch, dropout_key)
            return _averaged((flatten(grads), *others), valid and valid(minibatch), axis_name)

        grads, metrics, change = gradient(weights)
        grads = optax.tree.cast_like(grads, weights)
        metrics["grad_norm"] = optax.tree.norm(grads)
        extra = {"value": metrics["loss"], "grad": grads, "value_fn": _loss_function(gradient)}
        updates, optimizer_state = update(grads, optimizer_state, weights, **extra)
        weights, states = optax.apply_updates((weights, states), (updates, change))
        stepped = weights, optimizer_state, states
        # Pack each step's metrics into one array, since each output of a scan costs a kernel.
        names[:] = sorted(metrics)
        row = jnp.stack([~stopped, *(metrics[name] for name in names)], dtype=jnp.float32)
        if stop is not None:
            stopped |= stop(metrics)
            stepped = optax.tree.where(stopped, carry[:3], stepped)
        return (*stepped, stopped), row

    draws = (
        _shuffled(key, batch, axis, epochs, minibatches) if minibatches > 1 else None,
        _dropout_keys(key, steps, axis_name) if states else None,
    )
    start = flatten(weights), flatten(model.optimizer_state), states, jnp.array(False)
    with jax.named_scope("fit"):
        (weights, optimizer_state, states, _), table = scans.scan(
            step, start, draws, steps, current().fit_unroll
        )
    means = dict(zip(names, table[:, 1:].mean(0, where=table[:, :1] > 0), strict=True))
    # A finite gradient can still give non-finite parameters, which must be reported as divergence.
    finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(weights)]).all()
    means["grad_norm"] = jnp.where(finite, means["grad_norm"], jnp.nan)
    return Model(module_state.joined(unflatten(weights), states), unflatten(optimizer_state)), means


def device_share(mask: Array, axis_name: str | None) -> Array | float:
    """Returns the factor that makes the devices' masked means average to the global masked mean.

    Use it in a loss whose terms have different masks, which `fit` cannot weight with a single
    `valid`. If `fit` was given `valid`, the factor is 1, so that nothing is weighted twice.
    """
    if axis_name is None or _is_weighed.value:
        return 1.0
    count = mask.sum(dtype=jnp.float32)
    return count / jnp.maximum(jax.lax.pmean(count, axis_name), 1e-9)


def weights_of(tree: PyTree) -> list[Any]:
    """Returns the trained arrays of the `Model`s in a tree, or all arrays if it has no `Model`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Model))
    params = [node.params for node in nodes if isinstance(node, Model)] or tree
    leaves = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, Scales))
    return [leaf for leaf in leaves if not isinstance(leaf, Scales)]


def _gradient(loss: Loss, weights: PyTree, states: PyTree, minibatch: PyTree, key: Array) -> Any:
    """Returns the gradient, the metrics, and the change in the networks' batch statistics."""
    of_weights = functools.partial(module_state.in_training, lambda x: loss(x, minibatch))
    (value, (metrics, change)), grads = jax.value_and_grad(of_weights, has_aux=True)(
        weights, states, key
    )
    for name, x in metrics.items():
        if jnp.ndim(x):
            raise BadInput(f"{name} has shape {jnp.shape(x)}, but must be a mean: one number.")
    return grads, avoiding_names(metrics, "loss", "grad_norm") | {"loss": value}, change


def _averaged(tree: PyTree, mask: Any, axis_name: str | None) -> PyTree:
    """Averages over devices, weighting each by the number of samples that its mask selects."""
    if axis_name is None:
        return tree
    count = jnp.float32(1) if mask is None else mask.sum(dtype=jnp.float32)
    sums, count = fitting.sum_over_devices((optax.tree.scale(count, tree), count), axis_name)
    return jax.tree.map(lambda x: x / jnp.maximum(count, 1), sums)


def _shuffled(key: Array | None, batch: PyTree, axis: int, epochs: int, minibatches: int) -> Array:
    """Returns the indices of each minibatch, as [steps, samples]."""
    assert key is not None, "several minibatches need a key"
    size = jax.tree.leaves(batch)[0].shape[axis]
    check_divides(size, "rows", minibatches, "minibatches")
    return fitting.permutations(key, epochs, size).reshape(epochs * minibatches, -1)


def _take(batch: PyTree, rows: Array, axis: int) -> PyTree:
    index = (slice(None),) * axis + (rows,)
    unchecked: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    return jax.tree.map(lambda x: jnp.asarray(x).at[index].get(**unchecked), batch)


def _dropout_keys(key: Array | None, steps: int, axis_name: str | None) -> Array:
    assert key is not None, "a network with a training mode needs a key"
    device = 0 if axis_name is None else jax.lax.axis_index(axis_name)
    return jax.random.split(jax.random.fold_in(key, device), steps)


def _loss_function(gradient: Callable[[PyTree], Any]) -> Callable[[PyTree], Array]:
    """Builds the loss function that an optimiser's line search calls.

    Its derivative is the gradient averaged over devices, so all devices take the same step.
    """
    loss = jax.custom_jvp(lambda weights: gradient(weights)[1]["loss"])

    @loss.defjvp
    def _(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[Array, Any]:
        grads, metrics, _ = gradient(*primals)
        return metrics["loss"], optax.tree.vdot(grads, *tangents)

    return loss
