"""Run folders that the release wrote still open, through the public names and commands alone.

Further training and sampled episodes are not compared bit for bit, since random streams may change.
"""

import collections
import csv
import json
import shutil
import tarfile
import tomllib

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from tests.released.write_runs import ARCHIVES, RUNS, actions, digests, experience


@pytest.fixture(scope="module", params=RUNS)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with tarfile.open(ARCHIVES / f"{request.param}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall(folder)
    return folder


def command(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def runs_of(folder):
    return json.loads((folder / "summary.json").read_text())["runs"]


def rows_of(folder):
    with open(folder / "metrics.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.filterwarnings("error::UserWarning")  # no part may have to start again
@pytest.mark.parametrize("which", ["latest", "best"])
def test_it_loads_with_the_stored_weights(stored, which):
    recorded = json.loads((stored / "expected.json").read_text())
    expected = recorded[which]
    for number, run in enumerate(runs_of(stored / "run")):
        _, state = jaxrl.load(stored / "run", run=number, best=which == "best")
        assert collections.Counter(expected[number]) <= collections.Counter(digests(state))
        assert which == "best" or int(state.env_steps) == run["env_steps"]
        if which == "latest" and "experience" in recorded:  # the oldest archives lack it
            kept = collections.Counter(recorded["experience"][number])
            assert kept <= collections.Counter(experience(state))


def test_it_evaluates(stored, capsys):
    last = len(runs_of(stored / "run")) - 1
    command("eval", stored / "run", "--episodes", 2, "--run", last)
    text = capsys.readouterr().out
    assert "return" in text
    assert "nan" not in text.split()


def test_its_export_acts_as_the_release_did(stored, tmp_path):
    last, out = len(runs_of(stored / "run")) - 1, tmp_path / "policy.jax"
    command("export", stored / "run", "--greedy", "--run", last, "--out", out)
    with np.load(stored / "policy.npz") as file:
        inputs = dict(file)
    expected = inputs.pop("action")
    taken = actions(jax.export.deserialize(bytearray(out.read_bytes())), inputs)
    assert taken.dtype == expected.dtype
    np.testing.assert_allclose(taken, expected, rtol=1e-4, atol=1e-6)


def test_it_resumes(stored, tmp_path):
    folder = shutil.copytree(stored / "run", tmp_path / "run")
    before, logged = runs_of(folder), rows_of(folder)
    stopped = "stopped" in stored.name
    assert {run["status"] for run in before} == {"interrupted" if stopped else "finished"}
    total = tomllib.loads((folder / "config.toml").read_text())["steps"] + (0 if stopped else 48)
    command("resume", folder, *([] if stopped else ["--steps", total]))

    rows = rows_of(folder)
    assert [{name: row[name] for name in logged[0]} for row in rows[: len(logged)]] == logged
    for number, (old, new) in enumerate(zip(before, runs_of(folder), strict=True)):
        assert new["status"] == "finished"
        assert (new["seed"], new["overrides"]) == (old["seed"], old["overrides"])
        assert new["env_steps"] > old["env_steps"]
        assert np.isfinite(new["eval"]["return"])
        # Each update logs a row, and the 48 steps that are left take two.
        done = max(int(row["update"]) for row in logged)
        added = [int(row["update"]) for row in rows[len(logged) :] if row["run"] == str(number)]
        assert added == [done + 1, done + 2]
        assert int(jaxrl.load(folder, run=number)[1].env_steps) == new["env_steps"]
