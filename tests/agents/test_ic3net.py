import dataclasses
import functools
from typing import ClassVar

import chex
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import spaces
from jaxrl.agents import IC3Net
from jaxrl.errors import BadInput
from jaxrl.learning.fit import Model
from jaxrl.runs.config.layers import resolve
from jaxrl.testing import Contract
from jaxrl.training.checks import check
from jaxrl.training.loop import collector_for
from jaxrl.types import AgentState, Spec, TimeStep, Trajectory

KEY = jax.random.key(0)
T, B, A = 6, 2, 3
SPEC = Spec(spaces.Box((2,)), spaces.Discrete(4), agents=A, horizon=T - 1)
AGENT = IC3Net(hidden_size=4, value_weight=0.3, entropy_weight=0.1, gamma=0.9, mean_ratio=0.25)


class TestContract(Contract):
    ignores_units = True
    agent = IC3Net(
        num_envs=4,
        hidden_size=5,
        optimizer="sgd",
        learning_rate=0.05,
        entropy_weight=0.1,
        detach_gap=2,
    )
    env = jaxrl.make_env("TrafficJunction-easy", cars=3, max_steps=9, add_rate_start=0.3)
    changes: ClassVar = {"rollout_length": 20}
    tested_elsewhere = ("action_scale", "comm_init", "share_weights")

    def replayed_memory(self, state, window):
        params, start = state.shared["model"].params, window.start_memory
        inputs = start.state, window.before, window.extras["talking"]
        carried = self.agent.unroll(state.spec, params, *inputs)[0]
        return start._replace(state=carried, gate=window.extras["gate"][-1])


def weights(agent, spec=SPEC):
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: agent.init(spec, KEY).shared["model"].params)
    shapes.pop("scales", None)  # random statistics would be no statistics
    return jax.tree.map(lambda x: random.normal(size=x.shape).astype(np.float32) / 2, shapes)


def window(agent=AGENT, sample=None):
    """One full episode and one of three steps, in which agents come and go at random."""
    random = np.random.default_rng(1)
    time, team = np.arange(T + 1)[:, None] % T, (T + 1, B, A)
    steps = TimeStep(
        random.normal(size=(*team, 2)).astype(np.float32),
        first=np.tile(time == 0, B),
        last=time >= [T - 1, 3],
        reward=random.normal(size=team).astype(np.float32),
        terminated=np.zeros(team, bool),
        alive=random.random(team) < 0.75,
        labels={"completed": random.random(team) < 0.2},
    )
    extras = {
        "sample": random.integers(4, size=(T, B, A)) if sample is None else sample,
        "gate": random.random((T, B, A)) < 0.5,
        "talking": random.random((T, B, A)) < 0.7,
    }
    memory = jax.tree.map(lambda x: np.stack([x] * B), agent.initial_memory(SPEC))
    ended = ~steps.last[:-1] & steps.last[1:]
    return Trajectory(steps, extras["sample"], extras, memory, memory, ended, {})


@functools.partial(jax.jit, static_argnums=1)
def heads(agent, spec, params, played):
    inputs = played.start_memory.state, played.before, played.extras["talking"]
    return agent.unroll(spec, params, *inputs)[1]


def play(agent, steps, spec=SPEC):
    """Acts on the rows of the first episode. Returns the actions and the extras."""
    state = AgentState(spec, {"model": Model(weights(agent, spec), None)})

    def step(memory, row):
        action, memory, extras = agent.act(state, memory, row, agent.noise(spec, KEY), False)
        return memory, (action, extras)

    rows = jax.tree.map(lambda x: x[:, 0], steps)
    return jax.lax.scan(step, agent.initial_memory(spec), rows)[1]


def categorical(logits, chosen):
    log_p = logits - np.log(np.exp(np.float64(logits)).sum())
    return np.array([log_p[int(chosen)], -(np.exp(log_p) * log_p).sum()])


def action_terms(policy, index, sample):
    """The log-probability and the entropy of one agent's action."""
    if hasattr(policy, "logits"):
        return categorical(policy.logits[index], sample)
    if hasattr(policy, "parts"):
        return sum(action_terms(p, index, x) for p, x in zip(policy.parts, sample, strict=True))
    std = np.exp(policy.log_std[index])
    log_p = -(((sample - policy.mean[index]) / std) ** 2) / 2 - np.log(std * np.sqrt(2 * np.pi))
    return np.array([log_p.sum(), np.log(std * np.sqrt(2 * np.pi * np.e)).sum()])


@pytest.mark.parametrize(
    ("action", "settings"),
    [
        (SPEC.action, {}),
        (SPEC.action, {"alive_mask": "before", "gate_entropy": False}),
        (spaces.MultiDiscrete((2, 3)), {"gate": "open", "standardize_advantages": False}),
        (spaces.Box((2,), low=0, high=1), {"memory": "none"}),
    ],
)
def test_the_loss_matches_a_loop_over_living_agents(action, settings):
    """Silent agents count and dead ones do not; only a learned gate enters the probability."""
    agent, spec = AGENT.replace(**settings), dataclasses.replace(SPEC, action=action)
    samples = np.random.default_rng(2).integers(2, size=(T, B, A, *action.shape))
    played, params = window(agent, samples.astype(action.dtype)), weights(agent, spec)
    policy, gate, values = jax.tree.map(np.asarray, heads(agent, spec, params, played))
    assert (gate is None) == (agent.gate == "open")
    after, rows = played.after, []
    for b, length in enumerate([T - 1, 3]):
        team = own = np.zeros(A)
        for t in reversed(range(length)):
            team = after.reward[t, b] + 0.9 * team
            own = after.reward[t, b] + 0.9 * own * ~after.labels["completed"][t, b]
            for i in np.flatnonzero(played.steps.alive[t + (agent.alive_mask == "after"), b]):
                terms = action_terms(policy, (t, b, i), samples[t, b, i])
                if gate is not None:
                    of_gate = categorical(gate.logits[t, b, i], played.extras["gate"][t, b, i])
                    terms += of_gate * [1, agent.gate_entropy]
                rows.append([*terms, 0.25 * team.mean() + 0.75 * own[i] - values[t, b, i]])
    log_p, entropy, error = np.transpose(rows)
    advantage = (error - error.mean()) / error.std() if agent.standardize_advantages else error
    expected = (-advantage * log_p + 0.3 * error**2 - 0.1 * entropy).sum() / (T - 1 + 3)
    loss = jax.jit(functools.partial(agent.loss, spec, 0.1, None))(params, played)[0]
    assert loss == pytest.approx(expected, rel=1e-4)


def test_the_message_settings_reach_the_cell():
    cell = AGENT.replace(comm_init="zeros", share_weights=True).network(SPEC).cell
    default = AGENT.network(SPEC).cell
    assert (cell.zero_init, cell.share_weights) == (True, True)
    assert (default.zero_init, default.share_weights) == (False, False)


def test_an_empty_road_gives_a_zero_gradient():
    played = window()
    played = played.replace(steps=played.steps.replace(alive=np.zeros((T + 1, B, A), bool)))
    grads = jax.jit(jax.grad(lambda p: AGENT.loss(SPEC, 0.1, None, p, played)[0]))(weights(AGENT))
    assert not any(np.any(x) for x in jax.tree.leaves(grads))


def test_permuting_the_agents_permutes_the_outputs():
    def permuted(tree):
        return jax.tree.map(lambda x: x[:, :, [2, 0, 1]] if x.ndim > 2 else x, tree)

    played, params = window(), weights(AGENT)
    other = played.replace(steps=permuted(played.steps), extras=permuted(played.extras))
    expected = permuted(heads(AGENT, SPEC, params, played))
    chex.assert_trees_all_close(heads(AGENT, SPEC, params, other), expected, atol=1e-5)


def reach(agent, completed_at=None, dead_at=None):
    """[T, A]: the observations that agent 0's last value has a gradient for."""
    played, params = window(agent), weights(agent)
    alive, completed = np.ones((T + 1, B, A), bool), np.zeros((T + 1, B, A), bool)
    alive[dead_at or [], :, 0], completed[completed_at or [], :, 0] = False, True
    steps = played.steps.replace(alive=alive, labels={"completed": completed})
    played = played.replace(extras={"talking": np.full((T, B, A), agent.communicate)})

    def value(obs):
        rows = played.replace(steps=steps.replace(obs=obs))
        return heads(agent, SPEC, params, rows).values[-1, 0, 0]

    return np.asarray(jax.grad(value)(steps.obs))[:T, 0].any(-1)


def test_gradients_cross_messages_one_step_late_and_stop_at_the_gap():
    assert reach(AGENT.replace(detach_gap=3)).T.tolist() == [
        [0, 0, 0, 1, 1, 1],
        [0, 0, 0, 1, 1, 0],
        [0, 0, 0, 1, 1, 0],
    ]


def test_a_reused_slot_starts_from_an_empty_memory():
    alone = AGENT.replace(communicate=False, reset_slots=False)
    assert reach(alone, completed_at=2).T.tolist() == [[1] * T, [0] * T, [0] * T]
    alone = AGENT.replace(communicate=False)
    assert reach(alone, completed_at=2)[:, 0].tolist() == [0, 0, 1, 1, 1, 1]
    assert reach(alone, completed_at=2, dead_at=2)[:, 0].tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("gate", ["learned", "open", "none"])
def test_a_gate_applies_on_the_next_step(gate):
    steps = window().steps
    extras = play(AGENT.replace(gate=gate, reset_slots=False), steps)[1]
    assert extras["gate"].all() == (gate != "learned")
    expected = np.roll(extras["gate"], 1, 0) & ~steps.first[:, :1] | (gate == "none")
    assert expected.any()
    np.testing.assert_array_equal(extras["talking"], expected & steps.alive[:, 0])


def test_an_empty_slots_gate_is_recorded_as_drawn_but_not_passed_on():
    """The loss scores the recorded gate, so one that was forced shut would bias its gradient."""
    steps = window().steps
    extras, dead = play(AGENT.replace(reset_slots=True), steps)[1], ~steps.alive[:, 0]
    assert extras["gate"][dead].any()
    inherited = extras["gate"] & ~dead
    listening = ~(dead | steps.first[:, :1] | steps.labels["completed"][:, 0])
    np.testing.assert_array_equal(extras["talking"][1:], inherited[:-1] & listening[1:])


def test_box_actions_are_scaled_clipped_and_stretched():
    spec = dataclasses.replace(SPEC, action=spaces.Box((2,), low=[0, -4], high=[2, 4]))
    action, extras = play(AGENT.replace(action_scale=0.8), window().steps, spec)
    assert np.abs(extras["sample"]).max() > 1.25
    expected = np.clip(0.8 * extras["sample"], -1, 1) * np.array([1, 4]) + [1, 0]
    np.testing.assert_allclose(action, expected, atol=1e-5)


def test_the_enemy_is_logged_apart():
    agent, played = AGENT.replace(optimizer="sgd"), window()
    spec = dataclasses.replace(SPEC, constants={"enemies": 1})
    state = AgentState(spec, {"model": Model.create(weights(agent), agent.make_optimizer())})
    metrics = jax.jit(lambda: agent.learn(state, played, KEY, 0.0, None)[1])()
    returns = played.after.reward[played.valid].sum(0) / B
    names = ["agent_0_return", "agent_1_return", "enemy_return"]
    np.testing.assert_allclose([metrics[name] for name in names], returns, rtol=1e-5)
    talking, alive = played.extras["talking"][played.valid], played.before.alive[played.valid]
    for name, slots in [("", slice(2)), ("agent_1_", 1), ("enemy_", 2)]:
        rate = talking[:, slots][alive[:, slots]].mean()
        assert metrics[f"{name}talk_rate"] == pytest.approx(rate)


def test_padding_is_not_counted():
    env = jaxrl.make_env("PredatorPrey-easy", size=2, predators=1, max_steps=9)
    agent = IC3Net(hidden_size=2, num_envs=8, rollout_length=20)
    state = AgentState(env.spec, {"model": Model(weights(agent, env.spec), None)})
    each = collector_for(env)
    collect = jax.jit(lambda: each.collect(agent, state, each.start(agent, KEY), KEY, 0))
    played = jax.tree.map(np.asarray, collect()[1])
    assert played.steps.first[::10].all()
    assert played.ended.sum() == 16
    assert played.episodes["length"][played.ended].sum() == played.valid.sum() < 16 * 9


@pytest.mark.parametrize("env", ["PredatorPrey-easy", "TrafficJunction-hard"])
def test_the_presets_give_the_four_methods(env):
    def method(preset):
        config = resolve("ic3net", env, preset=preset)
        check(agent := config.make_agent({}), config.make_env({}))
        return agent.communicate and agent.gate, agent.mean_ratio

    gate = "learned" if env.startswith("Predator") else "open"
    methods = [method(name) for name in (None, "paper", "commnet", "ic", "iric")]
    assert methods == [(gate, 0), (gate, 0), ("none", 1), (False, 1), (False, 0)]


def test_unsuitable_environments_are_refused():
    team = jaxrl.make_env("PredatorPrey-easy")

    class Alone(jaxrl.types.Env):
        spec = dataclasses.replace(SPEC, agents=None)

    with pytest.raises(BadInput, match="needs ic3net"):
        check(jaxrl.agents.A2C(), team)
    with pytest.raises(BadInput, match="ppo or a2c"):
        check(AGENT, Alone())
    with pytest.raises(BadInput, match="into 21 time steps"):
        check(AGENT.replace(rollout_length=20), team)
    with pytest.raises(BadInput, match="finite"):
        AGENT.check(dataclasses.replace(SPEC, action=spaces.Box((2,))))
