"""`compare`, on folders with made-up scores."""

import json
import math
import shutil
from pathlib import Path

import pytest
from PIL import Image

from jaxrl import BadInput, make_env
from jaxrl.cli import main
from jaxrl.runs import compare
from jaxrl.runs.config.layers import resolve
from jaxrl.runs.output import aggregates
from tests.made_up import made_up

HERE, RELEASED = Path(), Path(__file__).with_name("format-1").resolve()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(aggregates, "RESAMPLES", 200)


@pytest.fixture
def study():
    """Importing the agent would fail, and no folder has checkpoints."""
    made_up(HERE / "mine/a", [60, 110], "absent:Mine", "A", gamma=0.9)
    made_up(HERE / "mine/b", [-200, -100], "absent:Mine", "B", start=-500, gamma=0.99)
    made_up(HERE / "ppo/a", [35, 60], "ppo", "A", gamma=0.9)
    made_up(HERE / "ppo/b", [-400, -300], "ppo", "B", start=-500, gamma=0.99)


def notes(comparison):
    return " ".join(comparison.notes)


def test_scores_run_from_the_untrained_to_the_best(study):
    found = compare(".")
    assert found.ranges == {"A": (10, 110), "B": (-500, -100)}
    assert found.iqm["Mine"].value == pytest.approx((0.75 + 1) / 2)
    assert found.iqm["ppo"].value == pytest.approx((0.25 + 0.5) / 2)
    assert found.baseline == "ppo"
    assert found.improvement["Mine"].value == pytest.approx((3.5 / 4 + 1) / 2)
    assert "fewer than 10 seeds" in notes(found)
    assert compare(["ppo/b", "mine", "ppo/a", "./ppo/../ppo/a"]).iqm == found.iqm
    assert compare(".", greedy=True).scores["ppo"]["A"] == [36, 61]
    alone = compare(["mine/a", "ppo/a"], baseline="Mine")
    assert (alone.ranges, alone.iqm["Mine"].value) == ({}, 85)
    assert alone.improvement["ppo"].value == 0.5 / 4


def test_the_command_prints_draws_and_saves(study, capsys):
    Path("r.toml").write_text('A = [0, 100]\n"B" = [-1000, 0]\n', "utf-8-sig")
    arguments = ["[b]$x^$ lr=1=mine", "ppo", "--reference", "r.toml", "--json", "c.json"]
    assert main(["compare", *arguments]) == 0
    row = next(x for x in capsys.readouterr().out.splitlines() if x.startswith("[b]$x^$ lr=1 "))
    assert "0.850 [" in row and "0.94 [" in row
    assert json.loads(Path("c.json").read_text())["iqm"]["ppo"][0] == pytest.approx(0.6)
    assert len(Image.open("comparison.png").getcolors(10**6)) > 50


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": {"A": (0, 1)}}, '"B" = '),
        ({"reference": {"A": (1, 1), "B": (0, 1)}}, "higher score for A"),
        ({"reference": {"A": "12", "B": (0, 1)}}, "higher score for A"),
        ({"baseline": "PPO"}, "Did you mean 'ppo'"),
        ({"metric": "retrun"}, "Did you mean 'return'"),
        ({"out": "x.docx"}, "format"),
        ({"folders": []}, "at least one"),
        ({"folders": ["ppo", "nowhere"]}, "no folder nowhere"),
        ({"folders": {"x": "ppo", "y": "ppo/a"}}, "two names"),
        ({"folders": ["mine/a", "ppo/b"]}, "A lacks ppo; B lacks Mine"),
    ],
)
def test_bad_input_is_named(study, options, message):
    with pytest.raises(BadInput, match=message):
        compare(**{"folders": ".", **options})


@pytest.mark.parametrize(
    ("on_a", "on_b", "methods"),
    [
        ([{"gamma": 0.9}], [{"gamma": 0.8}], ["ppo"]),
        (
            [{"gamma": 0.9, "clip": x} for x in (0.1, 0.2)],
            [{"gamma": 0.8, "sweep": {"clip": [0.1, 0.2]}}],
            ["ppo clip=0.1", "ppo clip=0.2"],
        ),
        (  # a tuned value against a fixed one
            [{"gamma": 0.9}, {"gamma": 0.5}],
            [{"gamma": 0.8}, {"gamma": 0.5}],
            ["ppo", "ppo gamma=0.5"],
        ),
        (  # one of the two changes happens to be the tuned value on A
            [{"gamma": 0.5}, {"gamma": 0.5, "clip": 0.1}],
            [{"gamma": 0.8}, {"gamma": 0.5, "clip": 0.1}],
            ["ppo clip=0.2", "ppo clip=0.1"],
        ),
        (  # what does not change learning, and a default that an older folder lacks
            [{}, {"seed": 5, "devices": 2, "tensorboard": False, "clip": 0.2}],
            [{}],
            ["ppo"],
        ),
        (
            [{}, {"frame_stack": 4}],
            [{}, {"frame_stack": 4}],
            ["ppo frame_stack=1", "ppo frame_stack=4"],
        ),
    ],
)
def test_a_method_is_what_tells_runs_on_one_task_apart(on_a, on_b, methods):
    for task, folders in {"A": on_a, "B": on_b}.items():
        for index, settings in enumerate(folders):
            made_up(HERE / f"{task}{index}", [20, 30, 40, 50], env=task, **settings)
    found = compare(".")
    assert (list(found.iqm), found.tasks) == (methods, ["A", "B"])


def test_an_environment_with_other_options_is_another_task():
    made_up(HERE / "a", [20] * 4, env="A", sweep={"env.g": [1.0, 2.5]})
    made_up(HERE / "b", [30] * 2, env="A", env_options={"g": 1}, time_limit=9)
    tasks = ["A time_limit=9 g=1", "A time_limit=none g=1", "A time_limit=none g=2.5"]
    assert compare(".").tasks == tasks


def test_environment_objects_of_one_class_are_told_apart():
    envs = [
        make_env("CartPole-v1"),
        make_env("Acrobot-v1"),
        make_env("CartPole-v1", time_limit=5),
        make_env("CartPole-v1", time_limit=9),
        make_env("CartPole-v1", time_limit=9),
    ]
    for seed, env in enumerate(envs):
        config = resolve("ppo", env).with_env_defaults(env)
        stored = {"env": config.env, "env_defaults": config.env_defaults, "seed": seed}
        made_up(HERE / str(seed), [10 + seed], format=3, **stored)
    assert sorted(compare(".").scores["ppo"].values()) == [[10], [11], [12], [13, 14]]


def test_an_option_that_leaves_the_score_alone_makes_no_other_task():
    same = {"env": "A", "format": 3}
    made_up(HERE / "old", [20], **same)
    made_up(HERE / "new", [20], **same, seed=1, env_defaults={"g": 10.0})
    made_up(HERE / "own", [20], **same, env_options={"g": 10, "observe_randomized": True})
    assert compare(".").scores == {
        "ppo": {"A": [20, 20]},
        "ppo env.observe_randomized=true": {"A": [20]},
    }


def test_a_task_that_a_method_lacks_is_shown_but_not_averaged(study):
    before = compare(".")
    made_up(HERE / "ppo/c", [20, 30], env="C")
    found = compare(".")
    assert (found.iqm, found.task_iqm["ppo"]["C"].value) == (before.iqm, 25)
    assert "C lacks Mine" in notes(found)


@pytest.mark.parametrize("end", ["diverged", math.nan])
def test_a_diverged_run_counts_as_the_worst(end):
    made_up(HERE / "a", [500, end], "a2c")
    made_up(HERE / "b", [10, 10], steps=2000)
    found = compare(".", baseline="ppo")
    assert found.scores["a2c"]["CartPole-v1"] == [500, 10]
    assert found.improvement["a2c"].value == 0.5
    assert "2 (1 diverged)" in str(found) and "a run 1" in notes(found)
    assert "ppo had 2,000 steps and a2c 1,000" in notes(found)


@pytest.mark.parametrize("end", ["interrupted", "stopped"])
def test_unfinished_runs_are_left_out_only_when_asked(end):
    made_up(HERE / "a", [20, end])
    (made_up(HERE / "b", [20, 30], seed=2) / "summary.json").write_text('{"runs": [')
    with pytest.raises(BadInput, match=r"a run 1; b run 0, 1.*--skip-unfinished"):
        compare(".")
    found = compare(".", "c.svg", skip_unfinished=True)
    assert found.scores == {"ppo": {"CartPole-v1": [20]}}
    assert all(x in notes(found) for x in ("left out: a run 1", "not valid JSON", "no interval"))


def test_a_seed_counts_once():
    shutil.copytree(made_up(HERE / "a", [20, 30]), "copy")
    made_up(HERE / "more", [30, 40], seed=1)
    found = compare(".")
    assert found.scores["ppo"]["CartPole-v1"] == [20, 30, 40]
    assert "counted once: copy run 0, 1; more run 0" in notes(found)
    made_up(HERE / "other", [21, 31])
    with pytest.raises(BadInput, match="a run 0; other run 0: both are seed 0"):
        compare(".")
    assert compare({"old": "a", "new": "other"}).improvement["new"].value == 0.75


def test_a_run_that_lost_its_config_is_not_passed_over(study):
    Path("ppo/a/config.toml").unlink()
    with pytest.raises(BadInput, match=r"config\.toml is missing"):
        compare(".")


def test_the_config_file_of_a_study_hides_none_of_its_runs(study):
    expected = compare(".").scores
    for parent in (HERE, HERE / "ppo"):
        (parent / "config.toml").write_text("gamma = 0.9")
    assert compare(".").scores == expected


def test_a_run_that_kept_only_its_config_is_not_passed_over(study):
    for file in ("metrics.csv", "summary.json"):
        Path("ppo/a", file).unlink()
    with pytest.raises(BadInput, match="ppo/a"):
        compare(".")


def test_too_many_methods_are_refused():
    made_up(HERE / "a", [20] * 65, sweep={"epochs": list(range(1, 66))})
    with pytest.raises(BadInput, match="65 methods"):
        compare("a")


def test_a_folder_of_the_release_is_compared():
    found = compare(RELEASED)
    assert (found.scores, len(found.notes)) == ({"ppo": {"CartPole-v1": [15.75, 15.875]}}, 1)
