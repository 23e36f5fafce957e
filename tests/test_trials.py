"""The table that the experiments fill seed by seed."""

import importlib

import pytest

import jaxrl
from jaxrl.runs.config.layers import resolve
from tests import tiny

SETTINGS = {"steps": 64, "num_envs": 2, "rollout_length": 8, "hidden_sizes": (3,), "quiet": True}
SETTINGS |= {"eval_episodes": 2, "tensorboard": False}


@pytest.fixture
def trials(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tiny.ROOT / "experiments")
    return importlib.import_module("trials").Trials("t", tmp_path / "runs", ("entropy",), tmp_path)


def test_a_stopped_seed_goes_on_and_a_stored_one_is_kept(trials, tmp_path):
    def stop(row):
        raise KeyError

    env = "CartPole-v1"
    with pytest.raises(KeyError):
        trials.fill(env, "plain", 1, "a2c", callback=stop, **SETTINGS)
    assert not trials.rows(env, "plain")
    trials.fill(env, "plain", 1, "a2c", **SETTINGS)
    [first] = trials.rows(env, "plain")
    assert first["cpu_seconds"] == ""
    assert int(jaxrl.load(trials.folder(env, "plain"))[1].updates) == 4

    trials.runs = tmp_path / "elsewhere"
    trials.fill(env, "plain", 2, "a2c", lambda folder: {"more": 7}, **SETTINGS)
    assert not trials.folder(env, "plain", 100).exists()
    kept, added = trials.rows(env, "plain")
    assert (kept, added["seed"], added["more"]) == (first | {"more": ""}, "101", "7")
    ends = [curve[-1].tolist() for curve in trials.curves(env, "plain", "entropy")]
    assert ends == [[int(row["env_steps"]), float(row["entropy"])] for row in (kept, added)]


def test_a_curve_leaves_out_rows_without_a_value(trials):
    rows = [f"e,m,100,{steps},{value}" for steps, value in enumerate(["nan", "2", "", "4"])]
    path = trials.results / f"{trials.name}_curves.csv"
    path.write_text("\n".join(["env,method,seed,env_steps,entropy", *rows]))
    assert trials.curves("e", "m", "entropy")[0].tolist() == [[1, 2], [3, 4]]


@pytest.mark.learning
def test_the_oracle_has_the_settings_of_i2a_and_trains(trials):
    experiment, env = importlib.import_module("i2a"), "MiniPacman-rush"
    settings = experiment.settings(env, "oracle", "small")
    short = {"steps": 128, "baseline_steps": 128, "model_steps": 32, "eval_episodes": 1}
    trials.fill(env, "oracle", 1, **settings | short, eval_max_length=4, quiet=True)
    folder = trials.folder(env, "oracle")
    oracle = jaxrl.load(folder, agent=settings["agent"], env=settings["source"])[0]
    own = resolve("i2a", env, preset="small").make_agent({})
    differing = {name for name, value in vars(own).items() if getattr(oracle, name) != value}
    assert differing == {"baseline_steps", "model_steps", "late_model_learning_rate"}
    played = jaxrl.runs.load_env(folder, env=settings["source"])
    assert played.spec == jaxrl.make_env(env, rows=9, columns=11).spec
