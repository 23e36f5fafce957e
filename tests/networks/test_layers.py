import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.networks.layers import Conv, Dense
from jaxrl.networks.memory import unroll
from jaxrl.networks.torsos import as_floats, torso_for
from jaxrl.spaces import Box, Discrete, MultiDiscrete

KEY = jax.random.key(0)


def assert_same_with_gradients(layer, reference, x):
    params = jax.tree.map(lambda w: w + 0.1, jax.jit(layer.init)(KEY, x)["params"])
    ours = lambda params, x: layer.apply({"params": params}, x)  # noqa: E731
    results = [
        jax.jit(jax.value_and_grad(lambda *a, f=f: jnp.sin(f(*a)).sum(), (0, 1)))(params, x)
        for f in (ours, reference)
    ]
    chex.assert_trees_all_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("size", "stride", "padding"),
    [(3, 1, "SAME"), (3, 2, "VALID"), (4, 2, "SAME"), (4, 4, "VALID")],
)
def test_convolving_by_slices_is_a_convolution(size, stride, padding):
    def reference(params, x):
        layout = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(
            x, params["kernel"], (stride,) * 2, padding, None, None, layout
        )
        return y + params["bias"]

    x = jax.random.normal(KEY, (2, 9, 11, 3))
    assert_same_with_gradients(Conv(5, size, stride, padding), reference, x)


@pytest.mark.parametrize("features", [2, 9])
def test_dense_is_an_affine_map(features):
    x = jax.random.normal(KEY, (3, 4, 5))
    assert_same_with_gradients(Dense(features), lambda p, x: x @ p["kernel"] + p["bias"], x)


def test_memory_is_cleared_on_the_first_row_and_no_earlier():
    first = jnp.array([False, False, True, False])
    _, sums = unroll(lambda total, x: (total + x, total + x), jnp.zeros(()), jnp.ones(4), first)
    assert sums.tolist() == [1, 2, 1, 2]


def test_clearing_one_environment_leaves_the_others_agents_alone():
    first = jnp.array([[True, False]])
    memory, _ = unroll(lambda m, _: (m, None), jnp.ones((2, 2)), jnp.ones(1), first)
    assert memory.tolist() == [[0, 0], [1, 1]]


def test_the_torso_follows_the_observation():
    shapes = [(4,), (10, 5), (10, 10, 4), (15, 19, 3), (84, 84, 4)]
    assert [torso_for(Box(s), "auto") for s in shapes] == ["mlp", "mlp", "mlp", "conv", "nature"]
    with pytest.raises(ValueError, match="at least 36 x 36"):
        torso_for(Box((10, 10, 4)), "nature")


def test_observations_become_floats():
    assert as_floats(Box((1,), "uint8"), np.uint8([255])).tolist() == [1]
    assert as_floats(Discrete(3), jnp.array(1)).tolist() == [0, 1, 0]
    assert as_floats(MultiDiscrete((2, 3)), jnp.array([1, 0])).tolist() == [0, 1, 1, 0, 0]


def test_vmapped_initialisation_never_batches_a_qr():
    init = jax.vmap(lambda key: Dense(5, gain=1).init(key, jnp.ones(7))["params"]["kernel"])
    keys = jax.random.split(KEY, 3)
    calls = [line for line in jax.jit(init).lower(keys).as_text().splitlines() if "geqrf" in line]
    assert calls
    assert not any("3x7x5" in call for call in calls)
    np.testing.assert_allclose([w.T @ w for w in init(keys)], [np.eye(5)] * 3, atol=1e-5)


@pytest.mark.parametrize("features", [2, 9])
def test_dense_differentiates_in_forward_mode_and_twice(features):
    layer, x = Dense(features), jax.random.normal(KEY, (3, 5))
    kernel = jax.random.normal(KEY, (5, features))

    def ours(x, kernel):
        return jnp.tanh(layer.apply({"params": {"kernel": kernel, "bias": kernel[0]}}, x)).sum()

    def plain(x, kernel):
        return jnp.tanh(x @ kernel + kernel[0]).sum()

    for derivative in (jax.jacfwd, jax.hessian):
        results = [jax.jit(derivative(f, (0, 1)))(x, kernel) for f in (ours, plain)]
        for found, expected in zip(*map(jax.tree.leaves, results), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)
