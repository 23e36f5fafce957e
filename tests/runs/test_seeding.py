"""Tasks that draw from the global generators of NumPy and Python."""

import random

import gymnasium
import numpy as np

from jaxrl import runs
from jaxrl.cli import main
from tests import tiny
from tests.probes import Clock

ENV = "tests.runs.test_seeding:Dice"
SMALL = {"steps": 48, "num_envs": 2, "memory": "none", "log_every": 12, "eval_episodes": 2}


class Dice(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.float32([np.random.rand()]), {}

    def step(self, action):
        return np.float32([np.random.rand()]), random.random(), random.random() < 0.5, False, {}


def drawn_clock():
    return Clock(reward=np.random.rand() + random.random())


def returns(folder, run):
    own = [row for row in tiny.rows(folder) if row["run"] == str(run) and int(row["episodes"])]
    return [row["episode_return"] for row in own]


def test_a_seed_decides_the_draws_and_the_callers_generators_are_restored(tmp_path, capsys):
    np.random.seed(5)
    random.seed(5)
    both = tiny.train(tmp_path / "both", env=ENV, seeds=2, **SMALL)["runs"]
    assert np.random.rand() == np.random.RandomState(5).rand()
    assert random.random() == random.Random(5).random()
    [alone] = tiny.train(tmp_path / "alone", env=ENV, seed=1, eval_every=1, **SMALL)["runs"]
    assert both[0]["eval"] != both[1]["eval"] == alone["eval"]
    assert returns(tmp_path / "both", 1) == returns(tmp_path / "alone", 0)

    capsys.readouterr()
    printed = []
    for seed in "001":
        main(["eval", str(tmp_path / "alone"), "--env", ENV, "--episodes", "2", "--seed", seed])
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] != printed[2]


def test_a_factory_that_draws_its_task_makes_the_same_one_for_the_same_seed(tmp_path):
    def reward(seed):
        config = f'agent = "ppo"\nenv = "mine:drawn"\nseed = {seed}\n[sweep]\n'
        (tmp_path / "config.toml").write_text(config)
        return runs.load_env(tmp_path, env=drawn_clock).reward

    assert reward(1) == reward(1) != reward(2)
