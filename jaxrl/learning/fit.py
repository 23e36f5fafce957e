"""`fit`: the epochs, minibatches, device averaging and optimiser steps of every agent."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl.errors import BadInput
from jaxrl.learning.shuffle import permutations
from jaxrl.learning.table import gatherer
from jaxrl.types import Metrics, PyTree

__all__ = ["Model", "device_share", "fit"]

# One optimiser for all weights, or a dict with one for each top-level group of weights.
Optimizer: TypeAlias = optax.GradientTransformation | dict[str, optax.GradientTransformation]
Loss = Callable[[PyTree, PyTree], tuple[Array, Metrics]]

_PIECE = 512  # rows whose activations fit in one core's cache


class Model(NamedTuple):
    """Weights as an ordinary pytree, and their optimiser's state as flat vectors."""

    params: PyTree
    optimizer_state: PyTree

    @staticmethod
    def create(params: PyTree, optimizer: Optimizer) -> "Model":
        return Model(params, _combined(optimizer).init(_flatten(params, optimizer)[0]))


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
) -> tuple[Model, Metrics]:
    """Takes `epochs * minibatches` optimiser steps on `loss(params, minibatch) -> loss, metrics`.

    Gradients and metrics are averaged over the devices of `axis_name`, before any clipping. To
    make that average a masked mean over all devices, scale by `device_share` or give `valid`.

    Args:
        key: Shuffles the batch; needed with several minibatches.
        axis: The axis of every array in `batch` that minibatches divide.
        stop: Given a step's metrics, whether to skip that step and all later ones.
        valid: Given a minibatch, the mask over which the loss and all metrics are plain means.
            The devices of a CPU may then take a minibatch in pieces, which is faster.

    Returns:
        The new model, and the means over the steps of the metrics, "loss" and "grad_norm".
    """
    weights, unflatten = _flatten(model.params, optimizer)
    transform = _combined(optimizer)
    names: list[str] = []

    def gradient(params: PyTree, minibatch: PyTree) -> tuple[Any, Metrics]:
        (value, metrics), grads = jax.value_and_grad(loss, has_aux=True)(params, minibatch)
        return _flatten(grads, optimizer)[0], {**metrics, "loss": value}

    def step(carry: tuple[Any, Any, Array], rows: Array | None) -> tuple[Any, Any]:
        weights, optimizer_state, stopped = carry
        measure = functools.partial(gradient, unflatten(weights))
        if axis_name is None:
            grads, metrics = measure(gather(rows))
        else:
            grads, metrics = _over_devices(measure, gather, rows, valid, axis_name)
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
    start = weights, model.optimizer_state, jnp.array(False)
    with jax.named_scope("fit"):
        (weights, optimizer_state, _), table = jax.lax.scan(
            step, start, schedule, epochs * minibatches, unroll=epochs * minibatches == 1
        )
    means = dict(zip(names, table[:, 1:].mean(0, where=table[:, :1] > 0), strict=True))
    # A finite gradient can still give a step that is not, which the divergence guard must see.
    finite = jnp.stack([jnp.isfinite(vector).all() for vector in jax.tree.leaves(weights)]).all()
    means["grad_norm"] = jnp.where(finite, means["grad_norm"], jnp.nan)
    return Model(unflatten(weights), optimizer_state), means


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


def _over_devices(
    measure: Callable[[PyTree], PyTree],
    gather: Callable[[Any], PyTree],
    rows: Array | None,
    valid: Callable[[PyTree], Array] | None,
    axis_name: str,
) -> PyTree:
    """The mean of `measure` over the devices' minibatches, in one exchange of one vector."""

    def weighted(rows: Array | None) -> tuple[PyTree, Array]:
        minibatch = gather(rows)
        count = jnp.float32(1) if valid is None else valid(minibatch).sum(dtype=jnp.float32)
        return jax.tree.map(lambda x: count * x, measure(minibatch)), count

    on_cpu = jax.default_backend() == "cpu"
    if on_cpu and valid is not None and rows is not None and len(rows) % _PIECE == 0:
        pieces, weighted = rows.reshape(-1, _PIECE), jax.jit(weighted)
        zeros = optax.tree.zeros_like(jax.eval_shape(weighted, pieces[0]))
        sums = jax.lax.scan(lambda s, x: (optax.tree.add(s, weighted(x)), None), zeros, pieces)[0]
    else:
        sums = weighted(rows)
    vector, unravel = ravel_pytree(sums)
    totals, count = unravel(jax.lax.psum(vector, axis_name))
    return jax.tree.map(lambda x: x / jnp.maximum(count, 1), totals)


def _flatten(params: PyTree, optimizer: Optimizer) -> tuple[Any, Callable[[Any], PyTree]]:
    """One vector for each optimiser, so that a step is a few kernels whatever the network."""
    if not isinstance(optimizer, dict):
        return ravel_pytree(params)
    groups = {name: ravel_pytree(group) for name, group in params.items()}
    vectors = {name: vector for name, (vector, _) in groups.items()}
    return vectors, lambda flat: {name: groups[name][1](flat[name]) for name in groups}


def _combined(optimizer: Optimizer) -> optax.GradientTransformation:
    if isinstance(optimizer, dict):
        return optax.partition(dict(optimizer), {name: name for name in optimizer})
    return optimizer
