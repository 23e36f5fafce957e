import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import losses

RNG = np.random.default_rng(0)
NEW, OLD, OTHER = RNG.normal(size=(3, 6, 5)) / 2
MASK = RNG.random((6, 5)) < 0.7

MASKED = {
    "policy_gradient": lambda x, mask: losses.policy_gradient_loss(x, OTHER, mask=mask),
    "ppo": lambda x, mask: losses.ppo_clip_loss(x, OLD, OTHER, clip=0.2, mask=mask),
    "value": lambda x, mask: losses.value_loss(x, OTHER, mask=mask),
    "clipped": lambda x, mask: losses.value_loss(x, OTHER, old_values=OLD, clip=0.2, mask=mask),
    "standardize": lambda x, mask: (losses.standardize(x, mask=mask) * OTHER).sum(),
}


def test_losses_match_float64():
    new, old, other = NEW[MASK], OLD[MASK], OTHER[MASK]
    ratio, near = np.exp(new - old), old + np.clip(new - old, -0.2, 0.2)
    expected = {
        "policy_gradient": -np.mean(new * other),
        "ppo": -np.mean(np.minimum(ratio * other, np.clip(ratio, 0.8, 1.2) * other)),
        "value": np.mean((new - other) ** 2) / 2,
        "clipped": np.mean(np.maximum((new - other) ** 2, (near - other) ** 2)) / 2,
        "standardize": np.sum((new - new.mean()) / new.std() * other),
    }
    assert {name: float(f(NEW, MASK)) for name, f in MASKED.items()} == pytest.approx(
        expected, 1e-5
    )


def test_losses_and_gradients_match_rlax():
    import rlax

    new, old, other = (jnp.asarray(x.ravel()) for x in (NEW, OLD, OTHER))
    logits, actions = jnp.asarray(NEW), jnp.arange(6) % 5
    chosen = lambda x: jax.nn.log_softmax(x)[jnp.arange(6), actions]  # noqa: E731
    pairs = [
        (
            lambda x: losses.ppo_clip_loss(x, old, other, clip=0.2),
            lambda x: rlax.clipped_surrogate_pg_loss(jnp.exp(x - old), other, 0.2),
            new,
        ),
        (lambda x: losses.value_loss(x, other), lambda x: rlax.l2_loss(x, other).mean(), new),
        (
            lambda x: losses.policy_gradient_loss(chosen(x), other[:6]),
            lambda x: rlax.policy_gradient_loss(x, actions, other[:6], jnp.ones(6)),
            logits,
        ),
        (
            lambda x: -losses.categorical_entropy(x).mean(),
            lambda x: rlax.entropy_loss(x, jnp.ones(6)),
            logits,
        ),
    ]
    for ours, theirs, x in pairs:
        results = (jax.jit(jax.value_and_grad(f))(x) for f in (ours, theirs))
        for a, b in zip(*results, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-6)


@pytest.mark.parametrize("name", MASKED)
def test_masked_entries_reach_neither_value_nor_gradient(name):
    both = jax.jit(jax.value_and_grad(MASKED[name]))
    for a, b in zip(both(NEW, MASK), both(np.where(MASK, NEW, np.nan), MASK), strict=True):
        np.testing.assert_array_equal(a, b)
    value, gradient = both(NEW, np.zeros_like(MASK))
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize("name", MASKED)
def test_a_column_never_broadcasts(name):
    with pytest.raises(ValueError, match=r"\(6, 1\).*\(6, 5\)"):
        MASKED[name](NEW[:, :1], MASK)


@pytest.mark.parametrize("clip", [0.0, 0.2])
def test_at_ratio_one_ppo_has_the_policy_gradient(clip):
    ppo = jax.grad(lambda x: losses.ppo_clip_loss(x, NEW, OTHER, clip=clip))(NEW)
    np.testing.assert_allclose(ppo, jax.grad(losses.policy_gradient_loss)(NEW, OTHER), 1e-6)


def test_a_clipped_ratio_may_overflow():
    loss = lambda x: losses.ppo_clip_loss(x, jnp.array([-200.0]), jnp.ones(1), clip=0.25)  # noqa: E731
    assert jax.value_and_grad(loss)(jnp.zeros(1)) == (-1.25, 0)


@pytest.mark.parametrize("impossible", [1, 20])
def test_entropy_allows_impossible_actions(impossible):
    logits = jnp.array([0.0, 0.0] + [-jnp.inf] * impossible)
    entropy, gradient = jax.value_and_grad(losses.categorical_entropy)(logits)
    assert entropy == pytest.approx(np.log(2))
    np.testing.assert_allclose(gradient, 0, atol=1e-7)


@pytest.mark.parametrize("value", [0.0, 0.1, 12345.678])
def test_a_constant_batch_standardizes_to_zero(value):
    assert not losses.standardize(jnp.full(1001, value)).any()


def test_value_clipping_needs_old_values():
    with pytest.raises(ValueError, match="old_values"):
        losses.value_loss(NEW, OTHER, clip=0.2)


def test_importing_losses_loads_no_heavy_library():
    heavy = "{'flax', 'optax', 'gymnax', 'matplotlib'}"
    code = f"import sys, jaxrl.losses; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
