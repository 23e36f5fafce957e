"""Environments in gymnax's older style, which Craftax keeps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import spaces

import jaxrl
from jaxrl.errors import BadInput
from jaxrl.training.loop import collector_for

KEY = jax.random.key(0)


class State(struct.PyTreeNode):
    timestep: int
    key: jax.Array  # Craftax keeps one too


class Params(struct.PyTreeNode):
    max_timesteps: int = 2


class Base:
    default_params = Params()

    def reset(self, key, params):
        return self.reset_env(key, params)

    def step(self, key, state, action, params):
        *stepped, reward, done, info = self.step_env(key, state, action, params)
        fresh = list(self.reset_env(key, params))
        return *jax.tree.map(lambda x, y: jnp.where(done, x, y), fresh, stepped), reward, done, info

    def reset_env(self, key, params):
        raise NotImplementedError

    def step_env(self, key, state, action, params):
        raise NotImplementedError


class Clock(Base):
    """Observes the time. Action 1 ends the episode."""

    def reset_env(self, key, params):
        return jnp.zeros(1), State(0, key)

    def step_env(self, key, state, action, params):
        time, key = state.timestep + 1, jax.random.fold_in(state.key, 1)
        done = (action == 1) | (time >= params.max_timesteps)
        return jnp.full(1, time, jnp.float32), State(time, key), 1, done, {}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, 9, (1,))


class Doubled:
    """A wrapper that forwards unknown attributes, `step_env` among them."""

    def __getattr__(self, name):
        return getattr(Clock(), name)

    def step(self, key, state, action, params):
        obs, state, reward, done, info = Clock().step(key, state, action, params)
        return obs, state, 2 * reward, done, info


def last_row(env, actions):
    state, row = env.reset(KEY, 0.0)
    for action in actions:
        assert not row.last
        state, row = env.step(state, jnp.int32(action), KEY, 0.0)
    return float(row.obs[0]), float(row.reward), bool(row.last), bool(row.terminated)


def test_the_clock_tells_a_time_limit_from_an_ending_and_the_final_observation_is_kept():
    env = jaxrl.make_env(Clock, max_timesteps=3)
    assert last_row(env, [0, 0, 0]) == (3, 1, True, False)
    assert last_row(env, [0, 1]) == (2, 1, True, True)


def test_a_wrappers_step_is_not_skipped_and_its_time_limit_is_still_told_from_an_ending():
    env = jaxrl.make_env(Doubled)
    assert last_row(env, [0, 0]) == (2, 2, True, False)
    assert last_row(env, [0, 1])[1:] == (2, True, True)


def test_with_no_known_limit_a_lost_final_observation_is_not_bootstrapped():
    class Fixed(Doubled):
        default_params = None

        def step(self, key, state, action, params):
            return super().step(key, state, action, Params())

    assert last_row(jaxrl.make_env(Fixed), [0, 0])[1:] == (2, True, True)


def test_a_typed_key_in_a_state_is_held_as_data_that_can_be_saved():
    env, keys = jaxrl.make_env(Clock), jax.random.split(KEY, 2)
    batch = collector_for(env)
    state, _ = batch.step(batch.reset(keys, 0.0), jnp.zeros(2, int), keys, 0.0)
    saved = jax.tree.map(np.array, state)
    assert (
        saved.key.data[1].tolist() == jax.random.key_data(jax.random.fold_in(keys[1], 1)).tolist()
    )


def test_another_number_of_values_is_named():
    class Short(Clock):
        def step(self, *arguments):
            return super().step(*arguments)[:4]

    with pytest.raises(BadInput, match="step returns 4 values"):
        jaxrl.make_env(Short)
