"""The table that the experiments fill seed by seed."""

import importlib

import pytest

import jaxrl
from tests import tiny

SETTINGS = {"steps": 64, "num_envs": 2, "rollout_length": 8, "hidden_sizes": (3,), "quiet": True}
SETTINGS |= {"eval_episodes": 2, "tensorboard": False}


@pytest.fixture
def trials(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tiny.ROOT / "experiments")
    return importlib.import_module("trials").Trials("t", tmp_path / "runs", tmp_path)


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
    assert int(jaxrl.load(trials.folder(env, "plain", 100))[1].updates) == 4

    trials.runs = tmp_path / "elsewhere"
    trials.fill(env, "plain", 2, "a2c", lambda folder: {"more": 7}, **SETTINGS)
    assert not trials.folder(env, "plain", 100).exists()
    kept, added = trials.rows(env, "plain")
    assert (kept, added["seed"], added["more"]) == (first | {"more": ""}, "101", "7")
