"""Any file of a run may be missing, cut short or edited."""

import errno
import os
import re
import shutil

import chex
import numpy as np
import pytest

import jaxrl
from jaxrl import BadInput, runs
from jaxrl.cli import main
from jaxrl.runs.store import checkpoints
from jaxrl.runs.store.metrics import gaps, read_metrics
from jaxrl.runs.store.results import read_results
from jaxrl.runs.store.schema import PARTS
from tests import tiny
from tests.tiny import ENV, outcome, rows

pytestmark = pytest.mark.usefixtures("quick")

LAST, BEFORE = "checkpoints/group-0/40", "checkpoints/group-0/30"
IN_A_CHECKPOINT = ["record.json", "checksum", "config.toml", *(f"{part}.npz" for part in PARTS)]
DAMAGES = ["missing", "empty", "cut", "flipped"]


def damage(file, how):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0x80
    contents = {"empty": b"", "cut": data[: len(data) // 4], "flipped": data}
    file.unlink() if how == "missing" else file.write_bytes(contents[how])


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def resume(folder, **options):
    return runs.resume(folder, env=ENV, quiet=True, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refusal(folder, **options):
    """What `resume` says, which must have changed nothing."""
    before = contents(folder)
    with pytest.raises(BadInput) as refused:
        resume(folder, **options)
    assert contents(folder) == before
    return str(refused.value)


@pytest.mark.parametrize("how", DAMAGES)
@pytest.mark.parametrize("name", IN_A_CHECKPOINT)
def test_a_damaged_checkpoint_is_named_and_kept_and_the_one_before_is_used(
    finished, copy, name, how, capsys
):
    damage(copy / LAST / name, how)
    held = sorted(contents(copy / LAST).values())
    resume(copy)
    assert re.search(rf"group-0/40.*{name}.* Falling back to .*/30", capsys.readouterr().err)
    assert outcome(copy) == outcome(finished)
    assert sorted(contents(copy / "replaced" / "group-0-40.1").values()) == held
    for kept, original in (("metrics.1.csv", "metrics.csv"), ("summary.1.json", "summary.json")):
        assert (copy / "replaced" / kept).read_bytes() == (finished / original).read_bytes()


@pytest.mark.parametrize("how", DAMAGES)
@pytest.mark.parametrize("name", ["summary.json", "checkpoints/groups.json"])
def test_what_can_be_worked_out_again_is(finished, copy, name, how, capsys):
    damage(copy / name, how)
    left = contents(copy).get(copy / "summary.json")
    resume(copy)
    assert outcome(copy) == outcome(finished)
    assert (copy / "checkpoints/groups.json").read_text().split() == ["[", "[", "0", "]", "]"]
    if (name, how) != ("summary.json", "missing"):
        assert name in capsys.readouterr().err
    if name == "summary.json" and how != "missing":
        assert (copy / "replaced" / "summary.1.json").read_bytes() == left


@pytest.mark.parametrize("how", DAMAGES)
def test_a_damaged_config_is_refused_and_its_copy_mends_it(finished, copy, how):
    damage(copy / "config.toml", how)
    spare = re.search(r"(\S+) is a copy of the settings", refusal(copy))[1]
    shutil.copy(spare, copy / "config.toml")
    resume(copy)
    assert outcome(copy) == outcome(finished)


def test_an_edited_config_is_refused_or_told_by_its_line(copy, capsys):
    config = copy / "config.toml"
    line = config.read_text().splitlines().index("gamma = 0.995") + 1
    edit(config, "gamma = 0.995", "gamma = 2")
    assert f"config.toml, line {line}: gamma is 2" in refusal(copy)
    edit(config, "gamma = 2", "")
    assert "has lost the setting gamma. Put its line back from" in refusal(copy)
    edit(config, "\n\ngae_lambda", "\ngamma = 0.5  # why not\ngae_lambda")
    resume(copy, steps=984)
    assert f"line {line}: gamma is 0.5, but was 0.995" in capsys.readouterr().err
    assert "# why not" in (copy / "replaced" / "config.1.toml").read_text()
    edit(config, "seeds = 1", "seeds = 2")
    assert "lists 1 runs" in refusal(copy)


def test_runs_cannot_be_given_another_seed(copy):
    edit(copy / "config.toml", "\nseed = 0", "\nseed = 7")
    assert re.search(r"config.toml, line \d+: the runs began from seed 0", refusal(copy))


def test_results_are_not_read_with_defaults_for_what_a_config_has_lost(copy):
    config = copy / "config.toml"
    config.write_text(config.read_text().partition("[env_options]")[0])
    with pytest.raises(BadInput, match=r"config.toml ends at line \d+"):
        read_results(copy, pytest.fail)


@pytest.mark.parametrize("summary", [True, False])
@pytest.mark.parametrize("gone", ["checkpoints", "checkpoints/group-0"])
def test_without_checkpoints_resume_refuses_and_the_results_remain(copy, gone, summary):
    shutil.rmtree(copy / gone)
    if not summary:
        (copy / "summary.json").unlink()
    assert "has no checkpoint. Restore it from a copy" in refusal(copy)
    with pytest.raises(BadInput, match=r"has no checkpoint. Restore"):
        jaxrl.load(copy, env=ENV)
    [run] = read_results(copy, pytest.fail).runs
    assert (len(run.rows), run.gaps, bool(run.entry)) == (14, [], summary)


def test_a_run_killed_before_its_first_checkpoint_starts_again(finished, tmp_path, capsys):
    def kill(row):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tiny.train(tmp_path, callback=kill)
    resume(tmp_path)
    assert "1 rows from after the checkpoint" in capsys.readouterr().err
    assert outcome(tmp_path) == outcome(finished)


def test_with_no_whole_policy_nothing_is_overwritten(copy):
    for checkpoint in (LAST, BEFORE):
        damage(copy / checkpoint / "policy.npz", "flipped")
    assert "policy.npz are damaged or missing, and there is no earlier" in refusal(copy)


def test_a_policy_loads_and_trains_on_without_the_other_parts(finished, copy, capsys):
    for part in ("environments", "optimizer", "experience"):
        for checkpoint in (LAST, BEFORE):
            (copy / checkpoint / f"{part}.npz").unlink()
    with pytest.warns(match=r"policy is whole|start"):
        agent, state = jaxrl.load(copy, env=ENV)
    env, key = runs.load_env(copy, env=ENV), np.zeros(2, np.uint32)
    whole = jaxrl.load(finished, env=ENV)[1]
    chex.assert_trees_all_equal(*(jaxrl.evaluate(agent, x, env, key, 2) for x in (state, whole)))
    models = [x.agent.shared["inner"]["inner"]["model"] for x in (state, whole)]
    chex.assert_trees_all_equal(*(model.params for model in models))
    assert resume(copy, steps=984)["runs"][0]["status"] == "finished"
    assert "Episodes start again" in capsys.readouterr().err
    assert rows(copy)[:-1] == rows(finished)


@pytest.mark.parametrize("how", ["missing", "empty", "cut"])
def test_missing_rows_are_told_by_their_steps(finished, copy, how, capsys):
    damage(copy / "metrics.csv", how)
    left, end = read_metrics(copy / "metrics.csv")[1], int(rows(finished)[-1]["env_steps"])
    last = int(left[-1]["env_steps"]) if left else 0
    resume(copy, steps=1200)
    assert f"lacks the rows of run 0 between steps {last} and {end}." in capsys.readouterr().err
    after = int(rows(copy)[len(left)]["env_steps"])
    assert read_results(copy, print).runs[0].gaps == [(last, after)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (lambda _: "0,123,4", "values too few"),
        (lambda row: row + ",1", "1 values too many"),
        (lambda row: row, "repeats line 15"),
        (lambda row: "7" + row[1:], "is of run 7"),
        (lambda row: "x" + row[1:], "'x' for run"),
        (lambda row: row + " oops", "must be a number"),
    ],
)
def test_a_wrong_row_is_named_by_its_line(copy, line, words):
    text = (copy / "metrics.csv").read_text()
    (copy / "metrics.csv").write_text(text + line(text.splitlines()[-1]) + "\n")
    assert re.search(f"metrics.csv, line 16, .*{words}.* delete that line", refusal(copy))


def test_an_unfinished_row_is_named_and_kept(finished, copy, capsys):
    with open(copy / "metrics.csv", "a") as file:
        file.write("0,123,4")
    resume(copy)
    assert "metrics.csv, line 16, was never finished" in capsys.readouterr().err
    assert outcome(copy) == outcome(finished)
    assert (copy / "replaced" / "metrics.1.csv").read_text().endswith("0,123,4")


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace("\n", ",\n").rstrip(),
        lambda text: text.replace("\n0,", "\n0.0,"),
        lambda text: text.replace(",", ", ") + "\n,,,\n",
    ],
)
def test_metrics_as_an_editor_saves_them_read_the_same(finished, tmp_path, saved):
    (tmp_path / "m.csv").write_bytes(saved((finished / "metrics.csv").read_text()).encode())
    assert read_metrics(tmp_path / "m.csv") == read_metrics(finished / "metrics.csv")


@pytest.mark.parametrize(
    ("updates", "evaluates", "expected"),
    [
        ([3, 6, 9, 10, 12, 15], False, []),
        ([3, 6, 12, 15], False, [(60, 120)]),
        ([9, 12, 15], False, [(0, 90)]),
        ([3, 40], False, [(30, 400)]),
        ([2, 3, 4, 6, 8, 9, 10, 12], True, []),
        ([2, 3, 4, 10, 12], True, [(40, 100)]),
    ],
)
def test_gaps_are_where_rows_were_due(updates, evaluates, expected):
    others = {"eval_return": "nan"} if evaluates else {}
    table = [{"update": n, "env_steps": 10 * n, "stage": 0, **others} for n in updates]
    assert gaps(table, log_every=30) == expected


def test_a_checkpoint_that_is_pruned_while_it_is_read_is_not_taken_for_damaged(copy, monkeypatch):
    group, read = checkpoints.Checkpoints(copy / "checkpoints", 0), checkpoints._read
    saved = group.restore(pytest.fail)
    states = {which: saved.parts(which, None) for which in ("latest", "best")}

    def overtaken(path):
        if path.name == "40":
            for update in (50, 60):
                group.save(saved.record | {"update": update}, states, saved.config)
        return read(path)

    monkeypatch.setattr(checkpoints, "_read", overtaken)
    assert group.restore(pytest.fail, to_train=False).record["update"] == 60


@pytest.mark.parametrize(
    "writer", ["numpy.savez", "tensorboardX.record_writer.RecordWriter.flush", "os.fsync"]
)
def test_a_full_disk_gives_one_line_and_the_run_resumes(
    finished, copy, monkeypatch, writer, capfd, caplog
):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    shutil.rmtree(copy / LAST)
    resume(copy, callback=lambda _: os.kill(os.getpid(), 15))
    capfd.readouterr()
    with monkeypatch.context() as patch:
        patch.setattr(writer, full)
        assert main(["resume", str(copy), "--env", ENV]) == 1
    [line] = capfd.readouterr().err.splitlines()
    assert re.fullmatch(
        rf"error: .*No space left on device \({copy}/.*\)\. What was saved .*", line
    )
    assert not caplog.records
    resume(copy)
    assert outcome(copy) == outcome(finished)
