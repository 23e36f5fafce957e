import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import A2C, PPO
from jaxrl.training import FAULTS, Diverged, keys
from jaxrl.training.loop import collect
from jaxrl.types import Agent, AgentState, Counter
from tests.probes import Clock, Lottery, Poisoned, Tally

KEY = jax.random.key(0)
SMALL = PPO(num_envs=2, rollout_length=8, hidden_sizes=(4,), epochs=1, minibatches=2)
SMALL = SMALL.replace(anneal_learning_rate=False, anneal_entropy=False)


class Idle(Agent):
    """Records a random number, learns nothing, and reports its progress."""

    num_envs = 1
    rollout_length = 8

    def init(self, spec, key):
        return AgentState(spec, ())

    def act(self, state, memory, timestep, key, greedy):
        return jnp.int32(0), memory, jax.random.uniform(key)

    def learn(self, state, trajectory, key, progress, axis_name):
        return state, {"progress": progress}


class Crowd(Idle):
    num_envs = 5


def window(agent, env):
    return jax.jit(collect)(agent, env, jaxrl.init(agent, env, KEY), 0.0)[1]


def test_the_step_after_an_ending_is_idle_and_not_counted():
    trajectory = window(Idle(), Clock())
    assert trajectory.valid.ravel().tolist() == [1, 1, 1, 0, 1, 1, 1, 0]
    assert trajectory.steps.obs.ravel().tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0]
    assert trajectory.steps.first.ravel().tolist() == [1, 0, 0, 0, 1, 0, 0, 0, 1]
    state, metrics = jaxrl.train(Idle(), Clock(), KEY, steps=25)
    assert metrics["progress"].tolist() == [0, 0.25, 0.5, 0.75]
    assert metrics["episode_length"].tolist() == [3] * 4
    assert (int(state.env_steps), metrics["env_steps"][-1]) == (24, 24)


@pytest.mark.parametrize(("terminal", "expected"), [(False, [1.75, 3, 1]), (True, [0.5, -2, 1])])
def test_flags_line_up_through_the_real_rollout(terminal, expected):
    agent = A2C(num_envs=1, rollout_length=4, gamma=0.5, gae_lambda=0.5, hidden_sizes=())
    trajectory = window(agent, Clock(limit=2, terminal=terminal))
    rewards = trajectory.steps.reward * jnp.array([[0], [1], [2], [0], [3]])
    trajectory = trajectory.replace(steps=trajectory.steps.replace(reward=rewards))
    advantages, _ = agent.advantages(trajectory, jnp.array([[2.0], [4], [10], [6], [8]]))
    assert advantages[trajectory.valid].tolist() == expected


def test_returns_are_averaged_over_episodes_across_windows():
    _, metrics = jaxrl.train(Crowd(), Lottery(), KEY, steps=20_000)
    episodes = metrics["episodes"]
    mean = np.nansum(metrics["episode_return"] * episodes) / episodes.sum()
    assert mean == pytest.approx(5.5, abs=0.3)
    assert mean * episodes.sum() == pytest.approx(metrics["env_steps"][-1], abs=5 * 9)


def test_every_episode_and_every_step_gets_its_own_randomness():
    trajectory = window(Crowd(), Lottery())
    starts = trajectory.steps.obs[trajectory.steps.first]
    assert len(np.unique(starts)) == len(starts) > 5
    assert len(np.unique(trajectory.extras)) == 40


def test_streams_are_distinct_and_uncorrelated():
    roots = [keys.from_user(jax.random.key(seed)) for seed in range(2)]
    each = [keys.per_env(root, use, jnp.arange(4), 3) for root in roots for use in keys.Use]
    draws = jax.vmap(lambda key: jax.random.normal(key, (4000,)))(jnp.stack(each).ravel())
    assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.09


def test_evaluation_does_not_favour_short_episodes():
    state = jaxrl.init(Idle(), Lottery(), KEY)
    scores = jaxrl.evaluate(Idle(), state, Lottery(), KEY, episodes=400)
    np.testing.assert_array_equal(scores["return"], np.where(scores["number"] < 0.5, 1, 10))
    assert scores["return"].shape == (400,)
    assert scores["length"].mean() == pytest.approx(5.5, abs=0.6)


def test_an_endless_episode_is_cut():
    env = Clock(limit=10**9)
    scores = jaxrl.evaluate(Idle(), jaxrl.init(Idle(), env, KEY), env, KEY, 2, max_length=7)
    assert scores["length"].tolist() == [7, 7]


def test_the_step_count_outgrows_int32():
    assert int(Counter(jnp.int32(1), jnp.int32(2**30 - 64)).add(128)) == 2_147_483_712


def test_metrics_do_not_grow_with_the_batch():
    def shapes(agent):
        batch = agent.num_envs * agent.rollout_length
        metrics = jax.eval_shape(lambda: jaxrl.train(agent, Clock(), KEY, 3 * batch)[1])
        return {x.shape for x in metrics.values()}

    assert shapes(SMALL) == shapes(SMALL.replace(num_envs=64, rollout_length=128)) == {(3,)}


def test_train_is_init_and_iterate_and_goes_on_exactly():
    whole, _ = jaxrl.train(SMALL, Lottery(), KEY, 32)
    state = jaxrl.init(SMALL, Lottery(), jax.random.PRNGKey(0))
    state, _ = jaxrl.iterate(SMALL, Lottery(), state)
    continued, _ = jaxrl.train(SMALL, Lottery(), KEY, 16, state=state)
    chex.assert_trees_all_close(continued, whole, atol=1e-6)
    other, _ = jaxrl.train(SMALL, Lottery(), jax.random.key(1), 16, state=state)
    assert not np.array_equal(other.actors.timestep.obs, whole.actors.timestep.obs)
    with pytest.raises(ValueError, match="does not suit"):
        jaxrl.train(SMALL.replace(num_envs=4), Lottery(), KEY, 16, state=state)


def test_train_vmaps_over_keys_and_settings_and_traces_once():
    traces = []

    class Counting(PPO):
        def learn(self, *arguments):
            traces.append(1)
            return super().learn(*arguments)

    def run(key, rate, gravity):
        env = jaxrl.make_env("CartPole-v1", gravity=gravity)
        agent = Counting(**vars(SMALL) | {"learning_rate": rate})
        state, _ = jaxrl.train(agent, env, key, 48)
        return state.agent.shared, jaxrl.evaluate(agent, state, env, key, 4)

    inputs = jax.random.split(KEY), jnp.array([1e-3, 1e-2]), jnp.array([9.8, 20.0])
    together = jax.jit(jax.vmap(run))(*inputs)
    assert len(traces) == 1
    alone = run(inputs[0][1], 1e-2, 20.0)
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[1], together), alone, atol=1e-4)


@pytest.mark.parametrize(("quantity", "name"), [("reward", "reward"), ("obs", "observation")])
def test_one_runs_nan_is_named_and_leaves_the_other_alone(quantity, name):
    @jax.jit
    @jax.vmap
    def run(after):
        return jaxrl.train(SMALL, Poisoned(after=after, quantity=quantity), KEY, 64)

    (state, metrics), (clean, _) = run(jnp.array([2, 0.25])), run(jnp.array([2.0, 2.0]))
    assert [[FAULTS[code] for code in row[:2]] for row in metrics["fault"]] == [
        [None, None],
        [None, name],
    ]
    chex.assert_trees_all_equal(*(jax.tree.map(lambda x: x[0], s) for s in (state, clean)))


@pytest.mark.parametrize(("metric", "name"), [("model_loss", "loss"), ("grad_norm", "gradient")])
def test_losses_and_gradients_are_watched(metric, name):
    class Broken(Idle):
        def learn(self, state, *_):
            return state, {metric: jnp.array(jnp.inf), "explained_variance": jnp.array(jnp.nan)}

    with pytest.raises(Diverged, match=f"non-finite {name} at update 1 "):
        jaxrl.train(Broken(), Clock(), KEY, 8)


@pytest.mark.parametrize("goes_on", [False, True])
def test_train_raises_at_a_nan_and_the_error_carries_its_results(goes_on):
    env = Poisoned(after=0.5)
    state = jaxrl.init(Idle(), env, KEY) if goes_on else None
    with pytest.raises(Diverged, match="non-finite reward at update 3 of 4") as raised:
        jaxrl.train(Idle(), env, KEY, 32, state)
    assert raised.value.state.updates == 4
    assert raised.value.metrics["fault"].tolist() == [0, 0, 2, 2]


@pytest.mark.parametrize(
    ("agent", "env", "user"),
    [(SMALL.replace(anneal_learning_rate=True), Clock(), "agent"), (Idle(), Poisoned(), "env")],
)
def test_iterate_refuses_to_let_a_schedule_stand_still(agent, env, user):
    state = jax.eval_shape(jaxrl.init, agent, env, KEY)
    with pytest.raises(jaxrl.BadInput, match=f"The {user}.* follows a schedule"):
        jax.eval_shape(jaxrl.iterate, agent, env, state)


def test_iterate_takes_its_progress_from_a_total():
    state, seen = jaxrl.init(Idle(), Clock(), KEY), []
    for _ in range(6):
        state, metrics = jaxrl.iterate(Idle(), Clock(), state, steps=25)
        seen.append(metrics["progress"])
    assert seen == [0, 0.25, 0.5, 0.75, 1, 1]
    with pytest.raises(jaxrl.BadInput, match="got both"):
        jaxrl.iterate(Idle(), Clock(), state, 0.5, steps=25)


def test_persistent_state_survives_resets_and_reaches_evaluation():
    before = jaxrl.init(Crowd(), Tally(), KEY).actors.env_state[0].value
    state, _ = jaxrl.train(Crowd(), Tally(), KEY, 40)
    np.testing.assert_allclose(state.actors.env_state[0].value, [before[0] + 6] * 5, 1e-6)
    scores = jaxrl.evaluate(Crowd(), state, Tally(), KEY, 3)
    np.testing.assert_allclose(scores["return"], 2 * before[0] + 7 + 8, 1e-6)


def test_an_environments_own_length_is_read_and_not_summed():
    class Measured(Clock):
        def reset(self, *arguments):
            state, row = super().reset(*arguments)
            return state, row.replace(stats={"length": jnp.float32(0)})

        def step(self, *arguments):
            state, row = super().step(*arguments)
            return state, row.replace(stats={"length": jnp.float32(7)})

    assert jaxrl.train(Idle(), Measured(), KEY, 8)[1]["episode_length"].tolist() == [7]
