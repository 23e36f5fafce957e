import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax

from jaxrl import losses

RNG = np.random.default_rng(0)
REWARDS, LOG_RATIOS = RNG.normal(size=(2, 9)).astype("f")
VALUES, Q_VALUES = RNG.normal(size=10).astype("f"), RNG.normal(size=(9, 3)).astype("f")
ENDS, NEVER = np.arange(9) % 4 == 3, np.zeros(9, bool)


@pytest.mark.parametrize(("lam", "rho_max"), [(1.0, 1.0), (0.7, 1.5)])
def test_vtrace_equals_rlax(lam, rho_max):
    rows = REWARDS, VALUES[:-1], VALUES[1:], LOG_RATIOS, ENDS, NEVER
    advantages, targets = losses.vtrace(*rows, gamma=0.9, lam=lam, rho_max=rho_max)
    theirs = rlax.vtrace_td_error_and_advantage(
        VALUES[:-1], VALUES[1:], REWARDS, 0.9 * ~ENDS, np.exp(LOG_RATIOS), lam, rho_max, rho_max
    )
    np.testing.assert_allclose(advantages, theirs.pg_advantage, atol=1e-5)
    np.testing.assert_allclose(targets, theirs.errors + VALUES[:-1], atol=1e-5)


def test_vtrace_with_no_lag_is_gae_also_at_time_limits():
    rows, rates = (REWARDS, VALUES[:-1], Q_VALUES[:, 0]), {"gamma": 0.9, "lam": 0.7}
    flags = np.arange(9) == 5, ENDS
    found = losses.vtrace(*rows, 0 * LOG_RATIOS, *flags, **rates)
    np.testing.assert_allclose(found, losses.gae(*rows, *flags, **rates), atol=1e-5)


def test_vtrace_limits_the_trace_apart_and_passes_no_gradient():
    def result(log_ratios):
        rows = np.ones(2), np.zeros(2), np.zeros(2), log_ratios, NEVER[:2], NEVER[:2]
        return jnp.stack(losses.vtrace(*rows, gamma=1, rho_max=3, c_max=0.5))

    log_ratios = jnp.log(jnp.array([2.0, 4.0]))
    np.testing.assert_allclose(result(log_ratios), [[2 * (1 + 3), 3], [2 + 0.5 * 3, 3]], 1e-6)
    assert not jax.jacobian(result)(log_ratios).any()


def test_lambda_returns_equal_rlax_q_lambda():
    found = losses.lambda_returns(REWARDS, Q_VALUES.max(-1), ENDS, NEVER, gamma=0.9, lam=0.65)
    zeros = np.zeros((9, 3), "f"), np.zeros(9, int)
    theirs = rlax.q_lambda(*zeros, REWARDS, 0.9 * ~ENDS, Q_VALUES, 0.65)
    np.testing.assert_allclose(found, theirs, atol=1e-5)


def test_a_time_limit_is_bootstrapped_and_nothing_crosses_it():
    rewards, next_values, cut = [1.0, np.nan], [4.0, np.nan], [True, False]
    assert losses.lambda_returns(rewards, next_values, NEVER[:2], cut, gamma=0.5, lam=0.5)[0] == 3
    rows = rewards, [0.0, np.nan], next_values, [0.0, np.nan], NEVER[:2], cut
    assert [x[0] for x in losses.vtrace(*rows, gamma=0.5)] == [3, 3]


def test_each_soft_loss_trains_only_its_own_part():
    def gradients(loss):
        return np.hstack(jax.grad(loss, (0, 1, 2))(jnp.log(2.0), jnp.full(1, 3.0), jnp.ones(1)))

    def of_actor(log_alpha, log_probs, q):
        return losses.soft_policy_loss(log_probs, q, temperature=jnp.exp(log_alpha))

    def of_temperature(log_alpha, log_probs, q):
        return losses.temperature_loss(log_alpha, log_probs, target_entropy=-1)

    def of_target(log_alpha, log_probs, q):
        return losses.soft_q_targets(q, q, log_probs, NEVER[:1], gamma=1, temperature=log_alpha)[0]

    np.testing.assert_allclose(gradients(of_actor), [0, 2, -1])
    np.testing.assert_allclose(gradients(of_temperature), [-4, 0, 0])
    assert not gradients(of_target).any()
