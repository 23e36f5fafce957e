import functools
from typing import ClassVar

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import Librarian
from jaxrl.cli.report import conclude
from jaxrl.envs.tasks.libraries import quadrants
from jaxrl.envs.tasks.module_library import TrainableLibrary
from jaxrl.errors import BadInput
from jaxrl.testing import Contract
from jaxrl.training.evaluation import outcome

KEY = jax.random.key(0)
TINY = Librarian(0.05, 4, optimizer="sgd", embedding_size=5, memory_size=6)


class TestContract(Contract):
    ignores_units = True
    agent = TINY
    env = TrainableLibrary(
        (nn.Dense(2),), quadrants, training=quadrants, max_length=2, train_steps=1, batch_size=7
    )
    changes: ClassVar = {"rollout_length": 4}

    def ends(self):
        updates = self.case().updates
        return updates[0].before, updates[-1].after

    def test_the_library_learns_and_stays_the_same_in_all_environments(self):
        start, end = (jax.tree.leaves(state.actors.env_state.library) for state in self.ends())
        for before, after in zip(start, end, strict=True):
            assert (after == after[0]).all() and (after != before).any()

    def test_evaluation_gets_the_trained_library(self):
        state = self.ends()[1]
        drafts = state.actors.env_state
        broken = drafts._replace(library=jax.tree.map(lambda x: x * np.nan, drafts.library))
        for library, finite in ((drafts, True), (broken, False)):
            state = state.replace(actors=state.actors.replace(env_state=library))
            scores = jaxrl.evaluate(self.agent, state, self.env, KEY, 16)
            assert np.isfinite(scores["return"]).all() == finite

    def test_the_heads_start_small_and_the_embedding_stays_fixed(self):
        start, end = (state.agent.shared["model"].params for state in self.ends())
        policy, value = start["policy"]["head"]["logits"], start["value"]["Dense_0"]
        np.testing.assert_allclose(np.linalg.norm(policy["kernel"], axis=0), 0.01, rtol=1e-4)
        np.testing.assert_allclose(np.linalg.norm(value["kernel"], axis=0), 1, rtol=1e-4)
        chex.assert_trees_all_equal(start["policy"]["torso"], end["policy"]["torso"])

    def test_a_zero_gradient_is_clipped_without_harm(self):
        state, window, _, _ = self.case().updates[0]
        idle = window.replace(steps=window.steps.replace(last=np.ones_like(window.steps.last)))
        after, metrics = jax.jit(lambda w: self.agent.learn(state.agent, w, KEY, 0.0, None))(idle)
        assert metrics["grad_norm"] == 0
        chex.assert_trees_all_equal(after, state.agent)


@functools.cache
def frozen():
    return jaxrl.make_env("ModuleLibrary-frozen", max_length=4, validation_size=16)


@pytest.mark.learning
def test_it_finds_the_right_composition():
    agent = Librarian(0.02, entropy_weight=0.05, embedding_size=12, memory_size=16)
    state, metrics = jaxrl.train(agent, frozen(), KEY, 60_000)
    assert metrics["episode_return"][-10:].mean() > 0.9
    assert outcome(agent, state, frozen(), KEY) == "composition (1, 0, 2)"


def test_the_report_names_the_compositions(capsys):
    scores = {"eval": {"return": 1.0}, "eval_greedy": {"return": 1.0}}
    runs = [
        {"status": "finished", "overrides": {}, "outcome": f"composition ({chosen})", **scores}
        for chosen in ("3", "1, 0", "1, 0")
    ]
    timings = dict.fromkeys(("steps_per_second", "train_seconds", "compile_seconds"), 1)
    conclude({"runs": runs, **timings}, "folder")
    assert "composition (1, 0) in 2 of 3 runs" in capsys.readouterr().out


@pytest.mark.parametrize(("asked", "rows"), [(1, 5), (5, 5), (6, 10)])
def test_a_rollout_holds_whole_episodes(asked, rows):
    assert TINY.replace(rollout_length=asked).batch_shape(frozen().spec) == (rows, 4)


def test_it_refuses_other_environments():
    with pytest.raises(BadInput, match="needs a library"):
        jaxrl.init(TINY, jaxrl.make_env("SparseGrid"), KEY)
