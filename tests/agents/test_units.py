"""What scaling means to a user. That units change nothing is in each agent's contract."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import A2C, PPO, NormalizeObservations
from jaxrl.learning.fit import fit
from jaxrl.spaces import Box
from jaxrl.training.loop import collect
from tests.probes import Clock, Quiz

KEY = jax.random.key(0)
SMALL = {"num_envs": 8, "rollout_length": 8, "hidden_sizes": (8,), "learning_rate": 0.02}


class Far(Clock):
    """Its observations are far from 0, and close together."""

    def observe(self, time):
        return 5000 + super().observe(time)


class Planes(Clock):
    @property
    def spec(self):
        return dataclasses.replace(super().spec, obs=Box((4, 5, 26), "uint8", low=0, high=255))

    def observe(self, time):
        return jnp.full((4, 5, 26), time % 2, jnp.uint8)


@pytest.mark.parametrize("kind", [PPO, A2C])
def test_unroll_gives_the_raw_value_of_a_raw_observation_and_nothing_is_scaled_twice(kind):
    agent, env = kind(gamma=1.0, **SMALL), Far(limit=3, terminal=True, reward=1e4)
    rows = jax.tree.map(lambda x: x[None, None], jax.jit(env.reset)(KEY, 0.0)[1])
    found = []
    for each in (agent, NormalizeObservations(agent)):
        state = jaxrl.train(each, env, KEY, 12_000)[0].agent
        params = (state if each is agent else each.inner(state)).shared["model"].params
        found.append(each.unroll(env.spec, params, agent.initial_memory(env.spec), rows)[2])
    assert found[0].item() == pytest.approx(3e4, rel=0.03)
    chex.assert_trees_all_close(*found, rtol=1e-4)


def test_planes_of_flags_reach_the_network_at_full_size():
    agent, env = PPO(**SMALL), Planes()
    params = jaxrl.train(agent, env, KEY, 64)[0].agent.shared["model"].params
    off, on = (agent.inputs(params, env.observe(time)) for time in (0, 1))
    np.testing.assert_allclose(on - off, 2, rtol=1e-3)


@pytest.mark.parametrize("kind", [PPO, A2C])
def test_a_new_policy_starts_in_the_middle_and_explores_the_whole_range(kind):
    low, high = np.float32([0, -1e-3]), np.float32([500, 3e-3])
    agent, env = kind(num_envs=256, torso="mlp"), Quiz(Box((2,), low=low, high=high))
    window = jax.jit(collect)(agent, env, jaxrl.init(agent, env, KEY), 0.0)[1]
    shares = (window.action.reshape(-1, 2) - low) / (high - low)
    np.testing.assert_allclose(np.median(shares, 0), 0.5, atol=0.05)
    assert min(np.histogram(x, 10, (0, 1))[0].min() for x in shares.T) > len(shares) / 25


def test_a_learn_that_would_train_the_statistics_is_refused():
    class Own(PPO):
        def learn(self, state, trajectory, key, progress, axis_name):
            model, optimizer = state.shared["model"], self.make_optimizer()
            return fit(lambda *_: (0.0, {}), model, optimizer, (), axis_name=axis_name)

    with pytest.raises(jaxrl.BadInput, match="updates_scales"):
        jaxrl.train(Own(**SMALL), Clock(), KEY, 64)
