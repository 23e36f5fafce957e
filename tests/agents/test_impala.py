import chex
import jax

import jaxrl
from jaxrl.agents import A2C, IMPALA
from jaxrl.testing import Contract

SMALL = {"num_envs": 4, "rollout_length": 6, "hidden_sizes": (5,), "optimizer": "sgd"}
ENV = jaxrl.make_env("CartPole-v1", x_threshold=0.05, max_steps_in_episode=4)


class TestContract(Contract):
    ignores_units = True
    agent = IMPALA(**SMALL, learning_rate=0.05, memory="gru", memory_size=3, overlap=True)
    env = ENV
    learner = IMPALA(num_envs=16, rollout_length=4, learning_rate=0.01, overlap=True)
    tested_elsewhere = ("torso", "deviation", "squash", "privileged")


def test_with_no_lag_it_is_a2c():
    settings = SMALL | {"learning_rate": 0.1, "gae_lambda": 0.8, "standardize_advantages": False}
    states = [jaxrl.train(cls(**settings), ENV, jax.random.key(0), 72)[0] for cls in (A2C, IMPALA)]
    chex.assert_trees_all_close(*states, atol=1e-6)


def test_an_override_of_the_advantages_is_used():
    class Mine(IMPALA):
        def advantages(self, trajectory, values):
            return 0 * values[1:], super().advantages(trajectory, values)[1]

    metrics = jaxrl.train(Mine(**SMALL), ENV, jax.random.key(0), 24)[1]
    assert metrics["policy_loss"] == 0 < metrics["value_loss"]
