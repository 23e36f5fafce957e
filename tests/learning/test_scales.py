import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.learning.statistics import Scales, Spread, is_image
from jaxrl.spaces import Box

RANDOM = np.random.default_rng(0)


@jax.jit
def taken_in(batches, masks=None):
    masks = jnp.ones(batches.shape[:2], bool) if masks is None else masks
    start = Spread.create(batches.shape[2:])
    return jax.lax.scan(lambda s, x: (s.update(*x, None), None), start, (batches, masks))[0]


def test_the_unit_of_bell_shaped_data_is_a_quarter_over_its_deviation():
    deviation, mean = np.array([1e-6, 1, 1e6]), np.array([1e-5, -300, 0])
    spread = taken_in(mean + deviation * RANDOM.normal(size=(20, 500, 3)))
    np.testing.assert_allclose(spread.unit, np.sqrt(np.pi / 2) * deviation, rtol=0.03)
    np.testing.assert_allclose((spread.mean - mean) / deviation, 0, atol=0.05)


@pytest.mark.parametrize("ones", [1, 30, 500])
def test_a_flag_moves_its_input_by_two_however_rare_it_is(ones):
    spread = taken_in(np.float32(np.arange(1000) < ones).reshape(1, 1000))
    assert spread.standardize(1.0, 10) - spread.standardize(0.0, 10) == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize("outlier", [1e5, 3e38])
def test_one_outlier_does_not_silence_a_feature(outlier):
    rows = np.random.default_rng(1).normal(size=(100, 1000)).astype(np.float32)
    rows[5, 0] = outlier
    assert taken_in(rows).unit == pytest.approx(1.25, rel=0.2)


def test_the_unit_follows_a_feature_that_really_grows():
    rows = np.random.default_rng(1).normal(size=(100, 100)).astype(np.float32)
    rows[1:] *= 1e6
    assert taken_in(rows).unit == pytest.approx(1.25e6, rel=0.1)


def test_a_constant_feature_is_zero_and_its_first_change_counts_as_a_flag():
    value = np.float32(1234.567)
    spread = taken_in(np.full((3, 7), value))
    found = spread.standardize(np.float32([value, value + 0.01, value - 1e9]), 10)
    np.testing.assert_array_equal(found, [0, 2, -2])


def test_rows_that_are_masked_out_leave_no_trace():
    rows, masks = RANDOM.normal(size=(2, 3, 8)), np.arange(8) < np.array([[0], [5], [5]])
    spread = taken_in(np.where(masks, rows[0], np.nan), masks)
    np.testing.assert_allclose(spread, taken_in(rows[0][1:, :5]), rtol=1e-5)


def test_sparse_rewards_keep_their_size_and_none_at_all_divide_by_one():
    empty, mask = Scales(None, Spread.create()), jnp.ones(1000, bool)
    assert empty.update(None, jnp.zeros(1000), mask, None).reward_unit == 1
    rare = empty.update(None, jnp.zeros(1000).at[3].set(-50), mask, None)
    assert rare.reward_unit == pytest.approx(50)


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((84, 84, 4), "uint8", True),
        ((64, 64), "uint8", True),
        ((84, 84, 3), "float32", False),
        ((4, 5, 26), "uint8", False),
        ((128,), "uint8", False),
    ],
)
def test_only_pictures_are_images(shape, dtype, expected):
    assert is_image(Box(shape, dtype)) == expected
