"""`fit`: the epochs, minibatches, device averaging and optimiser steps of every agent."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl.errors import BadInput
from jaxrl.learning.shuffle import permutations
from jaxrl.tuning import scans
from jaxrl.tuning.choice import current
from jaxrl.tuning.minibatches import gatherer, weighted_mean
from jaxrl.tuning.weights import Optimizer, arranged_like, as_stepped, as_stored
from jaxrl.types import Metrics, PyTree

__all__ = ["Model", "device_share", "fit"]

Loss = Callable[[PyTree, PyTree], tuple[Array, Metrics]]


class Model(NamedTuple):
    """Weights as an ordinary pytree, and their optimiser's state."""

    params: PyTree
    optimizer_state: PyTree

    @staticmethod
    def create(params: PyTree, optimizer: Optimizer) -> "Model":
        return Model(params, _combined(optimizer).init(as_stored(params, optimizer)[0]))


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
    make that average a masked mean over all devices, scale by `device_share` or give `valid`.

    Args:
        key: Shuffles the batch; needed with several minibatches.
        axis: The axis of every array in `batch` that minibatches divide.
        stop: Given a step's metrics, whether to skip that step and all later ones.
        valid: Given a minibatch, the mask over which the loss and all metrics are plain means.
            A CPU may then take a minibatch in pieces, which is faster.
        whole: Never take it in pieces.

    Returns:
        The new model, and the means over the steps of the metrics, "loss" and "grad_norm".
    """
    weights, as_params = as_stepped(model.params, optimizer)
    transform = _combined(optimizer)
    names: list[str] = []

    def gradient(params: PyTree, minibatch: PyTree) -> tuple[Any, Metrics]:
        (value, metrics), grads = jax.value_and_grad(loss, has_aux=True)(params, minibatch)
        return as_stepped(grads, optimizer)[0], {**metrics, "loss": value}

    def step(carry: tuple[Any, Any, Array], rows: Array | None) -> tuple[Any, Any]:
        weights, optimizer_state, stopped = carry
        measure = functools.partial(gradient, as_params(weights))
        grads, metrics = weighted_mean(measure, gather, rows, valid, axis_name, whole)
        grads = optax.tree.cast_like(grads, weights)
        metrics["grad_norm"] = optax.tree.norm(grads)
        updates, next_state = transform.update(grads, optimizer_state, weights)
        stepped = optax.apply_updates(weights, updates), next_state
        # One packed row a step, since each output of a scan costs a kernel.
        names[:] = sorted(metrics)
        row = jnp.stack([~stopped, *(metrics[name] for name in names)], dtype=jnp.float32)
        if stop is not None:
            stopped |= stop(metrics)
            stepped = optax.tree.where(stopped, (weights, optimizer_state), stepped)
        return (*stepped, stopped), row

    schedule, gather = None, lambda _: batch
    if minibatches > 1:
        assert key is not None, "several minibatches need a key"
        size = jax.tree.leaves(batch)[0].shape[axis]
        check_divides(size, "rows", minibatches, "minibatches")
        gather = gatherer(batch, axis)
        schedule = permutations(key, epochs, size).reshape(epochs * minibatches, -1)
    optimizer_state = arranged_like(model.optimizer_state, jax.eval_shape(transform.init, weights))
    start = weights, optimizer_state, jnp.array(False)
    with jax.named_scope("fit"):
        (weights, optimizer_state, _), table = scans.scan(
            step, start, schedule, epochs * minibatches, current().fit_unroll
        )
    means = dict(zip(names, table[:, 1:].mean(0, where=table[:, :1] > 0), strict=True))
    # A finite gradient can still give a step that is not, which the divergence guard must see.
    finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(weights)]).all()
    means["grad_norm"] = jnp.where(finite, means["grad_norm"], jnp.nan)
    return Model(as_params(weights), arranged_like(optimizer_state, model.optimizer_state)), means


def weights_of(tree: PyTree) -> list[Any]:
    """The arrays that the `Model`s in a tree train; without one, all of its arrays."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Model))
    return jax.tree.leaves([node.params for node in nodes if isinstance(node, Model)] or tree)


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


def _combined(optimizer: Optimizer) -> optax.GradientTransformation:
    if isinstance(optimizer, dict):
        return optax.partition(dict(optimizer), {name: name for name in optimizer})
    return optimizer
