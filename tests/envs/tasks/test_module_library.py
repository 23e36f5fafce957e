import functools
import itertools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.envs.tasks.libraries import FROZEN, TRAINABLE, quadrants
from jaxrl.envs.tasks.module_library import Examples
from jaxrl.errors import BadInput

KEY = jax.random.key(0)
STOP = 4


@jax.jit
def play(env, state, actions, key=KEY):
    """The final state, and the rows after each action."""
    draws = actions, jax.random.split(key, len(actions))
    return jax.lax.scan(lambda state, draw: env.step(state, *draw, 0.0), state, draws)


@functools.cache
def start(env):
    return jax.jit(env.reset)(KEY, 0.0)


def padded(*chosen):
    return np.array([*chosen, *[STOP] * (8 - len(chosen))])


def episode(env, *chosen, library=None, seed=0):
    """The library after an episode, and its return."""
    state = start(TRAINABLE)[0]
    state = state if library is None else state._replace(library=library)
    state, rows = play(env, state, padded(*chosen), jax.random.key(seed))
    return state.library, float(rows.reward.sum())


def test_only_stop_pays_and_the_observation_is_the_previous_action():
    state, first = start(FROZEN)
    state, rows = jax.device_get(play(FROZEN, state, padded(1, 0, 2)))
    assert not first.obs.any() and first.obs.shape == (5,)
    assert (rows.obs[:4] == np.eye(5)[[1, 0, 2, STOP]]).all()
    for flags in (rows.reward, rows.terminated, rows.stats["stopped"]):
        assert flags.tolist()[:4] == [0, 0, 0, 1]
    assert FROZEN.describe(state) == "composition (1, 0, 2)"


def test_an_episode_without_stop_ends_unpaid_at_the_length_limit():
    env = jaxrl.make_env("ModuleLibrary-frozen", max_length=3)
    state, rows = jax.device_get(play(env, start(env)[0], np.array([1, 0, 2])))
    assert rows.terminated.tolist() == [0, 0, 1]
    assert not rows.reward.any() and not rows.stats["stopped"].any()
    assert env.describe(state) == "composition (1, 0, 2) without STOP"


def test_frozen_rewards_match_a_naive_loop_and_have_one_short_optimum():
    modules = [
        lambda x: x[:, [1, 2, 3, 4, 5, 0]],
        lambda x: (x + np.array([1, 1, 1, 0, 0, 0])) % 7,
        lambda x: x * [1, 1, 1, 2, 2, 2] % 7,
        lambda x: x[:, [1, 0, 2, 3, 4, 5]],
    ]
    inputs = np.asarray(FROZEN.validation(KEY, 256)[0])

    def applied(chosen):
        return functools.reduce(lambda x, index: modules[index](x), chosen, inputs)

    every = [c for length in range(5) for c in itertools.product(range(4), repeat=length)]
    expected = [(applied(chosen) == applied((1, 0, 2))).mean() for chosen in every]
    pay = jax.jit(jax.vmap(lambda c: FROZEN.pay((), c, True, jax.random.key(1))[1]))
    rewards = np.asarray(pay(np.array([padded(*chosen) for chosen in every])))
    np.testing.assert_allclose(rewards, expected, atol=1e-6)
    assert [c for c, reward in zip(every, rewards, strict=True) if reward > 0.75] == [(1, 0, 2)]
    assert rewards[0] == pytest.approx(1 / 7, abs=0.03)


@pytest.mark.parametrize(("chosen", "low", "high"), [((0, 1), 0.35, 0.67), ((3, 0), 0.95, 1)])
def test_training_accumulates_and_needs_a_relu_before_an_affine_module(chosen, low, high):
    library = None
    for seed in range(15):
        library, reward = episode(TRAINABLE, *chosen, library=library, seed=seed)
    assert low <= reward <= high


def test_only_the_chosen_modules_train_and_copies_are_separate():
    first, _ = episode(TRAINABLE, 3, 0)
    second, _ = episode(TRAINABLE, 1, 3, 1, library=first)
    before, after = (jax.tree.leaves(each.value.params)[1::2] for each in (first, second))
    moved = [not np.array_equal(*kernels) for kernels in zip(before, after, strict=True)]
    assert moved == [True, False, True, False]  # the stem, then modules 0 to 2
    initial = jax.tree.leaves(start(TRAINABLE)[0].library.value.params)[1::2]
    assert not np.array_equal(initial[1], initial[2])


def test_logits_apply_every_module_given_with_or_without_stop():
    params, x = jax.device_get(start(TRAINABLE)[0].library.value.params), np.float32([[1, -2]])
    (stem_bias, stem), (bias, kernel) = (jax.tree.leaves(each) for each in params[:2])
    expected = ((x @ stem + stem_bias).clip(0) @ kernel + bias)[:, :2]
    for composition in ([3, 0], [3, 0, STOP]):
        logits = jax.jit(TRAINABLE.logits)(params, np.array(composition), x)
        np.testing.assert_allclose(logits, expected, atol=1e-5)


def test_nothing_trains_without_stop_or_on_padding():
    state = start(TRAINABLE)[0]
    chex.assert_trees_all_equal(episode(TRAINABLE, *[0] * 8)[0], state.library)
    _, rows = play(TRAINABLE, state, padded(3, 0), KEY)
    assert (rows.reward > 0).tolist() == [0, 0, 1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("name", ["learning_rate", "momentum", "max_grad_norm"])
def test_each_rate_reaches_the_modules(name):
    envs = TRAINABLE, TRAINABLE.replace(**{name: 0.01})
    stems = [jax.tree.leaves(episode(env, 3, 0)[0])[1] for env in envs]
    assert not np.allclose(*stems)


def test_the_reward_is_measured_on_the_held_out_data():
    inputs = np.array([[1, 1], [-1, -1]], np.float32)
    labels = np.array([0, 1])
    env = TRAINABLE.replace(
        modules=(nn.relu,),
        training=Examples(inputs, labels),
        validation=Examples(inputs[[0, 1, 0, 1]], np.array([1, 0, 1, 1])),
        validation_size=4,
        batch_size=2,
        train_steps=16,
        max_length=1,
    )
    assert play(env, start(env)[0], np.array([1]))[1].reward.tolist() == [0.25]


def test_a_draw_uses_every_example_before_any_twice():
    draw = jax.jit(Examples(10 * np.arange(4), np.arange(4)), static_argnums=1)
    inputs, labels = jax.device_get(draw(KEY, 6))
    assert (inputs == 10 * labels).all() and sorted(labels[:4]) == [0, 1, 2, 3]


SHARED = Examples(np.zeros((3, 2), np.float32), np.zeros(3, int))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"modules": ()}, "empty"),
        ({"modules": (nn.relu, nn.Dense(5))}, r"Module 1 turns float32\[16\] into float32\[5\]"),
        ({"modules": (nn.BatchNorm(False),)}, "batch_stats"),
        ({"training": None}, "apart from"),
        ({"training": SHARED, "validation": SHARED}, "apart from"),
        ({"validation": lambda *x: (quadrants(*x)[0], jnp.zeros((x[1], 1)))}, "labels have"),
        ({"training": Examples(SHARED.inputs, np.zeros(3))}, "one integer"),
        ({"training": Examples(SHARED.inputs, [1, 2, 1])}, "from 1 to 2, but the head has 2"),
        ({"validation": Examples(SHARED.inputs, [1, -1, 1])}, "from -1 to 1"),
        ({"training": (SHARED.inputs, SHARED.labels)}, "training must be Examples"),
        ({"validation": (SHARED.inputs, SHARED.labels)}, "validation must be Examples"),
    ],
)
def test_a_bad_library_is_refused_before_compiling(changes, message):
    env = TRAINABLE.replace(**changes)
    with pytest.raises(BadInput, match=message):
        assert env.spec
        jax.eval_shape(lambda: env.step(env.reset(KEY, 0.0)[0], 0, KEY, 0.0))


def test_a_frozen_library_has_no_weights():
    with pytest.raises(BadInput, match="plain functions"):
        FROZEN.replace(head=nn.Dense(2)).reset(KEY, 0.0)


def test_inputs_and_labels_must_pair_up():
    with pytest.raises(BadInput, match="3 inputs and 2 labels"):
        Examples(np.zeros(3), np.zeros(2))
