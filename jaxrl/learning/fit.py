"""`fit`: the epochs, minibatches, device averaging and optimiser steps of every agent."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl.errors import BadInput
from jaxrl.learning.scales import Scales
from jaxrl.learning.shuffle import permutations
from jaxrl.networks import state as module_state
from jaxrl.tuning import scans
from jaxrl.tuning.choice import current
from jaxrl.tuning.minibatches import gatherer, weighted_mean
from jaxrl.tuning.weights import Optimizer, arranged_like, as_stepped, as_stored
from jaxrl.types import Metrics, PyTree, beside

__all__ = ["Model", "device_share", "fit"]

Loss = Callable[[PyTree, PyTree], tuple[Array, Metrics]]


class Model(NamedTuple):
    """Weights as an ordinary pytree, and their optimiser's state."""

    params: PyTree
    optimizer_state: PyTree

    @staticmethod
    def create(params: PyTree, optimizer: Optimizer) -> "Model":
        weights = as_stored(module_state.split(params)[0], optimizer)[0]
        return Model(params, _combined(optimizer).init(weights))


def fit(
    loss: Loss,
    model: Model,
    optimizer: Optimizer,
    batch: PyTree,
    *,
    axis_name: str | None,
    key: Array | None = None,
    epochs: int = 1,
    minibatches: int = 1,
    axis: int = 0,
    stop: Callable[[Metrics], Array] | None = None,
    valid: Callable[[PyTree], Array] | None = None,
    whole: bool = False,
) -> tuple[Model, Metrics]:
    """Takes `epochs * minibatches` optimiser steps on `loss(params, minibatch) -> loss, metrics`.

    Gradients and metrics are averaged over the devices of `axis_name`, before any clipping. To
    make that average a masked mean over all devices, scale by `device_share`; given
    `valid`, `fit` does that itself. The optimiser gets optax's `value`, `grad` and `value_fn` too.

    Args:
        key: Shuffles the batch and drives dropout; needed for either.
        axis: The axis of every array in `batch` that minibatches divide.
        stop: Given a step's metrics, whether to skip that step and all later ones.
        valid: Given a minibatch, the mask over which the loss and all metrics are plain means.
            A CPU may then take a minibatch in pieces, which is faster.
        whole: Never take it in pieces.

    Returns:
        The new model, and the means over the steps of the metrics, "loss" and "grad_norm".
    """
    if isinstance(model.params, dict) and isinstance(model.params.get("scales"), Scales):
        raise BadInput(
            "These parameters hold running statistics, which an optimiser must not train. Mark "
            "your `learn` with @jaxrl.learning.scaling.updates_scales."
        )
    params, kept = module_state.split(model.params)
    weights, as_params = as_stepped(params, optimizer)
    transform, steps = _combined(optimizer), epochs * minibatches
    names: list[str] = []

    def gradient(params: PyTree, kept: PyTree, key: Array, minibatch: PyTree) -> tuple[Any, ...]:
        (value, metrics), grads, change = module_state.gradients(loss, params, kept, key, minibatch)
        _check_scalars(metrics)
        metrics = beside(metrics, "loss", "grad_norm")
        return as_stepped(grads, optimizer)[0], {**metrics, "loss": value}, change

    def measure(kept: PyTree, rows: Array | None, key: Array, weights: PyTree) -> tuple[Any, ...]:
        each = functools.partial(gradient, as_params(weights), kept, key)
        return weighted_mean(each, gather, rows, valid, axis_name, whole or kept is not None)

    def step(carry: tuple[Any, Any, Any, Array], draw: tuple[Any, Any]) -> tuple[Any, Any]:
        weights, optimizer_state, kept, stopped = carry
        at = functools.partial(measure, kept, *draw)
        grads, metrics, change = at(weights)
        grads = optax.tree.cast_like(grads, weights)
        metrics["grad_norm"] = optax.tree.norm(grads)
        extra = {"value": metrics["loss"], "grad": grads, "value_fn": _loss_function(at)}
        updates, next_state = transform.update(grads, optimizer_state, weights, **extra)
        weights = optax.apply_updates(weights, updates)
        stepped = weights, next_state, module_state.updated(kept, change)
        # One packed row a step, since each output of a scan costs a kernel.
        names[:] = sorted(metrics)
        row = jnp.stack([~stopped, *(metrics[name] for name in names)], dtype=jnp.float32)
        if stop is not None:
            stopped |= stop(metrics)
            stepped = optax.tree.where(stopped, carry[:3], stepped)
        return (*stepped, stopped), row

    schedule, gather = None, lambda _: batch
    if minibatches > 1:
        assert key is not None, "several minibatches need a key"
        size = jax.tree.leaves(batch)[0].shape[axis]
        check_divides(size, "rows", minibatches, "minibatches")
        gather = gatherer(batch, axis)
        schedule = permutations(key, epochs, size).reshape(steps, -1)
    optimizer_state = arranged_like(model.optimizer_state, jax.eval_shape(transform.init, weights))
    draws = schedule, None if kept is None else _dropout_keys(key, steps, axis_name)
    start = weights, optimizer_state, kept, jnp.array(False)
    with jax.named_scope("fit"):
        (weights, optimizer_state, kept, _), table = scans.scan(
            step, start, draws, steps, current().fit_unroll
        )
    means = dict(zip(names, table[:, 1:].mean(0, where=table[:, :1] > 0), strict=True))
    # A finite gradient can still give a step that is not, which the divergence guard must see.
    finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(weights)]).all()
    means["grad_norm"] = jnp.where(finite, means["grad_norm"], jnp.nan)
    params = module_state.joined(as_params(weights), kept)
    return Model(params, arranged_like(optimizer_state, model.optimizer_state)), means


def weights_of(tree: PyTree) -> list[Any]:
    """The arrays that the `Model`s in a tree train; without one, all of its arrays."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Model))
    params = [node.params for node in nodes if isinstance(node, Model)] or tree
    leaves = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, Scales))
    return [leaf for leaf in leaves if not isinstance(leaf, Scales)]


def device_share(mask: Array, axis_name: str | None) -> Array | float:
    """The factor that turns the device average of local masked means into the global one."""
    if axis_name is None:
        return 1.0
    count = mask.sum(dtype=jnp.float32)
    return count / jnp.maximum(jax.lax.pmean(count, axis_name), 1e-9)


def check_divides(total: int, what: str, parts: int, into: str) -> None:
    """Raises unless `total` is a multiple of `parts`."""
    if total % parts:
        raise BadInput(
            f"{total} {what} do not divide into {parts} {into}. Make one a multiple of the other."
        )


def _combined(optimizer: Optimizer) -> optax.GradientTransformationExtraArgs:
    if isinstance(optimizer, dict):
        return optax.partition(dict(optimizer), {name: name for name in optimizer})
    return optax.with_extra_args_support(optimizer)


def _dropout_keys(key: Array | None, steps: int, axis_name: str | None) -> Array:
    assert key is not None, "a network with a training mode needs a key"
    device = 0 if axis_name is None else jax.lax.axis_index(axis_name)
    return jax.random.split(jax.random.fold_in(key, device), steps)


def _loss_function(measure: Callable[[PyTree], Any]) -> Callable[[PyTree], Array]:
    """For line searches. Its derivative is the averaged gradient, so all devices search alike."""
    loss = jax.custom_jvp(lambda weights: measure(weights)[1]["loss"])

    @loss.defjvp
    def _(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[Array, Any]:
        grads, metrics, _ = measure(*primals)
        return metrics["loss"], optax.tree.vdot(grads, *tangents)

    return loss


def _check_scalars(metrics: Metrics) -> None:
    for name, value in metrics.items():
        if jnp.ndim(value):
            raise BadInput(f"{name} has shape {jnp.shape(value)}, but must be a mean: one number.")
