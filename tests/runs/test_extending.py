"""Going on with a run under other settings or a larger total loses nothing."""

import numpy as np
import pytest

import jaxrl
from jaxrl import runs
from jaxrl.cli import main
from jaxrl.learning.replay import Replay
from jaxrl.runs.store.checkpoints import Checkpoints
from jaxrl.settings import static
from jaxrl.types import Agent, AgentState
from tests.probes import Clock
from tests.tiny import ENV, outcome

pytestmark = pytest.mark.usefixtures("quick")


class Keeper(Agent):
    """Keeps a replay, and learns nothing."""

    replay_size: int = static(10, "Rows kept.")
    num_envs: int = static(2, "Environments.")
    rollout_length = 4

    def init(self, spec, key):
        replay = Replay.create(spec, self.num_envs, self.replay_size)
        return AgentState(spec, {"weight": np.float32(1)}, replay)

    def act(self, state, memory, timestep, key, greedy):
        return np.int32(0), memory, ()

    def learn(self, state, trajectory, key, progress, axis_name):
        return state.replace(per_env=state.per_env.add(trajectory)), {}


OWN = {"agent": Keeper, "env": Clock}


def train(folder, updates, **settings):
    """The observations count the rows, as no episode ends."""
    brief = {"eval_episodes": 1, "eval_max_length": 1, "tensorboard": False, "quiet": True}
    runs.run(
        Keeper, Clock, folder, steps=8 * updates, env_options={"limit": 999}, **brief | settings
    )


def edit(folder, old, new):
    text = (folder / "config.toml").read_text()
    assert old in text
    (folder / "config.toml").write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("updates", "size", "rows"),
    [(1, 30, range(8)), (3, 30, range(2, 16)), (5, 30, range(10, 24)), (3, 7, range(9, 16))],
)
def test_another_replay_size_keeps_the_newest_rows(tmp_path, updates, size, rows):
    train(tmp_path, updates)
    edit(tmp_path, "replay_size = 10", f"replay_size = {size}")
    runs.resume(tmp_path, steps=8 * (updates + 1), quiet=True, **OWN)
    replay = jaxrl.load(tmp_path, **OWN)[1].agent.per_env
    held = np.roll(replay.steps.obs[1, : replay.filled(), 0], -replay.head[1])
    assert held.tolist() == list(rows)
    assert (tmp_path / "replaced" / f"group-0-{updates}.1").exists() == (size < 10)


def test_a_replay_that_cannot_be_kept_is_copied_first(tmp_path):
    train(tmp_path, 2)
    stored = (tmp_path / "checkpoints" / "group-0" / "2" / "experience.npz").read_bytes()
    edit(tmp_path, "num_envs = 2", "num_envs = 1")
    runs.resume(tmp_path, steps=64, quiet=True, **OWN)
    assert (tmp_path / "replaced" / "group-0-2.1" / "experience.npz").read_bytes() == stored


@pytest.mark.parametrize("in_the_file", [False, True])
def test_a_larger_total_keeps_the_finished_run_for_eval_and_export(
    finished, copy, in_the_file, capsys
):
    if in_the_file:
        edit(copy, "steps = 960", "steps = 1920")
    runs.resume(copy, env=ENV, steps=None if in_the_file else 1920, quiet=True)
    assert "the old is 50%, so an annealed learning rate rises again" in capsys.readouterr().err
    assert Checkpoints(copy / "checkpoints", 0).updates() == [80, 70]
    assert outcome(kept := copy / "steps-960") == outcome(finished)
    assert (kept / "config.toml").read_text() == (finished / "config.toml").read_text()
    assert main(["export", str(kept), "--env", ENV, "--out", str(copy / "policy.jax")]) == 0
    assert capsys.readouterr().err == ""
    runs.resume(copy, env=ENV, quiet=True)
    assert list(copy.glob("steps-*")) == [kept]


def test_a_run_that_finished_at_a_lowered_total_is_kept_too(tmp_path):
    def stop(row):
        raise runs.Stop

    train(tmp_path, 8, log_every=8, callback=stop)
    runs.resume(tmp_path, steps=16, quiet=True, **OWN)
    runs.resume(tmp_path, steps=32, quiet=True, **OWN)
    assert int(jaxrl.load(tmp_path / "steps-16", **OWN)[1].env_steps) == 16
