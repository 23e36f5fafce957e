import chex
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import BadInput, make_env
from jaxrl.cli.flags import env_options
from jaxrl.runs.config.layers import read_config, resolve
from jaxrl.settings import static, traced
from jaxrl.spaces import Box, Discrete
from jaxrl.training.loop import collector_for
from jaxrl.types import Agent, AgentState, Spec
from tests.probes import Clock, Quiz

KEY = jax.random.key(0)
POLE = {"length": (0.25, 1.0), "masspole": (0.05, 0.5)}


class Pushing(Agent):
    num_envs = 5
    rollout_length = 12

    def act(self, state, memory, timestep, key, greedy):
        return jnp.int32(1), memory, ()


class Awkward(Clock):
    chance: float = traced(0.5, "Has bounds.", low=0, below=1)
    compiled: float = static(1.0, "Is static.")
    branching: float = traced(1.0, "Is read by Python.")
    width: float = traced(1.0, "Sets a space.")

    @property
    def spec(self):
        return Spec(Box((1,)), Discrete(2 + int(self.width)))

    def step(self, time, action, key, progress):
        time, row = super().step(time, action, key, progress)
        return time, row.replace(reward=self.chance * self.width if self.branching else 0.0)


def window(env):
    def play():
        collector, agent = collector_for(env), Pushing()
        actors = collector.start(agent, KEY)
        return collector.collect(agent, AgentState(env.spec, ()), actors, KEY, 0.0)[1]

    return jax.device_get(jax.jit(play)())


def drawn(env, count=500):
    return jax.vmap(env.reset, (0, None))(jax.random.split(KEY, count), 0.0)[0][1]


def test_each_episode_of_each_environment_keeps_a_draw_of_its_own():
    steps = window(make_env(Clock, randomize={"reward": (2, 3)}, observe_randomized=True)).steps
    shown = steps.obs["privileged"][:12, :, 0].reshape(3, 4, 5)  # episodes, rows, environments
    assert (shown == shown[:, :1]).all()
    assert len(np.unique(shown)) == 15
    assert 2 <= shown.min() < shown.max() <= 3
    np.testing.assert_array_equal(steps.reward[:12].reshape(3, 4, 5)[:, 1:], shown[:, 1:])


def test_the_dynamics_are_those_of_the_plain_environment_with_the_drawn_values():
    steps = window(make_env("CartPole-v1", randomize=POLE, observe_randomized=True)).steps
    env, params = gymnax.make("CartPole-v1")
    state = env.reset(KEY, params)[1]
    for index in range(3):
        length, mass = steps.obs["privileged"][0, index].tolist()
        before, after = steps.obs["obs"][:2, index]
        state = state.replace(
            **dict(zip(("x", "x_dot", "theta", "theta_dot"), before, strict=True))
        )
        by_hand = params.replace(
            length=length, masspole=mass, total_mass=1 + mass, polemass_length=mass * length
        )
        np.testing.assert_allclose(after, env.step_env(KEY, state, 1, by_hand)[0], 1e-5)
        assert abs(after[3] - env.step_env(KEY, state, 1, params)[0][3]) > 1e-3
        for source in ("CartPole-v1", (env, params)):
            plain = make_env(source, length=length, masspole=mass)
            np.testing.assert_allclose(after, plain.step(state, 1, KEY, 0.0)[1].obs, 1e-5)


def test_ranges_are_uniform_and_independent_and_functions_give_other_distributions():
    def log_uniform(key):
        return 10 ** jax.random.uniform(key, minval=-2, maxval=2)

    values = drawn(make_env("CartPole-v1", randomize=POLE | {"gravity": log_uniform}))
    quartiles = np.quantile(values["length"], [0, 0.25, 0.5, 0.75, 1])
    np.testing.assert_allclose(quartiles, np.linspace(0.25, 1, 5), atol=0.05)
    assert np.log10(np.median(values["gravity"])) == pytest.approx(0, abs=0.3)
    assert np.abs(np.corrcoef(list(values.values())) - np.eye(3)).max() < 0.15

    def together(key):
        return {"length": log_uniform(key), "masspole": log_uniform(key) / 4}

    values = drawn(make_env("CartPole-v1", randomize=together))
    np.testing.assert_array_equal(values["length"], 4 * values["masspole"])


def test_a_range_can_be_swept_with_vmap():
    def mean(high):
        return drawn(make_env(Clock, randomize={"reward": (0, high)}))["reward"].mean()

    np.testing.assert_allclose(jax.jit(jax.vmap(mean))(jnp.array([2.0, 20.0])), [1, 10], 0.1)


def test_the_spaces_cover_the_whole_range():
    env = make_env("Pendulum-v1", randomize={"max_torque": (1, 4)})
    assert env.spec.action == Box((1,), low=-4, high=4)


def test_the_draws_join_a_dict_and_reach_each_agent_of_a_team():
    class Paid(Quiz):
        pay: float = traced(1.0, "The reward.")

        def step(self, *arguments):
            state, row = super().step(*arguments)
            return state, row.replace(reward=self.pay)

    env = make_env(Paid, randomize={"pay": (0, 1)}, observe_randomized=True)
    assert env.spec.obs == Quiz().spec.obs | {"privileged": Box((1,))}
    team = make_env("TrafficJunction-easy", randomize={"add_rate": (0, 1)}, observe_randomized=True)
    shapes = jax.eval_shape(team.reset, KEY, 0.0)[1].obs
    assert shapes["privileged"].shape == (team.spec.agents, 1)


def test_a_picture_shows_the_drawn_values():
    env = make_env("MountainCar-v0", randomize={"goal_position": (-0.2, -0.2)})
    state = jax.device_get(env.reset(KEY, 0.0)[0])
    moved, plain = (make_env("MountainCar-v0", goal_position=x) for x in (-0.2, 0.5))
    np.testing.assert_array_equal(env.render(state), moved.render(state[0]))
    assert (env.render(state) != plain.render(state[0])).any()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("gymnasium:CartPole-v1", {"randomize": POLE}, "only on JAX environments"),
        ("CartPole-v1", {"randomize.lenght": (0, 1)}, "Did you mean 'length'"),
        ("CartPole-v1", {"randomize.max_steps_in_episode": (5, 9)}, "only floats"),
        ("CartPole-v1", {"randomize": "length"}, "randomize.NAME=LOW,HIGH"),
        ("CartPole-v1", {"randomize": POLE, "length": 1}, "both set and randomized"),
        ("CartPole-v1", {"randomize": POLE, "total_mass": 1}, "follows masspole"),
        ("Acrobot-v1", {"randomize.link_length_2": (1, 2)}, "never reads link_length_2"),
        (Clock, {"observe_randomized": True}, "no effect without randomize"),
        (Clock, {"randomize.reward": (2, 1)}, "reversed. Write 1.0, 2.0"),
        (Clock, {"randomize.reward": 2}, "two numbers"),
        (Clock, {"randomize.reward": (1, 2, 3)}, "two numbers"),
        (Clock, {"randomize.reward": (0, np.inf)}, "finite"),
        (Clock, {"randomize.reward": lambda key: np.random.rand()}, "ignores its key"),
        (Clock, {"randomize.reward": lambda key: np.exp(jax.random.normal(key))}, "Use jax.numpy"),
        (Clock, {"randomize.reward": lambda key: jax.random.normal(key, (2,))}, "one number"),
        (Clock, {"randomize": jax.random.normal}, "must return a dict"),
        (Awkward, {"randomize.compiled": (0, 1)}, "compiled in"),
        (
            Awkward,
            {"randomize.chance": (0.5, 1)},
            "out of bounds: chance is 1.0, but must be below",
        ),
        (Awkward, {"randomize.chance": jax.random.normal}, "out of bounds"),
        (Awkward, {"randomize.branching": (0, 1)}, "cannot trace .* branching randomized"),
        (Awkward, {"randomize.width": (0, 3)}, "changes a space"),
    ],
)
def test_what_cannot_be_honoured_is_refused(source, options, message):
    with pytest.raises(BadInput, match=message):
        make_env(source, **options)


@pytest.mark.parametrize("value", [True, {"reward": (0, 1)}])
def test_a_factory_keeps_its_own_option_of_that_name(value):
    given = []
    assert (
        make_env(lambda randomize: given.append(randomize) or Clock(), randomize=value) == Clock()
    )
    assert given == [value]


def test_flags_and_files_say_the_same_and_flags_win(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text("[env_options.randomize]\nlength = [0.25, 1]\nmasspole = [1, 2]\ntau = [0, 1]")
    flags = {"env_options": env_options(["randomize.masspole=0.05,0.5", "randomize.tau=none"])}
    config = resolve("ppo", "CartPole-v1", file=read_config(path), flags=flags)
    assert config.make_env({}).ranges == POLE


def test_a_run_stores_its_ranges_and_resumes_exactly(tmp_path):
    steady = {"anneal_entropy": False, "anneal_learning_rate": False}
    agent = jaxrl.agents.A2C(num_envs=2, rollout_length=16, hidden_sizes=(), **steady)
    options = {"randomize": {"length": (0.25, 1.0)}, "randomize.masspole": "0.05,0.5"}
    options["max_steps_in_episode"] = 10  # so that each environment draws again after the resume
    settings = {"env_options": options, "eval_episodes": 2, "tensorboard": False, "quiet": True}
    jaxrl.runs.run(agent, "CartPole-v1", tmp_path / "whole", steps=128, **settings)
    jaxrl.runs.run(agent, "CartPole-v1", tmp_path / "parts", steps=64, **settings)
    halfway = jaxrl.load(tmp_path / "parts")[1].actors.env_state[1]
    jaxrl.runs.resume(tmp_path / "parts", steps=128, quiet=True)
    whole, parts = (jaxrl.load(tmp_path / name)[1] for name in ("whole", "parts"))
    chex.assert_trees_all_equal(whole, parts)
    assert all((parts.actors.env_state[1][name] != halfway[name]).all() for name in POLE)


@pytest.mark.parametrize("shown", [False, True])
def test_only_the_critic_sees_the_draws_unless_the_actor_is_shown_them(shown):
    drawing = make_env("CartPole-v1", randomize=POLE, observe_randomized=True, time_limit=9)
    spec = make_env(drawing, actor_sees_privileged=shown).spec
    state = jax.eval_shape(lambda: jaxrl.agents.PPO(hidden_sizes=(7,)).init(spec, KEY))
    shapes = {x.shape for x in jax.tree.leaves(state)}
    assert shapes & {(4, 7), (6, 7)} == {(6 if shown else 4, 7), (6, 7)}


def test_an_agent_with_no_critic_of_its_own_is_shown_the_draws_only_on_request():
    drawing = make_env("CartPole-v1", randomize=POLE, observe_randomized=True)
    with pytest.raises(BadInput, match="actor_sees_privileged=true"):
        jaxrl.init(jaxrl.agents.PQN(), drawing, KEY)
    shown = make_env(drawing, actor_sees_privileged=True)
    state = jax.eval_shape(lambda: jaxrl.init(jaxrl.agents.PQN(hidden_sizes=(7,)), shown, KEY))
    assert (6, 7) in {x.shape for x in jax.tree.leaves(state.agent)}
