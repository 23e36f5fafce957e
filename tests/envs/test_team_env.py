import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import IC3Net
from jaxrl.envs.team import TeamEnv
from jaxrl.errors import BadInput

PAGE = Path(__file__).parents[2] / "docs" / "agents" / "ic3net.md"


@pytest.mark.parametrize(
    ("done", "time", "ends"),
    [
        ([True, False, False], 1, False),
        ([True, False, True], 1, True),
        (np.True_, 1, True),
        (np.False_, 4, False),
        (False, 5, True),
    ],
)
def test_an_episode_ends_at_the_threshold_or_the_limit_with_its_terminal_reward(done, time, ends):
    env = TeamEnv(max_steps=5, done_threshold=2)
    row = env.outcome(None, np.ones(3), time, done, terminal_reward=np.arange(3.0))
    assert row.last == ends
    assert row.terminated.tolist() == [ends] * 3
    assert row.reward.tolist() == ([1, 2, 3] if ends else [1, 1, 1])


def test_a_threshold_out_of_reach_is_refused():
    with pytest.raises(BadInput, match="only 3 agents"):
        TeamEnv(done_threshold=4).outcome(None, np.ones(3), 1)


@pytest.mark.parametrize(("reward", "done"), [(1.0, False), (np.ones(3), [True, False])])
def test_rewards_and_flags_need_the_agent_axis(reward, done):
    with pytest.raises(BadInput, match="one reward for each agent"):
        TeamEnv().outcome(None, reward, 1, done)


@pytest.mark.learning
def test_the_documented_environment_is_solved_by_talking(tmp_path, monkeypatch):
    source = re.search(r"```python\n(# secrets_game.*?)```", PAGE.read_text(), re.DOTALL)[1]
    (tmp_path / "secrets_game.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    env = jaxrl.make_env("secrets_game:Secrets")
    agent = IC3Net(hidden_size=8, learning_rate=0.02, initial_talk_rate=0.9)
    metrics = jaxrl.train(agent, env, jax.random.key(0), 30_000)[1]
    assert metrics["episode_success"][:5].mean() < 0.4
    assert metrics["episode_success"][-20:].mean() > 0.9
