"""Plays one of our environments and the suite's own side by side."""

import chex
import jax
import numpy as np
from PIL import Image

import jaxrl
from jaxrl.envs.wrappers import random_action
from jaxrl.training import keys
from jaxrl.training.keys import Use, per_env
from jaxrl.training.loop import _update_key, collect
from jaxrl.types import Agent, AgentState

KEY = jax.random.key(0)
SMALL = {"num_envs": 2, "rollout_length": 4, "hidden_sizes": (4,), "epochs": 1, "minibatches": 1}


class Random(Agent):
    length: int = jaxrl.settings.opaque()

    @property
    def plays_teams(self):
        return True

    def batch_shape(self, spec):
        return self.length, 1

    def init(self, spec, key):
        return AgentState(spec, ())

    def act(self, state, memory, timestep, noise, greedy):
        return random_action(state.spec, noise, timestep.action_mask), memory, ()


def compare(env, reset, step, length, limit=None):
    """Checks the loop's rows against the suite's, from the same keys, over more than an episode.

    `reset(key)` and `step(state, action, key)` give the suite's state and a dict of a row's fields.
    """
    agent, one = Random(length), np.arange(1)
    start = jax.jit(jaxrl.training.trainer.initial_state)(agent, env, KEY)
    window = jax.device_get(jax.jit(collect)(agent, env, start, 0.0)[1])
    rows, actions = jax.tree.map(lambda x: x[:, 0], (window.steps, window.action))
    resets, steps = (per_env(_update_key(start), use, one, length) for use in (Use.RESET, Use.STEP))
    reset, step, data = jax.jit(reset), jax.jit(step), jax.random.key_data
    state, wanted = reset(data(per_env(keys.from_user(KEY), Use.START, one)[0]))
    clock = 0
    for time in range(length + 1):
        row = jax.tree.map(lambda x, t=time: x[t], rows)
        wanted["last"] = bool(wanted.get("last", False)) or clock == limit
        for name, value in wanted.items():
            found = row.stats[name] if name in row.stats else row.labels.get(name)
            found = getattr(row, name) if found is None else found
            pair = jax.tree.map(np.float32, (found, value))
            chex.assert_trees_all_close(
                *pair, atol=1e-4, rtol=1e-4, custom_message=f"{name} {time}"
            )
        assert row.first == (clock == 0)
        if time < length:
            clock = 0 if row.last else clock + 1
            state, wanted = (
                reset(data(resets[time, 0]))
                if row.last
                else step(state, actions[time], data(steps[time, 0]))
            )
    assert rows.first[1:-1].any()
    return rows


def whole_life(name, folder, options, video=True, **settings):
    """Trains two runs of a sweep, resumes them, and evaluates, exports and records one."""
    flags = SMALL | {"env_options": options, "eval_episodes": 2, "quiet": True} | settings
    jaxrl.runs.run("ppo", name, folder, steps=8, sweep={"gamma": [0.9, 0.99]}, **flags)
    runs = jaxrl.runs.resume(folder, steps=16, quiet=True)["runs"]
    assert [(run["status"], run["env_steps"] > 8) for run in runs] == [("finished", True)] * 2
    (agent, state), env = jaxrl.load(folder), jaxrl.runs.load_env(folder)
    jaxrl.runs.export(agent, state, folder / "policy", env=env)
    example = (folder / "policy.txt").read_text().partition("installed:\n")[2]
    exec(example.replace("\n  ", "\n").strip(), called := {})
    assert np.shape(called["action"])[0] == 1
    if video:
        jaxrl.runs.record(agent, state, env, KEY, folder / "a.gif", max_length=2)
        with Image.open(folder / "a.gif") as picture:
            assert len(picture.convert("RGB").getcolors()) > 2
    return runs[0]["eval"]
