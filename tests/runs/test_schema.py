"""The stored names, and the changes of code that a checkpoint outlives. Nothing here compiles."""

import json
import tarfile
from typing import NamedTuple

import chex
import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jaxrl
from jaxrl import BadInput
from jaxrl.agents import PPO, NormalizeObservations, NormalizeRewards
from jaxrl.learning.fit import Model
from jaxrl.learning.wrapper import AgentWrapper
from jaxrl.runs.store import format_1
from jaxrl.runs.store.checkpoints import Checkpoints
from jaxrl.runs.store.restoring import from_parts
from jaxrl.runs.store.schema import Roles, by_path, to_parts
from jaxrl.types import Actors, AgentState, Counter, Persistent, TrainState
from tests import tiny

ADAM = optax.chain(optax.clip(1), optax.scale_by_adam(), optax.scale(-1))
FRESH = -7


def layer(inputs, outputs):
    return {"kernel": np.zeros((inputs, outputs), "f"), "bias": np.zeros(outputs, "f")}


def net(first="Dense_0", second="Dense_1", third="Dense_2"):
    return {"params": {first: layer(2, 3), second: layer(3, 3), third: layer(3, 1)}}


def model(params=None, optimizer=ADAM):
    return jax.eval_shape(lambda p: Model.create(p, optimizer), net() if params is None else params)


def state(shared, env_state=()):
    """One run's shapes."""
    count = np.zeros((), np.int32)
    actors = Actors(env_state, None, (), {"return": np.zeros(2, "f")})
    agent = AgentState(None, shared)
    return TrainState(agent, actors, np.zeros(2, np.uint32), count, Counter(count, count))


def filled(shapes):
    """Two runs, in which no two numbers are equal."""
    numbers = iter(range(10**4))
    return jax.tree.map(
        lambda x: np.fromiter(numbers, "f", 2 * x.size).reshape(2, *x.shape).astype(x.dtype), shapes
    )


def stored(shapes, agent=None):
    return to_parts(by_path(filled(shapes)), Roles.of(agent, shapes))


def restored(parts, shapes, agent=None):
    fresh, told = jax.tree.map(lambda x: np.full((2, *x.shape), FRESH).astype(x.dtype), shapes), []
    return from_parts(parts, shapes, Roles.of(agent, shapes), lambda: fresh, told.append), told


def moments(model):
    """Of the first run, as the weights' tree."""
    mu = optax.tree.get(model.optimizer_state, "mu")
    unravel = jax.flatten_util.ravel_pytree(jax.tree.map(lambda x: x[0], model.params))[1]
    return unravel(mu[0]) if isinstance(mu, np.ndarray) else jax.tree.map(lambda x: x[0], mu)


def test_the_names_say_what_an_array_is(finished):
    arrays = Checkpoints(finished / "checkpoints", 0).restore(pytest.fail).arrays
    assert {
        "latest/agent/model/policy/torso/dense0/kernel",
        "best/agent/model/scales/observations/mean",
    } < set(arrays["policy"])
    assert "latest/agent/model/policy/torso/dense0/kernel:adam.mu" in arrays["optimizer"]
    assert {"latest/key", "latest/updates", "latest/env_steps"} < set(arrays["progress"])


def test_a_wrapper_more_or_in_another_order_changes_nothing():
    class Watching(AgentWrapper):
        pass

    def wrapped(inner, *owns):
        for own in owns:
            inner = {"inner": inner, "own": own}
        return state(inner)

    rewards, obs = {"mean": np.zeros((), "f")}, {"mean": np.zeros(2, "f")}
    then = wrapped(model(), rewards, obs)
    parts = stored(then, NormalizeObservations(NormalizeRewards(PPO())))
    agent = NormalizeRewards(Watching(NormalizeObservations(PPO())))
    now, told = restored(parts, wrapped(model(), obs, None, rewards), agent)
    old, new = filled(then).agent.shared, now.agent.shared
    chex.assert_trees_all_equal(new["inner"]["inner"]["inner"], old["inner"]["inner"])
    chex.assert_trees_all_equal(new["inner"]["inner"]["own"], old["own"])
    assert not told


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("names", "warns"),
    [(["Linear_0", "Linear_1", "Linear_2"], False), (["zebra", "Dense_0", "Dense_1"], True)],
)
def test_layers_of_another_class_or_name_keep_their_weights_and_moments(names, warns, flat):
    optimizer = optax.flatten(ADAM) if flat else ADAM
    then = state(model(optimizer=optimizer))
    now, told = restored(stored(then), state(model(net(*names), optimizer)))
    old, new = filled(then).agent.shared, now.agent.shared
    for before, after in ((old.params, new.params), (moments(old), moments(new))):
        for number, name in enumerate(names):
            chex.assert_trees_all_equal(after["params"][name], before["params"][f"Dense_{number}"])
    assert len(told) == warns


def test_layers_that_cannot_be_told_apart_are_not_guessed():
    then, now = ({a: layer(3, 3), b: layer(3, 3)} for a, b in (("Dense_0", "Dense_1"), "ab"))
    with pytest.raises(BadInput, match=r"need agent/a/bias with shape .* lacks it"):
        restored(stored(state(then)), state(now))


@pytest.mark.parametrize("in_a_model", [True, False])
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.scale_by_adam(), optax.clip(1)),
        optax.chain(optax.identity(), optax.chain(optax.clip(1), optax.adamw(1.0))),
        optax.flatten(ADAM),
    ],
)
def test_an_optimiser_in_another_order_or_form_keeps_its_state(optimizer, in_a_model):
    def held(model):
        return state(model if in_a_model else {"net": model.params, "opt": model.optimizer_state})

    def taken(state):
        return state.agent.shared if in_a_model else Model(*state.agent.shared.values())

    now, told = restored(stored(held(model())), held(model(optimizer=optimizer)))
    old, new = taken(filled(held(model()))), taken(now)
    chex.assert_trees_all_equal(moments(new), moments(old))
    counts = (optax.tree.get(each.optimizer_state, "count") for each in (old, new))
    chex.assert_trees_all_equal(*counts)
    assert not told


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.contrib.muon(1.0),
        optax.adafactor(1.0, min_dim_size_to_factor=2),
        optax.MultiSteps(optax.adam(optax.linear_schedule(1, 0, 9)), 2).gradient_transformation(),
        optax.inject_hyperparams(optax.sgd)(1.0, momentum=0.9),
        optax.chain(optax.trace(0.5), optax.trace(0.9)),
        optax.partition({"params": optax.flatten(ADAM)}, {"params": "params"}),
    ],
)
def test_any_optimiser_comes_back_as_it_was(optimizer):
    shapes = state({"model": model(optimizer=optimizer), "half": np.zeros(2, jax.numpy.bfloat16)})
    now, told = restored(stored(shapes), shapes)
    chex.assert_trees_all_equal(now, filled(shapes), strict=True)
    assert not told


def test_batch_statistics_belong_to_the_policy_and_have_no_moments():
    params = net() | {"module_state": {"BatchNorm_0": {"var": np.zeros(3, "f")}}}
    parts = stored(state(Model(params, model(optimizer=optax.flatten(ADAM)).optimizer_state)))
    assert "agent/module_state/norm0/var" in parts["policy"]
    assert "agent/dense2/kernel:adam.nu" in parts["optimizer"]
    assert not any("module_state" in name for name in parts["optimizer"])


def test_another_optimiser_starts_again_with_a_warning():
    now, told = restored(stored(state(model())), state(model(optimizer=optax.rmsprop(1.0))))
    chex.assert_trees_all_equal(now.agent.shared.params, filled(state(model())).agent.shared.params)
    assert {x.max() for x in jax.tree.leaves(now.agent.shared.optimizer_state)} == {FRESH}
    assert [text.split(": ")[0] for text in told] == ["The optimiser agent:rms starts again"]


def test_a_changed_environment_state_restarts_episodes_but_keeps_what_persists():
    library = Persistent(np.zeros((2, 3), "f"))
    then = state(model(), {"theta": np.zeros(2, "f"), "library": library})
    now, told = restored(stored(then), state(model(), ({"angle": np.zeros(2, "f")}, library)))
    chex.assert_trees_all_equal(now.agent, filled(then).agent)
    chex.assert_trees_all_equal(now.actors.env_state[1], filled(then).actors.env_state["library"])
    assert now.actors.env_state[0]["angle"].max() == now.actors.episode["return"].max() == FRESH
    assert [text.split(":")[0] for text in told] == ["Episodes start again"]


def test_a_flipped_bit_is_noticed_in_an_array_with_a_slash_in_its_name(tmp_path):
    odd = {"walker/joints_pos": np.zeros(5, "f"), "half": np.zeros(2, jax.numpy.bfloat16)}
    shapes, checkpoints = state(model(), odd), Checkpoints(tmp_path / "bs\\x[0]", 0)
    for update in (1, 2):
        checkpoints.save({"update": update}, {"latest": stored(shapes)}, "")
    whole = restored(checkpoints.restore(pytest.fail).parts("latest", None), shapes)[0]
    chex.assert_trees_all_equal(whole, filled(shapes), strict=True)
    file, told = checkpoints.path / "2" / "environments.npz", []
    data = bytearray(file.read_bytes())
    data[data.index(whole.actors.env_state["walker/joints_pos"].tobytes())] ^= 1
    file.write_bytes(data)
    assert (checkpoints.restore(told.append).record["update"], len(told)) == (1, 1)


class Weights(NamedTuple):
    second: np.ndarray
    first: np.ndarray


@pytest.mark.parametrize(
    "params", [net(), np.zeros((2, 3), "f"), Weights(np.zeros(2, "f"), np.zeros(3, "f"))]
)
def test_format_1_kept_a_users_moments_flat_and_they_are_split(params):
    then, shapes = filled(state(model(params, optax.flatten(ADAM)))), state(model(params))
    dump = {".".join(("latest", *path)): x for path, x in sorted(by_path(then).items())}
    parts = format_1.migrated_parts(dump, "latest", Roles.of(None, shapes), list(by_path(shapes)))
    now, told = restored(parts, shapes)
    mu = jax.tree.map(lambda x: x[0], now.agent.shared.optimizer_state[1].mu)
    chex.assert_trees_all_equal(mu, moments(then.agent.shared))
    assert not told


@pytest.mark.parametrize("name", ["a2c-sweep", "ppo-curiosity-two-devices", "unreal"])
def test_format_1_migrates_to_the_very_state_that_it_held(name, tmp_path):
    with tarfile.open(tiny.ROOT / "tests/released/runs" / f"{name}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    dump = format_1.read_arrays(tmp_path / "run/checkpoints/wave-0/4")
    held = sorted(x[0].tobytes() for name, x in dump.items() if name.startswith("latest."))
    state = jaxrl.load(tmp_path / "run")[1]
    nodes = jax.tree.leaves(state, is_leaf=lambda node: hasattr(node, "nu"))
    # Format 1 held each moment as one vector.
    leaves = jax.tree.leaves(
        [[ravel_pytree(m)[0] for m in x] if hasattr(x, "nu") else x for x in nodes]
    )
    assert sorted(np.asarray(x).tobytes() for x in leaves if x.size) == held


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    checkpoints = Checkpoints(tmp_path, 0)
    checkpoints.save({"update": 1, "format": 4}, {}, "")
    assert json.loads((checkpoints.path / "1" / "record.json").read_text())["format"] == 4
    with pytest.raises(BadInput, match="Upgrade jaxrl"):
        checkpoints.restore(pytest.fail)
