import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import NormalizeObservations, NormalizeRewards
from jaxrl.learning.statistics import RunningMoments
from jaxrl.runs.store.restoring import from_parts
from jaxrl.runs.store.schema import Roles, by_path, to_parts
from jaxrl.spaces import Box, Discrete
from jaxrl.training.stacking import select
from jaxrl.types import Agent, AgentState, TimeStep
from tests.probes import Clock

KEY = jax.random.key(0)


class Witness(Agent):
    """Its action is what it sees, and it reports what it learns from."""

    num_envs = 2
    rollout_length = 8
    gamma = 0.5

    def init(self, spec, key):
        return AgentState(spec, ())

    def act(self, state, memory, timestep, noise, greedy):
        return timestep.obs, memory, ()

    def learn(self, state, trajectory, key, progress, axis_name):
        differs = jnp.abs(trajectory.action - trajectory.before.obs).max()
        return state, {"reward": trajectory.after.reward.max(), "differs": differs}


def test_observation_statistics_cover_valid_rows_and_learning_sees_what_acting_saw():
    state, metrics = jaxrl.train(NormalizeObservations(Witness()), Clock(), KEY, 48)
    moments = state.agent.shared["own"]
    assert (moments.mean[0], moments.variance[0]) == pytest.approx((1, 2 / 3))
    assert metrics["differs"].max() < 1e-6


def test_observation_statistics_survive_saving_and_export(tmp_path):
    agent = NormalizeObservations(Witness(), clip=3.0)
    state = jaxrl.init(agent, Clock(), KEY)
    moments = RunningMoments(jnp.full(1, 10.0), jnp.full(1, 4.0), jnp.ones(()))
    state = state.replace(agent=state.agent.replace(shared={"inner": (), "own": moments}))
    roles = Roles.of(agent, state)
    parts = to_parts(by_path(select(jax.device_get(state), None)), roles)
    state = select(from_parts(parts, state, roles, pytest.fail, pytest.fail), 0)
    policy = jaxrl.runs.export(agent, state, tmp_path / "policy")
    inputs = np.float32([[12], [100]]), np.zeros((2, 0), np.float32), np.ones(2, bool), np.uint32(0)
    assert policy.call(*inputs)[0].ravel().tolist() == [1, 3]


def test_rewards_are_scaled_by_the_deviation_of_the_return_but_reported_raw():
    @jax.vmap
    def run(gamma, clip):
        return jaxrl.train(NormalizeRewards(Witness(), gamma, clip), Clock(reward=3.0), KEY, 16)[1]

    metrics = run(jnp.array([0.5, 1.0, 0.5]), jnp.array([10, 10, 2.0]))
    expected = [1 / np.std([1, 1.5, 1.75]), 1 / np.std([1, 2, 3]), 2]
    np.testing.assert_allclose(metrics["reward"][:, 0], expected, 1e-5)
    assert metrics["episode_return"].ravel().tolist() == [9] * 3
    assert NormalizeRewards(NormalizeObservations(Witness())).discount() == 0.5


def test_a_name_that_wrapper_and_agent_share_is_the_agents():
    agent = NormalizeObservations(NormalizeRewards(jaxrl.agents.PPO()))
    changed = agent.replace(clip=0.1, gamma=0.5, normalize_rewards_clip=3.0)
    inner = NormalizeRewards(jaxrl.agents.PPO(clip=0.1, gamma=0.5), clip=3.0)
    assert changed == NormalizeObservations(inner)
    assert NormalizeRewards(jaxrl.agents.A2C()).replace(clip=0.1).clip == 0.1


def test_a_teams_global_state_is_standardised_like_its_observations():
    class Pair(jaxrl.types.Env):
        spec = jaxrl.types.Spec(Box((1,)), Discrete(2), agents=2, state=Box((3,)))

        def reset(self, key, progress):
            labels = {"state": 1000 + jax.random.normal(key, (3,))}
            return (), TimeStep.start(np.zeros((2, 1), "f"), agents=2, labels=labels)

        def step(self, state, action, key, progress):
            return (), self.reset(key, progress)[1].replace(first=False)

    inner = jaxrl.agents.PPO(critic="central", rollout_length=16, hidden_sizes=(2,), epochs=1)
    agent = NormalizeObservations(inner.replace(scale_observations=False))
    state, _ = jaxrl.train(agent, Pair(), jax.random.key(0), 256)
    seen = agent.normalized(state.agent, state.actors.timestep).labels["state"]
    assert abs(seen.mean()) < 0.5 < seen.std() < 1.5
