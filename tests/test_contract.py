"""Each check of the contract catches the agent that is broken for it."""

import sys
from unittest import SkipTest

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import losses
from jaxrl.agents import PPO
from jaxrl.distributions import Categorical
from jaxrl.settings import static, traced
from jaxrl.spaces import Box, Discrete, MultiDiscrete
from jaxrl.testing import Contract, effects
from jaxrl.testing.probe import Probe
from jaxrl.tuning.choice import current
from jaxrl.types import Agent, AgentState
from tests.probes import Clock, Echo, Quiz

ENV = Clock(limit=2)


class Tiny(Agent):
    """A linear policy that follows the gradient of the next reward."""

    learning_rate: float = traced(1.0, "The step size.", low=0)
    num_envs: int = static(8, "Environments.")
    rollout_length: int = static(5, "Steps between updates.")

    def init(self, spec, key):
        return AgentState(spec, jax.random.normal(key, (2, spec.action.n)) / 100)

    def policy(self, weights, obs):
        return Categorical(obs * weights[0] + weights[1])

    def act(self, state, memory, timestep, noise, greedy):
        policy = self.policy(state.shared, timestep.obs)
        return policy.mode() if greedy else policy.sample(noise), memory, ()

    def gradient(self, weights, window, axis_name):
        def loss(weights):
            log_probs = self.policy(weights, window.before.obs).log_prob(window.action)
            return losses.policy_gradient_loss(log_probs, window.after.reward, mask=window.valid)

        return self.reduced(jax.grad(loss)(weights), axis_name)

    def reduced(self, gradient, axis_name):
        return gradient if axis_name is None else jax.lax.pmean(gradient, axis_name)

    def learn(self, state, window, key, progress, axis_name):
        gradient = self.gradient(state.shared, window, axis_name)
        step = self.learning_rate * self.direction(gradient, key)
        return state.replace(shared=state.shared - step), {"grad_norm": jnp.abs(gradient).sum()}

    def direction(self, gradient, key):
        return gradient


class TestTiny(Contract):
    """What the broken agents below are made from passes."""

    agent, env = Tiny(), ENV


def contract(agent, **others):
    return type("Case", (Contract,), {"agent": agent, "env": ENV, **others})()


def broken(**members):
    return type("Broken", (Tiny,), members)


class Muddled(Tiny):
    """One program for four ways to step: ascent, not at all, at random, and by a constant."""

    way: float = traced(0.0, "Which.")

    def direction(self, gradient, key):
        noise, constant = jax.random.normal(key, (2, 2)), jnp.array([[1.0, -1], [0, 0]])
        return jnp.stack([-gradient, 0 * gradient, noise, constant])[jnp.int32(self.way)]


@pytest.mark.parametrize("way", [0.0, 1.0, 2.0, 3.0], ids=["ascent", "zero", "noise", "constant"])
def test_moving_the_weights_is_not_learning(way):
    with pytest.raises(AssertionError, match=r"needs 0\.75 on both"):
        contract(Muddled(way=way), learning_steps=20_000).test_it_learns_the_best_action()


@pytest.mark.parametrize(
    ("action", "one", "other"),
    [(Discrete(3), 0, 1), (MultiDiscrete((2, 3)), [0, 0], [1, 1]), (Box((1,), low=2), [2], [4])],
)
def test_the_probe_pays_only_the_action_that_its_observation_names(action, one, other):
    @jax.jit
    def rewards(probe):
        pairs = [(cue, jnp.array(x)) for cue in jnp.array([False, True]) for x in (one, other)]
        return jnp.stack([probe.step(*pair, None, 0)[1].reward for pair in pairs])

    assert rewards(Probe(Quiz(action), 0.0)).tolist() == [1, 0, 0, 1]
    assert rewards(Probe(Quiz(action), 1.0)).tolist() == [0, 1, 1, 0]


class Deaf(Tiny):
    """Heeds one limit, which binds only when it is tiny, and no other setting of its own."""

    limit: float | None = traced(None, "Heeded.", above=0)
    unset: float | None = traced(None, "Read, to no effect.")
    weight: float = traced(0.5, "Not read.")
    flag: bool = static(False, "Not read.")

    def direction(self, gradient, key):
        gradient += 0 if self.unset is None else 0 * self.unset
        return gradient if self.limit is None else gradient.clip(-1e4 * self.limit, None)


def test_settings_that_do_nothing_are_named():
    case = contract(Deaf())
    with pytest.raises(AssertionError, match="tried for unset, weight changes"):
        case.test_every_float_setting_changes_the_result()
    with pytest.raises(AssertionError, match="Changing flag leaves"):
        case.test_every_other_setting_changes_the_program()
    with pytest.raises(jaxrl.BadInput, match="Did you mean 'weight'"):
        contract(Deaf(), tested_elsewhere=["wieght"]).test_every_float_setting_changes_the_result()


def test_a_subclass_needs_no_env_and_answers_for_its_own_settings_and_all_floats():
    class Mine(PPO):
        flag: bool = static(False, "Not read.")

    case = contract(Mine(num_envs=2, rollout_length=2, hidden_sizes=()), env=None).case()
    settings = effects.checked_settings(case, {}, ())
    assert {"entropy_weight", "target_kl"} <= settings.keys()
    assert not {"beta1", "initial_std"} & settings.keys()
    assert effects.idle_statics(case, settings, {}) == ["flag"]


class Forgetful(Tiny):
    """Counts steps in its memory, and never clears it."""

    def initial_memory(self, spec):
        return jnp.zeros(())

    def act(self, state, memory, timestep, noise, greedy):
        return super().act(state, memory + 1, timestep, noise, greedy)


def steps_in_episode(self, state, window):
    count = window.start_memory
    for first in window.before.first:
        count = np.where(first, 0, count) + 1
    return count


def test_memory_that_learning_cannot_replay_is_caught():
    case = contract(Forgetful(), replayed_memory=steps_in_episode)
    with pytest.raises(AssertionError, match="differ in memory"):
        case.test_learning_replays_the_memory_of_acting()


@jax.custom_batching.custom_vmap
def unbatchable(x):
    return x


unbatchable.def_vmap(lambda size, batched, x: (2 * x, batched[0]))


def on_a_gpu_only_the_host(self, gradient, key):
    if jax.default_backend() == "gpu" and current().log_depth:
        return jax.pure_callback(np.negative, jax.typeof(gradient), gradient)
    return gradient


def with_a_count_on_the_host(self, gradient, key):
    calls = iter(range(1, 100))
    shape = jax.ShapeDtypeStruct((), np.float32)
    return gradient * jax.pure_callback(lambda _: np.float32(next(calls)), shape, gradient)


def with_all_rows_valid(self, weights, window, axis_name):
    steps = window.steps.replace(
        last=jnp.zeros_like(window.steps.last), reward=1 + window.steps.reward
    )
    return Tiny.gradient(self, weights, window.replace(steps=steps), axis_name)


def summed(self, gradient, axis_name):
    """By so little that only a tolerance relative to the step can see it."""
    return 1e-5 * (gradient if axis_name is None else jax.lax.psum(gradient, axis_name))


def by_the_reward(self, state, memory, timestep, noise, greedy):
    return jnp.int32(timestep.reward > 0), memory, ()


def narrowing(self, state, *others):
    return state.replace(shared=jnp.int32(state.shared)), {}


BROKEN = {
    "nan": ("finite", "gradient is not finite", {"reduced": lambda s, g, a: g * jnp.nan}),
    "dtype": ("finite", "a state like the one", {"learn": narrowing}),
    "seed": ("vmapped", "ignores its key", {"init": lambda s, x, k: AgentState(x, jnp.eye(2))}),
    "vmap": ("vmapped", "under vmap differs", {"direction": lambda s, g, k: unbatchable(g)}),
    "local": ("shard_map", "drift apart", {"reduced": lambda s, g, a: g}),
    "sum": ("shard_map", "something else than one", {"reduced": summed}),
    "trick": (
        "shard_map",
        "tricks of a gpu",
        {"direction": lambda s, g, k: g + current().log_depth},
    ),
    "hidden": ("checkpoint", "resumed run differs", {"direction": with_a_count_on_the_host}),
    "idle": ("idle_rows", "after an episode's end", {"gradient": with_all_rows_valid}),
    "units": ("test_units", "other units", {}),
    "cuda": ("accelerators", "callback|cuda", {"direction": on_a_gpu_only_the_host}),
    "export": ("exported", "acts otherwise", {"act": by_the_reward}),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_fault_is_caught(fault):
    word, message, members = BROKEN[fault]
    (check,) = [name for name in dir(Contract) if word in name]
    case = contract(broken(**members)(), env=Clock(limit=3), ignores_units=True)
    with pytest.raises((AssertionError, NotImplementedError, ValueError), match=message):
        getattr(case, check)()


@pytest.mark.parametrize(
    ("case", "check", "message"),
    [
        (contract(Tiny(num_envs=1)), "devices_under_shard_map_agree_with_one", "JAX_NUM_CPU"),
        (contract(Tiny(), env=Echo()), "idle_rows_teach_nothing", "Too few episodes"),
        (contract(Forgetful()), "learning_replays_the_memory_of_acting", "replayed_memory"),
    ],
)
def test_a_check_that_cannot_run_says_so(case, check, message):
    with pytest.warns(match=message), pytest.raises(SkipTest, match=message):
        getattr(case, f"test_{check}")()


def test_a_missing_agent_or_chex_is_named(monkeypatch):
    with pytest.raises(jaxrl.BadInput, match=r"agent = MyAgent\(\)"):
        contract(Tiny).case()
    monkeypatch.setitem(sys.modules, "chex", None)
    exec("from jaxrl import *", {})
    with pytest.raises(ImportError, match=r"pip install '\.\[testing\]'"):
        jaxrl.testing.Contract  # noqa: B018
