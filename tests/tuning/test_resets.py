"""Costly resets are made only when they are due, and nothing else changes."""

import chex
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.settings import opaque, traced
from jaxrl.spaces import Box, Discrete
from jaxrl.training.loop import collect
from jaxrl.tuning import plain
from jaxrl.types import Env, Persistent, Spec, TimeStep

KEY = jax.random.key(0)
AGENT = jaxrl.agents.A2C(num_envs=32, rollout_length=6, hidden_sizes=(4,))


class World(Env):
    """Builds a large map, and ends at random."""

    scale: float = traced(1.0, "Of the map.")
    note: object = opaque(None)
    persists: bool = opaque(False)

    @property
    def spec(self):
        return Spec(Box((1,)), Discrete(2))

    def reset(self, key, progress):
        x = self.scale * jax.random.normal(key, (200, 200)).mean().reshape(1)
        if self.note:
            jax.debug.callback(self.note, x)
        return (x, key, Persistent(0.0) if self.persists else None), TimeStep.start(x)

    def step(self, state, action, key, progress):
        x, own_key, count = state
        count = count and Persistent(count.value + 1)
        return (x + action, own_key, count), TimeStep.after(x, 1, jax.random.bernoulli(key, 0.2))


def window(env, key=KEY):
    return collect(AGENT, env, jaxrl.init(AGENT, env, key), 0.0)


@pytest.mark.parametrize("persists", [False, True])
def test_the_rows_are_those_of_the_plain_form_also_for_several_runs(persists):
    run = jax.jit(jax.vmap(lambda key: window(World(persists=persists), key)))
    keys = jax.random.split(KEY)
    with plain():
        wanted = run(keys)
    assert wanted[1].steps.first[:, 1:].sum() > 20
    chex.assert_trees_all_close(run(keys), wanted, atol=1e-6)


def test_few_more_resets_are_computed_than_are_used():
    notes = []
    env = World(note=lambda x: notes.append(x))
    state = jax.block_until_ready(jaxrl.init(AGENT, env, KEY))
    jax.effects_barrier()
    notes.clear()
    used = int(jax.jit(collect)(AGENT, env, state, 0.0)[1].steps.first[1:].sum())
    jax.effects_barrier()
    assert used <= len(notes) <= used + 6 < 32 * 6 / 4


def test_gradients_still_pass_through_a_reset():
    gradient = jax.jit(jax.grad(lambda scale: window(World(scale=scale))[1].steps.obs.sum()))
    with plain():
        wanted = gradient(2.0)
    np.testing.assert_allclose(gradient(2.0), wanted, rtol=1e-4)
    assert wanted != 0
