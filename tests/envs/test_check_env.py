import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import CartPole

import jaxrl
from jaxrl.errors import BadInput
from jaxrl.settings import opaque
from jaxrl.spaces import Box, Discrete
from jaxrl.types import Env, Spec, TimeStep


class Faulty(Env):
    """Sound but for one fault. Its episodes end after five steps, and then it yields NaN."""

    fault: str = opaque("")

    @property
    def spec(self):
        return Spec({"x": Box((2,)), "time": Discrete(6)}, Discrete(2), action_mask=True)

    def reset(self, key, progress):
        x = jax.random.uniform(jax.random.key(0) if self.fault == "key" else key, (2,))
        state = {"x": x, "time": jnp.int32(0)}
        return state, TimeStep.start(state, action_mask=jnp.ones(2, bool))

    def step(self, state, action, key, progress):
        x, time = state["x"], state["time"] + 1
        obs = {"x": jnp.where(time > 5, jnp.nan, x), "time": time}
        obs |= {
            "shape": {"x": x[:, None]},
            "dtype": {"x": x.astype(int)},
            "entry": {"extra": x},
            "nan": {"x": jnp.where(time == 3, jnp.nan, x)},
            "range": {"time": 2 * time},
        }.get(self.fault, {})
        state = {"x": x, "time": time * 1.0 if self.fault == "state" else time}
        reward = 1 / (time - 2) if self.fault == "reward" else 0.0
        mask = jnp.full(2, self.fault != "mask")
        stats = {"success": x[0]} if self.fault == "stats" else {}
        return state, TimeStep.after(obs, reward, time == 5, action_mask=mask, stats=stats)


@pytest.mark.parametrize("env", [Faulty(), "CartPole-v1", "gymnasium:Taxi"])
def test_a_sound_environment_passes(env):
    assert jaxrl.check_env(env, steps=10) is None


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("shape", "step: obs['x'] has shape (2, 1), but the spec has (2,)"),
        ("dtype", "step: obs['x'] has dtype int32, but the spec has float32"),
        ("entry", "obs['extra']"),
        ("state", "step: state['time'] has dtype float32, but reset has int32"),
        ("stats", "stats['success']"),
        ("nan", "step 3: obs['x'] holds NaN"),
        ("reward", "step 2: reward holds an infinity"),
        ("range", "step 3: obs['time'] lies outside Discrete(n=6)"),
        ("mask", "step 1: action_mask allows no action"),
        ("key", "reset ignores its key"),
    ],
)
def test_each_fault_is_named(fault, message):
    with pytest.raises(BadInput) as caught:
        jaxrl.check_env(Faulty(fault))
    assert message in str(caught.value)


def test_a_fixed_start_can_be_declared():
    assert jaxrl.check_env(Faulty("key"), random_start=False) is None


def test_a_gymnax_dtype_is_checked_before_the_adapter_casts_it():
    class Rounded(CartPole):
        def get_obs(self, *arguments, **named):
            return super().get_obs(*arguments, **named).astype(int)

    with pytest.raises(BadInput, match="obs has dtype int32, but its space has float32"):
        jaxrl.check_env(Rounded)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda obs: obs[:3], r"obs has shape \(3,\), but its space has \(4,\)"),
        (lambda obs: obs * np.nan, "reset: obs holds NaN"),
        (lambda obs: obs * 0, "the same start"),
        (lambda obs: obs + np.random.default_rng().random(4, np.float32), "two starts"),
    ],
)
def test_gymnasium_faults(change, message):
    def factory():
        return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), change, None)

    with pytest.raises(BadInput, match=message):
        jaxrl.check_env(factory, steps=2)
