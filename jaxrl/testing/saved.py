"""Tests the two ways of saving a state: as a checkpoint, and as an exported policy."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxrl import runs
from jaxrl.runs.store.checkpoints import Checkpoints
from jaxrl.runs.store.progress import Progress
from jaxrl.testing.case import Case
from jaxrl.training.program import Program
from jaxrl.training.stacking import select
from jaxrl.types import PyTree, TimeStep, TrainState


def through_checkpoint(case: Case, state: TrainState) -> TrainState:
    """Returns the state after saving and restoring it, as a run does."""
    programs = [Program([case.agent], [case.env], [0], 1)]
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Path(folder), 0)
        Progress.at_start(select(state, None)).save(checkpoints, programs)
        restored: Any = checkpoints.restore(warnings.warn)
        return select(Progress.from_saved(restored, programs, warnings.warn).latest, 0)


def acts_and_exported_acts(case: Case, state: TrainState) -> tuple[list[PyTree], list[PyTree]]:
    """Returns the greedy actions and memories of two steps, from the agent and from its export."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "policy"
        runs.export(case.agent, state, path, greedy=True, apply_wrappers=False)
        policy = jax.export.deserialize(bytearray(path.read_bytes()))
    rows, spec = state.actors.timestep, case.env.spec
    keywords = jax.tree.unflatten(policy.in_tree, policy.in_avals)[1]
    others = {name: getattr(rows, name) for name in keywords}
    if "labels" in keywords:
        others["labels"] = {name: rows.labels[name] for name in keywords["labels"]}

    @jax.jit
    @jax.vmap
    def act(memory: PyTree, row: TimeStep) -> PyTree:
        weights, noise = (
            state.agent.replace(per_env=None),
            case.agent.noise(spec, jax.random.key(0)),
        )
        action, memory, _ = case.agent.act(jax.device_put(weights), memory, row, noise, True)
        return {"action": action, "memory": ravel_pytree(memory)[0].astype(np.float32)}, memory

    own, exported, count = [], [], len(rows.first)
    memory = jax.tree.map(np.zeros_like, state.actors.memory)
    flat = np.zeros((count, sum(x[0].size for x in jax.tree.leaves(memory))), np.float32)
    for first in (np.ones(count, bool), np.zeros(count, bool)):
        result, memory = act(memory, rows.replace(first=first))
        action, flat = policy.call(rows.obs, flat, first, np.uint32(0), **others)
        own.append(result)
        exported.append({"action": action, "memory": flat})
    return own, exported
