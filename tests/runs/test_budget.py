"""`steps` and `eval_every` count valid steps, for each run by itself."""

import chex
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import BadInput, runs
from jaxrl.runs.store.results import read_results
from jaxrl.settings import static, traced
from jaxrl.spaces import Box, Discrete
from jaxrl.types import Agent, AgentState, Env, Spec, Stage, TimeStep
from tests import tiny

pytestmark = pytest.mark.usefixtures("quick")


class Short(Env):
    """With 4 rows in an update, episodes of 1 step give it 2 valid steps, and those of 3 give 3."""

    length: float = traced(1.0, "Steps in an episode.")
    poisoned: float = traced(2.0, "The progress from which the reward is NaN.")

    @property
    def spec(self):
        return Spec(Box((1,)), Discrete(2))

    def reset(self, key, progress):
        return 0, TimeStep.start(jnp.zeros(1))

    def step(self, time, action, key, progress):
        reward = jnp.where(progress >= self.poisoned, jnp.nan, 1.0)
        return time + 1, TimeStep.after(jnp.zeros(1), reward, time + 1 >= self.length)


class Counting(Agent):
    """Counts its updates, and reports its progress."""

    first_stage: int = static(0, "The steps of an earlier stage.")
    num_envs, rollout_length = 1, 4

    def init(self, spec, key):
        return AgentState(spec, {"updates": jnp.float32(0)})

    def act(self, state, memory, timestep, key, greedy):
        return jnp.int32(0), memory, ()

    def learn(self, state, trajectory, key, progress, axis_name):
        shared = {"updates": state.shared["updates"] + 1}
        return state.replace(shared=shared), {"progress": progress}

    def stages(self, steps):
        return [Stage("first", self, self.first_stage)] * bool(self.first_stage) + super().stages(
            steps
        )


OWN = {"agent": Counting, "env": Short}
BRIEF = {"steps": 20, "log_every": 1, "eval_episodes": 1, "tensorboard": False, "devices": 1}


def train(folder, **changes):
    settings = BRIEF | {"sweep": {"env.length": [1.0, 3.0]}} | changes
    return runs.run(Counting, Short, folder, quiet=True, **settings)["runs"]


def column(folder, name, run):
    return [float(row[name]) for row in tiny.rows(folder) if row["run"] == str(run)]


def stop_at(update):
    def callback(row):
        if row["update"] == update:
            raise runs.Stop

    return callback


@pytest.mark.parametrize("devices", [1, 2])
def test_each_run_gets_its_steps_anneals_by_them_and_then_waits(tmp_path, devices):
    assert [run["env_steps"] for run in train(tmp_path, devices=devices)] == [20, 21]
    for run, (each, updates) in enumerate([(2, 10), (3, 7)]):
        progress = column(tmp_path, "progress", run)
        np.testing.assert_allclose(progress, np.arange(updates) * each / 20, 1e-6)
        assert jaxrl.load(tmp_path, run=run, **OWN)[1].agent.shared["updates"] == updates


def test_idle_steps_count_in_a_folder_of_format_2(tmp_path):
    assert [run["env_steps"] for run in train(tmp_path / "new", count_idle_steps=True)] == [10, 15]
    text = (tmp_path / "new" / "config.toml").read_text()
    old = text.replace("format = 3", "format = 2").replace("count_idle_steps = true", "")
    (tmp_path / "old.toml").write_text(old)
    again = runs.run(Counting, Short, tmp_path / "old", config=tmp_path / "old.toml", quiet=True)
    assert [run["env_steps"] for run in again["runs"]] == [10, 15]
    (tmp_path / "new" / "config.toml").write_text(text.replace("steps = true", "steps = false"))
    with pytest.raises(BadInput, match="how a run counts its steps cannot change"):
        runs.resume(tmp_path / "new", **OWN)


def test_each_stage_counts_its_own_steps_across_a_resume(tmp_path):
    train(tmp_path, first_stage=4, steps=6, callback=stop_at(3))
    assert [x["env_steps"] for x in runs.resume(tmp_path, quiet=True, **OWN)["runs"]] == [10, 12]
    np.testing.assert_allclose(column(tmp_path, "progress", 1), [0, 0.75, 0, 0.5])


@pytest.mark.parametrize("update", [0, 4, 8])
def test_resuming_is_exact_also_while_a_run_waits(tmp_path, update):
    settings = {"log_every": 16, "eval_every": 7}
    train(tmp_path / "calm", **settings)
    train(tmp_path / "stopped", callback=stop_at(update), **settings)
    runs.resume(tmp_path / "stopped", quiet=True, **OWN)
    assert tiny.outcome(tmp_path / "stopped") == tiny.outcome(tmp_path / "calm")


def test_a_run_that_waited_goes_on_from_its_own_end(tmp_path):
    train(tmp_path)
    runs.resume(tmp_path, steps=30, quiet=True, **OWN)
    assert column(tmp_path, "update", 1) == list(range(1, 11))
    assert column(tmp_path, "env_steps", 1) == list(range(3, 31, 3))
    assert [run.gaps for run in read_results(tmp_path, pytest.fail).runs] == [[], []]


def test_evaluations_come_at_both_ends_and_first_past_each_multiple(tmp_path):
    train(tmp_path, steps=30, eval_every=7, log_every=1000)
    assert column(tmp_path, "env_steps", 0) == [0, 8, 14, 22, 28, 30]
    assert column(tmp_path, "env_steps", 1) == [0, 9, 15, 21, 30]
    assert [set(column(tmp_path, "eval_return", run)) for run in (0, 1)] == [{1}, {3}]
    assert [run.gaps for run in read_results(tmp_path, pytest.fail).runs] == [[], []]


def test_runs_that_diverge_within_one_chunk_each_keep_their_last_good_state(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrl.runs.execute.group.CHUNK_SECONDS", 1e9)
    ends = train(tmp_path, steps=40, log_every=40, sweep={"env.poisoned": [0.12, 2.0, 0.22]})
    assert [run.get("fault", {}).get("update") for run in ends] == [4, None, 6]
    assert [run["env_steps"] for run in ends] == [6, 40, 10]
    np.testing.assert_allclose(column(tmp_path, "progress", 1), [0.225, 0.725], 1e-6)
    with pytest.warns(match="diverged"):
        state = jaxrl.load(tmp_path, run=2, **OWN)[1]
    chex.assert_tree_all_finite(state)
    with np.load(tmp_path / "diverged" / "run-2.npz") as batch:
        assert np.isnan(batch["steps.reward"]).any()
