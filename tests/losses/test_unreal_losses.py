import jax
import numpy as np
import pytest

from jaxrl import losses

T, B = 4, 3
MASK = np.array([[1, 1, 1], [1, 0, 1], [0, 1, 1], [1, 1, 0]], bool)
VALID = list(zip(*np.nonzero(MASK), strict=True))


def normal(seed, *shape):
    """[T, B, *shape], NaN on the masked rows."""
    x = np.random.default_rng(seed).normal(size=(T, B, *shape))
    x[~MASK] = np.nan
    return x


def log_softmax(x):
    return x - np.log(np.exp(x).sum())


def check(loss, arguments, expected, constant=(), **options):
    """The value, the gradients' finiteness and reach, an empty mask, and a wrong mask."""
    run = jax.jit(
        jax.value_and_grad(
            lambda mask, *each: loss(*each, mask=mask, **options), [1, *(i + 1 for i in constant)]
        )
    )
    value, (gradient, *others) = jax.device_get(run(MASK, *arguments))
    np.testing.assert_allclose(value, expected, rtol=1e-5)
    assert np.isfinite(gradient).all() and gradient[MASK].any() and not gradient[~MASK].any()
    assert not any(other.any() for other in others)
    assert run(np.zeros_like(MASK), *arguments)[0] == 0
    with pytest.raises(ValueError, match=r"mask has shape \(4, 1\)"):
        run(MASK[:, :1], *arguments)


def test_frame_prediction_is_a_mean_over_pixels():
    predictions, frames = normal(0, 2, 5, 3), normal(1, 2, 5, 3)
    expected = np.mean([np.mean((predictions[i] - frames[i]) ** 2) for i in VALID])
    check(losses.frame_prediction_loss, (predictions, frames), expected, constant=[1])


def test_word_prediction_averages_over_the_words_that_are_not_padding():
    logits, words = normal(0, 5), np.random.default_rng(1).integers(0, 5, (T, B, 2))
    words[0] = [[0, 0], [3, 0], [2, 2]]
    rows = [[-log_softmax(logits[i])[word] for word in words[i] if word] for i in VALID]
    expected = np.mean([np.mean(row or 0) for row in rows])
    check(losses.word_prediction_loss, (logits, words), expected)


def test_reward_prediction_classifies_the_sign():
    logits, rewards = normal(0, 3), np.resize([0, 2.5, -0.2, 0, 1e-3], (T, B))
    classes = {0: 0, 1: 1, -1: 2}
    expected = np.mean([-log_softmax(logits[i])[classes[np.sign(rewards[i])]] for i in VALID])
    check(losses.reward_prediction_loss, (logits, rewards), expected)
    with pytest.raises(ValueError, match="must be equal"):
        jax.eval_shape(losses.reward_prediction_loss, logits[0], rewards[0, :, None])


def test_pixel_change_is_the_mean_over_each_cell():
    before, after = np.random.default_rng(0).integers(0, 256, (2, 5, 4, 6, 3), np.uint8)
    change = jax.jit(losses.pixel_change, static_argnames="cell")
    result = np.asarray(change(before, after, cell=2))
    for n, i, j in np.ndindex(5, 2, 3):
        cell = np.s_[n, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2]
        assert result[n, i, j] == pytest.approx(np.abs(1.0 * after[cell] - before[cell]).mean())
    with pytest.raises(ValueError, match="do not tile 4 x 6"):
        change(before, after, cell=4)


def test_pixel_control_is_n_step_q_learning_in_each_cell():
    q, next_q, rewards = normal(0, 2, 5, 6), normal(1, 2, 5, 6), normal(2, 2, 5)
    actions = np.random.default_rng(3).integers(0, 6, (T, B))
    ends = ~np.roll(MASK, -1, 0)
    terminated, truncated = ends & [True, False, True], ends & [False, True, True]
    errors = []
    for t, b in VALID:
        end = next(k for k in range(t, T) if ends[k, b] or k == T - 1)
        target = 0 if terminated[end, b] else next_q[end, b].max(-1)
        for k in range(end, t - 1, -1):
            target = rewards[k, b] + 0.9 * target
        errors.append((q[t, b, :, :, actions[t, b]] - target) ** 2 / 2)
    arguments = q, next_q, actions, rewards, terminated, truncated
    check(losses.pixel_control_loss, arguments, np.mean(errors), constant=[1, 3], gamma=0.9)
