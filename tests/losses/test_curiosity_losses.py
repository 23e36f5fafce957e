import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import losses

RANDOM = np.random.default_rng(0)
PREDICTED, FEATURES = RANDOM.normal(size=(2, 3, 2, 5))
MASK = np.array([[1, 1], [0, 1], [1, 0]], bool)


def test_the_losses_match_a_naive_loop():
    errors, log_probs = np.zeros(MASK.shape), -np.abs(PREDICTED[..., 0])
    for t, b in np.argwhere(MASK):
        for predicted, feature in zip(PREDICTED[t, b], FEATURES[t, b], strict=True):
            errors[t, b] += (predicted - feature) ** 2 / 2
    bonus = losses.curiosity_bonus(PREDICTED, FEATURES, eta=0.3, mask=MASK)
    np.testing.assert_allclose(bonus, 0.3 * errors, rtol=1e-5)
    forward = losses.forward_model_loss(PREDICTED, FEATURES, mask=MASK)
    assert forward == pytest.approx(errors.sum() / 4, rel=1e-5)
    inverse = losses.inverse_model_loss(log_probs, mask=MASK)
    assert inverse == pytest.approx(-sum(log_probs[MASK]) / 4, rel=1e-5)


def test_only_the_loss_has_a_gradient_and_masked_rows_have_none():
    @jax.jit
    def gradients(*arrays):
        loss = jax.grad(lambda *x: losses.forward_model_loss(*x, mask=MASK), (0, 1))
        bonus = jax.grad(lambda *x: losses.curiosity_bonus(*x, eta=1.0, mask=MASK).sum(), (0, 1))
        return loss(*arrays), bonus(*arrays)

    loss, bonus = gradients(np.where(MASK[..., None], PREDICTED, np.nan), FEATURES)
    expected = (PREDICTED - FEATURES) * MASK[..., None] / 4
    np.testing.assert_allclose(loss, [expected, -expected], atol=1e-6)
    assert not np.any(bonus)


def test_shapes_are_never_broadcast():
    with pytest.raises(ValueError, match=r"predicted.*next_features"):
        losses.forward_model_loss(jnp.ones((3, 2)), jnp.ones((3, 1)))
    with pytest.raises(ValueError, match="mask"):
        losses.curiosity_bonus(jnp.ones((3, 2)), jnp.ones((3, 2)), eta=1.0, mask=jnp.ones((3, 2)))
    with pytest.raises(ValueError, match=r"log_probs.*mask"):
        losses.inverse_model_loss(jnp.ones(3), mask=jnp.ones((3, 1)))
