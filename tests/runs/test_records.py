"""A stored run is judged by its own record, whatever config.toml has come to say since."""

import json
import shutil
import signal
import tomllib

import pytest
import tomli_w

from jaxrl import BadInput, load, runs
from jaxrl.agents import PPO
from jaxrl.runs.config.format_2 import former_settings
from jaxrl.runs.output import aggregates
from tests.made_up import made_up

ENV = "tests.probes:Clock"
SMALL = {"num_envs": 2, "rollout_length": 3, "hidden_sizes": 2, "eval_episodes": 1, "devices": 1}
pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture(autouse=True)
def _few_resamples(monkeypatch):
    monkeypatch.setattr(aggregates, "RESAMPLES", 10)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, quick):
    """Three groups of one run each. Every episode's return is 3."""
    folder, sweep = tmp_path_factory.mktemp("sweep"), {"gamma": [0.7, 0.8, 0.9]}
    runs.run("a2c", ENV, folder, steps=12, sweep=sweep, wave_size=1, quiet=True, **SMALL)
    return folder


@pytest.fixture
def sweep(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "sweep")


def edit(folder, **changes):
    table = tomllib.loads((folder / "config.toml").read_text())
    (folder / "config.toml").write_text(tomli_w.dumps(table | changes))


def test_budgets_that_differ_by_one_step_are_noted(sweep, tmp_path):
    other = shutil.copytree(sweep, tmp_path / "other")
    for folder, steps in ((sweep, 1000), (other, 1001)):
        summary = json.loads((folder / "summary.json").read_text())
        for run in summary["runs"]:
            run["steps"] = steps
        (folder / "summary.json").write_text(json.dumps(summary))
        edit(folder, steps=steps)
    assert "1,001 steps" in " ".join(runs.compare([sweep, other]).notes)


def test_a_group_that_an_extension_did_not_reach_keeps_its_budget(sweep):
    def stop(row):
        if row["run"] == 1:
            signal.raise_signal(signal.SIGINT)

    def compared():
        found = runs.compare(sweep, skip_unfinished=True)
        assert "Unequal budgets" in " ".join(found.notes)
        return list(found.iqm)

    runs.resume(sweep, steps=48, env=ENV, callback=stop, quiet=True)
    methods = ["a2c steps=48 gamma=0.7", "a2c steps=12 gamma=0.9"]
    assert compared() == methods
    # The summaries of format 2 do not have the budget, but the checkpoints do.
    text = (sweep / "summary.json").read_text()
    older = [{k: x for k, x in run.items() if k != "steps"} for run in json.loads(text)["runs"]]
    (sweep / "summary.json").write_text(json.dumps({"runs": older}))
    assert compared() == methods
    (sweep / "summary.json").write_text(text)
    shutil.rmtree(sweep / "checkpoints")
    assert compared() == methods


def test_a_setting_that_was_edited_after_training_names_no_method(sweep, trained):
    edit(sweep, learning_rate=0.5)
    assert list(runs.compare([sweep, trained]).iqm) == list(runs.compare(trained).iqm)


def test_scores_stay_with_their_values_and_seeds_when_the_sweep_is_reordered(tmp_path):
    swept = {"max_grad_norm": ["none", 0.5], "epochs": [1, 2]}
    folder = made_up(tmp_path / "a", [20, 30, 40, 50], sweep=swept)
    before = runs.compare(folder).scores
    edit(folder, sweep={"epochs": [2, 1], "max_grad_norm": [0.5, "none"]}, seed=1)
    assert runs.compare(folder).scores == before
    made_up(tmp_path / "b", [60, 70, 80, 90], sweep=swept, seed=1)
    assert runs.compare(tmp_path).scores["ppo max_grad_norm=0.5 epochs=1"] == {
        "CartPole-v1": [40, 80]
    }


def test_a_run_keeps_its_environment_when_the_sweep_is_reordered(tmp_path):
    folder = made_up(tmp_path / "a", [20, 30], env=ENV, sweep={"env.limit": [4, 5]})
    edit(folder, sweep={"env.limit": [5, 4]})
    assert runs.load_env(folder, run=0, env=ENV).limit == 4


def test_weights_are_not_given_the_values_of_another_run(sweep):
    edit(sweep, sweep={"gamma": [0.9, 0.8, 0.7]})
    for opening in (load, runs.resume):
        with pytest.raises(BadInput, match="another order"):
            opening(sweep, env=ENV)


def test_evaluations_with_different_cuts_are_not_compared(sweep, trained):
    both = {"cut": sweep, "whole": trained}
    edit(sweep, eval_max_length=2)
    assert {x.value for x in runs.compare(both).iqm.values()} == {3}
    runs.resume(sweep, env=ENV, quiet=True)
    assert {x.value for x in runs.compare(sweep).iqm.values()} == {2}
    with pytest.raises(BadInput, match=r"after 2 steps in \S+ and after 100,000 steps"):
        runs.compare(both)


def test_each_task_may_have_its_own_cut_and_the_format_is_no_setting(tmp_path):
    former = former_settings(PPO, {})
    made_up(tmp_path / "a", [20], env="A", eval_max_length=50)
    made_up(tmp_path / "b", [30], env="B", format=2)
    made_up(tmp_path / "c", [40], env="B", seed=1, eval_max_length=100_000, format=3, **former)
    assert runs.compare(tmp_path).scores == {"ppo": {"A": [20], "B": [30, 40]}}


def test_a_budget_that_counted_idle_steps_is_not_the_same_budget(tmp_path):
    made_up(tmp_path / "a", [20], format=3, count_idle_steps=True)
    made_up(tmp_path / "b", [30], format=3, seed=1)
    found = runs.compare(tmp_path)
    assert list(found.iqm) == ["ppo count_idle_steps=true", "ppo count_idle_steps=false"]
    assert "only ppo count_idle_steps=true counted idle steps" in " ".join(found.notes)


@pytest.mark.parametrize(("env", "tasks"), [("A", 1), ("playground:PandaRobotiqPushCube", 2)])
def test_an_action_repeat_of_1_is_the_default_unless_a_task_may_have_its_own(tmp_path, env, tasks):
    made_up(tmp_path / "a", [20], env=env, format=3)
    made_up(tmp_path / "b", [30], env=env, format=3, seed=1, action_repeat=1)
    assert len(runs.compare(tmp_path).tasks) == tasks
