import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl import losses

T, B = 7, 3
seeded = settings(max_examples=15, deadline=None, derandomize=True, database=None)
cases = given(st.integers(0, 1000), st.floats(0, 1), st.floats(0, 1))

REWARDS, VALUES, NEXT = np.array([[1.0, 2, 3], [2, 4, 6], [4, 10, 8]])
MIDDLE, NEVER = np.array([False, True, False]), np.zeros(3, bool)


def window(seed):
    rng = np.random.default_rng(seed)
    return (*rng.normal(size=(3, T, B)), *(rng.random((2, T, B)) < 0.25))


def naive_return(t, b, n, rewards, next_values, terminated, truncated, gamma):
    total = 0.0
    for k in range(t, T):
        total += gamma ** (k - t) * rewards[k, b]
        if terminated[k, b]:
            return total
        if truncated[k, b] or k == T - 1 or k - t + 1 == n:
            return total + gamma ** (k - t + 1) * next_values[k, b]


@seeded
@cases
def test_gae_matches_a_float64_loop(seed, gamma, lam):
    rewards, values, next_values, terminated, truncated = window(seed)
    expected, later = np.zeros((T, B)), np.zeros(B)
    for t in reversed(range(T)):
        delta = rewards[t] + gamma * ~terminated[t] * next_values[t] - values[t]
        later = expected[t] = delta + gamma * lam * ~(terminated[t] | truncated[t]) * later
    advantages, targets = jax.jit(losses.gae)(*window(seed), gamma=gamma, lam=lam)
    np.testing.assert_allclose(advantages, expected, atol=1e-5)
    np.testing.assert_allclose(targets, expected + values, atol=1e-5)


@pytest.mark.parametrize("n", [None, 1, 3, T, 100])
def test_n_step_returns_match_a_float64_loop(n):
    for seed in range(3):
        rewards, _, *rest = window(seed)
        expected = [
            [naive_return(t, b, n, rewards, *rest, 0.9) for b in range(B)] for t in range(T)
        ]
        found = losses.n_step_returns(rewards, *rest, gamma=0.9, n=n)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@seeded
@cases
def test_discounted_returns_match_a_float64_loop(seed, gamma, _):
    rewards, _, _, done, _ = window(seed)
    rest = np.zeros((T, B)), done, done, gamma
    expected = [[naive_return(t, b, None, rewards, *rest) for b in range(B)] for t in range(T)]
    found = jax.jit(losses.discounted_returns)(rewards, done, gamma=gamma)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_returns_match_rlax():
    import rlax

    rewards, values, _, terminated, _ = (jnp.asarray(x[:, 0]) for x in window(1))
    values, never = jnp.append(values, 0.7), jnp.zeros(T, bool)
    discounts = 0.9 * ~terminated
    np.testing.assert_allclose(
        losses.gae(rewards, values[:-1], values[1:], terminated, never, gamma=0.9, lam=0.8)[0],
        rlax.truncated_generalized_advantage_estimation(rewards, discounts, 0.8, values),
        atol=1e-5,
    )
    np.testing.assert_allclose(
        losses.n_step_returns(rewards, values[1:], terminated, never, gamma=0.9, n=3),
        rlax.n_step_bootstrapped_returns(rewards, discounts, values[1:], 3),
        atol=1e-5,
    )
    np.testing.assert_allclose(
        losses.discounted_returns(rewards, terminated, gamma=0.9),
        rlax.discounted_returns(rewards, discounts, 0.0),
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [(NEVER, MIDDLE, [1.75, 3, 1]), (MIDDLE, NEVER, [0.5, -2, 1]), (MIDDLE, MIDDLE, [0.5, -2, 1])],
)
def test_a_time_limit_bootstraps_and_an_ending_does_not(terminated, truncated, expected):
    advantages, _ = losses.gae(REWARDS, VALUES, NEXT, terminated, truncated, gamma=0.5, lam=0.5)
    assert advantages.tolist() == expected


def test_nothing_crosses_an_ending_not_even_nan():
    rewards, next_values = np.array([1, 2, np.nan]), np.array([4, np.nan, 8])
    advantages, _ = losses.gae(rewards, VALUES, next_values, MIDDLE, NEVER, gamma=0.5, lam=0.5)
    assert advantages[:2].tolist() == [0.5, -2]


def test_no_gradient_flows_into_targets():
    def loss(values):
        flags = jnp.zeros(1, bool), jnp.zeros(1, bool)
        _, targets = losses.gae(jnp.ones(1), values[:1], values[1:], *flags, gamma=0.5, lam=1.0)
        returns = losses.n_step_returns(jnp.ones(1), values[1:], *flags, gamma=0.5)
        return losses.value_loss(values[:1], targets) + targets.sum() + returns.sum()

    assert jax.grad(loss)(jnp.zeros(2)).tolist() == [-1, 0]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int32])
def test_narrow_inputs_accumulate_in_float32(dtype):
    returns = losses.discounted_returns(jnp.ones(1000, dtype), jnp.zeros(1000), gamma=1)
    assert (returns.dtype, returns[0]) == (jnp.float32, 1000)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"rewards has shape \(3,\) but done has shape \(3, 1\)"):
        losses.discounted_returns(REWARDS, MIDDLE[:, None], gamma=0.5)
    with pytest.raises(ValueError, match="n is 0"):
        losses.n_step_returns(REWARDS, NEXT, NEVER, NEVER, gamma=0.5, n=0)
