"""What ordinary Gymnasium environments do beside their spaces."""

import os
import signal
import time
from typing import ClassVar

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl.cli import main
from jaxrl.errors import BadInput
from jaxrl.runs.config.layers import read_config
from jaxrl.runs.output import display

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 3)
SMALL = jaxrl.agents.A2C(num_envs=2, rollout_length=4, hidden_sizes=(4,))
HERE = "tests.envs.test_gymnasium_habits"
FLAGS = ["--num-envs", "2", "--rollout-length", "4", "--hidden-sizes", "4", "--eval-episodes", "2"]


class Walk(gymnasium.Env):
    """Ends after `length` steps. Only the action `time % 3` is allowed, if it says so."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def __init__(self, masks="", length=3, pause=0.0):
        self.masks, self.length, self.pause = masks, length, pause
        if masks == "method":
            self.action_masks = lambda: [i == self.time % 3 for i in range(3)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.random(1, np.float32), self.info()

    def step(self, action):
        assert not self.masks or action == self.time % 3
        time.sleep(self.pause)
        self.time += 1
        over = self.time == self.length
        return self.np_random.random(1, np.float32), np.array([1.0]), over, False, self.info()

    def info(self):
        shown = self.masks == "info" and self.time < self.length
        return {"action_mask": np.int8(np.arange(3) == self.time % 3)} if shown else {}


@pytest.mark.parametrize("masks", ["info", "method"])
def test_a_forbidden_action_is_never_taken(masks):
    env = jaxrl.make_env(lambda: gymnasium.wrappers.TimeLimit(Walk(masks), 9))
    state, _ = jaxrl.train(SMALL, env, KEY, 32)
    scores = jaxrl.evaluate(SMALL, state, env, KEY, 4)
    assert {name: x.tolist() for name, x in scores.items()} == {
        "return": [3] * 4,
        "length": [3] * 4,
    }


class Telling(Walk):
    def info(self):
        late = {"is_success": True} if self.time == 3 and self.np_random.random() < 0.5 else {}
        return {"height": np.float64(2 * self.time), "length": 9, "note": "text", **late}


def test_numbers_from_info_are_reported_at_an_episodes_end(tmp_path):
    [run] = jaxrl.runs.run(SMALL, Telling, tmp_path, steps=64, quiet=True)["runs"]
    assert 0.2 < run["eval"].pop("success") < 0.8
    assert run["eval"] == {"return": 3, "length": 3, "info_length": 9, "height": 6}
    assert "episode_success" in (tmp_path / "metrics.csv").read_text()


@pytest.mark.parametrize(("module", "expected"), [("metaworld.envs", [1, 0, 0]), (HERE, [0] * 3)])
def test_success_at_any_step_counts_in_meta_world_alone(module, expected):
    class Passing(Walk):
        """Succeeds on the first step of its first episode."""

        __module__, episodes = module, 0

        def info(self):
            self.episodes += self.time == 0
            return {"success": float((self.episodes, self.time) == (1, 1))}

    env, ends = jaxrl.make_env(Passing), []
    state, _ = env.reset(KEYS[:1], 1.0)
    while len(ends) < 3:
        state, row = env.step(state, np.zeros(1, int), KEYS[:1], 1.0)
        ends += row.stats["success"][row.last].tolist()
    assert ends == expected


def test_a_number_that_comes_too_late_is_named():
    class Late(Walk):
        def info(self):
            return {"coins": 1} if self.time == 3 else {}

    env = jaxrl.make_env(Late)
    state, _ = env.reset(KEYS, 0.0)
    with pytest.warns(UserWarning, match="coins of info is not reported"):
        for _ in range(3):
            state, _ = env.step(state, np.zeros(3, np.int32), KEYS, 0.0)


class Dying(Walk):
    """The first copy to take 10 steps leaves a mark, and kills its process or raises."""

    def __init__(self, mark="", raises=False):
        super().__init__()
        self.mark, self.raises, self.steps = mark, raises, 0
        print("what it prints is no answer")

    def step(self, action):
        self.steps += 1
        if self.steps == 10 and not os.path.exists(self.mark):
            open(self.mark, "w").close()
            if self.raises:
                raise LookupError("it fell over")
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


def test_workers_give_the_same_rows_raise_the_same_errors_and_end(tmp_path):
    def rows(**options):
        env = jaxrl.make_env(Dying, mark=str(tmp_path / "mark"), raises=True, **options)
        state, row = env.reset(KEYS, 0.0)
        found, shares = [row], list(state.pool.shares)
        with pytest.raises(LookupError, match="fell over"):
            while True:
                state, row = env.step(state, np.zeros(3, np.int32), KEYS, 0.0)
                found.append(row)
        os.remove(tmp_path / "mark")
        return found, shares

    (here, _), (there, workers) = rows(), rows(worker_processes=2)
    assert len(here) == 13
    jax.tree.map(np.testing.assert_array_equal, here, there)
    assert [worker.process.returncode for worker in workers] == [0, 0]


def test_a_dead_worker_gives_one_line_and_a_run_that_goes_on(tmp_path, capfd):
    env, out = ["--env", f"{HERE}:Dying"], str(tmp_path / "run")
    options = ["--env-option", f"mark={tmp_path / 'mark'}", "--worker-processes", "1"]
    assert main(["train", "a2c", *env, *options, *FLAGS, "--steps", "32", "--out", out]) == 1
    errors = capfd.readouterr().err
    assert "worker process died, with signal SIGKILL" in errors and "Traceback" not in errors
    _, state = jaxrl.load(out, env=Dying)
    assert state.updates == 3
    assert jaxrl.runs.resume(out, env=env[1], quiet=True)["runs"][0]["status"] == "finished"
    assert "episode_success" not in (tmp_path / "run" / "metrics.csv").read_text()


def test_workers_are_for_python_environments():
    with pytest.raises(BadInput, match="is for Gymnasium and PettingZoo"):
        jaxrl.make_env("CartPole-v1", worker_processes=2)


def test_an_endless_evaluation_shows_progress_and_is_cut(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(display, "EVALUATION_SILENCE", 0.05)
    env = ["--env", f"{HERE}:Walk"]
    endless = ["--env-option", "length=-1", "--env-option", "pause=0.01", "--steps", "8"]
    out = ["--out", str(tmp_path), "--eval-max-length", "12"]
    assert main(["train", "a2c", *env, *endless, *FLAGS, *out]) == 0
    shown = capsys.readouterr()
    assert "with 0 of 2 episodes over. The cut is at 12 steps" in shown.out
    assert "2 of 2 episodes were cut after 12 steps" in shown.err
    assert main(["eval", str(tmp_path), *env, "--episodes", "2", "--eval-max-length", "5"]) == 0
    assert "cut after 5 steps" in capsys.readouterr().err


class Headless(Walk):
    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 1}

    def __init__(self, render_mode=None):
        if render_mode:
            raise gymnasium.error.DependencyNotInstalled("pygame is missing")
        super().__init__()


def test_only_a_video_needs_to_render(tmp_path, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Headless-v0", Headless)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    env = jaxrl.make_env("gymnasium:Headless-v0")
    state, _ = jaxrl.train(SMALL, env, KEY, 8)
    assert jaxrl.evaluate(SMALL, state, env, KEY, 1)["return"] == 3
    with pytest.raises(BadInput, match="pygame is missing"):
        jaxrl.runs.record(SMALL, state, env, KEY, tmp_path / "a.gif")


@pytest.mark.parametrize("agent", [jaxrl.agents.A2C(), jaxrl.agents.PPO(minibatches=1)])
def test_a_batch_of_one_step_is_not_standardised(agent):
    with pytest.raises(BadInput, match="turn standardize_advantages off"):
        jaxrl.init(agent.replace(num_envs=1, rollout_length=1), jaxrl.make_env(Walk), KEY)


def seeing(shape, **options):
    class Seeing(Walk):
        observation_space = spaces.Box(0, 255, shape, np.uint8)

    return jaxrl.make_env(Seeing, **options).spec


def test_channels_first_are_convolved_like_channels_last():
    image = np.random.default_rng(0).integers(0, 256, (1, 20, 24, 3), np.uint8)

    def value(spec, obs):
        row = jaxrl.types.TimeStep.start(obs).replace(first=np.ones(1, bool))
        return SMALL.unroll(spec, SMALL.initial_params(spec, KEY), ((), ()), row)[2]

    value = jax.jit(value, static_argnums=0)
    first, last = (
        value(seeing((3, 20, 24)), np.moveaxis(image, 3, 1)),
        value(seeing((20, 24, 3)), image),
    )
    np.testing.assert_allclose(first, last, rtol=1e-5)
    assert first != 0


def test_the_layout_can_be_told_and_a_released_run_keeps_its_own(tmp_path):
    assert not seeing((10, 10, 4)).obs.channels_first
    assert seeing((4, 10, 10), image_layout="channels-first", frame_stack=2).obs.channels_first
    (tmp_path / "config.toml").write_text('format = 1\nenv = "gymnasium:Mine-v0"')
    layout = read_config(tmp_path / "config.toml")["image_layout"]
    spec = seeing((3, 64, 64), image_layout=layout)
    wrapped = jaxrl.agents.NormalizeObservations(SMALL)
    state = jax.eval_shape(lambda: wrapped.init(spec, KEY))
    assert (3 * 64 * 64, 4) in [x.shape for x in jax.tree.leaves(state.shared["inner"])]
