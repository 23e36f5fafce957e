import jax
import numpy as np
import pytest

from jaxrl import losses


def naive(rewards, done, completed, gamma, ratio):
    team, own, result = 0.0, 0.0, np.zeros_like(rewards)
    for t in reversed(range(len(rewards))):
        team = rewards[t] + gamma * ~done[t] * team
        own = rewards[t] + gamma * ~done[t] * ~completed[t] * own
        result[t] = ratio * team.mean(-1, keepdims=True) + (1 - ratio) * own
    return result


@pytest.mark.parametrize("ratio", [0.0, 0.3, 1.0])
def test_mixed_returns_match_a_float64_loop(ratio):
    random = np.random.default_rng(0)
    rewards, completed = random.normal(size=(7, 4, 3)), random.random((7, 4, 3)) < 0.3
    done = np.broadcast_to(random.random((7, 4, 1)) < 0.2, rewards.shape)
    result = losses.mixed_returns(rewards, done, gamma=0.9, mean_ratio=ratio, completed=completed)
    np.testing.assert_allclose(result, naive(rewards, done, completed, 0.9, ratio), atol=1e-5)


def test_mixed_returns_carry_no_gradient():
    def total(rewards, ratio):
        return losses.mixed_returns(rewards, np.eye(2), gamma=1.0, mean_ratio=ratio).sum()

    assert not any(g.any() for g in jax.grad(total, (0, 1))(np.eye(2), 0.5))


def test_mixed_returns_refuse_wrong_shapes():
    with pytest.raises(ValueError, match=r"\(3, 3\) but done has shape \(3,\)"):
        losses.mixed_returns(np.ones((3, 3)), np.zeros(3), gamma=1.0, mean_ratio=0.0)
    with pytest.raises(ValueError, match="agents last"):
        losses.mixed_returns(np.ones(3), np.zeros(3), gamma=1.0, mean_ratio=0.0)
