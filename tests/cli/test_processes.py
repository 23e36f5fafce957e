"""Real processes: killed at any moment, and training together over loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import chex

import jaxrl
from tests import tiny
from tests.tiny import ENV, JAXRL, outcome

PATIENCE = 300  # seconds; only a hang takes this long


@contextlib.contextmanager
def started(*commands, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [
        subprocess.Popen([*JAXRL, *map(str, c)], cwd=tiny.ROOT, env=os.environ | variables, **pipes)
        for c in commands
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def wait_for(folder, pattern, process):
    deadline = time.monotonic() + PATIENCE
    while not any(folder.glob(pattern)):
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def pair(*command, second=()):
    """The command in two processes with two devices each, and more flags for the second."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = [*command, "--coordinator", address, "--num-processes", 2, "--process-id"]
    flags = os.environ["XLA_FLAGS"].replace("device_count=4", "device_count=2")
    return started([*cluster, 0], [*cluster, 1, *second], XLA_FLAGS=flags)


def test_kills_inside_and_between_saves_lose_nothing(tmp_path):
    jaxrl.runs.run("ppo", ENV, tmp_path / "calm", quiet=True, **tiny.SETTINGS)
    folder = tmp_path / "killed"
    command = ["train", "ppo", "--env", ENV, *tiny.as_flags(), "--out", folder]
    for moment in ("checkpoints/group-0/20*", "checkpoints/group-0/30"):
        with started(command) as [process]:
            wait_for(folder, moment, process)
        command = ["resume", folder, "--env", ENV]
    jaxrl.runs.resume(folder, env=ENV, quiet=True)
    assert outcome(folder) == outcome(tmp_path / "calm")


def test_two_processes_train_as_four_devices_and_end_together(tmp_path):
    settings = tiny.SETTINGS | {"minibatches": 1, "checkpoint_every": 24, "steps": 480}
    jaxrl.runs.run("ppo", ENV, tmp_path / "one", quiet=True, devices=4, **settings)
    folder = tmp_path / "two"

    def end_second_process(ending, *command):
        with pair(*command, "--env", ENV) as both:
            wait_for(folder, "checkpoints/group-0/*.partial", both[0])
            ending(both[1])
            texts = [process.communicate(timeout=PATIENCE)[0] for process in both]
        return [process.returncode for process in both], texts

    train = ["train", "ppo", *tiny.as_flags(**settings), "--out", folder]
    statuses, texts = end_second_process(subprocess.Popen.terminate, *train)
    assert statuses == [130, 130], texts
    assert ["jaxrl resume" in text for text in texts] == [True, False]
    statuses, texts = end_second_process(subprocess.Popen.kill, "resume", folder)
    assert statuses[0] == 1, texts
    assert f"\n  jaxrl resume {folder} --env {ENV} --coordinator=" in texts[0]
    assert "Traceback" not in texts[0]
    jaxrl.runs.resume(folder, env=ENV, devices=4, quiet=True)
    states = (jaxrl.load(tmp_path / name, env=ENV)[1] for name in ("one", "two"))
    chex.assert_trees_all_close(*states, atol=1e-4)


def test_processes_with_different_settings_are_refused(tmp_path):
    train = ["train", "ppo", "--env", ENV, *tiny.as_flags(num_envs=8), "--out", tmp_path / "run"]
    with pair(*train, "--learning-rate", 0.5, second=["--learning-rate", 0.25]) as both:
        texts = [process.communicate(timeout=PATIENCE)[0] for process in both]
    assert [process.returncode for process in both] == [2, 2], texts
    assert all("learning_rate is 0.5 in process 0, but 0.25 in process 1" in x for x in texts)
    assert not (tmp_path / "run").exists()


def test_each_core_gets_a_device():
    code = """
import gc, os, jaxrl.cli
os.sched_getaffinity, os.cpu_count = lambda _: range(3), lambda: 3
jaxrl.cli.main(["plot"])
import jax
assert jax.device_count() == 3 and gc.isenabled()
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"XLA_FLAGS": ""}, check=True)
