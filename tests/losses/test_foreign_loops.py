"""What other people's loops need: any time axis, weights, chances, two clips and KL estimates."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxrl import losses

T, B, A = 4, 3, 2
RNG = np.random.default_rng(0)
X, Y, Z = RNG.normal(size=(3, T, B, A)).astype("f")
CELLS = RNG.normal(size=(T, B, 1, 1, A)).astype("f")
ENDS = RNG.random((2, T, B)) < 0.3
x, y, z = X[..., 0], Y[..., 0], Z[..., 0]


def team(flag):
    return jnp.stack([flag] * A, -1)


# Each takes a way to lay out [T, B, ...] arrays, two flags, and perhaps `axis`.
OVER_TIME = {
    "gae": lambda f, a, b, **k: jnp.stack(
        losses.gae(*map(f, (x, y, z, a, b)), gamma=0.9, lam=0.7, **k), -1
    ),
    "vtrace": lambda f, a, b, **k: jnp.stack(
        losses.vtrace(*map(f, (x, y, z, -x, a, b)), gamma=0.9, lam=0.7, **k), -1
    ),
    "lambda": lambda f, a, b, **k: losses.lambda_returns(
        *map(f, (x, z, a, b)), gamma=0.9, lam=0.7, **k
    ),
    "whole": lambda f, a, b, **k: losses.n_step_returns(*map(f, (x, z, a, b)), gamma=0.9, **k),
    "n": lambda f, a, b, **k: losses.n_step_returns(*map(f, (x, z, a, b)), gamma=0.9, n=3, **k),
    "discounted": lambda f, a, b, **k: losses.discounted_returns(f(x), f(a), gamma=0.9, **k),
    "mixed": lambda f, a, b, axis=0: losses.mixed_returns(
        f(X), f(team(a)), gamma=0.9, mean_ratio=0.3, completed=f(team(b)), axis=axis and -2
    ),
    "goals": lambda f, a, b, **k: losses.goal_rewards(*map(f, (X, Y, Z, a, b)), horizon=3, **k),
    "changes": lambda f, a, b, **k: losses.state_changes(*map(f, (X, Y, a)), horizon=3, **k),
    "pixels": lambda f, a, b, **k: losses.pixel_control_loss(
        *map(f, (CELLS, -CELLS, 1 * (x > 0), CELLS[..., 0], a, b)), gamma=0.9, **k
    ),
    "controller": lambda f, a, b, **k: losses.controller_loss(
        *map(f, (x, y, z, y, x)), entropy_weight=0.1, value_weight=0.5, mask=f(a), **k
    ),
}


def swapped(array):
    return array.swapaxes(0, 1) if array.ndim else array


@pytest.mark.parametrize("name", OVER_TIME)
def test_time_may_be_any_axis(name):
    @jax.jit
    def results(a, b):
        others = [swapped(OVER_TIME[name](swapped, a, b, axis=axis)) for axis in (1, -1)]
        return OVER_TIME[name](jnp.asarray, a, b), others

    expected, others = results(*ENDS)
    np.testing.assert_allclose(others, [expected] * 2, atol=1e-6)


@pytest.mark.parametrize("name", [name for name in OVER_TIME if name != "pixels"])
def test_a_float_flag_gives_the_expectation_over_endings(name):
    chances = np.array([[0.5, 0.25, 0, 0.75], [0.25, 1, 0.5, 0]], "f")[..., None].repeat(B, -1)
    draws = np.array(list(itertools.product([False, True], repeat=2 * T))).reshape(-1, 2, T, 1)
    odds = np.where(draws, chances, 1 - chances)[..., 0].prod((1, 2))
    function = jax.jit(lambda flags: OVER_TIME[name](jnp.asarray, *flags))
    expected = np.tensordot(odds, jax.vmap(function)(draws.repeat(B, -1)), 1)
    np.testing.assert_allclose(function(chances), expected, atol=1e-5)


def test_nothing_crosses_a_float_ending_not_even_nan():
    rewards, next_values, ends = np.array([[1, 2, np.nan], [4, np.nan, 8], [0, 1, 0]])
    for n in (None, 2):
        returns = losses.n_step_returns(rewards, next_values, ends, 0 * ends, gamma=0.5, n=n)
        assert returns[:2].tolist() == [2, 2]


def test_each_sequence_may_have_its_own_discount():
    ones, never, gammas = np.ones((2, 2)), np.zeros((2, 2), bool), np.array([0.5, 1])
    returns = losses.discounted_returns(ones, never, gamma=gammas, axis=1)
    assert returns.tolist() == [[1.5, 1], [2, 1]]
    with pytest.raises(ValueError, match=r"no time axis.*\(2,\)"):
        losses.n_step_returns(ones, ones, never, never, gamma=gammas[:, None], n=1, axis=1)


def test_an_axis_that_cannot_be_time_is_refused():
    with pytest.raises(ValueError, match=r"\(4, 3\), so time cannot be its axis 2"):
        losses.discounted_returns(x, ENDS[0], gamma=0.9, axis=2)
    with pytest.raises(ValueError, match="agents last"):
        losses.mixed_returns(x, ENDS[0], gamma=0.9, mean_ratio=0.5, axis=-1)


def frames(v):
    return v[:, None, None]


# Each takes [rows, 3] numbers that get a gradient, others that are constant, and a [rows] mask.
MEANS = {
    "mean": lambda v, c, m: losses.masked_mean(v[:, 0], m),
    "gradient": lambda v, c, m: losses.policy_gradient_loss(v[:, 0], c[:, 0], mask=m),
    "ppo": lambda v, c, m: losses.ppo_clip_loss(v[:, 0], *c.T[:2], clip=(0.2, 3), mask=m),
    "value": lambda v, c, m: losses.value_loss(v[:, 0], c[:, 0], mask=m),
    "kl": lambda v, c, m: losses.masked_mean(losses.kl_estimate(v[:, 0], c[:, 0], mask=m), m),
    "standardize": lambda v, c, m: losses.masked_mean(losses.standardize(v[:, 0], mask=m) ** 3, m),
    "inverse": lambda v, c, m: losses.inverse_model_loss(v[:, 0], mask=m),
    "forward": lambda v, c, m: losses.forward_model_loss(v, c, mask=m),
    "transition": lambda v, c, m: losses.transition_policy_loss(v, c, c[:, 0], mask=m),
    "distillation": lambda v, c, m: losses.distillation_loss(v, c, mask=m),
    "cells": lambda v, c, m: losses.next_frame_loss(frames(v), frames(c).argmax(-1), mask=m),
    "events": lambda v, c, m: losses.event_loss(v, c > 0, mask=m),
    "frames": lambda v, c, m: losses.frame_prediction_loss(frames(v), frames(c), mask=m),
    "words": lambda v, c, m: losses.word_prediction_loss(v, 1 + (c > 0), mask=m),
    "rewards": lambda v, c, m: losses.reward_prediction_loss(v, c[:, 0], mask=m),
    "pixels": lambda v, c, m: losses.pixel_control_loss(
        *(frames(v), frames(c), c.argmax(-1), frames(c[:, 0]), *np.ones((2, len(v)), bool)),
        gamma=0.9,
        mask=m,
    ),
}


@pytest.mark.parametrize("name", MEANS)
def test_a_weight_counts_as_that_many_copies(name):
    """The weights sum to less than 1, and the row that has none holds NaN."""
    copies = np.array([2, 0, 1, 3])
    values, constants = (np.where(copies[:, None], each, np.nan) for each in (x, y))
    rows = np.repeat(np.arange(T), copies)

    @jax.jit
    def results(values, mask):
        weighed = jax.value_and_grad(MEANS[name])(values, constants, mask)
        return weighed, jax.value_and_grad(lambda v: MEANS[name](v[rows], y[rows], None))(values)

    for found, expected in zip(*results(values, copies / 8), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5, equal_nan=False)
    assert not any(part.any() for part in results(values, np.zeros(T))[0])


def test_a_bonus_is_scaled_by_its_weight():
    bonus = losses.curiosity_bonus(np.ones((3, 2)), np.zeros((3, 2)), eta=4, mask=[1, 0.5, 0])
    assert bonus.tolist() == [4, 2, 0]


def test_a_negative_weight_is_refused_or_else_gives_nan():
    additive = np.array([0, -1e9])
    with pytest.raises(ValueError, match="mask == 0"):
        losses.masked_mean(np.ones(2), additive)
    assert np.isnan(jax.jit(losses.masked_mean)(np.ones(2), additive))


@pytest.mark.parametrize("axis", [-1, (0, 2)])
@pytest.mark.parametrize("mask", [None, Y > -1, np.abs(Y)], ids=["none", "bool", "float"])
def test_statistics_over_some_axes(axis, mask):
    w = np.ones_like(X) if mask is None else mask

    def average(values):
        return (w * values).sum(axis, keepdims=True) / np.maximum(w.sum(axis, keepdims=True), 1e-9)

    mean, standard = jax.jit(
        lambda: (
            losses.masked_mean(X, mask, axis=axis),
            losses.standardize(X, mask=mask, axis=axis),
        )
    )()
    np.testing.assert_allclose(mean, average(X).squeeze(axis), atol=1e-6)
    centred = X - average(X.astype(float))
    expected = (w > 0) * centred / np.sqrt(average(centred**2) + 1e-16)
    np.testing.assert_allclose(standard, expected, atol=1e-4)


def test_a_weighted_mean_runs_over_devices():
    mean = jax.vmap(lambda v, m: losses.masked_mean(v, m, "devices"), axis_name="devices")
    np.testing.assert_allclose(mean(x, np.abs(y)), np.average(x, weights=np.abs(y)), 1e-5)


def test_a_mean_takes_no_other_shape_and_no_positional_axis():
    with pytest.raises(ValueError, match=r"\(4, 3\).*\(3,\)"):
        losses.masked_mean(x, np.ones(3))
    with pytest.raises(ValueError, match="axis=-1"):
        losses.masked_mean(x, ENDS[0], -1)


def test_a_ratio_is_clipped_at_its_own_distance_on_each_side():
    ratio = np.exp(x - y)
    expected = -np.minimum(ratio * z, ratio.clip(0.8, 1.6) * z).mean()
    for loss in (losses.ppo_clip_loss, jax.jit(losses.ppo_clip_loss)):
        assert loss(x, y, z, clip=(0.2, 0.6)) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("clip", "message"),
    [
        ((0.8, 1.28), r"Write \(0.2, 0.28\)"),
        ((-0.2, 0.2), "0 or more"),
        ((0.1, 0.2, 0.3), "a tuple"),
        (np.array([0.2, 0.28]), "a tuple"),
    ],
)
def test_a_clip_that_means_something_else_is_refused(clip, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda: losses.ppo_clip_loss(x, y, z, clip=clip))()


def test_kl_estimates_have_the_documented_means_and_gradients():
    logits, q = x[0], special.softmax(y[0])
    p = special.softmax(logits)

    def mean(logits, kind):
        return p @ losses.kl_estimate(jax.nn.log_softmax(logits), np.log(q), kind=kind)

    kl, logs = p @ np.log(p / q), np.log(p / q)
    expected = {"k1": (kl, 0), "k2": (p @ logs**2 / 2, p * (logs - kl)), "k3": (kl, p - q)}
    for kind, pair in expected.items():
        found = jax.jit(jax.value_and_grad(mean), static_argnums=1)(logits, kind)
        for a, b in zip(found, pair, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-6)


def test_a_small_kl_is_not_lost_to_rounding():
    assert losses.kl_estimate(0.0, -1e-4) == pytest.approx(5e-9, 1e-2)
    with pytest.raises(ValueError, match="Unknown kind 'mse'"):
        losses.kl_estimate(x, y, kind="mse")
