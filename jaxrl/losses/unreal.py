"""The auxiliary losses of UNREAL and of the language-grounded agent."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from jaxrl.losses.actor_critic import value_loss
from jaxrl.losses.episodes import time_axis
from jaxrl.losses.masking import at_least_float32, masked_mean, same_shape, selected
from jaxrl.losses.returns import n_step_returns


def frame_prediction_loss(
    predictions: ArrayLike, frames: ArrayLike, *, mask: ArrayLike | None = None
) -> Array:
    """The temporal autoencoder's error (Hermann et al. 2017, arXiv:1706.06551).

        L = mean((x_hat - x)^2),  over frames, pixels and channels

    Args:
        predictions: [..., height, width, channels], x_hat.
        frames: [..., height, width, channels], x, scaled to [0, 1] and held constant.
        mask: [...], the valid frames.

    Returns:
        A scalar.

    >>> float(frame_prediction_loss(jnp.zeros((2, 2, 3)), jnp.full((2, 2, 3), 0.5)))
    0.25
    """
    same_shape(predictions=predictions, frames=frames)
    same_shape(each_frame=at_least_float32(frames)[..., 0, 0, 0], mask=mask)
    return 2 * value_loss(predictions, frames, mask=_spread(mask, frames))


def word_prediction_loss(
    logits: ArrayLike, words: ArrayLike, *, mask: ArrayLike | None = None
) -> Array:
    """Language prediction (Hermann et al. 2017, arXiv:1706.06551).

        L = -mean(mean_{i: w[i] > 0} log softmax(logits)[w[i]])

    Args:
        logits: [..., vocabulary].
        words: [..., length], w, the ids to predict. 0 is padding, and a sample with only padding
            has a loss of 0.
        mask: [...], the valid samples.

    Returns:
        A scalar.

    >>> round(float(word_prediction_loss(jnp.zeros(4), jnp.array([3, 1, 0]))), 4)
    1.3863
    """
    logits, words = at_least_float32(logits), jnp.asarray(words)
    same_shape(rows_of_logits=logits[..., 0], rows_of_words=words[..., 0], mask=mask)
    counts = jax.nn.one_hot(words, logits.shape[-1]).sum(-2).at[..., 0].set(0)
    return _cross_entropy(logits, counts / jnp.maximum(counts.sum(-1, keepdims=True), 1), mask)


def reward_prediction_loss(
    logits: ArrayLike, rewards: ArrayLike, *, mask: ArrayLike | None = None
) -> Array:
    """Reward prediction (Jaderberg et al. 2016, arXiv:1611.05397).

        L = -mean(log softmax(logits)[c]),  c = 0 if r = 0, 1 if r > 0, 2 if r < 0

    Args:
        logits: [..., 3].
        rewards: [...], r.
        mask: [...], the valid samples.

    Returns:
        A scalar.

    >>> round(float(reward_prediction_loss(jnp.log(jnp.array([0.25, 0.25, 0.5])), -3.0)), 4)
    0.6931
    """
    rewards = at_least_float32(rewards)
    classes = jnp.stack([rewards == 0, rewards > 0, rewards < 0], -1)
    same_shape(logits=logits, classes_of_rewards=classes)
    same_shape(rewards=rewards, mask=mask)
    return _cross_entropy(at_least_float32(logits), classes, mask)


def pixel_change(frames: ArrayLike, next_frames: ArrayLike, *, cell: int) -> Array:
    """Pixel control's pseudo-reward (Jaderberg et al. 2016, arXiv:1611.05397).

        r[i, j] = mean(|x' - x|),  over the pixels and channels of cell (i, j)

    Args:
        frames: [..., height, width, channels], x.
        next_frames: [..., height, width, channels], x'.
        cell: The side of a cell. It must divide the height and the width.

    Returns:
        r, [..., height / cell, width / cell].

    >>> frames = jnp.zeros((2, 4, 1))
    >>> pixel_change(frames, frames.at[0, 3].set(1.0), cell=2).tolist()
    [[0.0, 0.25]]
    """
    same_shape(frames=frames, next_frames=next_frames)
    change = jnp.abs(at_least_float32(next_frames) - at_least_float32(frames))
    *leading, height, width, channels = change.shape
    if height % cell or width % cell:
        raise ValueError(f"Cells of {cell} do not tile {height} x {width} pixels. Crop the frames.")
    cells = change.reshape(*leading, height // cell, cell, width // cell, cell * channels)
    return stop_gradient(cells.mean(-3).mean(-1))


def pixel_control_loss(
    q_values: ArrayLike,
    next_q_values: ArrayLike,
    actions: ArrayLike,
    rewards: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: ArrayLike,
    mask: ArrayLike | None = None,
    axis: int = 0,
) -> Array:
    """n-step Q-learning in every cell (Jaderberg et al. 2016, arXiv:1611.05397).

        L = mean((Q[t, a[t]] - R[t])^2) / 2,  over steps and cells
        R[t] = r[t] + ... + gamma^(k-1) r[t+k-1] + gamma^k (1 - terminated[t+k-1]) max Q'[t+k-1]

    k is the number of steps left in the episode or the rollout.

    Args:
        q_values: [T, ..., rows, columns, actions], Q.
        next_q_values: The same for the true next observation, Q', held constant.
        actions: [T, ...], a.
        rewards: [T, ..., rows, columns], r, from `pixel_change`.
        terminated: [T, ...], whether the episode terminated.
        truncated: [T, ...], whether the episode was truncated.
        gamma: The discount factor.
        mask: [T, ...], the valid steps.
        axis: The time axis of `actions`, if it is not the first.

    Returns:
        A scalar.

    >>> q, no = jnp.array([1.0, 4.0]).reshape(1, 1, 1, 2), jnp.array([False])
    >>> float(pixel_control_loss(q, q, jnp.array([0]), jnp.ones((1, 1, 1)), no, no, gamma=0.5))
    2.0
    """
    q_values = at_least_float32(q_values)
    same_shape(q_values=q_values, next_q_values=next_q_values)
    same_shape(cells_of_q_values=q_values[..., 0], rewards=rewards)
    same_shape(
        steps_of_q_values=q_values[..., 0, 0, 0],
        actions=actions,
        terminated=terminated,
        truncated=truncated,
        mask=mask,
    )
    ends = _spread(terminated, rewards), _spread(truncated, rewards)
    axis = time_axis(axis, actions=actions)
    returns = n_step_returns(
        rewards, at_least_float32(next_q_values).max(-1), *ends, gamma=gamma, axis=axis
    )
    taken = _spread(actions, q_values) == jnp.arange(q_values.shape[-1])
    return value_loss(jnp.where(taken, q_values, 0).sum(-1), returns, mask=_spread(mask, rewards))


def _cross_entropy(logits: Array, targets: Array, mask: ArrayLike | None) -> Array:
    log_probs = jax.nn.log_softmax(selected(logits, _spread(mask, logits)))
    return masked_mean(-jnp.where(targets > 0, targets * log_probs, 0).sum(-1), mask)


def _spread(x: ArrayLike | None, like: ArrayLike) -> Array:
    """Repeats `x` over the further axes of `like`. None is true everywhere."""
    x, shape = jnp.asarray(True if x is None else x), jnp.shape(like)
    return jnp.broadcast_to(jnp.expand_dims(x, range(x.ndim, len(shape))), shape)
