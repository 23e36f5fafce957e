import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import losses

RANDOM = np.random.default_rng(0)
MASK = np.array([[True, False, True], [True, True, False]])


def log_softmax(x):
    return x - np.log(np.exp(x).sum())


def naive_distillation(logits, teacher):
    return -sum(np.exp(log_softmax(teacher)) * log_softmax(logits))


def naive_frame(logits, cells):
    return -np.mean([log_softmax(logits[cell])[cells[cell]] for cell in np.ndindex(cells.shape)])


def naive_events(logits, events):
    probabilities = 1 / (1 + np.exp(-logits))
    return -sum(np.log(p if y else 1 - p) for p, y in zip(probabilities, events, strict=True))


CASES = [
    (losses.distillation_loss, naive_distillation, (5,), RANDOM.normal(size=(2, 3, 5))),
    (losses.next_frame_loss, naive_frame, (4, 5, 7), RANDOM.integers(7, size=(2, 3, 4, 5))),
    (losses.event_loss, naive_events, (4,), RANDOM.random((2, 3, 4)) < 0.5),
]


@pytest.mark.parametrize(
    ("loss", "naive", "shape", "targets"), CASES, ids=["distillation", "frame", "events"]
)
class TestEachLoss:
    def test_it_equals_a_naive_loop_and_ignores_masked_rows(self, loss, naive, shape, targets):
        logits = 3 * np.random.default_rng(1).normal(size=(2, 3, *shape))
        rows = np.array([naive(logits[i], targets[i]) for i in np.ndindex(2, 3)]).reshape(2, 3)
        assert jax.jit(loss)(logits, targets) == pytest.approx(rows.mean(), rel=1e-5)

        logits[~MASK] = np.nan
        masked = jax.jit(jax.value_and_grad(loss))
        value, gradient = jax.device_get(masked(logits, targets, mask=MASK))
        assert value == pytest.approx(rows[MASK].mean(), rel=1e-5)
        assert np.isfinite(gradient).all()
        assert not gradient[~MASK].any()
        assert masked(logits, targets, mask=np.zeros_like(MASK))[0] == 0

    def test_nothing_is_broadcast(self, loss, naive, shape, targets):
        logits = np.zeros((2, 3, *shape))
        with pytest.raises(ValueError, match="must be equal"):
            jax.eval_shape(loss, logits, targets[:1])
        with pytest.raises(ValueError, match="mask has shape"):
            jax.eval_shape(loss, logits, targets, mask=MASK[:1])


def test_distillation_pulls_towards_the_teacher_and_leaves_it_alone():
    teacher = np.array([np.log(3), 0, -np.inf])
    student, held = jax.jit(jax.grad(losses.distillation_loss, (0, 1)))(np.zeros(3), teacher)
    np.testing.assert_allclose(student, 1 / 3 - np.array([0.75, 0.25, 0]), atol=1e-6)
    np.testing.assert_array_equal(held, 0)


def test_a_cell_of_no_class_has_no_gradient():
    gradient = jax.grad(losses.next_frame_loss)(jnp.zeros((1, 1, 1, 3)), -jnp.ones((1, 1, 1), int))
    assert not gradient.any()


def test_a_teacher_that_is_nan_shows_in_the_loss():
    assert np.isnan(losses.distillation_loss(jnp.zeros((1, 2)), jnp.full((1, 2), jnp.nan)))
