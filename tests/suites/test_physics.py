import os
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.envs.suites.game import with_attributes
from jaxrl.errors import BadInput
from tests.suites.rows import KEY, SMALL, compare, whole_life

DRAWS = "MUJOCO_GL" in os.environ
pytestmark = pytest.mark.filterwarnings("ignore:Brax System")


def own(env):
    def shown(state):
        done = state.done > 0
        return state, {"obs": state.obs, "reward": state.reward, "terminated": done, "last": done}

    return lambda key: shown(env.reset(key)), lambda state, action, _: shown(
        env.step(state, action)
    )


def test_brax_rows_tell_a_fall_from_the_limit_even_for_a_wrapped_object():
    from brax import envs

    wrapped = envs.create("inverted_pendulum", episode_length=5, batch_size=7)
    rows = compare(jaxrl.make_env(wrapped), *own(wrapped.unwrapped), length=40, limit=5)
    assert set(rows.terminated[rows.last]) == {False, True}


def test_brax_lives_a_whole_life(tmp_path):
    scores = whole_life("brax:inverted_pendulum", tmp_path, {"episode_length": 3}, DRAWS, devices=2)
    assert 0 < scores["return"] == scores["length"] <= 3


def test_playground_rows():
    from mujoco import mjx
    from mujoco_playground import registry, wrapper

    plain = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    env = jaxrl.make_env(wrapper.wrap_for_brax_training(plain, 4))
    assert not compare(env, *own(plain), length=8, limit=4).terminated.any()
    on_warp = with_attributes(plain, _mjx_model=SimpleNamespace(impl=mjx.Impl.WARP))
    with pytest.raises(BadInput, match="config_overrides"):
        jaxrl.make_env(on_warp)


def test_playground_lives_a_whole_life(tmp_path):
    scores = whole_life("playground:CartpoleBalance", tmp_path, {"episode_length": 3}, DRAWS)
    assert scores["length"] == 3


def test_a_privileged_observation_is_for_the_critic_alone():
    from brax.envs.base import State, Wrapper
    from brax.envs.fast import Fast

    class Knowing(Wrapper):
        def reset(self, key):
            obs = {"state": jnp.ones(2), "privileged_state": jnp.ones(7)}
            return State(None, obs, jnp.float32(0), jnp.float32(0), {"success": jnp.float32(0)})

        def step(self, state, action):
            return state.replace(done=jnp.float32(1), metrics={"success": jnp.float32(1)})

    env, agent = jaxrl.make_env(Knowing(Fast())), jaxrl.agents.PPO(**SMALL)
    state = jaxrl.init(agent, env, KEY)
    params = state.agent.shared["model"].params
    inputs = {k: jax.tree.leaves(params[k]["torso"])[1].shape[0] for k in ("policy", "value")}
    assert inputs == {"policy": 2, "value": 9}
    assert np.all(jaxrl.evaluate(agent, state, env, KEY, 2)["success"] == 1)


def counting(config):
    """A Playground task that adds its model's weight to its observation on every step."""
    from mujoco import mjx
    from mujoco_playground import MjxEnv, State

    class Model(NamedTuple):
        weight: float = 1.0
        impl = mjx.Impl.JAX

    class Counting(MjxEnv):
        _mjx_model, action_size, xml_path, mj_model = Model(), 1, "", None
        mjx_model = property(lambda self: self._mjx_model)

        def reset(self, key):
            return State(None, jnp.zeros(1), jnp.float32(0), jnp.float32(0), {}, {})

        def step(self, state, action):
            return state.replace(obs=state.obs + self.mjx_model.weight)

    return lambda config_overrides=None: Counting(config, config_overrides)


def after_a_step(env, key=KEY):
    return env.step(env.reset(key, 0.0)[0], jnp.zeros(1), key, 0.0)[1].obs[0]


@pytest.mark.parametrize(
    ("name", "asked", "steps"),
    [("PandaRobotiqPushCube", asked, asked or 4) for asked in (None, 1, 2, 4)]
    + [("AeroCubeRotateZAxis", None, 1)],  # whose configuration has no `impl`
)
def test_action_repeat_replaces_the_tasks_own(name, asked, steps, monkeypatch):
    from mujoco_playground import registry

    load = counting(registry.get_default_config(name))  # the real robots need a download
    monkeypatch.setattr(registry, "load", lambda _, **options: load(**options))
    assert after_a_step(jaxrl.make_env(f"playground:{name}", action_repeat=asked)) == steps


def test_each_episode_draws_one_of_a_randomization_fns_models():
    from mujoco_playground import registry, wrapper

    def randomize(model):
        return model._replace(weight=jnp.float32([2, 3, 5])), model._replace(weight=0)

    plain = counting(registry.get_default_config("CartpoleBalance"))()
    batch = wrapper.wrap_for_brax_training(plain, randomization_fn=randomize)
    env = jaxrl.make_env(batch, action_repeat=2)
    assert env.spec.obs.shape == (1,)
    found = jax.vmap(lambda key: after_a_step(env, key))(jax.random.split(KEY, 64))
    assert set(found.tolist()) == {4, 6, 10}
    with pytest.raises(BadInput, match="Wrapper wraps the batch"):
        jaxrl.make_env(wrapper.Wrapper(batch))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("brax:hoper", {}, "Did you mean 'hopper'"),
        ("brax:ant", {"backend": "jelly"}, "does not work with"),
        ("brax:ant", {"episode_length": 0}, "at least 1"),
        ("brax:ant", {"ctrl_cost": 0}, "Did you mean 'ctrl_cost_weight'"),
        ("playground:CartpoleBalance", {"impl": "warp"}, "only jax works"),
    ],
)
def test_bad_input(name, options, message):
    with pytest.raises(BadInput, match=message):
        jaxrl.make_env(name, **options)
