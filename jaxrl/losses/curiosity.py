"""The losses and the bonus of the Intrinsic Curiosity Module."""

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxrl.losses.masking import at_least_float32, masked_mean, same_shape, selected, weighted


def inverse_model_loss(log_probs: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """The inverse model's cross-entropy (Pathak et al. 2017, arXiv:1705.05363).

        L_I = -mean(log p(a | phi(o), phi(o')))

    With a unit Gaussian p, this is half the squared error of the action, plus a constant.

    Args:
        log_probs: [...], the joint log-probability that the model gives to each action taken.
        mask: [...], the valid entries.

    Returns:
        A scalar.

    >>> float(inverse_model_loss(jnp.array([-1.0, -2.0])))
    1.5
    """
    same_shape(log_probs=log_probs, mask=mask)
    return masked_mean(-selected(log_probs, mask), mask)


def forward_model_loss(
    predicted: ArrayLike, next_features: ArrayLike, *, mask: ArrayLike | None = None
) -> Array:
    """The forward model's error in feature space (Pathak et al. 2017, arXiv:1705.05363).

        L_F = mean(|phi_hat - phi(o')|^2) / 2,  summed over features

    Args:
        predicted: [..., features], phi_hat.
        next_features: [..., features], phi(o'). Unlike other targets it does get a gradient,
            because the encoder is trained through it. Stop that gradient if you want none.
        mask: [...], the valid entries.

    Returns:
        A scalar.

    >>> float(forward_model_loss(jnp.array([[3.0, 4.0], [0.0, 1.0]]), jnp.zeros((2, 2))))
    6.5
    """
    return masked_mean(_errors(predicted, next_features, mask), mask)


def curiosity_bonus(
    predicted: ArrayLike, next_features: ArrayLike, *, eta: ArrayLike, mask: ArrayLike | None = None
) -> Array:
    """The intrinsic reward of each transition (Pathak et al. 2017, arXiv:1705.05363).

        r = eta |phi_hat - phi(o')|^2 / 2

    Args:
        predicted: [..., features], phi_hat.
        next_features: [..., features], phi(o').
        eta: The scale.
        mask: [...], the weight of each reward.

    Returns:
        r, [...], with no gradient.

    >>> curiosity_bonus(jnp.array([[3.0, 4.0], [0.0, 1.0]]), jnp.zeros((2, 2)), eta=2.0).tolist()
    [25.0, 1.0]
    """
    return stop_gradient(
        at_least_float32(eta) * weighted(_errors(predicted, next_features, mask), mask)
    )


def _errors(predicted: ArrayLike, next_features: ArrayLike, mask: ArrayLike | None) -> Array:
    same_shape(predicted=predicted, next_features=next_features)
    same_shape(each_feature=jnp.asarray(predicted)[..., 0], mask=mask)
    rows = None if mask is None else jnp.asarray(mask)[..., None]
    return ((selected(predicted, rows) - selected(next_features, rows)) ** 2).sum(-1) / 2
