import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import SAC, NormalizeObservations, NormalizeRewards
from jaxrl.learning.replay import Replay
from jaxrl.spaces import Box
from jaxrl.testing import Contract
from jaxrl.training.loop import collect
from jaxrl.types import Spec
from tests.probes import Clock, Quiz

KEY = jax.random.key(0)
QUICK = SAC(
    batch_size=32,
    replay_size=400,
    random_steps=32,
    hidden_sizes=(16,),
    learning_rate=0.01,
    target_rate=0.1,
    gradient_steps=4,
)


class Steered(Clock):
    @property
    def spec(self):
        return Spec(Box((1,)), Box((1,), low=2, high=6))


class TestContract(Contract):
    ignores_units = True
    agent = QUICK.replace(optimizer="sgd", random_steps=8, hidden_sizes=(5,), gradient_steps=2)
    env = jaxrl.make_env("Pendulum-v1", max_steps_in_episode=3)
    learner = QUICK
    tested_elsewhere = ("torso", "privileged")


@pytest.mark.parametrize(("terminal", "value"), [(True, 1), (False, 2)])
@pytest.mark.learning
def test_only_a_time_limit_is_bootstrapped(terminal, value):
    agent = QUICK.replace(gamma=0.5, initial_temperature=1e-4, scale_rewards=False)
    _, metrics = jaxrl.train(agent, Steered(limit=1, terminal=terminal, blind=True), KEY, 4000)
    assert metrics["q_value"][-1] == pytest.approx(value, abs=0.05)


@pytest.mark.learning
def test_the_entropy_reaches_its_target_on_nested_observations_and_shaped_actions():
    class Small(Quiz):
        def fields(self, number):
            fields = super().fields(number)
            return fields | {"obs": fields["obs"] | {"scalar": jnp.float32(number)}}

    env = Small(Box((2, 1), low=-1, high=2))
    agent = QUICK.replace(
        initial_temperature=0.1, torso="mlp", scale_rewards=False, layer_norm=False
    )
    _, metrics = jaxrl.train(agent, env, KEY, 10_000)
    assert metrics["entropy"][-30:].mean() == pytest.approx(-2, abs=0.3)


def test_it_acts_at_random_and_keeps_its_weights_until_it_has_enough_steps():
    agent, env = QUICK.replace(random_steps=33), Steered()
    states = [jaxrl.init(agent, env, KEY)]
    for _ in range(3):
        states.append(jaxrl.iterate(agent, env, states[-1], 0.0)[0])
    models = [state.agent.shared["model"] for state in states]
    chex.assert_trees_all_equal(*(x._replace(params=x.params | {"scales": ()}) for x in models[:3]))
    assert models[3].params["log_temperature"] != models[0].params["log_temperature"]
    keys = jax.random.split(KEY, 2000)
    row = env.reset(KEY, 0.0)[1]
    act = jax.vmap(lambda k: agent.act(states[2].agent, (), row, agent.noise(env.spec, k), False))
    counts = np.histogram(act(keys)[0], 8, (2, 6))[0]
    assert counts.min() > 200


def test_transitions_come_from_all_written_rows_and_never_cross_an_end():
    agent, env = QUICK.replace(rollout_length=5), Steered(limit=2)
    state, replay = jaxrl.init(agent, env, KEY), Replay.create(env.spec, 4, 12)
    for filled, share in ((5, 3 / 5), (10, 6 / 10), (12, 8 / 12)):
        actors, window = jax.jit(collect)(agent, env, state, 0.0)
        state, replay = state.replace(actors=actors), replay.add(window)
        drawn = replay.transitions(KEY, 1000, None)
        assert replay.filled() == filled
        assert drawn.valid.mean() == pytest.approx(share, abs=0.025)
        assert jnp.all((drawn.after.obs - drawn.before.obs)[drawn.valid] == 1)


@pytest.mark.parametrize(
    ("changes", "env", "message"),
    [
        ({}, Clock(), "bounded Box"),
        ({}, Quiz(Box((1,))), "bounded Box"),
        ({}, Quiz(Box((1,), low=-3.4e38, high=3.4e38)), "bounded Box"),
        ({"batch_size": 30}, Steered(), "30 transitions of batch_size do not divide into 4"),
        ({"replay_size": 19}, Steered(), "at least 20"),
        ({"replay_size": 2**31 - 1}, Quiz(Box((1,), low=0, high=1)), "GiB .* Lower replay_size"),
    ],
)
def test_bad_input(changes, env, message):
    with pytest.raises(jaxrl.BadInput, match=message):
        jaxrl.init(QUICK.replace(**changes), env, KEY)


def test_privileged_entries_are_for_the_critics_alone():
    class Knowing(Quiz):
        @property
        def spec(self):
            return dataclasses.replace(super().spec, constants={"privileged": ("image",)})

    agent, env = QUICK.replace(torso="mlp", privileged=("id",)), Knowing(Box((1,), low=0, high=1))
    state = jax.eval_shape(lambda: jaxrl.train(agent, env, KEY, 16)[0])
    params = state.agent.shared["model"].params
    inputs = [params[x]["layers_0"]["Dense_0"]["kernel"].shape[0] for x in ("actor", "critic_1")]
    assert inputs == [1, 1 + 2 + 144 + 1]


@pytest.mark.parametrize("wrapper", [NormalizeObservations, NormalizeRewards])
def test_scaling_rows_before_the_replay_is_refused(wrapper):
    with pytest.raises(jaxrl.BadInput, match="replay would mix"):
        jaxrl.init(wrapper(QUICK.replace(scale_observations=False)), Steered(), KEY)


@pytest.mark.parametrize("terminal", [True, False])
def test_a_target_sums_n_rewards_and_then_takes_the_lesser_critic_of_each_pair(terminal):
    agent = QUICK.replace(gamma=0.5, n_step=3, critics=3, rollout_length=10, batch_size=200)
    agent = agent.replace(scale_observations=False, scale_rewards=False, initial_temperature=1e-9)
    env = Steered(limit=4, terminal=terminal)
    state = jaxrl.init(agent, env, KEY)
    replay = state.agent.per_env.add(jax.jit(collect)(agent, env, state, 0.0)[1])

    def constant(critic, value):
        return jax.tree.map(lambda x: jnp.full_like(x, value * (x.shape == (1,))), critic)

    shared = state.agent.shared
    target = {k: constant(x, 12 * (n + 1)) for n, (k, x) in enumerate(shared["target"].items())}
    params = shared["model"].params
    batch = jax.jit(lambda: agent.batch(env.spec, params, target, replay, KEY, None))()
    later = (12 + 12 + 24) / 3
    ending = later * (not terminal)
    by_time = np.array([1.75 + later / 8, 1.75 + ending / 8, 1.5 + ending / 4, 1 + ending / 2])
    times = np.int32(batch.obs[batch.valid, 0])
    assert set(times) == {0, 1, 2, 3}
    np.testing.assert_allclose(batch.targets[batch.valid], by_time[times], rtol=1e-5)


def test_init_from_takes_no_temperature_for_a_weight(tmp_path):
    settings = {"steps": 1, "gradient_steps": 1, "eval_episodes": 1, "quiet": True}
    jaxrl.runs.run("sac", "Pendulum-v1", tmp_path / "a", hidden_sizes=2, **settings)
    with pytest.raises(jaxrl.BadInput, match="None of the agent's weights"):
        source = str(tmp_path / "a")
        jaxrl.runs.run("sac", "Pendulum-v1", tmp_path / "b", init_from=source, **settings)
