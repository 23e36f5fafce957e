"""The real trackers, offline: what they stored is read back."""

import json
import math
import os
import struct
import sys

import pytest

from jaxrl import BadInput
from jaxrl.cli import main
from jaxrl.runs.config.layers import resolve
from jaxrl.runs.config.plan import list_runs
from jaxrl.runs.output import tracking
from jaxrl.runs.output.tracking import Tracking, check_tracker
from jaxrl.runs.store.folder import Folder
from jaxrl.runs.store.results import read_results
from tests import tiny


@pytest.fixture(scope="module", autouse=True)
def _offline(tmp_path_factory):
    home = tmp_path_factory.mktemp("trackers")
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        **{f"WANDB_{kind}_DIR": str(home) for kind in ("CACHE", "CONFIG", "DATA")},
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)  # where MLflow then keeps its database
        for name in [x for x in os.environ if x.startswith(("WANDB_", "MLFLOW_"))]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        yield
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


def wandb_records(path):
    """The records of a .wandb file: LevelDB's log format, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        length, kind = struct.unpack_from("<HB", data, at + 4)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pending)
            pending = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


def stored_by_wandb(folder):
    def values(items):
        return {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items}

    runs = {}
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        run = runs.setdefault(path.name, {"settings": {}, "returns": [], "final": {}})
        for record in wandb_records(path):
            run["settings"] |= {key: str(x) for key, x in values(record.config.update).items()}
            run["final"] |= values(record.summary.update)
            if "episode_return" in (row := values(record.history.item)):
                run["returns"].append((row["env_steps"], row["episode_return"]))
    return list(runs.values())


def stored_by_mlflow(folder):
    from mlflow import MlflowClient

    client = MlflowClient()
    found = client.search_runs([client.get_experiment_by_name("jaxrl").experiment_id])
    runs = []
    for run in (each for each in found if each.data.tags["folder"] == str(folder)):
        assert run.info.status != "RUNNING"
        tags, history = run.data.tags, client.get_metric_history(run.info.run_id, "episode_return")
        runs.append(
            {
                "settings": {k: tags.get(f"resumed.{k}", x) for k, x in run.data.params.items()},
                "returns": sorted((point.step, point.value) for point in history),
                "final": run.data.metrics | tags,
            }
        )
    return runs


def stored(name, folder):
    runs = {"wandb": stored_by_wandb, "mlflow": stored_by_mlflow}[name](folder)
    return sorted(runs, key=lambda run: run["settings"]["run"])


def opened(name, folder, steps=100):
    flags = {"steps": steps, "seed": 3, "sweep": {"clip": [0.1, 0.3]}, "env_options": {"g": 9.0}}
    config = resolve("ppo", "Pendulum-v1", flags=flags)
    return Tracking(name, Folder(folder), config, list_runs(config))


def rows(steps, *returns):
    return [
        {"run": run, "env_steps": steps, "episode_return": x, "loss (own)": 1.0}
        for run, x in enumerate(returns)
    ]


def entry(status, score=None):
    scores = score and {"return": score}
    return {"status": status, "env_steps": 200, "eval": scores, "eval_greedy": scores}


@pytest.mark.parametrize("name", tracking.TRACKERS)
def test_each_run_is_tracked_and_a_resumed_one_goes_on(name, tmp_path, capsys):
    first = opened(name, tmp_path)
    first.write(rows(50, 1.0, math.nan))
    first.write(rows(100, 2.0, -2.0))
    first.close()
    assert [run["final"]["status"] for run in stored(name, tmp_path)] == ["interrupted"] * 2

    second = opened(name, tmp_path, steps=200)
    second.write(rows(200, 3.0))
    second.finish({"runs": [entry("finished", 7.5), entry("diverged")]})
    second.close()
    assert "failed" not in capsys.readouterr().err
    good, bad = stored(name, tmp_path)
    assert good["returns"] == [(50, 1.0), (100, 2.0), (200, 3.0)]
    assert bad["returns"] == [(100, -2.0)]
    assert (good["final"]["status"], bad["final"]["status"]) == ("finished", "diverged")
    assert good["final"]["final_eval/return"] == 7.5
    wanted = {"agent": "ppo", "seed": "3", "clip": "0.3", "env_options.g": "9.0", "steps": "200"}
    assert wanted.items() <= bad["settings"].items()


@pytest.fixture
def trial(monkeypatch, request):
    """The variables that `wandb agent` sets, and the id that it chose for the run."""
    import wandb

    wandb.teardown()
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", name := request.node.name[-20:])
    yield name
    wandb.teardown()


def test_under_wandb_agent_every_run_is_tracked_by_its_real_id(trial, tmp_path, capsys):
    for steps in (50, 100):
        tracked = opened("wandb", tmp_path)
        tracked.write(rows(steps, 1.0, 2.0))
        assert [each.run.sweep_id for each in tracked.open.values()] == ["sweep", None]
        tracked.close()
    assert "failed" not in capsys.readouterr().err
    ids = json.loads((tmp_path / "wandb-runs.json").read_text())
    assert ids["0"] == trial
    assert {path.stem for path in tmp_path.rglob("*.wandb")} == {f"run-{x}" for x in ids.values()}
    returns = [run["returns"] for run in stored("wandb", tmp_path)]
    assert returns == [[(50, 1.0), (100, 1.0)], [(50, 2.0), (100, 2.0)]]
    later = opened("wandb", tmp_path / "later")
    later.write(rows(50, 3.0))
    assert later.open[0].id != trial
    later.close()


def test_under_wandb_agent_a_run_that_the_user_opened_is_left_alone(trial, tmp_path, capsys):
    import wandb

    with wandb.init(dir=tmp_path):
        tracked = opened("wandb", tmp_path / "run")
        tracked.write(rows(50, 1.0))
        tracked.close()
    assert [run["returns"] for run in stored("wandb", tmp_path / "run")] == [[(50, 1.0)]]


def test_the_flag_tracks_a_run_and_its_extension(tmp_path):
    folder, env = tmp_path / "run", ["--env", tiny.ENV]
    flags = tiny.as_flags(steps=480, track="mlflow")
    assert main(["train", "ppo", *env, *flags, "--out", str(folder)]) == 0
    assert main(["resume", str(folder), *env, "--steps", "960", "--track", "mlflow"]) == 0
    [tracked], [run] = stored("mlflow", folder), read_results(folder, pytest.fail).runs
    logged = [(int(row["env_steps"]), float(row["episode_return"])) for row in run.rows]
    assert tracked["returns"] == [point for point in logged if math.isfinite(point[1])]
    assert tracked["final"]["final_eval/return"] == run.entry["eval"]["return"]
    assert (tracked["settings"]["steps"], tracked["final"]["status"]) == ("960", "finished")


def test_a_failing_tracker_costs_one_warning(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing://")
    broken = opened("mlflow", tmp_path)
    broken.write(rows(50, 1.0, 2.0))
    broken.finish({"runs": [entry("finished", 1.0)] * 2})
    broken.close()
    assert capsys.readouterr().err.count("mlflow failed") == 1


def test_a_damaged_file_of_ids_is_named_and_kept(tmp_path, capsys):
    (ids := tmp_path / "mlflow-runs.json").write_text('{"0": "ab')
    opened("mlflow", tmp_path).write(rows(50, 1.0))
    assert "mlflow-runs.json is not valid JSON" in capsys.readouterr().err
    assert ids.read_text() == '{"0": "ab'


def test_what_cannot_be_tracked_is_refused(tmp_path, monkeypatch):
    check_tracker("wandb", 64)
    with pytest.raises(BadInput, match="65 runs are over the limit of 64"):
        check_tracker("wandb", 65)
    with pytest.raises(BadInput, match="Did you mean 'mlflow'"):
        check_tracker("ml-flow", 1)
    (tmp_path / "wandb").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for name in tracking.TRACKERS:
        monkeypatch.delitem(sys.modules, name, raising=False)
        with pytest.raises(BadInput, match=rf"pip install '.\[{name}\]'"):
            check_tracker(name, 1)
