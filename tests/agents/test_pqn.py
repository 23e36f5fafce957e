import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import PQN
from jaxrl.testing import Contract
from jaxrl.training.loop import collect
from tests.probes import Clock, Quiz

KEY = jax.random.key(0)
QUICK = PQN(num_envs=16, rollout_length=4, minibatches=1, learning_rate=0.02, hidden_sizes=(8,))


class TestContract(Contract):
    ignores_units = True
    agent = PQN(
        num_envs=4,
        rollout_length=6,
        minibatches=1,
        optimizer="sgd",
        learning_rate=0.05,
        hidden_sizes=(5,),
        memory="gru",
        memory_size=3,
        exploration_span=0.9,  # still falling at the contract's last update
    )
    env = jaxrl.make_env("CartPole-v1", x_threshold=0.05, max_steps_in_episode=4)
    learner = QUICK
    tested_elsewhere = ("torso",)

    def replayed_memory(self, state, window):
        rows = window.start_memory, window.before.obs, window.before.first
        return self.agent.unroll(state.spec, state.shared["model"].params, *rows)[0]


@pytest.mark.parametrize(("terminal", "value"), [(True, 1), (False, 2)])
@pytest.mark.learning
def test_only_a_time_limit_is_bootstrapped(terminal, value):
    env = Clock(limit=1, terminal=terminal, blind=True)
    agent = QUICK.replace(gamma=0.5, scale_observations=False)  # on zeros, only a bias would learn
    _, metrics = jaxrl.train(agent, env, KEY, 20_000)
    assert metrics["q_value"][-1] * metrics["reward_unit"][-1] == pytest.approx(value, abs=0.03)


def test_a_forbidden_action_is_neither_taken_nor_bootstrapped_from():
    env = Quiz(masked=True)
    state = jaxrl.init(QUICK, env, KEY)
    window = jax.jit(collect)(QUICK, env, state, 0.0)[1]
    assert set(np.unique(window.action)) == {0, 1}
    params = jax.tree.map(np.zeros_like, state.agent.shared["model"].params)
    params["head"]["bias"] = np.float32([1, 2, 100])
    steps = window.steps.replace(terminated=np.zeros_like(window.steps.terminated))
    targets = QUICK.replace(gamma=0.5).targets(env.spec, params, window.replace(steps=steps))
    np.testing.assert_allclose((targets - window.after.reward)[window.valid], 1)


def test_exploration_falls_to_its_floor():
    agent = QUICK.replace(exploration=0.2, exploration_span=0.5)
    metrics = jaxrl.train(agent, Clock(), KEY, 4 * 64)[1]
    np.testing.assert_allclose(metrics["exploration"], [1, 0.6, 0.2, 0.2], 1e-6)


def test_continuous_actions_are_refused():
    with pytest.raises(jaxrl.BadInput, match="pqn needs Discrete"):
        jaxrl.init(QUICK, jaxrl.make_env("Pendulum-v1"), KEY)
