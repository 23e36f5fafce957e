"""What a run chooses for its machine, and how that is recorded. There are 4 devices."""

import os
import subprocess

import jax
import pytest

import jaxrl
from jaxrl import runs
from jaxrl.agents import PPO
from jaxrl.cli import main
from jaxrl.runs.config import machine
from jaxrl.runs.config.layers import resolve
from jaxrl.runs.config.plan import list_runs
from jaxrl.runs.execute import contest
from jaxrl.runs.execute.benchmark import plan_trials
from jaxrl.runs.store.folder import Folder
from jaxrl.runs.store.tuned import with_winner
from jaxrl.training.program import Program
from jaxrl.tuning import choice, devices
from tests import tiny
from tests.probes import Lottery
from tests.tiny import ENV, outcome

LONG = {"steps": 1e8, "num_envs": 64, "rollout_length": 64}
TINY = tiny.SETTINGS | {"memory": "none", "steps": 240, "normalize_observations": False}


class Own(PPO):
    """May take no care of `axis_name`."""


class Talkative(Lottery):
    def step(self, *arguments):
        jax.debug.callback(lambda: None, ordered=True)
        return super().step(*arguments)


def chosen(agent="ppo", env="CartPole-v1", file=None, **flags):
    config = resolve(agent, env, file=file, flags=flags, tuned=False)
    return machine.devices_for(config, list_runs(config))


def train(folder, **changes):
    return runs.run("ppo", ENV, folder, quiet=True, **TINY | changes)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (LONG, 4),
        (LONG | {"num_envs": 63}, 3),
        (LONG | {"num_envs": 61}, 1),
        (LONG | {"num_envs": 24, "memory": "gru"}, 3),
        (LONG | {"num_envs": 8, "rollout_length": 128}, 2),
        (LONG | {"num_envs": 4, "rollout_length": 8}, 1),
        (LONG | {"steps": 1e4}, 1),
        (LONG | {"steps": 1e4, "seeds": 3}, 3),
        (LONG | {"seeds": 9}, 4),
        (LONG | {"devices": 1}, 1),
        (LONG | {"agent": Own}, 1),
        (LONG | {"env": Lottery()}, 4),
        (LONG | {"env": Talkative()}, 1),
        (LONG | {"env": "gymnasium:CartPole-v1"}, 1),
    ],
)
def test_a_run_takes_the_cores_that_help_and_divide_its_batch(flags, expected):
    assert chosen(**flags) == expected


def test_a_recorded_choice_bends_but_a_flag_does_not():
    recorded = {"devices": 8, "auto_devices": True}
    assert [chosen(file=recorded, num_envs=n) for n in (8, 6, 5)] == [4, 3, 1]
    assert chosen(file=recorded, devices=4, num_envs=6) == 4


def test_the_choice_is_recorded_and_repeats_on_a_machine_with_fewer_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "worth_splitting", lambda *_: 2)
    train(tmp_path / "first")
    table = Folder(tmp_path / "first").read_table()
    assert (table["devices"], table["auto_devices"], table["tuning"]) == (2, True, "default")
    code = (
        "import os, sys, jaxrl.cli; os.sched_getaffinity = lambda _: [0]; os.cpu_count = lambda: 1"
    )
    command = ["train", "ppo", "--env", ENV, "--config", tmp_path / "first" / "config.toml"]
    flags = os.environ["XLA_FLAGS"].replace("--xla_force_host_platform_device_count=4 ", "")
    subprocess.run(
        [
            tiny.JAXRL[0],
            "-c",
            f"{code}; sys.exit(jaxrl.cli.main())",
            *command,
            "--out",
            tmp_path / "again",
        ],
        env=os.environ | {"XLA_FLAGS": flags},
        cwd=tiny.ROOT,
        check=True,
    )
    assert outcome(tmp_path / "again") == outcome(tmp_path / "first")


def test_a_run_from_other_hardware_goes_on_and_says_what_it_lacks(tmp_path, capsys):
    config = tmp_path / "config.toml"
    config.write_text('devices = 64\nauto_devices = true\ntuning = "graphs"')
    assert train(tmp_path / "run", config=config, num_envs=5)["runs"][0]["status"] == "finished"
    warnings = capsys.readouterr().err
    assert "used 64 devices" in warnings
    assert "graphs is for other hardware" in warnings


def test_the_state_leaves_the_device_only_for_checkpoints_or_for_lack_of_room(
    tmp_path, monkeypatch
):
    fetch, fetched = Program.fetch, []
    monkeypatch.setattr(Program, "fetch", lambda *a: fetched.append(1) or fetch(*a))
    settings = {"seeds": 3, "devices": 1, "log_every": 24}
    train(tmp_path / "roomy", **settings)
    assert len(fetched) == 2  # the latest and the best, after ten chunks
    monkeypatch.setattr(Program, "donates", True)
    train(tmp_path / "crowded", **settings)
    assert outcome(tmp_path / "crowded") == outcome(tmp_path / "roomy")
    rows = tiny.rows(tmp_path / "roomy")
    for run in range(3):
        own = [row for row in reversed(rows) if row["run"] == str(run) and int(row["episodes"])]
        top = max(own, key=lambda row: float(row["episode_return"]))
        best = jaxrl.load(tmp_path / "roomy", run=run, best=True, env=ENV)[1]
        assert best.updates == int(top["update"])


def test_tuning_drops_what_disagrees_and_train_uses_the_winner(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(devices.jax, "device_count", lambda: 1)
    wrong = {"rollout_unroll": 2}
    monkeypatch.setitem(choice._VARIANTS, "cpu", {"rolled": wrong, "paired": {"pairs": True}})
    monkeypatch.setattr(
        "jaxrl.tuning.layers._rational",
        lambda x: jax.numpy.tanh(x) * choice.current().rollout_unroll,
    )
    speeds = {"default": 1, "rolled": 9, "paired": 2}
    speed = property(lambda each: speeds[each.settings["tuning"]] * bool(each.speeds))
    monkeypatch.setattr(contest.Candidate, "speed", speed)
    shape = ["ppo", "--env", ENV, "--num-envs", "4", "--rollout-length", "8", "--hidden-sizes", "5"]
    shape += ["--optimizer", "sgd"]
    assert main(["bench", *shape, "--tune", "--steps", "64", "--repeats", "1"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if "disagrees" in line] == ["rolled"]
    assert [line.split()[0] for line in lines if line.endswith("chosen")] == ["paired"]
    assert not any("bfloat16" in line for line in lines)

    def tuning(**flags):
        flags |= {"num_envs": 4, "rollout_length": 8, "hidden_sizes": 5, "optimizer": "sgd"}
        return with_winner(resolve("ppo", ENV, flags=flags)).run.tuning

    assert tuning(learning_rate=0.1, steps=5) == "paired"
    assert tuning(tuning="default") == "default"
    others = [{"precision": "bfloat16"}, {"epochs": 3}, {"seeds": 2}]
    assert {tuning(**flags) for flags in others} == {None}
    assert main(["train", *shape, "--steps", "32", "--out", str(tmp_path / "run")]) == 0
    assert "tuning paired" in capsys.readouterr().err
    table = Folder(tmp_path / "run").read_table()
    assert (table["tuning"], table["precision"]) == ("paired", "float32")


def test_tuning_checks_sac_on_an_update_that_learns(monkeypatch):
    monkeypatch.setattr(
        "jaxrl.tuning.layers._product",
        lambda x, kernel, _: x @ kernel * (-1 if choice.current().pairs else 1),
    )
    tried = {name: choice.variants()[name] for name in ("default", "paired")}
    monkeypatch.setattr(contest, "variants", lambda: tried)
    flags = {"hidden_sizes": 4, "batch_size": 4, "replay_size": 64, "gradient_steps": 1}
    flags |= {"num_envs": 2, "rollout_length": 2, "random_steps": 10, "devices": 1}

    def held(**changes):
        config = resolve("sac", "Pendulum-v1", flags=flags | changes, tuned=False)
        return contest.hold_contest(config, plan_trials(config), 4, 1)[0]

    assert [each.verdict for each in held()] == ["", "disagrees with the plain form"]
    with pytest.raises(jaxrl.BadInput, match="No parameter changes in the 8 steps"):
        held(steps=8)


def test_a_group_is_split_only_if_it_would_have_been_before_the_choice_was_recorded():
    config = resolve("ppo", "CartPole-v1", flags={"seeds": 3, "steps": 1e4}, tuned=False)
    groups = [list_runs(config)[:2], list_runs(config)[2:]]
    assert [machine.devices_for(config, group) for group in groups] == [2, 1]
    recorded = machine.with_choices_recorded(config, [2, 1])
    assert [machine.devices_for(recorded, group) for group in groups] == [2, 1]


def test_a_run_with_no_choice_on_record_is_resumed_unsplit():
    config = resolve("ppo", "CartPole-v1", flags=LONG | {"seeds": 2}, tuned=False)
    resumed = machine.with_devices_resumed(config, [[0], [1]])
    assert machine.devices_for(resumed, list_runs(config)[:1]) == 1


def test_accelerators_are_taken_only_when_asked_for(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert (chosen(**LONG), chosen(**LONG, devices=8, auto_devices=True)) == (1, 4)


def test_the_plain_switch_wins_over_a_recorded_tuning():
    with jaxrl.tuning.plain():
        assert machine.tuning_for(resolve("ppo", ENV, file={"tuning": "whole"})) == choice.PLAIN


def test_where_memory_is_tight_the_compiler_decides_and_cores_share_one_memory(monkeypatch):
    four = Program([PPO(num_envs=256)], [Lottery()], [0], 4)
    guess = four.footprint()
    monkeypatch.setattr("jaxrl.training.checks.device_memory", lambda: guess)
    needed = four.footprint()
    assert needed < guess
    monkeypatch.setattr("jaxrl.training.checks.device_memory", lambda: needed - 1)
    with pytest.raises(jaxrl.BadInput, match="GiB of memory"):
        four.footprint()
