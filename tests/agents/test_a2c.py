import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import A2C
from jaxrl.testing import Contract
from jaxrl.training.loop import advance
from tests.probes import Lottery

KEY = jax.random.key(0)


class TestContract(Contract):
    ignores_units = True
    agent = A2C(
        num_envs=4,
        rollout_length=6,
        optimizer="sgd",
        learning_rate=0.05,
        value_learning_rate=0.02,
        max_grad_norm=0.05,
        value_max_grad_norm=1e3,
        hidden_sizes=(5,),
        memory="lstm",
        memory_size=3,
    )
    env = jaxrl.make_env("CartPole-v1", x_threshold=0.05, max_steps_in_episode=4)
    tested_elsewhere = ("torso", "deviation", "squash", "privileged")


def test_diagnostics_follow_their_definitions():
    raw = {"scale_observations": False, "scale_rewards": False}
    agent = A2C(num_envs=7, rollout_length=30, hidden_sizes=(4,), gamma=0.9, gae_lambda=1.0, **raw)
    env = jaxrl.make_env(Lottery(), reward_scale=2.0)
    before = jaxrl.init(agent, env, KEY)
    after, metrics, window = advance(agent, env, before, jnp.float32(0.25), None)
    old, new = (state.agent.shared["model"].params for state in (before, after))
    _, policy, values = agent.unroll(env.spec, old, ((), ()), window.steps)
    valid, rows = np.asarray(window.valid), window.after
    q = jaxrl.losses.n_step_returns(rows.reward, values[1:], rows.terminated, rows.last, gamma=0.9)
    q, v = np.asarray(q)[valid], np.asarray(values[:-1])[valid]
    advantages = (q - v - (q - v).mean()) / (q - v).std()
    changes = jax.tree.map(lambda a, b: np.abs(a - b).mean(), old["policy"], new["policy"])
    recent = np.asarray(window.episodes["length"])[window.ended][-10:]
    expected = {
        "frac": 0.75,
        "policy_loss": -(advantages * np.asarray(agent.log_probs(policy, window))[valid]).mean(),
        "value_loss": ((q - v) ** 2).mean(),
        "vqdiff": ((q - v) ** 2).mean(),
        "entropy": np.asarray(policy.entropy()[:-1])[valid].mean(),
        "step_size": np.mean(jax.tree.leaves(changes)),
        "explained_variance": 1 - (q - v).var() / q.var(),
        "policy_net_weight": np.mean([x.mean() for x in jax.tree.leaves(new["policy"])]),
        "value_net_weight": np.mean([x.mean() for x in jax.tree.leaves(new["value"])]),
        "Q": q.mean(),
        "vpreds": v.mean(),
        "ma_ep_ret": recent.mean(),
        "ma_ep_len": recent.mean(),
        "mean_rew_step": 2,
    }
    bonus = 0.01 * 0.75 * expected["entropy"]
    expected["loss"] = expected["policy_loss"] + expected["value_loss"] - bonus
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, 1e-5, 1e-6)


def test_the_moving_average_is_nan_until_an_episode_ends():
    agent = A2C(num_envs=2, rollout_length=2, hidden_sizes=())
    _, metrics = jaxrl.train(agent, jaxrl.make_env("Pendulum-v1", max_steps_in_episode=3), KEY, 12)
    np.testing.assert_array_equal(metrics["ma_ep_len"], [np.nan, 3, 3])
