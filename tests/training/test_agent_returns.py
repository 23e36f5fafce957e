"""Each agent's own return, in a game whose mean over agents is always 0."""

import tarfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.envs.wrappers import ActionRepeat
from jaxrl.spaces import Box, Discrete
from jaxrl.types import Env, Spec, TimeStep
from tests import tiny

KEY = jax.random.key(0)
# A window is shorter than an episode, so sums must be carried from one to the next.
AGENT = jaxrl.agents.PPO(num_envs=2, rollout_length=2, hidden_sizes=(2,), epochs=1, minibatches=1)


class Toll(Env):
    """On step t of 5, the last of three agents pays t to the first and 2 t to the second."""

    @property
    def spec(self):
        return Spec(Box((1,)), Discrete(2), agents=3)

    def reset(self, key, progress):
        return 0, TimeStep.start(jnp.zeros((3, 1)), agents=3)

    def step(self, time, action, key, progress):
        reward = (time + 1) * jnp.array([1, 2, -3])
        return time + 1, TimeStep.after(jnp.zeros((3, 1)), reward, time == 4)


@pytest.mark.parametrize(
    "env", [Toll(), ActionRepeat(jaxrl.make_env(Toll(), reward_scale=10.0, reward_clip=1.0), 2)]
)
def test_each_agents_raw_return_is_logged_and_evaluated(env):
    state, metrics = jaxrl.train(AGENT, env, KEY, steps=24)
    scores, ended = jaxrl.evaluate(AGENT, state, env, KEY, 4), metrics["episodes"] > 0
    assert ended.sum() > 1
    wanted = {"return": 0, "agent_0_return": 15, "agent_1_return": 30, "agent_2_return": -45}
    for name, value in wanted.items():
        np.testing.assert_allclose(metrics[f"episode_{name}"][ended], value, atol=1e-4)
        np.testing.assert_allclose(scores[name], value, atol=1e-4)


def test_a_stored_team_goes_on_with_the_episodes_under_way(tmp_path, capsys):
    with tarfile.open(tiny.ROOT / "tests/released/runs/ppo-team.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    [run] = jaxrl.runs.resume(tmp_path / "run", steps=144, quiet=True)["runs"]
    assert "start again" not in capsys.readouterr().err
    row = tiny.rows(tmp_path / "run")[-1]
    for figures, prefix in ((row, "episode_"), (run["eval"], "")):
        each = [float(figures[f"{prefix}agent_{number}_return"]) for number in range(3)]
        assert np.mean(each) == pytest.approx(float(figures[f"{prefix}return"]), abs=1e-5)
