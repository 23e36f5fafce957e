import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import losses

T, B, D = 9, 4, 3
rng = np.random.default_rng(0)
STATES, NEXT_STATES, GOALS = rng.normal(size=(3, T, B, D))
TERMINATED, TRUNCATED = rng.random((2, T, B)) < 0.15
DONE = TERMINATED | TRUNCATED
ADVANTAGES, MASK = rng.normal(size=(T, B)), rng.random((T, B)) < 0.7

goal_rewards = jax.jit(losses.goal_rewards, static_argnames="horizon")
state_changes = jax.jit(losses.state_changes, static_argnames="horizon")
loss_and_gradients = jax.jit(jax.value_and_grad(losses.transition_policy_loss, (0, 1, 2)))


def cos(a, b):
    return a @ b / (np.linalg.norm(a) * np.linalg.norm(b))


@pytest.mark.parametrize("horizon", [1, 3, T + 2])
def test_goal_rewards_match_a_naive_loop(horizon):
    expected = np.zeros((T, B))
    for t, b in np.argwhere(~TERMINATED):
        for earlier in range(t, max(t - horizon, -1), -1):
            if DONE[earlier:t, b].any():
                break
            change = NEXT_STATES[t, b] - STATES[earlier, b]
            expected[t, b] += cos(change, GOALS[earlier, b]) / horizon
    rewards = goal_rewards(STATES, NEXT_STATES, GOALS, TERMINATED, TRUNCATED, horizon=horizon)
    np.testing.assert_allclose(rewards, expected, atol=1e-6)


def test_moving_along_the_goal_earns_all_c_terms_from_the_action_that_moved():
    states = np.arange(T + 1)[:, None] * np.array([3.0, -4.0])
    goals, never = np.tile([0.6, -0.8], (T, 1)), np.zeros(T, bool)
    rewards = goal_rewards(states[:-1], states[1:], goals, never, never, horizon=4)
    np.testing.assert_allclose(rewards, np.minimum(np.arange(1, T + 1), 4) / 4, atol=1e-6)


@pytest.mark.parametrize("horizon", [1, 3, T + 2])
def test_state_changes_match_a_naive_loop(horizon):
    expected = np.zeros((T, B, D))
    for t, b in np.ndindex(T, B):
        end = t
        while end < min(t + horizon, T) - 1 and not DONE[end, b]:
            end += 1
        expected[t, b] = NEXT_STATES[end, b] - STATES[t, b]
    changes = state_changes(STATES, NEXT_STATES, DONE, horizon=horizon)
    np.testing.assert_allclose(changes, expected, atol=1e-6)


def test_rewards_and_changes_carry_no_gradient():
    def total(states, next_states, goals):
        rewards = goal_rewards(states, next_states, goals, TERMINATED, TRUNCATED, horizon=3)
        return rewards.sum() + state_changes(states, next_states, DONE, horizon=3).sum()

    assert not np.any(jax.jit(jax.grad(total, (0, 1, 2)))(STATES, NEXT_STATES, GOALS))


def test_the_transition_loss_matches_a_naive_loop_and_trains_only_the_goals():
    terms = [-ADVANTAGES[t, b] * cos(STATES[t, b], GOALS[t, b]) for t, b in np.argwhere(MASK)]
    poisoned = [np.where(MASK[..., None], x, np.nan) for x in (GOALS, STATES)]
    loss, (goals, changes, advantages) = loss_and_gradients(*poisoned, ADVANTAGES, mask=MASK)
    np.testing.assert_allclose(loss, np.mean(terms), atol=1e-6)
    assert np.isfinite(goals).all()
    np.testing.assert_array_equal(np.any(goals, -1), MASK)
    assert not np.any(changes) and not np.any(advantages)


def test_a_goal_that_points_away_from_the_movement_is_still_turned():
    _, (gradient, _, _) = loss_and_gradients(jnp.array([-0.6, 0.8]), jnp.array([2.0, 0.0]), 1.0)
    np.testing.assert_allclose(gradient, [-0.64, -0.48], atol=1e-6)


def test_zero_vectors_and_an_empty_mask_give_zero_and_finite_gradients():
    for goals, changes, mask in [
        (0 * GOALS, STATES, MASK),
        (GOALS, 0 * STATES, MASK),
        (GOALS, STATES, MASK & False),
    ]:
        loss, (gradient, _, _) = loss_and_gradients(goals, changes, ADVANTAGES, mask=mask)
        assert loss == 0 and np.isfinite(gradient).all()


@pytest.mark.parametrize(
    ("function", "arguments", "horizon", "message"),
    [
        (losses.goal_rewards, (STATES, STATES, GOALS[1:], DONE, DONE), 2, "states.*goals"),
        (losses.goal_rewards, (STATES, STATES, GOALS, DONE, DONE), 0, "horizon is 0"),
        (losses.state_changes, (STATES, STATES, DONE[:, :1]), 2, r"\(9, 4, 3\).*\(9, 1\)"),
        (losses.state_changes, (STATES[0, 0], STATES[0, 0], True), 2, "time cannot be"),
        (losses.transition_policy_loss, (GOALS, STATES, ADVANTAGES[0]), None, "goals.*advantages"),
    ],
)
def test_bad_arguments_are_named(function, arguments, horizon, message):
    if horizon is not None:
        function = functools.partial(function, horizon=horizon)
    with pytest.raises(ValueError, match=message):
        function(*arguments)
