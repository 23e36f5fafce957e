"""PPO on a team, and IC3Net on one whose episodes have no horizon."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import A2C, PPO, IC3Net
from jaxrl.envs.actions import Actions
from jaxrl.envs.roster import Roster
from jaxrl.errors import BadInput
from jaxrl.settings import static
from jaxrl.spaces import Box, Discrete, MultiDiscrete
from jaxrl.training.loop import collect
from jaxrl.types import Env, Spec, TimeStep

KEY = jax.random.key(0)
SMALL = PPO(num_envs=4, rollout_length=10, hidden_sizes=(8,), epochs=1, minibatches=1)


class Relay(Env):
    """Three agents earn 1 a step. The first ends after 1 step, and the limit comes after 3."""

    has_state: bool = static(False, "Gives a global state.")

    @property
    def spec(self):
        state = Box((1,)) if self.has_state else None
        return Spec(Box((1,)), Discrete(2), action_mask=True, agents=3, state=state)

    def reset(self, key, progress):
        return jnp.int32(0), TimeStep.start(agents=3, **self.shown(0, key))

    def step(self, time, action, key, progress):
        reward, ended = jnp.float32([time < 1, 1, 1]), jnp.array([True, False, False])
        row = TimeStep.after(reward=reward, terminated=ended, **self.shown(time + 1, key))
        return time + 1, row.replace(last=time == 2)

    def shown(self, time, key):
        return {
            "obs": time + jax.random.uniform(key, (3, 1)),
            "alive": jnp.array([time < 1, True, True]),
            "action_mask": jnp.array([[True, True], [True, True], [False, True]]),
            "labels": {"state": jnp.float32([time])} if self.has_state else {},
        }


def played(agent, env):
    state = jaxrl.init(agent, env, KEY)
    return state.agent, jax.jit(collect)(agent, env, state, 0.0)[1]


def test_an_agents_end_is_its_own_and_a_limit_is_bootstrapped():
    agent = SMALL.replace(gamma=0.5, gae_lambda=1.0)
    _, window = played(agent, Relay())
    own = agent.seen(Relay().spec, window)
    assert own.valid[:5, :3].T.tolist() == [[1, 0, 0, 0, 1], [1, 1, 1, 0, 1], [1, 1, 1, 0, 1]]
    _, targets = agent.advantages(own, jnp.full((11, 12), 8.0))
    assert targets[0, :3].tolist() == [1, 1.75 + 1, 1.75 + 1]
    assert window.action[..., 2].all() and not window.action[..., 1].all()


@pytest.mark.parametrize(
    ("critic", "env"),
    [("central", Relay(True)), ("own", jaxrl.make_env("TrafficJunction-easy", add_rate=0.9))],
)
def test_learning_replays_what_each_member_remembered(critic, env):
    agent = SMALL.replace(memory="gru", memory_size=4, critic=critic, rollout_length=30)
    state, window = played(agent, env)
    own = agent.seen(env.spec, window)
    params = state.shared["model"].params
    memory = jax.jit(lambda: agent.unroll(env.spec, params, own.start_memory, own.before)[0])()
    chex.assert_trees_all_close(memory, own.end_memory, atol=1e-5)
    assert own.steps.first[1:].any() and not own.valid.all()


def test_a_car_that_hands_its_slot_over_ends_its_own_episode():
    env = jaxrl.make_env("TrafficJunction-easy", add_rate=1.0, add_rate_start=1.0)
    agent = SMALL.replace(rollout_length=30)  # no multiple of the horizon: PPO needs no padding
    _, window = played(agent, env)
    own = agent.seen(env.spec, window)
    handed = (window.steps.labels["completed"] & window.steps.alive).reshape(31, -1)
    handed &= ~np.repeat(window.steps.last, env.spec.agents, 1)
    assert handed.any()
    assert (own.steps.terminated & own.steps.first & ~own.steps.last)[handed].all()


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("critic", ["own", "central"])
def test_only_a_central_critic_sees_beyond_its_agent(critic, has_state):
    agent, env = SMALL.replace(critic=critic, scale_observations=False), Relay(has_state)
    state, window = played(agent, env)

    @jax.jit
    def first_agent(steps):
        own = agent.seen(env.spec, window.replace(steps=steps))
        _, policy, values = agent.unroll(
            env.spec, state.shared["model"].params, ((), ()), own.steps
        )
        return policy.logits[:, 0], values[:, 0]

    steps = window.steps
    others = steps.replace(obs=steps.obs.at[:, :, 1].add(1))
    if has_state:
        chex.assert_trees_all_equal(first_agent(others), first_agent(steps))
        others = steps.replace(labels={"state": steps.labels["state"] + 1})
    (logits, values), (other_logits, other_values) = first_agent(steps), first_agent(others)
    np.testing.assert_array_equal(logits, other_logits)
    assert np.array_equal(values, other_values) == (critic == "own")


class Roles(Relay):
    """All see alike, but the second is paid for another action than the others."""

    def step(self, time, action, key, progress):
        row = TimeStep.after(
            reward=action == jnp.array([1, 0, 1]), terminated=True, **self.shown(0, key)
        )
        return time, row


@pytest.mark.learning
def test_members_learn_roles_of_their_own_and_export_without_the_state(tmp_path):
    agent = SMALL.replace(critic="central", memory="gru", memory_size=4, learning_rate=0.02)
    env = Roles(True)
    state, _ = jaxrl.train(agent, env, KEY, 3000)
    assert jaxrl.evaluate(agent, state, env, KEY, 8, greedy=True)["return"].min() == 1
    policy = jaxrl.runs.export(agent, state, tmp_path / "policy", greedy=True)
    row = jax.tree.map(lambda x: x[None], env.reset(KEY, 0.0)[1])
    inputs = row.obs, np.zeros((1, 27), np.float32), row.first, np.uint32(0)
    action, _ = policy.call(*inputs, action_mask=row.action_mask, alive=row.alive)
    assert action.tolist() == [[1, 0, 1]]


@pytest.mark.learning
def test_ic3net_bootstraps_at_a_limit_and_at_the_windows_end():
    agent, env = IC3Net(num_envs=2, rollout_length=6, hidden_size=4, gamma=0.5), Relay()
    state, window = played(agent, env)
    params = jax.tree.map(jnp.zeros_like, state.shared["model"].params)
    params["value"]["Dense_0"]["bias"] += 8
    rest = agent._beyond(env.spec, params, window, jnp.full((6, 2, 3), 8.0))
    assert rest[[0, 1, 2, 4, 5], 0].T.tolist() == [[0] * 5, [1, 2, 4, 2, 4], [1, 2, 4, 2, 4]]
    assert np.isfinite(jaxrl.train(agent, env, KEY, 24)[1]["loss"]).all()


@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [
        (A2C(), Relay(), "needs ic3net or ppo"),
        (PPO(critic="central"), jaxrl.make_env("CartPole-v1"), "is for teams"),
        (PPO(critic="central", shared_network=True), Relay(), "critic of its own"),
        (PPO(num_envs=1, memory="gru"), Relay(), "3 agents, which memory keeps whole"),
    ],
)
def test_bad_input(agent, env, message):
    with pytest.raises(BadInput, match=message):
        jaxrl.init(agent, env, KEY)


@pytest.mark.parametrize("xp", [np, jnp])
def test_unequal_spaces_are_padded_and_masked(xp):
    actions = [Discrete(2), {"aim": Box((1,), np.float32, -1, 1), "keys": MultiDiscrete((3, 2))}]
    roster = Roster("ab", [Discrete(2), {"x": Box((3,))}], list(map(Actions.of, actions)))
    obs = roster.stack([xp.array(1), {"x": xp.array([4.0, 5, 6])}], xp)
    assert obs.tolist() == [[0, 1, 0], [4, 5, 6]]
    assert roster.needs_mask
    masks = roster.masks([xp.array([False, True]), None], xp)
    assert masks.tolist() == [[0, 1, 0, 1, 0], [1, 1, 1, 1, 1]]
    own = roster.decode(xp.array([[1, 0, 0.5], [2, 1, 7]], np.float32), xp)
    assert jax.tree.map(lambda x: x.tolist(), own) == {"a": 1, "b": {"aim": [1], "keys": [2, 1]}}
