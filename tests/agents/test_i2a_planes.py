import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.agents.i2a import planes
from jaxrl.tuning.choice import PLAIN, default_for, using

KEY = np.zeros(2, np.uint32)
RANDOM = np.random.default_rng(0)


def random_like(shapes):
    return jax.tree.map(lambda x: RANDOM.normal(size=x.shape).astype(np.float32), shapes)


class Scaled(planes.OnPlanes):
    window: tuple = (3, 1, "VALID")

    @nn.compact
    def forward(self, x, scale):
        return (planes.Dense(2)(planes.Conv(4, *self.window)(x)) * scale).swapaxes(0, -1)


def by_flax(params, frames, scale, window=Scaled.window):
    size, stride, padding = window
    conv, dense = ({"params": params["params"][name]} for name in ("Conv_0", "Dense_0"))
    x = nn.Conv(4, (size, size), stride, padding).apply(conv, frames)
    return nn.Dense(2).apply(dense, x) * scale[..., None, None, None]


@pytest.mark.parametrize("tuning", [PLAIN, default_for("cpu")], ids=["plain", "cpu"])
@pytest.mark.parametrize("window", [(2, 1, "VALID"), (3, 2, "VALID"), (4, 1, "SAME")])
def test_layers_over_planes_equal_flaxs_over_frames(window, tuning):
    module, inputs = Scaled(window), random_like((np.zeros((2, 5, 7, 8, 3)), np.zeros((2, 5))))
    params = random_like(jax.eval_shape(module.init, KEY, *inputs))
    with using(tuning):
        ours = jax.jit(module.apply)(params, *inputs)
    np.testing.assert_allclose(ours, by_flax(params, *inputs, window), atol=1e-4)


def test_merged_vmaps_keep_values_and_gradients():
    frames, scale = random_like((np.zeros((2, 3, 5, 6, 3)), np.zeros(3)))
    shapes = jax.eval_shape(Scaled().init, KEY, frames[0], scale)
    params = jax.tree.map(lambda *x: np.stack(x), random_like(shapes), random_like(shapes))

    def results(apply):
        over_envs = jax.vmap(jax.vmap(apply, (None, 0, 0)), (None, 0, None))
        over_runs = jax.vmap(lambda params: over_envs(params, frames, scale))
        return over_runs(params), jax.grad(lambda p: jnp.square(over_runs(p)).mean())(params)

    ours, theirs = (jax.jit(results, static_argnums=0)(f) for f in (Scaled().apply, by_flax))
    chex.assert_trees_all_close(ours, theirs, rtol=1e-4, atol=1e-4)
