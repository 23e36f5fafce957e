"""Each trick beside its plain form. The agent contract compares whole updates."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import PPO
from jaxrl.networks.layers import Conv, Dense
from jaxrl.training.loop import advance
from jaxrl.training.trainer import initial_state
from jaxrl.tuning import plain, scans, softmax
from jaxrl.tuning.choice import PLAIN, TuningName, current, default_for, using, variants
from jaxrl.tuning.layers import affine, tanh
from jaxrl.tuning.tables import scan_tabulated, tabulate
from tests.tiny import ROOT

KEY = jax.random.key(0)
CPU, GPU = default_for("cpu"), default_for("gpu")
platforms = pytest.mark.parametrize("tuning", [CPU, GPU], ids=["cpu", "gpu"])


def assert_agrees(tuning, function, *arguments, **tolerance):
    results = []
    for each in (tuning, PLAIN):
        with using(each):
            results.append(jax.jit(function)(*arguments))
    chex.assert_trees_all_close(*results, **{"rtol": 1e-4, "atol": 1e-5} | tolerance)


def test_only_tuning_asks_for_the_hardware():
    asks = re.compile(r"default_backend|platform_dependent|\.platform *(==|!=|in )|sched_getaffin")
    files = [x for x in ROOT.glob("jaxrl/**/*.py") if asks.search(x.read_text())]
    others = {file.name for file in files if file.parent.name != "tuning"}
    assert others == {"contract.py", "envpool.py"}  # one poses as a GPU, one has native handlers


def test_the_switch_reaches_into_a_function_that_is_compiled_already():
    unroll = jax.jit(lambda: current().narrow)
    assert unroll() == 8
    with plain():
        assert (unroll(), jaxrl.training.compiler_options()) == (0, {})
    assert unroll() == 8


def test_every_variant_has_a_name_that_a_config_may_hold_and_no_gpu_default_has_an_option():
    assert set(variants("cpu") | variants("gpu")) <= set(TuningName.__args__)
    assert not GPU.options


@pytest.mark.parametrize("length", [1, 2, 7, 33])
@pytest.mark.parametrize("reverse", [False, True])
def test_parallel_sums_keep_a_nan_within_its_episode(length, reverse):
    rng = np.random.default_rng(length)
    terms, cut = rng.normal(size=(length, 5)).astype("f"), rng.random((length, 5)) < 0.2
    terms[length // 2, 0] = np.nan
    assert_agrees(GPU, lambda *a: scans.running_sums(*a, reverse), terms, 0.9, cut)


@platforms
def test_episode_sums_go_on_from_the_last_window(tuning):
    ends = jnp.array([[False, False], [True, False], [False, True]])
    with using(tuning):
        sums, carried = scans.episode_sums(jnp.array([4.0, 8.0]), jnp.ones((3, 2)), ends, 0.5)
    assert (sums.T.tolist(), carried.tolist()) == ([[3, 2.5, 1], [5, 3.5, 2.75]], [1, 0])


def test_a_step_that_is_long_to_compile_is_not_unrolled():
    def unrolled(equations):
        def step(x, _):
            for _ in range(equations):
                x = jax.lax.sin(x)
            return x, None

        traced = jax.make_jaxpr(lambda x: scans.scan(step, x, None, 12, 8))(jnp.zeros(()))
        return traced.eqns[-1].params["unroll"]

    assert (unrolled(3), unrolled(2500)) == (6, 1)


def test_the_rational_tanh_is_exact_to_rounding():
    x = np.concatenate([np.linspace(-12, 12, 200_001), np.logspace(-30, 0, 99)]).astype("f")
    with using(CPU):
        y, slope = jax.jit(lambda x: jax.jvp(tanh, (x,), (jnp.ones_like(x),)))(x)
        edges = tanh(jnp.array([-np.inf, np.inf, np.nan, 0]))
    np.testing.assert_allclose(y, np.tanh(np.float64(x)), rtol=6e-7)
    np.testing.assert_allclose(slope, np.cosh(np.float64(x)) ** -2, atol=2e-6)
    np.testing.assert_allclose(edges, [-1, 1, np.nan, 0], rtol=3e-7)


def test_a_written_out_argmax_breaks_ties_and_takes_nans_as_xla_does():
    x = np.random.default_rng(0).choice([-np.inf, 0, 1, np.inf, np.nan], (500, 3))
    assert_agrees(CPU, softmax.argmax, x.astype("f"), rtol=0, atol=0)


@pytest.mark.parametrize("width", [3, 12])
def test_softmax_derivatives_in_closed_form(width):
    logits = jax.random.normal(KEY, (4, width)).at[0, 1].set(-jnp.inf)

    def total(logits):
        targets = jax.nn.one_hot(jnp.array([0, 1, 2, 0]), width)
        return (softmax.log_prob(logits, targets) + 2 * softmax.entropy(logits)).sum()

    assert_agrees(CPU, jax.value_and_grad(total), logits)


@platforms
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 20), (20, 2), (20, 12), (2, 1)])
def test_products_and_their_derivatives(tuning, inputs, outputs):
    layer, x = Dense(outputs), jax.random.normal(KEY, (5, inputs))
    kernel = jax.random.normal(KEY, (inputs, outputs))

    def total(x, kernel):
        return jnp.sin(layer.apply({"params": {"kernel": kernel, "bias": kernel[0]}}, x)).sum()

    def everything(*arguments):
        with using(current().replace(rollout_envs=2)):
            acted = total(*arguments)
        return acted, jax.grad(total, (0, 1))(*arguments), jax.hessian(total, 1)(*arguments)

    assert_agrees(tuning, everything, x, kernel, atol=1e-4)


@pytest.mark.parametrize("runs", [1, 3])
def test_a_cpu_compiles_the_products_of_many_rows_rightly(runs):
    rng = np.random.default_rng(0)
    shapes = [(125, 27, 3), (245, 36, 4), (1, 64, 2), (300, 3, 64), (256, 64, 64), (999, 64, 1)]
    cases = [[rng.random((runs, *s), "f") for s in ((r, i), (i, o), (o,))] for r, i, o in shapes]

    def derivatives(*case):
        with using(current().replace(rollout_envs=1)):
            acted = affine(*case)
        return acted, jax.grad(lambda *case: (affine(*case) ** 2).mean(), (0, 1, 2))(*case)

    assert_agrees(CPU, lambda c: [jax.vmap(derivatives)(*x) for x in c], cases)


def test_convolutions():
    layer, x = Conv(5, 4, 2, "SAME"), jax.random.normal(KEY, (2, 9, 11, 3))
    params = jax.jit(layer.init)(KEY, x)
    assert_agrees(CPU, jax.grad(lambda *a: jnp.sin(layer.apply(*a)).sum(), (0, 1)), params, x)


def test_packed_rows_come_back_exactly():
    ints = np.int32([[-(2**31), 2**31 - 1, 16_777_217], [-1, 0, 65_536], [7, -70_000, 3]])
    batch = [ints, ints > 0, ints.astype("float32"), ints.astype("uint8"), np.ones((3, 3, 20), "f")]
    table, restore = tabulate(list(map(jnp.asarray, batch)))
    for x, found in zip(batch, restore(table), strict=True):
        np.testing.assert_array_equal(found, x, strict=True)


def test_a_scan_over_tables_equals_a_plain_one():
    def step(carry, x):
        counts, flags, wide = carry
        return (counts * 1000 - x, ~flags, wide + x), {"counts": counts, "wide": wide, "none": None}

    start = jnp.array([[1, -2], [3, 4], [5, 6]]), jnp.array([True, False, True]), jnp.ones((3, 20))
    found = scan_tabulated(lambda *both: jax.lax.scan(*both, jnp.arange(4)), step, start)
    chex.assert_trees_all_equal(found, jax.lax.scan(step, start, jnp.arange(4)), strict=True)


SMALL = {"num_envs": 4, "rollout_length": 8, "hidden_sizes": (12, 12), "epochs": 2}


@pytest.mark.parametrize(
    ("tuning", "env", "settings"),
    [
        (CPU, "Breakout-MinAtar", {}),
        (variants("gpu")["unrolled"], "Pendulum-v1", {"deviation": "state"}),
    ],
    ids=["cpu", "unrolled"],
)
def test_an_update_in_minibatches(tuning, env, settings):
    agent, env = PPO(**SMALL, **settings, optimizer="sgd", learning_rate=0.1), jaxrl.make_env(env)
    state = initial_state(agent, env, KEY)
    assert_agrees(tuning, lambda state: jaxrl.iterate(agent, env, state, 0.0), state, rtol=1e-3)


def test_actor_and_critic_are_one_product_but_a_rollout_runs_only_the_actor():
    agent, env = PPO(**SMALL | {"num_envs": 2**12}), jaxrl.make_env("CartPole-v1")

    def products(tuning):
        with using(tuning.replace(summed_products=False, rollout_unroll=1)):
            state = initial_state.eval_shape(agent, env, KEY)
            lowered = advance.lower(agent, env, state, jnp.float32(0), None).as_text()
        return [line for line in lowered.splitlines() if "dot_general" in line]

    paired, apart = products(GPU), products(variants("gpu")["unpaired"])
    assert len(apart) - len(paired) == 7
    assert len([line for line in paired if "4096x" in line]) == 3
