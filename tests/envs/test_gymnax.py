import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces as theirs
from gymnax.environments.classic_control.cartpole import CartPole
from gymnax.wrappers import FlattenObservationWrapper, LogWrapper

import jaxrl
from jaxrl import spaces
from jaxrl.agents import A2C
from jaxrl.envs.registry import env_names

KEY = jax.random.key(0)


class Masked(CartPole):
    def observation_space(self, params):
        mask = theirs.Box(0, 1, (2,), bool)
        return theirs.Dict({"x": super().observation_space(params), "action_mask": mask})

    def get_obs(self, state, params=None, key=None):
        return {"x": super().get_obs(state), "action_mask": jnp.array([False, True])}


class DictActions(CartPole):
    def action_space(self, params=None):
        return theirs.Dict({"push": theirs.Discrete(2)})

    def step_env(self, key, state, action, params):
        return super().step_env(key, state, action["push"], params)


def play(env, steps):
    def step(state, key):
        return env.step(state, spaces.sample(env.spec.action, key), key, 0.0)

    return jax.jit(
        lambda: jax.lax.scan(step, env.reset(KEY, 0.0)[0], jax.random.split(KEY, steps))
    )()[1]


@pytest.mark.parametrize("name", [n for n in env_names() if n in gymnax.registered_envs])
def test_every_environment_traces_through_training(name):
    agent, env = A2C(num_envs=2, rollout_length=3, hidden_sizes=()), jaxrl.make_env(name)
    state, _ = jax.eval_shape(lambda: jaxrl.train(agent, env, KEY, 6))
    row = state.actors.timestep
    assert (row.obs.shape, row.obs.dtype) == ((2, *env.spec.obs.shape), env.spec.obs.dtype)
    assert row.reward.dtype == jnp.float32


@pytest.mark.parametrize(
    "wrap", [lambda env: env, LogWrapper, FlattenObservationWrapper], ids=["plain", "log", "flat"]
)
def test_a_time_limit_truncates_and_shows_the_true_last_observation(wrap):
    env, params = gymnax.make("Pendulum-v1")
    endless = play(jaxrl.make_env((wrap(env), params)), 3)
    rows = play(jaxrl.make_env((wrap(env), params), max_steps_in_episode=3), 3)
    assert rows.last.tolist() == [False, False, True]
    assert not rows.terminated.any()
    np.testing.assert_allclose(rows.obs, endless.obs, atol=1e-6)


def test_minatar_planes_are_bools_and_freeways_timer_is_terminal():
    env = jaxrl.make_env("Freeway-MinAtar", max_steps_in_episode=2)
    assert env.spec.obs.dtype == bool
    assert play(env, 2).terminated.tolist() == [False, True]


def test_options_reach_constructor_parameters_and_factory():
    assert jaxrl.make_env("Catch-bsuite", rows=6).spec.obs.shape == (6, 5)
    assert jaxrl.make_env("Pendulum-v1", max_torque=0.5).spec.action.high.tolist() == [0.5]
    assert jaxrl.make_env("tests.probes:Clock", limit=7).limit == 7
    assert jaxrl.make_env(
        lambda size: gymnax.make("DeepSea-bsuite", size=size), size=3
    ).spec.obs.shape == (3, 3)
    assert jaxrl.make_env("CartPole-v1") == jaxrl.make_env("CartPole-v1")


def test_an_action_mask_comes_out_of_the_observation():
    env = jaxrl.make_env(Masked)
    _, row = env.reset(KEY, 0.0)
    assert env.spec.action_mask
    assert (list(row.obs), row.action_mask.tolist()) == (["x"], [False, True])


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("cartpole", {}, "Did you mean 'CartPole-v1'"),
        ("CartPole-v1", {"gravty": 1}, "Did you mean 'gravity'"),
        ("CartPole-v1", {"gravity": float("nan")}, "finite"),
        ("CartPole-v1", {"max_steps_in_episode": 0}, "at least 1"),
        ("CartPole-v1", {"frame_stack": 0}, "at least 1"),
        ("CartPole-v1", {"max_steps_in_episode": 1e10}, "below"),
        ("Catch-bsuite", {"rows": 0}, "does not work with"),
        ("Acrobot-v1", {"link_length_2": 2.0}, "ignores link_length_2"),
        ("MNISTBandit-bsuite", {}, "downloads"),
        ("no_such_module:make", {}, "Cannot import 'no_such_module'"),
        ("tests.probes:Clok", {}, "Did you mean 'Clock'"),
        (lambda: 3, {}, "int is not an environment"),
        (lambda size: None, {}, "size"),
    ],
)
def test_bad_environments_are_named(source, options, words):
    with pytest.raises(ValueError, match=words):
        jaxrl.make_env(source, **options)


def test_cartpole_derives_what_its_dynamics_read():
    def derived(masscart, **others):
        params = jaxrl.make_env("CartPole-v1", masscart=masscart, masspole=0.5, **others).params
        return params.total_mass, params.polemass_length

    assert derived(2.0, length=3.0) == (2.5, 1.5)
    assert derived(2.0, total_mass=9.0) == (9.0, 0.25)
    assert jax.vmap(derived)(jnp.array([1.0, 4.0]))[0].tolist() == [1.5, 4.5]


@pytest.mark.parametrize(
    "name",
    ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCarContinuous-v0", "Breakout-MinAtar"],
)
def test_pictures_follow_the_state(name):
    env = jaxrl.make_env(name, frame_stack=2)
    states = jax.device_get(
        jax.jit(jax.vmap(env.reset, (0, None)))(jax.random.split(KEY, 12), 0.0)[0]
    )
    frames = [env.render(jax.tree.map(lambda x, i=i: x[i], states)) for i in range(12)]
    assert {(frame.dtype.name, frame.shape[2]) for frame in frames} == {("uint8", 3)}
    assert len({frame.tobytes() for frame in frames}) > 1


def test_a_dict_of_actions_reaches_the_environment():
    env, key = jaxrl.make_env(DictActions), jax.random.key(0)
    state = env.reset(key, 0.0)[0]
    left, right = (env.step(state, np.int32([push]), key, 0.0)[1].obs[1] for push in (0, 1))
    assert left < 0 < right
