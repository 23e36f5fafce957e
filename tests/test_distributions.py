import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl.distributions import Categorical, Gaussian, MultiCategorical

KEY = jax.random.key(0)


@pytest.mark.parametrize("choices", [3, 12])
def test_categorical_samples_follow_the_masked_probabilities(choices):
    weights = np.arange(1.0, choices + 1)
    expected = np.where(weights == 2, 0, weights) / (weights.sum() - 2)
    policy = Categorical(jnp.tile(np.log(weights), (20_000, 1))).masked(weights != 2)
    samples = policy.sample(KEY)
    np.testing.assert_allclose(np.bincount(samples) / 20_000, expected, atol=0.01)
    assert not (samples == 1).any()
    np.testing.assert_allclose(np.exp(policy.log_prob(samples)), expected[samples], 1e-5)
    assert policy.entropy()[0] == pytest.approx(stats.entropy(expected))


def test_a_row_that_allows_nothing_stays_finite():
    def score(logits):
        policy = Categorical(logits).masked(jnp.zeros(3, bool))
        return policy.log_prob(jnp.array(1)) + policy.entropy()

    assert np.isfinite(np.append(*jax.value_and_grad(score)(jnp.ones(3)))).all()


def test_several_choices_have_a_joint_probability():
    policy = MultiCategorical.split(jnp.log(jnp.array([0.25, 0.75, 0.5, 0.3, 0.2])), (2, 3))
    assert np.exp(policy.log_prob(jnp.array([1, 2]))) == pytest.approx(0.15)
    assert policy.mode().tolist() == [1, 0]
    assert policy.perturbed(jnp.array([9.0, 0, 0, 9, 0])).tolist() == [0, 1]
    samples = jax.vmap(policy.sample)(jax.random.split(KEY, 4000))
    np.testing.assert_allclose(samples.mean(0), [0.75, 0.7], atol=0.04)


def test_a_gaussian_sums_over_dimensions_and_clips_only_the_action():
    mean, std, sample = np.array([[0.5, -1.0], [2.0, 0.3], [3.0, -0.5]])
    policy, reference = Gaussian(mean, np.log(std), -1, 1), stats.norm(mean, std)
    assert policy.log_prob(sample) == pytest.approx(reference.logpdf(sample).sum())
    assert policy.entropy() == pytest.approx(reference.entropy().sum())
    assert policy.action(sample).tolist() == [1, -0.5]


def test_a_saturated_tanh_is_not_inverted():
    def log_prob(mean):
        return Gaussian(mean, jnp.zeros(1), -1, 1, squash=True).log_prob(jnp.full(1, 10.0))

    value, gradient = jax.value_and_grad(log_prob)(jnp.full(1, 10.0))
    assert value == pytest.approx(17.6948, abs=1e-3)
    assert gradient == 0


def test_a_squashed_action_has_the_bounds_and_shape_of_its_space():
    policy = Gaussian(jnp.zeros(2), jnp.zeros(2), np.zeros((1, 2)), np.full((1, 2), 4), True)
    assert policy.action(jnp.array([0.0, 50.0])).tolist() == [[2, 4]]


@pytest.mark.parametrize("choices", [3, 11])
def test_closed_form_derivatives_equal_automatic_ones(choices):
    logits = jax.random.normal(jax.random.key(1), (2, choices))

    def ours(logits):
        policy = Categorical(logits)
        return (policy.log_prob(jnp.array([2, 0])) * policy.entropy()).sum()

    def plain(logits):
        logs = jax.nn.log_softmax(logits)
        return (logs[(0, 1), (2, 0)] * -(jnp.exp(logs) * logs).sum(-1)).sum()

    for derivative in (jax.grad, jax.hessian):
        found, expected = (jax.jit(derivative(f))(logits) for f in (ours, plain))
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [bool, "uint8", "int32"])
def test_a_sample_may_have_any_integer_type(dtype):
    policy = Categorical(jnp.log(jnp.array([0.25, 0.75])))
    np.testing.assert_allclose(np.exp(policy.log_prob(np.array([1, 0], dtype))), [0.75, 0.25], 1e-6)
