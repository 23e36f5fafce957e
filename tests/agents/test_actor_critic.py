"""What A2C and PPO learn on tasks with known answers, with their features combined."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import A2C, PPO, NormalizeObservations, NormalizeRewards
from jaxrl.spaces import Box, Discrete, MultiDiscrete
from jaxrl.training.loop import advance, collect
from tests.probes import Clock, Quiz

KEY = jax.random.key(0)
SMALL = {"num_envs": 8, "rollout_length": 6, "hidden_sizes": (16,), "learning_rate": 1e-2}


class Own(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.tanh(nn.Dense(8)(obs["image"].reshape(len(obs["image"]), -1)[:, :4] - 0.5))


@pytest.mark.parametrize(
    "agent",
    [A2C(**SMALL), PPO(**SMALL, value_target="one-step"), PPO(**SMALL, standardize_targets=False)],
)
@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.learning
def test_the_critic_finds_the_true_values(agent, terminal):
    agent = agent.replace(gamma=0.5, anneal_learning_rate=True)
    env = Clock(terminal=terminal, blind=not terminal)
    state, _ = jaxrl.train(agent, env, KEY, 20_000)
    rows = jax.tree.map(lambda x: x[:3], state.actors.timestep)
    rows = rows.replace(obs=jax.vmap(env.observe)(jnp.arange(3)))
    values = agent.unroll(env.spec, state.agent.shared["model"].params, ((), ()), rows)[2]
    np.testing.assert_allclose(values, [1.75, 1.5, 1] if terminal else 2, atol=0.05)


@pytest.mark.parametrize(
    ("agent", "env"),
    [
        (
            A2C(**SMALL | {"learning_rate": 2e-3}, memory="lstm", shared_network=True),
            Quiz(MultiDiscrete((2, 3)), True),
        ),
        (A2C(**SMALL, deviation="state", module=Own()), Quiz(Box((2, 1), low=0, high=1))),
        (PPO(**SMALL, memory="gru", precision="bfloat16", torso="mlp"), Quiz(Discrete(3), True)),
        (
            PPO(**SMALL, deviation="fixed", initial_std=0.3, squash=True, torso="mlp"),
            Quiz(Box((), low=-1, high=2)),
        ),
    ],
)
def test_features_combine(agent, env):
    agent = NormalizeObservations(NormalizeRewards(agent.replace(anneal_learning_rate=True)))
    state, metrics = jaxrl.train(agent, env, KEY, 6_000)
    assert not metrics["fault"].any()
    assert metrics["episode_return"].max() <= 1, "a forbidden action was taken"
    assert jaxrl.evaluate(agent, state, env, KEY, 32, greedy=True)["return"].mean() > 0.85
    assert {x.dtype.name for x in jax.tree.leaves(state.agent)} <= {"float32", "int32"}


@pytest.mark.learning
def test_only_memory_solves_the_memory_chain():
    env = jaxrl.make_env("MemoryChain-bsuite", memory_length=3)
    scores = {}
    for memory in ("none", "gru"):
        agent = PPO(**SMALL, memory=memory, memory_size=8, minibatches=1)
        state, _ = jaxrl.train(agent, env, KEY, 20_000)
        scores[memory] = jaxrl.evaluate(agent, state, env, KEY, 512)["return"].mean()
    assert abs(scores["none"]) < 0.2
    assert scores["gru"] > 0.9


def test_replaying_gives_the_probabilities_that_acted_also_in_the_second_window():
    class Recording(PPO):
        def act(self, state, memory, timestep, noise, greedy):
            row = jax.tree.map(lambda x: x[None], timestep)
            _, policy, _ = self.unroll(state.spec, state.shared["model"].params, memory, row)
            _, memory, sample = super().act(state, memory, timestep, noise, greedy)
            return policy.log_prob(sample[None])[0], memory, sample

    agent, env = Recording(**SMALL, memory="lstm"), Clock(limit=4)
    state, _ = jaxrl.train(agent, env, KEY, 1)
    window = jax.jit(collect)(agent, env, state, 0.0)[1]
    batch, _ = jax.jit(agent.batch, static_argnums=2)(state.agent, window, None)
    np.testing.assert_allclose(batch.log_probs, window.action, atol=1e-6)


def test_ppos_first_step_is_a2cs():
    shared = {**SMALL, "optimizer": "sgd", "max_grad_norm": None, "gae_lambda": 0.9}
    shared |= {"learning_rate": 0.01, "gamma": 0.99, "value_weight": 0.5, "scale_rewards": False}
    agents = A2C(**shared), PPO(**shared, epochs=1, minibatches=1, standardize_targets=False)
    states = [jaxrl.train(agent, Clock(), KEY, 1)[0] for agent in agents]
    chex.assert_trees_all_close(*(s.agent.shared["model"].params for s in states), atol=1e-6)


@pytest.mark.parametrize("cls", [A2C, PPO])
def test_the_torso_setting_reaches_the_network(cls):
    def convolves(torso):
        agent = cls(**SMALL, torso=torso)
        params = jax.eval_shape(lambda: agent.initial_params(Quiz().spec, KEY))
        return "Conv_0" in params["policy"]["torso"]

    assert (convolves("auto"), convolves("mlp")) == (True, False)


def test_a_feed_forward_critic_stays_out_of_the_rollout():
    agent, env = PPO(**SMALL), Clock()
    state = jax.eval_shape(lambda: jaxrl.init(agent, env, KEY))
    acting = jax.jit(collect).lower(agent, env, state, 0.0).as_text(debug_info=True)
    assert "/policy.encode/torso" in acting
    assert "/value.encode/torso" not in acting
    assert "callback" not in str(advance.trace(agent, env, state, jnp.float32(0), None).jaxpr)
