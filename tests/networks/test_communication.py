import math

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import spaces
from jaxrl.agents.ic3net.networks import STATE_ARRAYS, Encoder, TeamCell
from jaxrl.networks.communication import Communication

KEY = jax.random.key(0)
HIDDEN, ENCODED, CELL = np.random.default_rng(0).normal(size=(3, 5, 4)).astype(np.float32)
ALIVE, TALKING = np.array([1, 1, 1, 1, 0], bool), np.array([1, 1, 1, 0, 1], bool)


def random_weights(module, *inputs):
    random = np.random.default_rng(1)
    shapes = jax.eval_shape(module.init, KEY, *inputs)
    return jax.tree.map(lambda x: random.normal(size=x.shape).astype(np.float32), shapes)


def linear(weights, x):
    return x @ np.float64(weights["kernel"]) + weights["bias"]


def naive_messages(weights, hidden, alive=ALIVE, average=True):
    heard = np.zeros(hidden.shape)
    for i, j in np.argwhere(~np.eye(len(hidden), dtype=bool)):
        heard[j] += alive[i] * TALKING[i] * alive[j] * TALKING[j] * hidden[i]
    return linear(weights["Linear_0"], heard / (max(alive.sum() - 1, 1) if average else 1))


def largest_array(function, *inputs):
    equations = jax.make_jaxpr(function)(*inputs).eqns
    return max(math.prod(v.aval.shape) for equation in equations for v in equation.outvars)


@pytest.mark.parametrize("average", [True, False])
@pytest.mark.parametrize("living", [0, 1, 4])
def test_messages_match_a_loop_over_pairs(average, living):
    layer, alive = Communication(average), np.arange(5) < living
    weights = random_weights(layer, HIDDEN, alive, TALKING)
    expected = naive_messages(weights["params"], HIDDEN, alive, average)
    np.testing.assert_allclose(layer.apply(weights, HIDDEN, alive, TALKING), expected, atol=1e-5)


def test_only_a_living_talker_changes_the_messages_and_only_the_others():
    weights = random_weights(Communication(), HIDDEN, ALIVE, TALKING)
    slopes = jax.jit(jax.jacobian(Communication().apply, 1))(weights, HIDDEN, ALIVE, TALKING)
    expected = np.pad(~np.eye(3, dtype=bool), (0, 2))
    np.testing.assert_array_equal(np.abs(slopes).sum((1, 3)) > 1e-5, expected)


def test_messages_take_memory_linear_in_the_agents():
    inputs = np.ones((1000, 4), np.float32), *np.ones((2, 1000), bool)
    weights = random_weights(Communication(), *inputs)
    assert largest_array(Communication().apply, weights, *inputs) == 4000


def test_a_zero_start_leaves_only_a_small_bias():
    weights = jax.jit(Communication(zero_init=True).init)(KEY, HIDDEN, ALIVE, TALKING)
    layer = weights["params"]["Linear_0"]
    assert not layer["kernel"].any()
    assert 0 < np.abs(layer["bias"]).max() <= 0.5


@pytest.mark.parametrize("kind", ["lstm", "rnn", "none"])
@pytest.mark.parametrize("share", [False, True])
def test_two_passes_follow_the_equations(kind, share):
    cell = TeamCell(kind, passes=2, share_weights=share)
    inputs = (HIDDEN, CELL)[: STATE_ARRAYS[kind]], ENCODED, ALIVE, TALKING
    weights = random_weights(cell, *inputs)
    layers = weights["params"]
    assert len(layers) == (2 if share else 4 if kind == "none" else 3)
    e = np.tanh(ENCODED) if kind == "none" else ENCODED
    h, s = e if kind == "none" else HIDDEN, CELL
    for k in (0, 0 if share else 1):
        x = e + naive_messages(layers[f"communication_{k}"], h)
        if kind == "lstm":
            gates = np.split(linear(layers["update_0"], np.hstack([x, h])), 4, -1)
            write, forget, _, read = 1 / (1 + np.exp(-np.array(gates)))
            s = forget * s + write * np.tanh(gates[2])
            h = read * np.tanh(s)
        else:
            h = np.tanh(x + linear(layers[f"update_{k if kind == 'none' else 0}"], h))
    state, hidden = jax.jit(cell.apply)(weights, *inputs)
    np.testing.assert_allclose([*state, hidden], [*(h, s)[: STATE_ARRAYS[kind]], h], atol=1e-4)


def test_the_encoder_equals_an_affine_map_of_one_hots():
    kinds = spaces.MultiDiscrete((100, 200)), spaces.Box((2,)), spaces.Discrete(3)
    obs = np.array([[7, 199], [99, 0]]), HIDDEN[:2, :2], np.array([2, 0])
    encoder = Encoder(kinds, 4)
    weights = random_weights(encoder, obs)
    flat = np.hstack([np.eye(100)[[7, 99]], np.eye(200)[[199, 0]], obs[1], np.eye(3)[obs[2]]])
    expected = linear(weights["params"], flat)
    np.testing.assert_allclose(jax.jit(encoder.apply)(weights, obs), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["PredatorPrey-hard", "TrafficJunction-hard"])
def test_the_hard_levels_never_build_a_one_hot(name):
    kinds = jaxrl.make_env(name).spec.obs
    encoder, obs = Encoder(kinds, 4), spaces.zeros(kinds, 1000)
    assert largest_array(encoder.apply, random_weights(encoder, obs), obs) <= 1000 * 9 * 4
