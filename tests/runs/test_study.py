"""`jaxrl study`, and the report that it shares with `compare`."""

import csv
import math
import shutil
import subprocess
import time
import tomllib

import numpy as np
import pytest

from jaxrl import BadInput, runs
from jaxrl.cli import main
from jaxrl.runs.output import aggregates, tables
from jaxrl.runs.studies import trials
from jaxrl.runs.studies.design import Budget, Part
from jaxrl.runs.studies.searches import Search, propose
from tests import tiny

pytest.importorskip("optuna")
ENV, ODD = "tests.probes:Echo", r"A2C $x_1$ & 5% \b"
TEXT = f"""
tasks = ["{ENV}"]
seeds = 2
steps = 96
trials = 4
parallel-trials = 2
time_limit = 3
num_envs = 2
rollout_length = 4
hidden_sizes = []
eval_episodes = 4
devices = 1
log_every = 48

[methods.Plain]
agent = "a2c"

[methods.'{ODD}']
agent = "a2c"
search.learning_rate = {{ low = 1e-2, high = 1, log = true }}
search.entropy-weight = [0.0, 0.1]
"""


def command(file, out, *more):
    return ["study", str(file), "--out", str(out), "--env", ENV, *more]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("study") / "study.toml").write_text(TEXT)
    return path


@pytest.fixture(scope="module")
def done(file):
    assert main(command(file, file.parent / "out")) == 0
    return file.parent / "out"


def results(out):
    return [(out / name).read_text() for name in ("trials.csv", "results.md", "settings.tex")]


def test_the_best_trial_is_trained_on_seeds_that_did_not_tune(done):
    rows = list(csv.DictReader((done / "trials.csv").read_text().splitlines()))
    assert [row["method"] for row in rows] == [ODD] * 4
    tuned = [
        run for x in sorted(done.glob("tuning/*/*/batch-?")) for run in tiny.summary(x)["runs"]
    ]
    assert [(float(x["score"]), float(x["learning_rate"])) for x in rows] == [
        (run["eval"]["return"], run["overrides"]["learning_rate"]) for run in tuned
    ]
    [final] = done.glob("final/1-*/*")
    rate = tomllib.loads((final / "config.toml").read_text())["learning_rate"]
    [chosen] = [row for row in rows if float(row["learning_rate"]) == rate]
    assert float(chosen["score"]) == max(float(row["score"]) for row in rows)
    assert [run["seed"] for run in tiny.summary(final)["runs"]] == [100, 101]
    assert {run["seed"] for run in tuned} == {0}
    scores = runs.compare(done, quiet=True).scores
    assert [len(x) for method in scores.values() for x in method.values()] == [2, 2]


def test_names_stay_text_and_fonts_are_truetype(done):
    assert r"A2C \$x\_1\$ \& 5\% \textbackslash{}b &" in (done / "overall.tex").read_text()
    assert r"| A2C \$x_1\$ \& 5% \\b |" in (done / "results.md").read_text()
    for name in ("comparison", "curves", "profiles"):
        data = (done / f"{name}.pdf").read_bytes()
        assert b"/FontFile2" in data and b"/Type3" not in data
    table = tables.Table(["[a]", "b--c(λ)"], [["*x|y", "-1.5 [-2.0, 3.0]"]])
    assert r"{}[a] & b-{}-c($\lambda$)" in tables.latex(table)
    assert r"{}*x\textbar{}y & $-$1.5 [$-$2.0, 3.0]" in tables.latex(table)


def test_a_finished_study_trains_nothing_and_a_changed_one_is_refused(done, tmp_path, monkeypatch):
    out, file = shutil.copytree(done, tmp_path / "out"), tmp_path / "mine.toml"
    monkeypatch.setattr(trials, "_finish", None)
    file.write_text("\ufeff# a comment\r\n" + TEXT.replace("parallel-trials", "parallel_trials"))
    runs.study(file, out, trusted=[ENV], quiet=True)
    assert results(out) == results(done)
    file.write_text(TEXT.replace("high = 1,", "high = 2,"))
    with pytest.raises(BadInput, match=r"mine\.toml has changed.*search\.learning_rate\.high"):
        runs.study(file, out, trusted=[ENV])


def test_it_goes_on_after_a_kill_with_jobs_to_the_same_results(file, done, tmp_path):
    out = tmp_path / "out"
    with subprocess.Popen([*tiny.JAXRL, *command(file, out)], cwd=tiny.ROOT) as process:
        while not list(out.glob("tuning/*/*/batch-1/config.toml")) and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    assert not list(out.glob("final/1-*"))
    assert main(command(file, out, "--executor", "local")) == 0
    assert len(list(out.glob("jobs/*_result.pkl"))) == 1
    assert results(out) == results(done)


def test_a_diverged_trial_is_the_worst(tmp_path):
    text = TEXT.replace("[0.0, 0.1]", "[3e38, 0.0]").replace("parallel-trials = 2", "")
    (file := tmp_path / "study.toml").write_text(text + 'optimizer = "sgd"\nmax_grad_norm = "none"')
    assert main(command(file, tmp_path / "out", "--part", "1")) == 0
    [batch], [final] = (list(tmp_path.glob(x)) for x in ("out/tuning/*/*/batch-0", "out/final/*/*"))
    assert {run["status"] for run in tiny.summary(batch)["runs"]} == {"diverged", "finished"}
    assert tomllib.loads((final / "config.toml").read_text())["entropy_weight"] == 0


def test_a_setting_is_trained_once_and_one_that_is_refused_is_the_worst(tmp_path, monkeypatch):
    def finish(part, folder, settings, quiet):
        sweeps.append(settings.get("sweep", settings).get("minibatches"))

    sweeps, flags = [], {"steps": 8, "num_envs": 2, "rollout_length": 2}
    monkeypatch.setattr(trials, "_finish", finish)
    monkeypatch.setattr(trials, "_scores", lambda *_: [[n, 0] for n in sweeps[-1]])
    part = Part("PPO", ENV, "x", "ppo", flags, {"minibatches": Search([1, 4], True)})
    found = trials.train(part, Budget(trials=24), tmp_path, True)
    assert {(x.settings["minibatches"], x.score) for x in found} == {
        (1, 1),
        (2, 2),
        (3, -math.inf),
        (4, 4),
    }
    assert sorted(np.concatenate(sweeps[:-1])) == [1, 2, 4] and sweeps[-1] == 4
    listed = part._replace(searches={"minibatches": Search([1, 2])})
    assert [x.score for x in trials.train(listed, Budget(), tmp_path / "other", True)] == [1, 2]


def test_the_earlier_stages_of_an_agent_count_towards_the_budget(tmp_path):
    agent, env = "tests.runs.test_budget:Counting", "tests.runs.test_budget:Short"
    text = f"""
    tasks = ["{env}"]
    steps = 36
    seeds = 1
    devices = 1
    methods.Plain = {{ agent = "{agent}" }}
    methods.Staged = {{ agent = "{agent}", first_stage = 12 }}
    """

    def study(text):
        (file := tmp_path / "study.toml").write_text(text)
        return runs.study(file, tmp_path / "out", trusted=[agent, env])

    with pytest.raises(BadInput, match="earlier stages take 36 steps of the 36"):
        study(text.replace("12", "36"))
    with pytest.raises(BadInput, match="first_stage changes the number of steps"):
        study(text.replace("first_stage = 12", "search.first_stage = [6, 12]"))
    assert "Unequal" not in str(study(text).notes)
    steps = [tiny.rows(folder)[-1]["env_steps"] for folder in tmp_path.glob("out/final/*/*")]
    assert steps == ["36", "36"]


def test_a_study_overwrites_no_file_of_the_users(file, done, tmp_path):
    for written in {x.name for x in done.iterdir()} - {"study.lock.toml"}:
        (tmp_path / written).touch()
        with pytest.raises(BadInput, match="would overwrite"):
            runs.study(file, tmp_path, trusted=[ENV])
        (tmp_path / written).unlink()


def test_later_proposals_leave_a_region_that_diverges():
    searches = {"rate": Search([0.0, 1.0], True), "epochs": Search([1, 9], True)}
    first = propose(searches, [], 16)
    done = [(x, x["rate"] if x["rate"] < 0.5 else -math.inf) for x in first]
    later = propose(searches, done, 8)
    assert first == propose(searches, [], 16) and {type(x["epochs"]) for x in later} == {int}
    assert 0.25 < np.median([x["rate"] for x in later]) < 0.55


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('agent = "a2c"\n\n', 'agent = "this:A"\n', "add --agent this:A "),
        (ENV, "this:make", "add --env this:make "),
        ("search.learning_rate", "search.learning_rat", "Did you mean 'learning_rate'"),
        ("low = 1e-2", "low = 0", "low above 0"),
        ("[0.0, 0.1]", "[0.0, -1]", "must be at least 0"),
        ("[0.0, 0.1]", "0.1", "list of choices"),
        ("[0.0, 0.1]", "[0.0]\nsteps = 9", "All methods get the same steps"),
        ("[0.0, 0.1]", "[0.0]\naction_repeat = 2", "would play different tasks"),
        ("[0.0, 0.1]", "[0.0]\nsearch.sticky_actions = [0.1, 0.2]", "changes the task"),
        ("seeds = 2", 'track = "wandb"', "cannot set track"),
        ("\ntrials = 4", "\ntrails = 4", "Did you mean 'trials'"),
        ("seeds = 2", 'metric = "success"', "Unknown metric 'success'"),
        ("seeds = 2", 'baseline = "Plane"', "Did you mean 'Plain'"),
        ("seeds = 2", "reference = { other = [0, 1] }", "reference needs"),
        ("seeds = 2", 'init_from = "absent"', "no folder absent"),
        ("steps = 96", "", "needs a budget"),
        (f'"{ENV}"', f'"{ENV}", {{ env = "{ENV}" }}', "twice"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(old, new, message, tmp_path, capsys):
    (file := tmp_path / "study.toml").write_text(TEXT.replace(old, new))
    assert main(command(file, tmp_path / "out")) == 2
    assert message in (told := capsys.readouterr()).err and not told.out
    assert not (tmp_path / "out").exists()


def test_a_zipped_sweep_needs_equally_many_values(tmp_path):
    with pytest.raises(BadInput, match="equally many values"):
        tiny.train(tmp_path, zip_sweep=True, sweep={"clip": [0.1, 0.2], "gamma": [0.9]})


def test_profiles_and_bands_agree_with_the_estimates():
    share, low, high = aggregates.profile([[0, 1, 2, 3], [2, 2]], np.array([-1, 1.5, 3]))
    assert share.tolist() == [1, 0.75, 0] and (low[1], high[1]) == (0.5, 1)
    values = np.random.default_rng(0).normal(size=(10, 1))
    mean, low, high = aggregates.interquartile_mean([values[:, 0]])
    np.testing.assert_allclose(
        aggregates.interquartile_band(values)[:, 0], [low, mean, high], atol=0.05
    )
