"""How simulators are seeded, opened, closed and stopped."""

import contextlib
import ctypes
import gc
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import jax
import numpy as np
import psutil
import pytest

import jaxrl
from jaxrl.errors import BadInput
from tests.envs.test_gymnasium_habits import FLAGS, KEY, KEYS, SMALL, Walk
from tests.tiny import ROOT

ACTIONS = np.zeros(3, np.int32)


class Drawing(Walk):
    observation_space = gymnasium.spaces.Box(-9, 9, (3,))

    def __init__(self):
        super().__init__()
        self.made_with = np.random.random()

    def reset(self, *, seed=None, options=None):
        return np.float32([self.made_with, np.random.normal(), random.random()]), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


def test_the_global_generators_follow_the_key_and_the_callers_are_left_alone():
    def rows(**options):
        env = jaxrl.make_env(Drawing, **options)
        before = np.random.get_state()[1:3], random.getstate()
        state, first = env.reset(KEYS, 0.0)
        second = env.step(state, ACTIONS, KEYS, 0.0)[1]
        np.testing.assert_equal((np.random.get_state()[1:3], random.getstate()), before)
        return np.hstack([first.obs, second.obs[:, 1:]])

    here = rows()
    assert len(np.unique(here)) == here.size
    np.testing.assert_array_equal(here, rows())
    np.testing.assert_array_equal(here, rows(worker_processes=1))


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
def test_a_wrapper_with_running_statistics_is_refused_unless_they_are_frozen(name):
    def factory(runs):
        env = getattr(gymnasium.wrappers, name)(gymnasium.make("CartPole-v1"))
        env.update_running_mean = runs
        return gymnasium.wrappers.TimeLimit(env, 9)

    with pytest.raises(BadInput, match=f"{name} starts new statistics.*use normalize_"):
        jaxrl.make_env(factory, runs=True)
    assert jaxrl.make_env(factory, runs=False).spec.obs.shape == (4,)


class Licensed(Walk):
    """Only `seats` copies can be open."""

    open_now = opened = 0

    def __init__(self, seats=99):
        if Licensed.open_now >= seats:
            raise RuntimeError("no seat is free")
        super().__init__()
        Licensed.open_now, Licensed.opened = Licensed.open_now + 1, Licensed.opened + 1

    def close(self):
        Licensed.open_now -= 1


def test_a_pool_closes_when_its_state_is_dropped():
    env = jaxrl.make_env(Licensed)
    state = jaxrl.train(SMALL, env, KEY, 8)[0]
    leaves, structure = jax.tree.flatten(state)
    del state
    gc.collect()
    state = jaxrl.train(SMALL, env, KEY, 8, jax.tree.unflatten(structure, leaves))[0]
    assert (Licensed.open_now, state.updates) == (2, 2)
    del state, leaves
    assert Licensed.open_now == 0


def test_a_dropped_pool_lasts_until_its_program_is_over():
    pytest.importorskip("envpool")
    env = jaxrl.make_env("envpool:CartPole-v1", max_episode_steps=4)

    @jax.jit
    def endings(state):
        step = lambda state, _: env.step(state, jax.numpy.asarray(ACTIONS), KEYS, 0.0)  # noqa: E731
        return jax.lax.scan(step, state, length=2000)[1].last.sum()

    state = env.reset(KEYS, 0.0)[0]
    pool, count = state.pool, endings(state)
    del state
    assert pool.pool is None and count == 3 * 400


def test_a_simulator_that_can_be_open_only_once_trains_and_is_scored(tmp_path):
    agent, options = SMALL.replace(num_envs=1), {"env_options": {"seats": 1}, "eval_episodes": 5}
    summary = jaxrl.runs.run(agent, Licensed, tmp_path, steps=12, eval_every=4, **options)
    assert summary["runs"][0]["eval"] == {"return": 3, "length": 3}
    state, env = jaxrl.load(tmp_path, env=Licensed)[1], jaxrl.runs.load_env(tmp_path, env=Licensed)
    before = Licensed.opened
    assert jaxrl.evaluate(agent, state, env, KEY, 5)["return"].tolist() == [3] * 5
    assert (Licensed.opened - before, Licensed.open_now) == (1, 0)


def test_each_round_of_an_evaluation_has_episodes_of_its_own():
    class Paying(Walk):
        def step(self, action):
            obs, _, *others = super().step(action)
            return obs, obs[0], *others

    env = jaxrl.make_env(Paying)
    returns = jaxrl.evaluate(SMALL, jaxrl.init(SMALL, env, KEY), env, KEY, 5)["return"]
    assert len(set(returns.tolist())) == 5


@pytest.mark.parametrize(("steps", "lasts"), [(1, [1, 0, 0]), (3, [0, 0, 0])])
def test_a_pool_that_had_to_make_room_cuts_the_episodes_under_way(steps, lasts):
    env = jaxrl.make_env(Licensed, seats=3)
    state, _ = env.reset(KEYS, 0.0)
    for _ in range(steps):
        state, before = env.step(state, ACTIONS, KEYS, 0.0)
    other, rows = env.reset(KEYS[:1], 0.0), []
    for _ in range(3):
        state, row = env.step(state, ACTIONS, KEYS, 0.0)
        rows.append(row)
    assert [row.last[0] for row in rows] == lasts and not rows[0].terminated.any()
    assert [row.reward[0] for row in rows] == [0, 1 - lasts[0], 1]
    assert (rows[0].obs == before.obs).all() == lasts[0]
    assert other[0].pool.is_suspended


class Stalling(Walk):
    """On its sixth step it leaves a mark. If it `hangs`, it then keeps the interpreter's lock."""

    def __init__(self, mark="", hangs=False):
        super().__init__()
        self.mark, self.hangs, self.steps = Path(mark), hangs, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 6:
            self.mark.touch()
            while self.hangs:
                ctypes.PyDLL(None).sleep(100)
        return super().step(action)


@contextlib.contextmanager
def stalled(folder, *command):
    """The process of a command and all that it has started, once the mark is there."""
    process, others = psutil.Popen([sys.executable, *command], cwd=ROOT, stderr=subprocess.PIPE), []
    try:
        while not (folder / "mark").exists():
            assert process.poll() is None, process.stderr.read().decode()
            time.sleep(0.05)
        others = process.children(recursive=True)
        yield process, others
        while any(map(is_alive, others)):
            assert time.time() < process.create_time() + 300, "a worker lives on"
            time.sleep(0.05)
    finally:
        for each in filter(is_alive, [process, *others]):
            each.kill()
        process.communicate()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def training(folder, hangs):
    options = [f"--env-option={x}" for x in (f"mark={folder / 'mark'}", f"hangs={hangs}")]
    env = ["--env", "tests.envs.test_simulator_lives:Stalling", *options, "--worker-processes=1"]
    return stalled(folder, "-m", "jaxrl", "train", "a2c", *env, *FLAGS, "--out", folder / "run")


posix = pytest.mark.skipif(os.name != "posix", reason="it sends signals")


@posix
def test_sigterm_to_the_whole_job_saves_the_run(tmp_path):
    with training(tmp_path, hangs=False) as (process, others):
        for each in (*others, process):
            each.terminate()
        assert process.wait(300) == 130
        assert "died" not in process.stderr.read().decode()
    assert jaxrl.load(tmp_path / "run", env=Stalling)[1].updates > 1


@posix
@pytest.mark.learning
def test_a_second_ctrl_c_ends_a_run_whose_worker_hangs(tmp_path):
    with training(tmp_path, hangs=True) as (process, _):
        for _ in range(2):
            process.send_signal(signal.SIGINT)
            time.sleep(0.3)  # or the two might arrive as one
        assert process.wait(300) == 130


@posix
def test_a_worker_that_hangs_ends_with_its_parent(tmp_path):
    hang = f"open({str(tmp_path / 'mark')!r}, 'w'); import ctypes; ctypes.PyDLL(None).sleep(999)"
    start = f"from jaxrl.envs.workers import Worker; (w := Worker()).send('hold', exec, {hang!r})"
    with stalled(tmp_path, "-c", f"{start}; w.receive()") as (process, others):
        assert others
        process.kill()
