import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import presets, spaces
from jaxrl.agents import Feudal
from jaxrl.errors import BadInput
from jaxrl.runs.config.layers import resolve
from jaxrl.testing import Contract
from jaxrl.training.loop import advance
from jaxrl.training.trainer import initial_state
from jaxrl.types import Spec

T, B, C, WINDOWS = 6, 4, 2, 4
AGENT = Feudal(
    num_envs=B,
    rollout_length=T,
    horizon=C,
    dilation=3,
    optimizer="sgd",
    learning_rate=0.05,
    max_grad_norm=0.05,
    goal_exploration=0.3,
    hidden_sizes=(7,),
    goal_size=5,
    memory_size=3,
    embedding_size=2,
)
RAW = AGENT.replace(scale_observations=False, scale_rewards=False)  # for sums that are done by hand
# Episodes end in both ways: the pole falls early or the limit comes first.
ENV = jaxrl.make_env("CartPole-v1", max_steps_in_episode=7, theta_threshold_radians=0.07)


class TestContract(Contract):
    ignores_units = True
    agent, env = AGENT, ENV
    learner = AGENT.replace(optimizer="adam", learning_rate=0.02, goal_exploration=0.0)
    learning_steps = 12_000
    tested_elsewhere = (
        *("horizon", "goal_gradient", "absolute_goals", "worker_target"),
        *("torso", "hidden_sizes", "goal_size", "memory_size", "embedding_size"),
    )

    def replayed_memory(self, state, window):
        @jax.jit
        def replay(params, memory, rows, decisions):
            network = AGENT.network(ENV.spec).bind({"params": params})
            percept, past = network.percept(AGENT.inputs(params, rows.obs)), swapped(memory.past)
            pairs = network.manager(past.pairs, percept, rows.first).pairs
            worker = network.worker(memory.worker, percept, decisions.goal, rows.first, None)[0]
            latest = jax.tree.map(lambda x: x[-AGENT.dilation :], decisions._replace(pairs=pairs))
            return memory._replace(past=swapped(latest), worker=worker)

        params = state.shared["model"].params
        return replay(params, window.start_memory, window.before, window.extras)


def swapped(tree):
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


def joined(trees):
    return jax.tree.map(lambda *x: np.concatenate(x), *trees)


@functools.cache
def frozen_run():
    """The state before each window, its metrics and the window, with weights that stand still."""
    state = initial_state(RAW, ENV, jax.random.key(0))
    run = []
    for _ in range(WINDOWS):
        after, *results = advance(RAW.replace(learning_rate=0.0), ENV, state, 0.0, None)
        run.append(jax.device_get((state.agent, *results)))
        state = after
    return run


@functools.cache
def unbroken():
    """All the windows as one: its rows, decisions and actions, and the networks' outputs."""
    run = frozen_run()
    windows = [window for _, _, window in run]
    final = jax.tree.map(lambda x: x[-1:], windows[-1].steps)
    rows = joined([*(window.before for window in windows), final])
    decisions, actions = joined([(window.extras, window.action) for window in windows])

    @jax.jit
    def outputs(params, memory, pooled):
        network = AGENT.network(ENV.spec).bind({"params": params})
        percept = network.percept(rows.obs)
        plan = network.manager(swapped(memory.past.pairs), percept, rows.first)
        return plan, *network.worker(memory.worker, percept, pooled, rows.first, None)[1:]

    def given_goals(pooled):
        params = run[0][0].shared["model"].params
        return jax.device_get(outputs(params, windows[0].start_memory, pooled))

    return rows, decisions, actions, given_goals


def expected_terms(index, absolute=False, target_lambda=AGENT.gae_lambda):
    """One update's figures, by loops over the unbroken run."""
    rows, decisions, actions, given_goals = unbroken()
    start, end = index * T, (index + 1) * T
    plan = given_goals(np.zeros((WINDOWS * T + 1, B, AGENT.goal_size), np.float32))[0]
    goals = plan.goal.copy()
    goals[:end] = np.where(rows.last[:end, :, None], goals[:end], decisions.goal[:end])

    def recent(t, b):
        return [
            i for i in range(max(t - C + 1, 0), t + 1) if not rows.first[i + 1 : t + 1, b].any()
        ]

    def cos(later, earlier, goal):
        change = later - (0 if absolute else earlier)
        return change @ goal / (np.linalg.norm(change) + 1e-9)

    pooled = [[goals[recent(t, b), b].sum(0) / C for b in range(B)] for t in range(len(goals))]
    _, policy, values = given_goals(np.array(pooled))
    probs = np.exp(policy.logits) / np.exp(policy.logits).sum(-1, keepdims=True)
    terms = {}

    def note(**figures):
        for name, figure in figures.items():
            terms.setdefault(name, []).append(figure)

    for b in range(B):
        s, advantage, miss, following = plan.state[:, b], 0, 0, plan.value[end, b]
        for t in reversed(range(max(start - C, 0), end)):
            if rows.last[t, b]:
                advantage, miss, following = 0, 0, plan.value[t, b]
                continue
            reward, going = rows.reward[t + 1, b], not rows.terminated[t + 1, b]
            following = reward + going * AGENT.manager_gamma * following
            if t < end - C:
                error = following - plan.value[t, b]
                note(manager_value_loss=error**2 / 2)
                reached = next(i for i in range(t, t + C + 1) if rows.last[i, b] or i == t + C)
                if not decisions.explored[t, b]:
                    cosine = cos(s[reached], s[t], goals[t, b])
                    note(goal_cosine=cosine, manager_loss=-error * cosine)
                    note(pairs=(s[reached], s[t], goals[t, b]))
            if t >= start:
                intrinsic = going * sum(cos(s[t + 1], s[i], goals[i, b]) for i in recent(t, b)) / C
                future = AGENT.gamma * going * values[t + 1, b]
                delta = reward + AGENT.intrinsic_weight * intrinsic + future - values[t, b]
                advantage = delta + AGENT.gamma * AGENT.gae_lambda * advantage
                miss = delta + AGENT.gamma * target_lambda * miss
                note(intrinsic_reward=intrinsic, worker_value_loss=miss**2 / 2)
                note(worker_loss=-advantage * np.log(probs[t, b, actions[t, b]]))
                note(entropy=-probs[t, b] @ np.log(probs[t, b]))
    pairs = terms.pop("pairs")
    terms["shuffled_goal_cosine"] = [cos(*one[:2], other[2]) for one in pairs for other in pairs]
    return {name: np.mean(figures) for name, figures in terms.items()}


def loss_terms(agent, state, window, params=None):
    params = state.shared["model"].params if params is None else params
    return agent.loss(state, agent.entropy_weight, None, params, window)


def test_the_run_has_both_endings_and_both_kinds_of_goal():
    rows, decisions, _, _ = unbroken()
    assert rows.terminated.any() and (rows.last & ~rows.terminated).any()
    assert 0.1 < decisions.explored.mean() < 0.5


@pytest.mark.parametrize("index", range(WINDOWS))
def test_every_term_matches_naive_loops_across_windows(index):
    """This covers the true entropy, the timing of the intrinsic reward, bootstrapping at a time
    limit, and that a window's last c goals are trained by the next update."""
    expected = expected_terms(index)
    expected["loss"] = (
        expected["manager_loss"]
        + expected["worker_loss"]
        + AGENT.manager_value_weight * expected["manager_value_loss"]
        + AGENT.worker_value_weight * expected["worker_value_loss"]
        - AGENT.entropy_weight * expected["entropy"]
    )
    metrics = frozen_run()[index][1]
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_absolute_goals_point_at_the_state_and_an_n_step_target_leaves_gae_to_the_policy():
    state, _, window = frozen_run()[1]
    agent = AGENT.replace(absolute_goals=True, worker_target="n-step")
    expected = expected_terms(1, absolute=True, target_lambda=1)
    _, terms = jax.jit(loss_terms)(agent, state, window)
    assert jax.device_get(terms) == pytest.approx(expected, abs=1e-4)


def test_acting_follows_the_manager_unless_it_explores_and_bootstrapping_leaves_no_trace():
    _, decisions, _, given_goals = unbroken()
    plan = given_goals(np.zeros((WINDOWS * T + 1, B, AGENT.goal_size), np.float32))[0]
    same = np.isclose(decisions.goal, plan.goal[:-1], atol=1e-4).all(-1)
    np.testing.assert_array_equal(same, ~decisions.explored)
    np.testing.assert_allclose(np.linalg.norm(decisions.goal, axis=-1), 1, atol=1e-4)


@pytest.mark.parametrize("goal_gradient", ["transition", "worker"])
def test_each_term_trains_only_its_own_weights(goal_gradient):
    state, _, window = frozen_run()[1]
    agent, params = AGENT.replace(goal_gradient=goal_gradient), state.shared["model"].params
    gradients = jax.jit(jax.jacrev(lambda p: loss_terms(agent, state, window, p)[1]))(params)

    def trained(term):
        found = jax.tree.leaves_with_path(gradients[term])
        return {f"{path[0].key}.{path[1].key}" for path, x in found if np.any(x)}

    manager = {"percept.torso", "manager.state", "manager.core"}
    worker = {"percept.torso", "worker.core"}
    through_goals = manager if goal_gradient == "worker" else set()
    assert trained("manager_loss") == manager
    assert trained("manager_value_loss") == manager | {"manager.critic"}
    assert trained("worker_value_loss") == worker | {"worker.critic"}
    for term in ("worker_loss", "entropy"):
        assert trained(term) == worker | {"worker.actions", "worker.embedding"} | through_goals


def test_kept_rows_do_not_run_into_the_new_episodes_of_a_resumed_host_environment():
    (_, _, fresh), (state, _, _) = frozen_run()[:2]
    rows = state.per_env.rows
    assert not rows.last[:, -1].all()
    # The step from the last kept row was never completed, so its reward must not count.
    altered = state.per_env._replace(rows=rows._replace(reward=rows.reward + np.eye(C)[-1]))
    terms = jax.jit(loss_terms)
    chex.assert_trees_all_equal(
        terms(AGENT, state, fresh), terms(AGENT, state.replace(per_env=altered), fresh)
    )


def test_the_atari_preset_builds_the_network_of_the_paper():
    layers = presets.layers("feudal", ["envpool:Atari"])[0]
    agent = resolve("feudal", "KeyDoor", flags=layers[-1], tuned=False).make_agent({})
    spec = Spec(spaces.Box((84, 84, 4), np.uint8, 0, 255), spaces.Discrete(6))
    agent.check(spec)
    params = jax.eval_shape(lambda: agent.init(spec, jax.random.key(0))).shared["model"].params
    shapes = jax.tree.map(jnp.shape, params)
    percept = [layer["kernel"] for layer in shapes["percept"]["torso"].values()]
    assert percept == [(8, 8, 4, 16), (4, 4, 16, 32), (9 * 9 * 32, 256)]
    assert shapes["manager"]["core"]["recurrent"] == shapes["worker"]["core"]["recurrent"]
    assert shapes["worker"]["core"]["recurrent"] == (256, 4 * 256)
    assert shapes["worker"]["embedding"] == {"kernel": (256, 16)}


@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [
        (Feudal(), "Pendulum-v1", "needs discrete actions.*ppo"),
        (Feudal(rollout_length=10), "TMaze", "rollout_length is 10.*horizon of 10"),
        (Feudal(torso="a3c"), "TMaze", "torso needs"),
    ],
)
def test_bad_input_is_refused(agent, env, message):
    with pytest.raises(BadInput, match=message):
        jaxrl.init(agent, jaxrl.make_env(env), jax.random.key(0))
