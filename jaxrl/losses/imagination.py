"""The losses of I2A's environment model and of its rollout policy."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxrl.losses.masking import masked_mean, same_shape, selected
from jaxrl.tuning.softmax import log_prob


def distillation_loss(
    logits: ArrayLike, teacher_logits: ArrayLike, *, mask: ArrayLike | None = None
) -> Array:
    """The cross-entropy from a policy to its imitator (Weber et al. 2017, arXiv:1707.06203).

        L = -mean(sum_a pi(a) log pi_hat(a)) = mean(KL(pi || pi_hat) + H(pi))

    Args:
        logits: [..., actions], of pi_hat.
        teacher_logits: [..., actions], of pi, held constant; -inf marks an impossible action.
        mask: [...], the valid samples.

    Returns:
        A scalar.

    >>> round(float(distillation_loss(jnp.zeros((1, 2)), jnp.array([[3.0, 0.0]]))), 4)
    0.6931
    """
    same_shape(logits=logits, teacher_logits=teacher_logits)
    targets = jax.nn.softmax(stop_gradient(_rows(teacher_logits, mask, 1)))
    return masked_mean(-log_prob(_rows(logits, mask, 1), targets), mask)


def next_frame_loss(logits: ArrayLike, cells: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """The cross-entropy of a frame predicted cell by cell (Weber et al. 2017, arXiv:1707.06203).

        L = -mean(log softmax(logits)[class]),  over all cells of the valid frames

    Args:
        logits: [..., height, width, classes].
        cells: [..., height, width], the true class of each cell.
        mask: [...], the valid frames.

    Returns:
        A scalar.

    >>> round(float(next_frame_loss(jnp.zeros((1, 2, 3, 4)), jnp.ones((1, 2, 3), int))), 4)
    1.3863
    """
    logits = _rows(logits, mask, 3)
    same_shape(logits_of_one_class=logits[..., 0], cells=cells)
    targets = jax.nn.one_hot(jnp.asarray(cells), logits.shape[-1])
    return masked_mean(-log_prob(logits, targets).mean((-2, -1)), mask)


def event_loss(logits: ArrayLike, events: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """The cross-entropy of events that may coincide (Weber et al. 2017, arXiv:1707.06203).

        L = -mean(sum_e y_e log sigmoid(z_e) + (1 - y_e) log sigmoid(-z_e))

    Args:
        logits: [..., events], z.
        events: [..., events], y: whether each happened. Held constant.
        mask: [...], the valid samples.

    Returns:
        A scalar.

    >>> round(float(event_loss(jnp.zeros((1, 2)), jnp.array([[True, False]]))), 4)
    1.3863
    """
    same_shape(logits=logits, events=events)
    logits, events = _rows(logits, mask, 1), stop_gradient(_rows(events, mask, 1))
    return masked_mean((jax.nn.softplus(logits) - events * logits).sum(-1), mask)


def _rows(x: ArrayLike, mask: ArrayLike | None, trailing: int) -> Array:
    """`selected`, for a mask that lacks the last `trailing` axes of `x`."""
    if mask is None:
        return selected(x, None)
    same_shape(rows=jnp.asarray(x)[(..., *(0,) * trailing)], mask=mask)
    return selected(x, jnp.expand_dims(jnp.asarray(mask), range(-trailing, 0)))
