"""One overridden method changes the loss, the advantages or the optimiser, and nothing else."""

import re
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.agents import A2C, AGENTS, PPO
from jaxrl.errors import BadInput
from jaxrl.losses import masked_mean
from jaxrl.runs.config.layers import resolve
from jaxrl.training.loop import advance
from jaxrl.training.trainer import initial_state
from tests.probes import Clock
from tests.tiny import ROOT

KEY = jax.random.key(0)
SMALL = {"num_envs": 4, "rollout_length": 8, "hidden_sizes": (4,)}
LESSONS = {"bc": {"dataset": {"obs": [0], "action": [0]}}, "dagger": {"teacher": lambda obs: 0}}
TASKS = {
    "sac": "Pendulum-v1",
    "ic3net": "PredatorPrey-easy",
    "librarian": "ModuleLibrary-frozen",
    "i2a": "MiniPacman-regular",
    "unreal": "WordRoom",
}


def one_update(agent):
    start = jaxrl.init(agent, Clock(), KEY)
    end, metrics = jaxrl.iterate(agent, Clock(), start, 0.0)
    return start.agent.shared["model"].params, end.agent.shared["model"].params, metrics


def test_an_update_enters_the_files_that_the_architecture_lists():
    agent, env, entered = PPO(), jaxrl.make_env("CartPole-v1"), set()
    state = initial_state.eval_shape(agent, env, KEY)
    jax.clear_caches()
    sys.setprofile(lambda frame, *_: entered.add(Path(frame.f_code.co_filename)))
    try:
        advance.trace(agent, env, state, jnp.float32(0), None)
    finally:
        sys.setprofile(None)
    package = Path(jaxrl.__file__).parent
    found = {x.relative_to(package).as_posix() for x in entered if package in x.parents}
    section = (ROOT / "docs/architecture.md").read_text().split("\n## ")[1]
    assert found == set(re.findall(r"`([\w/]+\.py)`", section))


def test_changed_terms_are_trained_on_and_their_metrics_logged():
    class Mine(PPO):
        def policy_loss(self, policy, batch):
            return jnp.float32(7), {"first_rows": masked_mean(batch.steps.first, batch.valid)}

        def value_loss(self, values, batch):
            return masked_mean(values, batch.valid)

    start, end, metrics = one_update(Mine(**SMALL, entropy_weight=0, minibatches=1))
    chex.assert_trees_all_equal(start["policy"], end["policy"])
    assert end["value"]["head"]["Dense_0"]["bias"] < 0
    assert metrics["policy_loss"] == 7
    assert metrics["first_rows"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("parent", [A2C, PPO])
def test_changed_advantages_are_trained_on_and_their_metrics_logged(parent):
    class Mine(parent):
        def advantages(self, trajectory, values):
            advantages, targets = super().advantages(trajectory, values)
            paid = masked_mean(trajectory.after.reward, trajectory.valid)
            return 0 * advantages, targets, {"paid": paid}

    start, end, metrics = one_update(Mine(**SMALL, entropy_weight=0))
    chex.assert_trees_all_equal(start["policy"], end["policy"])
    assert not np.array_equal(*(x["value"]["head"]["Dense_0"]["bias"] for x in (start, end)))
    assert metrics["paid"] * metrics["reward_unit"] == pytest.approx(1)


def test_a_subclass_that_changes_nothing_compiles_to_ppo():
    class Same(PPO):
        pass

    def program(agent):
        state = initial_state.eval_shape(agent, Clock(), KEY)
        return str(advance.trace(agent, Clock(), state, jnp.float32(0), None).jaxpr).split("\n")

    assert len(program(Same(**SMALL))) == len(program(PPO(**SMALL)))


@pytest.mark.parametrize("parent", [A2C, PPO])
def test_an_optimiser_can_freeze_a_layer_by_its_name(parent):
    def label(path, _):
        return "stay" if "['policy']['torso']" in jax.tree_util.keystr(path) else "go"

    class Mine(parent):
        def update_rule(self, learning_rate):
            rules = {"go": optax.lion(learning_rate), "stay": optax.set_to_zero()}
            return optax.partition(rules, lambda tree: jax.tree.map_with_path(label, tree))

    start, end, _ = one_update(Mine(**SMALL))
    moved = jax.tree.map(lambda x, y: bool((x != y).any()), start, end)
    del moved["scales"]
    assert moved == jax.tree.map_with_path(lambda path, x: label(path, x) == "go", moved)


@pytest.mark.parametrize("name", AGENTS)
def test_every_agent_shows_an_update_rule_its_matrices(name):
    seen = []

    def record(updates, params):
        seen.append({x.ndim for x in jax.tree.leaves(params)})
        return updates

    class Mine(AGENTS[name]):
        def update_rule(self, learning_rate):
            return optax.stateless(record)

    agent, env = Mine(), jaxrl.make_env(TASKS[name]) if name in TASKS else Clock()
    agent = agent.replace(**LESSONS.get(name, {}))
    advance.trace(agent, env, initial_state.eval_shape(agent, env, KEY), jnp.float32(0), None)
    assert seen
    assert all({1, 2} <= ranks for ranks in seen)


def test_a_transformation_given_as_the_setting_is_pointed_to_the_method():
    with pytest.raises(jaxrl.BadInput, match="override update_rule"):
        jaxrl.init(PPO(optimizer=optax.lion(1e-3)), Clock(), KEY)


def test_a_value_in_the_class_body_is_a_new_default_for_the_same_setting():
    class Mine(PPO):
        clip = 0.1
        epochs: int = 2
        hidden_sizes = [3]  # noqa: RUF012

    class Further(Mine):
        clip = 0.05

    assert (Mine().clip, Mine().epochs, Mine().hidden_sizes, Further().clip) == (0.1, 2, (3,), 0.05)
    assert len(jax.tree.leaves(Mine())) == len(jax.tree.leaves(PPO()))
    config = resolve(Mine, "Pendulum-v1", flags={"clip": "0.3"})
    assert (config.values["clip"], config.values["epochs"]) == (0.3, 2)
    with pytest.raises(BadInput, match="at least 1"):
        jaxrl.init(Mine(epochs=0), Clock(), KEY)


def test_a_method_with_the_name_of_a_setting_is_refused():
    with pytest.raises(BadInput, match="critic_module is a method, but also a setting"):
        type("Mine", (PPO,), {"critic_module": lambda self: None})


def test_a_users_loss_gets_whole_minibatches_and_is_first_called_in_the_update():
    seen = []

    class Mine(PPO):
        def loss(self, spec, axis_name, params, batch):
            seen.append({batch.valid.shape, batch.steps.reward.shape, batch.steps.first.shape})
            return super().loss(spec, axis_name, params, batch)

    agent = Mine(num_envs=1024, rollout_length=16, minibatches=2, hidden_sizes=(2,))
    state = jaxrl.init(agent, Clock(), KEY)
    assert not seen
    advance.trace(agent, Clock(), state, jnp.float32(0), None)
    assert seen == [{(8192,)}]


def test_metrics_with_the_loops_own_names_are_kept_beside_them():
    names = "loss", "grad_norm", "episode_return"

    class Mine(PPO):
        def value_loss(self, values, batch):
            return super().value_loss(values, batch), dict.fromkeys(names, jnp.float32(7))

    metrics = one_update(Mine(**SMALL))[2]
    for name in names:
        assert metrics[f"agent_{name}"] == pytest.approx(7)
        assert metrics[name] != pytest.approx(7)
