import functools

import jax
import numpy as np
import pytest

from jaxrl import losses

ARRAYS = np.random.default_rng(0).normal(size=(5, 3, 2))
MASK = np.array([[1, 1], [0, 1], [0, 1]], bool)
loss = functools.partial(losses.controller_loss, entropy_weight=0.1, value_weight=0.25, mask=MASK)


def test_it_sums_over_steps_and_averages_over_episodes():
    total = 0.0
    for t, b in np.argwhere(MASK):
        log_prob, entropy, value, advantage, target = ARRAYS[:, t, b]
        total += -advantage * log_prob - 0.1 * entropy + 0.25 * (target - value) ** 2
    assert loss(*ARRAYS) == pytest.approx(total / 2, rel=1e-5)


def test_targets_and_padding_get_no_gradient():
    grads = jax.jit(jax.grad(lambda arrays: loss(*arrays)))(np.where(MASK, ARRAYS, np.nan))
    _, _, values, advantages, returns = ARRAYS
    expected = np.zeros_like(ARRAYS)
    expected[0], expected[1], expected[2] = -advantages, -0.1, 0.5 * (values - returns)
    np.testing.assert_allclose(grads, expected * MASK / 2, atol=1e-6)


def test_shapes_are_never_broadcast():
    with pytest.raises(ValueError, match=r"log_probs.*returns"):
        loss(*ARRAYS[:4], ARRAYS[4, :, :1])
