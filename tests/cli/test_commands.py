import json
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from PIL import Image

from jaxrl.cli import main
from jaxrl.cli.eval_command import _with_interval
from jaxrl.runs.store.logs import Logs
from tests import tiny

CARTPOLE = ["--env", "CartPole-v1"]


@pytest.fixture
def jaxrl(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and gives its status and output."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return status, "".join(capsys.readouterr())

    return call


@pytest.fixture(scope="module")
def stored():
    return tiny.ROOT / "tests" / "runs" / "format-1"


def test_help_needs_no_jax():
    code = "import sys, jaxrl.cli; jaxrl.cli.main(['--help']); assert 'jax' not in sys.modules"
    assert "train" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_list_and_help_show_what_there_is(jaxrl):
    status, text = jaxrl("list")
    assert status == 0
    assert all(word in text for word in ("a2c", "Breakout-MinAtar", "monte-carlo"))
    assert "MNISTBandit" not in text
    assert " \n" not in text
    status, text = jaxrl("train", "ppo", "--help")
    assert status == 0
    assert all(
        word in text
        for word in ("--gae-lambda", "The discount factor.", "--frame-stack", "--sweep")
    )
    assert "--privileged NAME,NAME" in text and "--hidden-sizes N,N" in text


@pytest.mark.learning
def test_ppo_solves_cartpole_with_its_preset(jaxrl, tmp_path):
    status, text = jaxrl("train", "ppo", *CARTPOLE)
    [folder] = (tmp_path / "runs").iterdir()
    assert status == 0
    assert re.search(r"100%  return [\d.]+  [\d,]+ steps/s  0:00:00 left", text)
    assert "\x1b" not in text
    assert tiny.summary(folder)["runs"][0]["eval"]["return"] >= 475


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("trian", "Did you mean 'train'"),
        ("train pop --env CartPole-v1", "Did you mean 'ppo'"),
        ("train --env CartPole-v1", "Name the agent"),
        ("train nowhere:DQN --env CartPole-v1", "Write my_module:Class"),
        ("train tests.probes:Clock --env CartPole-v1", "not an agent's class"),
        ("train jaxrl.agents:Curious --env CartPole-v1", "Give every field a default"),
        ("train ppo", "Give --env"),
        ("train ppo --env CartPol", "Did you mean 'CartPole-v1'"),
        ("train ppo --env nowhere:make", "Cannot import 'nowhere'"),
        ("train ppo --config missing.toml", "Cannot read missing.toml"),
        *(
            (f"train ppo --env CartPole-v1 {flags}", words)
            for flags, words in [
                ("--preset montecarlo", "Did you mean 'monte-carlo'"),
                ("--gama 0.9", "Did you mean '--gamma'"),
                ("--lr 0.1", "Did you mean '--learning-rate'"),
                ("--gamma nan", "gamma is nan"),
                ("--learning-rate -1e-3", "at least 0"),
                ("--steps 0", "at least 1"),
                ("--steps 1e17", "2^31 updates"),
                ("--num-envs 1 --rollout-length 5 --minibatches 2", "5 rows"),
                ("--num-envs 1e9", "GiB of memory"),
                ("--devices 5", "only 4"),
                ("--devices 4 --num-envs 6", "6 environments do not divide into 4 devices"),
                ("--sweep gama=0.9,0.99", "Did you mean 'gamma'"),
                ("--sweep gamma=0.9,2", "at most 1"),
                ("--sweep gamma", "NAME=VALUE"),
                ("--sweep seed=1,2", "use --seeds"),
                ("--sweep minibatches=2,7", "into 7 minibatches"),
                ("--normalize-rewards-clip 3", "no effect without normalize_rewards"),
                ("--env-option gravity=heavy", "must be a number"),
                ("--coordinator 127.0.0.1:1 --out x", "together"),
                ("--out caf\udce9", "is not valid text"),
                (f"--out {'x' * 300}", "File name too long"),
                ("--init-from missing", "There is no folder missing"),
                ("--track tensorbored", "Unknown track"),
                ("--out /dev/null/run", "Cannot write to /dev/null/run"),
            ]
        ),
        ("resume missing", "There is no folder"),
        ("eval .", "holds no run"),
        ("plot", "at least one"),
        ("bench ppo --env CartPole-v1 --num-envs 4,0", "at least 1"),
        ("bench ppo --env CartPole-v1 --compile-for h10", "Did you mean 'h100'"),
        ("bench ic3net --env CartPole-v1", "needs a multi-agent environment"),
        ("bench ppo --env CartPole-v1 --compile-for h100 --devices 2", "has no effect"),
        ("bench ppo --env CartPole-v1 --compile-for h100 --tune", "needs the device itself"),
        ("bench ppo --env CartPole-v1 --tune --tuning plain", "has no effect"),
        ("train ppo --env CartPole-v1 --tuning graphs", "for other hardware"),
        ("bench ppo --env CartPole-v1 --plot speed.txt", "End it in .png"),
    ],
)
def test_bad_input_exits_2_and_leaves_nothing(jaxrl, tmp_path, arguments, words):
    status, text = jaxrl(*arguments.split())
    assert (status, os.listdir(tmp_path)) == (2, [])
    assert words in text
    assert "Traceback" not in text


def test_an_interrupted_run_prints_a_command_that_resumes(jaxrl, monkeypatch, tmp_path):
    name = "-[my] $run\\x 実験"
    with monkeypatch.context() as patch:
        patch.setattr(Logs, "sync", lambda self: os.kill(os.getpid(), signal.SIGINT))
        status, text = jaxrl("train", "ppo", "--env", tiny.ENV, *tiny.as_flags(), f"--out={name}")
    assert status == 130
    status, text = jaxrl(*shlex.split(text.splitlines()[-1])[1:])
    assert status == 0
    assert f"Saved in ./{name}" in text
    assert os.listdir(tmp_path) == [name]


def test_an_agent_from_outside_is_swept_resumed_evaluated_and_exported(jaxrl, monkeypatch):
    name, env = "experiments.dqn:DQN", ["--env", tiny.ENV]
    small = "--num-envs 2 --hidden-sizes 4 --replay-length 16 --samples 2 --minibatches 1"
    run = "--steps 64 --checkpoint-every 16 --sweep target-rate=0.1,1 --devices 1 --out run"
    with monkeypatch.context() as patch:
        patch.setattr(Logs, "sync", lambda self: os.kill(os.getpid(), signal.SIGINT))
        status, text = jaxrl("train", name, *env, *small.split(), *run.split())
    assert status == 130
    assert "give it again with --agent" in jaxrl("resume", "run", *env)[1]
    assert "is for experiments.dqn:DQN" in jaxrl("resume", "run", *env, "--agent", "ppo")[1]
    assert "target_rate=1.0" in jaxrl(*shlex.split(text.splitlines()[-1])[1:])[1]
    again = ["run", *env, "--agent", name, "--run", 1]
    assert "1 +/- 0" in jaxrl("eval", *again, "--env-option", "time-limit=1")[1]
    assert "run 1 (seed 0 target_rate=1.0)" in jaxrl("export", *again, "--out", "policy")[1]


def test_a_sweep_is_ranked_and_a_divergence_exits_1(jaxrl):
    sweep = ["--sweep", "env.reward=1.0,3e38,2.0", "--no-normalize-rewards", "--devices", 1]
    status, text = jaxrl("train", "ppo", "--env", "tests.probes:Clock", *tiny.as_flags(), *sweep)
    assert status == 1
    ranking = re.findall(r"^(\d) +env.reward=(\S+) +\d(?: of 1)? +(\S+)", text, re.MULTILINE)
    assert ranking == [("1", "2.0", "6"), ("2", "1.0", "3"), ("3", "3e+38", "diverged:")]
    assert re.search(r"0 of 1 +diverged: non-finite loss", text)


def test_eval_prints_intervals_and_records_a_video(jaxrl, stored):
    limit = ["--env-option", "max_steps_in_episode=5"]
    status, text = jaxrl("eval", stored, "--episodes", 4, "--best", "--video", "a/b.gif", *limit)
    assert (status, text.count("5 +/- 0")) == (0, 4)
    assert Image.open("a/b.gif").n_frames > 1
    assert _with_interval(np.array([1.0, 2, 3, 6])) == "3 +/- 3.4"
    assert jaxrl("eval", stored, "--run", 2)[0] == jaxrl("eval", stored, "--episodes", 0)[0] == 2
    assert jaxrl("eval", stored, "--env", "Acrobot-v1")[0] == 2


def test_plot_draws_any_metric(jaxrl, stored):
    assert jaxrl("plot", stored, "--metric", "entropy", "--out", "a.png")[0] == 0
    assert len(Image.open("a.png").getcolors(10**6)) > 50
    assert "Did you mean 'entropy'" in jaxrl("plot", stored, "--metric", "entropi")[1]
    assert "--eval-every" in jaxrl("plot", stored, "--metric", "eval_return")[1]
    assert jaxrl("plot", stored, "--metric", "length")[0] == 0


def test_an_export_runs_at_any_batch_size_without_jaxrl(jaxrl, stored):
    status, text = jaxrl("export", stored, "--out", "policy.jax")
    assert status == 0
    code = f"""
import sys
sys.modules.update(jaxrl=None, flax=None, gymnax=None)
{textwrap.dedent(text.partition("installed:")[2])}
for n in (1, 50):
    inputs = np.zeros((n, 4), "f"), np.zeros((n, 6), "f"), np.ones(n, bool), np.uint32(0)
    action, memory = policy.call(*inputs)
print(np.unique(action), memory.shape)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[0 1] (50, 6)\n"


def test_bench_reports_each_shape(jaxrl, tmp_path):
    shape = ["--rollout-length", 4, "--hidden-sizes", 4, "--steps", 64, "--repeats", 2]
    command = ["bench", "ppo", "--env", tiny.ENV, *shape, "--json", "b.json"]
    assert jaxrl(*command, "--num-envs", 2, 4, "--no-split", "--plot", "b.png")[0] == 0
    results = json.loads((tmp_path / "b.json").read_text())["results"]
    assert [(r["num_envs"], r["iterations"]) for r in results] == [(2, 8), (4, 4)]
    assert all(count > 5 for count in results[0]["kernels"].values())
    assert Image.open("b.png").width > 500
    assert jaxrl(*command, "--seeds", 2, "--profile", "trace")[0] == 0
    report = json.loads((tmp_path / "b.json").read_text())
    assert sum(report["results"][0]["split"].values()) == pytest.approx(1)
    assert report["versions"]["jax"]
    assert list((tmp_path / "trace").rglob("*.xplane.pb"))


def test_the_working_folder_is_importable_only_for_a_factory(jaxrl, stored, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert jaxrl("export", stored, "--out", ".")[0] == 2
    assert str(tmp_path) not in sys.path
    (tmp_path / "my_module.py").write_text("def make():\n    return 3")
    assert "int is not an environment" in jaxrl("train", "ppo", "--env=my_module:make")[1]
    sys.path.remove(str(tmp_path))
    (tmp_path / "my_agent.py").write_text("from jaxrl.agents import PPO as Mine")
    assert "--gae-lambda" in jaxrl("train", "my_agent:Mine", "--help")[1]
