import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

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


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("words", [5, 50_000])
def test_narrow_logits_are_computed_in_float32(dtype, words):
    logits = (3 * np.random.default_rng(0).normal(size=(4, words))).astype(dtype)
    tokens, logs = np.array([0, words - 1, 3, -100]), special.log_softmax(logits.astype(float), -1)

    @jax.jit
    def figures(logits):
        policy = Categorical(logits)
        slopes = jax.grad(lambda x: Categorical(x).log_prob(tokens).sum())(logits)
        nothing = policy.masked(jnp.zeros(words, bool)).log_prob(tokens[:, None])
        return policy.log_prob(tokens), policy.entropy(), slopes, nothing

    log_probs, entropy, slopes, nothing = figures(logits)
    assert log_probs.dtype == entropy.dtype == jnp.float32
    np.testing.assert_allclose(log_probs, [*logs[range(3), tokens[:3]], 0], atol=2e-5)
    np.testing.assert_allclose(entropy, stats.entropy(np.exp(logs), axis=-1), atol=1e-4)
    expected = (tokens[:, None] == np.arange(words)) - np.exp(logs) * (tokens[:, None] >= 0)
    np.testing.assert_allclose(np.float32(slopes), expected, rtol=0.01, atol=1e-6)
    np.testing.assert_allclose(nothing[:3], np.full((3, 4), -np.log(words)), 1e-6)


def test_scoring_many_words_builds_no_row_for_each():
    score = jax.make_jaxpr(lambda x, words: Categorical(x).log_prob(words))
    assert "7,50000" not in str(score(np.zeros(50_000), np.arange(7)))


@pytest.mark.parametrize(("dtype", "wanted"), [(jnp.bfloat16, "f4"), ("f2", "f4"), ("f8", "f8")])
def test_every_distribution_widens_and_none_narrows(dtype, wanted):
    @jax.jit
    def figures(mean, log_std, noise):
        gaussian = Gaussian(mean, log_std, -1, 2, True)
        several, choices = MultiCategorical.split(mean, (2, 3)), np.array([1, 2])
        return (
            *(gaussian.perturbed(noise), gaussian.mode(), gaussian.action(noise)),
            *(gaussian.log_prob(noise), gaussian.entropy()),
            *(several.log_prob(choices), several.entropy()),
        )

    inputs = np.random.default_rng(0).normal(size=(3, 5)).astype(dtype)
    with jax.enable_x64():
        for found, exact in zip(figures(*inputs), figures(*inputs.astype("f8")), strict=True):
            assert found.dtype == wanted
            np.testing.assert_allclose(found, exact, 1e-5, 1e-6)


def test_a_mask_of_numbers_weighs_the_probabilities():
    policy = Categorical(jnp.zeros(3)).masked(jnp.array([1, 0.5, 0]))
    np.testing.assert_allclose(np.exp(policy.log_prob(jnp.arange(3))), [2 / 3, 1 / 3, 0], 1e-6)
