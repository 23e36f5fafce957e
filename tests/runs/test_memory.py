"""A large replay, in a process of its own."""

import subprocess
import sys

import jax
import numpy as np
import psutil
import pytest

import jaxrl
from jaxrl.learning.replay import with_replays, without_replays
from jaxrl.spaces import Box, Discrete
from jaxrl.types import Spec
from tests import tiny
from tests.probes import Clock
from tests.runs.test_extending import OWN, train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's counts.")

ROW = 2 * 4 * 1024  # bytes, over both environments


class Wide(Clock):
    @property
    def spec(self):
        return Spec(Box((1024,)), Discrete(2))

    def observe(self, time):
        return np.ones(1024, np.float32) * time


def past_the_limit(folder):
    """Under `ulimit -v`: first as it is, and then with a check that sees no limit."""
    import resource
    from unittest import mock

    from jaxrl.cli import main

    agent, env = "tests.runs.test_extending:Keeper", "tests.runs.test_memory:Wide"
    command = ["train", agent, "--env", env, "--replay-size", str(2**33 // ROW), "--devices", "1"]
    jaxrl.make_env(env).reset(None, 0.0)
    limit = psutil.Process().memory_info().vms + 2**32
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    refused = main([*command, "--out", f"{folder}/refused"])
    with mock.patch("jaxrl.training.checks.device_memory", return_value=2**40):
        print(refused, main([*command, "--out", f"{folder}/failed"]))


def in_a_process(function, folder):
    code = f"from tests.runs.test_memory import *; {function.__name__}({str(folder)!r})"
    options = {"cwd": tiny.ROOT, "capture_output": True, "text": True, "timeout": 300}
    return subprocess.run([sys.executable, "-c", code], check=True, **options)


def test_a_replay_past_the_limit_is_refused_and_a_failed_allocation_ends_the_run(tmp_path):
    ended = in_a_process(past_the_limit, tmp_path)
    assert ended.stdout.split()[-2:] == ["2", "1"]
    assert "a replay of 8.0 GiB needs about 20." in ended.stderr
    assert "The memory ran out" in ended.stderr
    assert "Traceback" not in ended.stderr


def test_the_best_state_gets_the_latest_replay_with_no_false_transition(tmp_path):
    train(tmp_path, 2)
    latest = jax.device_get(jaxrl.load(tmp_path, **OWN)[1])
    best = with_replays(without_replays(latest).replace(updates=1), latest).agent.per_env
    np.testing.assert_array_equal(best.steps.obs, latest.agent.per_env.steps.obs)
    assert best.steps.last[0].tolist() == [False] * 7 + [True] * 3
    assert jaxrl.load(tmp_path, best=True, **OWN)[1].agent.per_env.filled() == 8
    with np.load(tmp_path / "checkpoints" / "group-0" / "2" / "experience.npz") as stored:
        assert {name.partition("/")[0] for name in stored} == {"latest"}
