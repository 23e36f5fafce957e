"""What every agent must do. An agent's test file subclasses `Contract` with a tiny case."""

import functools
import typing
from typing import Literal

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.runs.checkpoints import Checkpoints
from jaxrl.runs.standing import Standing
from jaxrl.settings import settings_of
from jaxrl.training import keys, rollout
from jaxrl.training.loop import advance
from jaxrl.training.program import Program, select
from jaxrl.training.rollout import act, empty_memories
from jaxrl.training.trainer import initial_state
from jaxrl.tuning.choice import PLAIN, default_for, using

UPDATES = 3
CLOSE = {"rtol": 1e-3, "atol": 2e-5}


class Contract:
    """Give T, B and A different sizes, B a multiple of 4, and episodes that end within UPDATES
    windows. Use SGD, which unlike Adam shows a wrongly scaled gradient, and one minibatch, since
    each device shuffles its own rows."""

    agent = None
    env = None
    # Other values for settings, where the automatic choice is invalid or too mild to show.
    changes: typing.ClassVar = {}
    # Settings that do nothing in this case. The agent's own tests must cover them.
    tested_elsewhere = ()

    def replayed_memory(self, state, window):
        """The memory after unrolling the window's first T rows as `learn` does."""
        assert not jax.tree.leaves(window.start_memory), "An agent with memory overrides this."
        return window.start_memory

    def scrambled(self, window):
        """The window with other actions and extras on its idle rows."""

        def scramble(x):
            valid = window.valid.reshape(window.valid.shape + (1,) * (x.ndim - 2))
            return jnp.where(valid, x, jnp.roll(x, (1, 1), (0, 1)))

        action, extras = jax.tree.map(scramble, (window.action, window.extras))
        return window.replace(action=action, extras=extras)

    @classmethod
    @functools.cache
    def alone(cls):
        """A one-run program, its first state, and its state after UPDATES."""
        program = Program([cls.agent], [cls.env], [0], 1)
        start = program.init()
        return program, start, _run(program, start, 0, UPDATES)

    @classmethod
    @functools.cache
    def together(cls):
        """Every float setting changed in turn, and a second seed, in one program."""
        names = [n for n, s in cls.live_settings().items() if s.is_traced and cls.is_set(n)]
        agents = [cls.agent, cls.agent, *(cls.changed(name) for name in names)]
        program = Program(agents, [cls.env] * len(agents), [1] + [0] * (len(agents) - 1), 1)
        return names, _run(program, program.init(), 0, UPDATES)

    @classmethod
    def live_settings(cls):
        settings = settings_of(type(cls.agent))
        return {name: s for name, s in settings.items() if name not in cls.tested_elsewhere}

    @classmethod
    def is_set(cls, name):
        return getattr(cls.agent, name) is not None

    @classmethod
    def changed(cls, name):
        setting = settings_of(type(cls.agent))[name]
        other = cls.changes.get(name, _another(getattr(cls.agent, name), setting.kind))
        return cls.agent.replace(**{name: other})

    def test_training_moves_the_weights_and_stays_finite(self):
        _, start, end = self.alone()
        chex.assert_tree_all_finite(end.agent)
        assert not _equal(start.agent.shared, end.agent.shared)
        assert end.updates[0] == UPDATES

    def test_a_vmapped_run_equals_the_run_alone(self):
        _, states = self.together()
        chex.assert_trees_all_close(select(states, 1), select(self.alone()[2], 0), **CLOSE)
        assert not _equal(select(states.agent.shared, 0), select(states.agent.shared, 1))

    def test_every_float_setting_changes_the_result(self):
        names, states = self.together()
        results = [select(states.agent, run) for run in range(1, len(names) + 2)]
        same = [
            n for n, result in zip(names, results[1:], strict=True) if _equal(result, results[0])
        ]
        assert not same

    def test_every_other_setting_changes_the_program(self):
        def program(agent):
            state = initial_state.eval_shape(agent, self.env, jax.random.key(0))
            return str(advance.trace(agent, self.env, state, jnp.float32(0), None).jaxpr)

        original = program(self.agent)
        names = [n for n, s in self.live_settings().items() if not (s.is_traced and self.is_set(n))]
        assert not [name for name in names if program(self.changed(name)) == original]

    def test_four_devices_agree_with_one(self):
        _, start, end = self.alone()
        program = Program([self.agent], [self.env], [0], 4)
        chex.assert_trees_all_close(_run(program, start, 0, UPDATES), end, **CLOSE)

    def test_resuming_from_a_checkpoint_is_exact(self, tmp_path):
        program, start, end = self.alone()
        checkpoints = Checkpoints(tmp_path, 0)
        Standing.at_start(_run(program, start, 0, 1)).save(checkpoints)
        restored = Standing.from_saved(checkpoints.restore(pytest.fail)[1], [program])
        chex.assert_trees_all_equal(_run(program, restored.latest, 1, UPDATES), end)

    def test_learning_replays_acting_and_ignores_idle_rows(self):
        program, start, end = self.alone()
        for stored in (start, end):
            state = select(stored, 0)
            window = jax.tree.map(jnp.asarray, program.window(0, state, 0.5))
            replayed = self.replayed_memory(state.agent, window)
            chex.assert_trees_all_close(replayed, window.end_memory, **CLOSE)
        assert not window.valid.all()
        learn = jax.jit(lambda w: self.agent.learn(state.agent, w, jax.random.key(0), 0.5, None))
        results = [learn(each)[0].shared for each in (window, self.scrambled(window))]
        chex.assert_trees_all_close(*results, rtol=1e-6, atol=1e-7)

    def test_the_tricks_of_a_cpu_and_of_a_gpu_agree_with_the_plain_forms(self):
        _, start, end = self.alone()
        for tuning in (PLAIN, default_for("gpu")):
            with using(tuning):
                program = Program([self.agent], [self.env], [0], 1)
            chex.assert_trees_all_close(_run(program, start, 0, UPDATES), end, **CLOSE)

    def test_the_update_lowers_for_accelerators(self):
        state = self.alone()[0].template
        update = jax.jit(lambda state: jaxrl.iterate(self.agent, self.env, state, 0.5))
        with using(default_for("gpu")):
            exported = jax.export.export(update, platforms=("tpu", "cuda"))(state)
        assert exported.mlir_module_serialized

    def test_the_exported_policy_acts_as_the_trained_one(self, tmp_path):
        state = select(self.alone()[2], 0)
        jaxrl.runs.export(self.agent, state, tmp_path / "policy", greedy=True)
        policy = jax.export.deserialize(bytearray((tmp_path / "policy").read_bytes()))
        row = select(state.actors.timestep, slice(3))
        keywords = jax.tree.unflatten(policy.in_tree, policy.in_avals)[1]
        others = {name: getattr(row, name) for name in keywords}
        if "labels" in keywords:
            others["labels"] = {name: row.labels[name] for name in keywords["labels"]}
        memory = empty_memories(self.agent, self.env, 3)
        flat = np.zeros((3, policy.in_avals[len(jax.tree.leaves(row.obs))].shape[1]), np.float32)
        step = jax.jit(lambda m, t: act(self.agent, state.agent, m, t, _noise(self, 3), True))
        for first in (np.ones(3, bool), np.zeros(3, bool)):
            expected, memory, _ = step(memory, row.replace(first=first))
            action, flat = policy.call(row.obs, flat, first, np.uint32(0), **others)
            np.testing.assert_allclose(action, expected, **CLOSE)
            np.testing.assert_allclose(flat, jax.vmap(_ravel)(memory, np.arange(3)), **CLOSE)


def _ravel(memory, _):
    return jax.flatten_util.ravel_pytree(memory)[0]


def _noise(case, count):
    each = keys.per_env(keys.from_user(jax.random.key(0)), keys.Use.ACT, jnp.arange(count))
    return rollout.noise(case.agent, case.env, each)


def _run(program, state, start, end):
    totals = Standing.at_start(state).device_totals(program.metric_names(state))
    placed, totals = program.run(program.place(state), totals, (start, end, UPDATES))
    assert not totals.fault.any()
    if program.sharding.splits_envs:
        replicas = jax.device_get(placed.agent.shared)
        assert all(_equal(select(replicas, 0), select(replicas, d)) for d in range(program.devices))
    return program.fetch(placed)


def _equal(a, b):
    return all(map(np.array_equal, jax.tree.leaves(a), jax.tree.leaves(b)))


def _another(value, kind):
    if type(None) in typing.get_args(kind):
        kind = typing.get_args(kind)[0]
    if typing.get_origin(kind) is Literal:
        return next(option for option in typing.get_args(kind) if option != value)
    if kind is bool:
        return not value
    if kind is float:
        return value / 2 if value else 0.01
    if kind is int:
        return 2 * value if value else 4
    return value[1:] if isinstance(value, tuple) else None
