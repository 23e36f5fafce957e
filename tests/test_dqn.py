"""The agent of experiments/dqn.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from experiments.dqn import DQN
from jaxrl.testing import Contract
from tests.probes import Clock, Lottery, Quiz

SMALL = DQN(num_envs=4, rollout_length=6, hidden_sizes=(8,), samples=5, minibatches=1)
SMALL = SMALL.replace(replay_length=14)


class TestDQN(Contract):
    agent = SMALL.replace(optimizer="sgd", learning_rate=0.05, max_grad_norm=0.5, exploration=0.5)
    env = Lottery()
    learner, learning_steps = SMALL.replace(learning_rate=0.01), 20_000


def test_time_limits_are_bootstrapped_and_endings_are_not():
    class Either(Clock):
        """Ends at the limit if `reward` is above 1, so that one program covers both."""

        def step(self, time, action, key, progress):
            time, row = super().step(time, action, key, progress)
            return time, row.replace(terminated=row.last & (self.reward > 1))

    agent = SMALL.replace(gamma=0.5, learning_rate=0.03, target_rate=0.5, exploration=1.0)

    def values(reward):
        env = Either(limit=1, blind=True, reward=reward)
        state, _ = jaxrl.train(agent, env, jax.random.key(0), 7200)
        return agent.network(env.spec).apply(state.agent.shared["target"], jnp.ones(1))

    np.testing.assert_allclose(jax.vmap(values)(jnp.array([1.0, 3])), [[2, 2], [3, 3]], atol=0.05)


def test_neither_exploring_nor_exploiting_takes_a_masked_action():
    env = Quiz(masked=True)
    state, row = SMALL.init(env.spec, jax.random.key(0)), env.reset(jax.random.key(0), 0)[1]
    row = row.replace(action_mask=jnp.array([False, True, False]))
    noise = jnp.array([0, 0.9, 0.1, 0.9])
    assert [SMALL.act(state, (), row, noise, greedy)[0] for greedy in (False, True)] == [1, 1]


def test_continuous_actions_are_refused():
    with pytest.raises(jaxrl.BadInput, match="Discrete"):
        jaxrl.init(SMALL, jaxrl.make_env("Pendulum-v1"), jax.random.key(0))
