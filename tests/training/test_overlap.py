import os
import signal
import threading

import chex
import gymnasium
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import IMPALA, PPO, NormalizeObservations, Unreal
from jaxrl.training.loop import advance
from tests import tiny

KEY = jax.random.key(0)
SHAPE = {"num_envs": 4, "rollout_length": 6, "learning_rate": 0.02, "overlap": True}
AGENTS = {
    "impala": NormalizeObservations(IMPALA(**SHAPE, hidden_sizes=(4,))),
    "unreal": Unreal(**SHAPE, core_sizes=(4,), mixing_size=4, head_size=4, replay_size=12),
}
RUN = {"overlap": True, "steps": 240, "memory": "none", "eval_episodes": 2}


class Watched(gymnasium.Wrapper):
    """CartPole, which calls `hook` with the number of steps that all copies have taken."""

    steps, hook = 0, None

    def step(self, action):
        Watched.steps += 1
        result = super().step(action)
        return (Watched.hook and Watched.hook(Watched.steps, result)) or result


def cartpole():
    return Watched(gymnasium.make("CartPole-v1", max_episode_steps=20))


@pytest.fixture(autouse=True)
def _unhooked():
    Watched.steps, Watched.hook = 0, None


def test_each_window_is_played_by_the_state_of_one_update_ago():
    inner = PPO(**SHAPE, hidden_sizes=(4,), epochs=1, minibatches=1, scale_observations=False)
    agent, env = NormalizeObservations(inner), jaxrl.make_env("CartPole-v1")
    states = [jaxrl.init(agent, env, KEY)] * 2
    for _ in range(3):
        state, metrics, window = advance(agent, env, states[-1], np.float32(0), None)

        def log_probs(by, window=window):
            params, steps = (
                agent.inner(by).shared["model"].params,
                agent.normalized(by, window.steps),
            )
            return inner.log_probs(inner.unroll(env.spec, params, ((), ()), steps)[1], window)

        old, new = (log_probs(each.agent) for each in states[-2:])
        np.testing.assert_allclose(window.acting_log_probs, old, atol=1e-6)
        excess = (np.exp(new - old) - 1 - (new - old))[window.valid].mean()
        assert metrics["approx_kl"] == pytest.approx(float(excess), rel=0.01, abs=1e-7)
        states.append(state)
    assert excess > 1e-5


@pytest.mark.parametrize("agent", AGENTS.values(), ids=AGENTS)
def test_overlapping_gives_what_taking_turns_does_and_plays_no_spare_window(agent):
    env = jaxrl.make_env(cartpole)
    turns = jaxrl.init(agent, env, KEY)
    for index in (0, 1, 2, 0, 1, 2):
        turns, _ = jaxrl.iterate(agent, env, turns, index / 3)
    steps, Watched.steps = Watched.steps - 1, 0  # one was the adapter's look at a copy
    first, _ = jaxrl.train(agent, env, KEY, 72)
    state, metrics = jaxrl.train(agent, env, KEY, 72, first)
    chex.assert_trees_all_close(state.agent, turns.agent, atol=1e-5)
    chex.assert_tree_all_finite(first.agent)  # it has not been used up
    assert (Watched.steps, metrics["loss"].shape) == (steps, (3,))


def test_the_simulator_steps_while_the_agent_learns():
    learning, stepping, met = threading.Event(), threading.Event(), []

    class Waiting(IMPALA):
        def learn(self, *arguments):
            jax.debug.callback(lambda: (learning.set(), met.append(stepping.wait(20))))
            return super().learn(*arguments)

    def hook(steps, _):
        if steps == 30:  # in the second window
            met.append(learning.wait(20))
            stepping.set()

    Watched.hook = hook
    jaxrl.train(Waiting(**SHAPE, hidden_sizes=(4,)), jaxrl.make_env(cartpole), KEY, 48)
    assert met == [True] * 3


def test_a_run_repeats_whatever_its_chunks(tmp_path):
    for name, every in (("a", 24), ("b", 240)):
        tiny.train(tmp_path / name, env=cartpole, **RUN, checkpoint_every=every, log_every=120)
    assert tiny.outcome(tmp_path / "a") == tiny.outcome(tmp_path / "b")


def test_a_jax_environment_resumes_exactly(tmp_path):
    def stop(row):
        raise jaxrl.runs.Stop

    tiny.train(tmp_path / "whole", **RUN)
    tiny.train(tmp_path / "halted", **RUN, callback=stop)
    jaxrl.runs.resume(tmp_path / "halted", env=tiny.ENV, quiet=True)
    assert tiny.outcome(tmp_path / "whole") == tiny.outcome(tmp_path / "halted")


@pytest.mark.parametrize("trouble", ["error", "interrupt"])
def test_a_run_that_is_broken_off_leaves_no_thread_and_resumes(trouble, tmp_path):
    def hook(steps, _):
        if steps == 130 and trouble == "error":
            raise LookupError("a wheel came off")
        if steps == 130:
            os.kill(os.getpid(), signal.SIGINT)

    Watched.hook, threads = hook, set(threading.enumerate())
    if trouble == "error":
        with pytest.raises(LookupError, match="a wheel came off"):
            tiny.train(tmp_path, env=cartpole, **RUN)
    else:
        assert tiny.train(tmp_path, env=cartpole, **RUN)["runs"][0]["status"] == "interrupted"
    assert not [x for x in set(threading.enumerate()) - threads if "Executor" in x.name]
    assert 0 < int(jaxrl.load(tmp_path, env=cartpole)[1].updates) < 10
    assert jaxrl.runs.resume(tmp_path, env=cartpole, quiet=True)["runs"][0]["status"] == "finished"


def test_a_nan_leaves_the_last_good_state(tmp_path):
    Watched.hook = lambda steps, result: steps == 60 and (result[0], np.nan, *result[2:])
    [run] = tiny.train(tmp_path, env=cartpole, **RUN)["runs"]
    state = jaxrl.load(tmp_path, env=cartpole)[1]
    assert (run["status"], int(state.updates)) == ("diverged", 2)
    chex.assert_tree_all_finite(state.agent)
    assert np.isnan(np.load(tmp_path / "diverged/run-0.npz")["steps.reward"]).sum() == 1


def test_an_own_act_is_refused():
    class Acting(PPO):
        def act(self, state, memory, timestep, noise, greedy):
            return noise.argmax(), memory, noise.argmax()

    with pytest.raises(jaxrl.BadInput, match="the built-in `act`"):
        jaxrl.train(Acting(overlap=True), jaxrl.make_env("CartPole-v1"), KEY, 1)
