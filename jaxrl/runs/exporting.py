"""The policy as one `jax.export` file, which runs at any batch size without jaxrl."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl import spaces
from jaxrl.envs.foreign import from_zero
from jaxrl.runs.folder import write_whole
from jaxrl.training import keys
from jaxrl.training.program import select
from jaxrl.tuning import plain
from jaxrl.types import Agent, PyTree, Spec, TimeStep, TrainState


def export(
    agent: Agent, state: TrainState, out: str | os.PathLike[str], *, greedy: bool = False
) -> jax.export.Exported:
    """Writes `policy(obs, memory, first, seed) -> action, memory`, for CPU, CUDA and TPU.

    All but `seed`, a uint32 scalar, have a leading batch axis. `memory` is a float32 matrix that
    starts as zeros; without memory it has no columns. `first` marks an episode's first observation.
    Environments that have them add the keywords `action_mask` and `alive`, and an agent that acts
    on some of a time step's labels adds `labels`, a dict of just those.
    """
    spec, weights = state.agent.spec, state.agent.replace(per_env=None)
    empty, unflatten = ravel_pytree(agent.initial_memory(spec))
    obs_starts, action_start = _starts(spec)

    def act(
        obs: PyTree, memory: Array, first: Array, key: Array, others: Any
    ) -> tuple[Array, Array]:
        obs = from_zero(obs, obs_starts)
        timestep = TimeStep.start(obs, agents=spec.agents, **others).replace(first=first)
        memory = unflatten(memory.astype(empty.dtype))
        action, memory, _ = agent.act(weights, memory, timestep, agent.noise(spec, key), greedy)
        action = action + action_start if action_start.any() else action
        return action, ravel_pytree(memory)[0].astype(jnp.float32)

    def policy(obs: PyTree, memory: Array, first: Array, seed: Array, **others: Array) -> Any:
        key = keys.from_user(jax.random.key(seed))
        each = keys.per_env(key, keys.Use.ACT, jnp.arange(first.shape[0]))
        return jax.vmap(act)(obs, memory, first, each, others)

    batch = jax.export.symbolic_shape("batch")
    rows = batch if spec.agents is None else (*batch, spec.agents)
    shape, others = jax.ShapeDtypeStruct, {}
    if spec.action_mask and not isinstance(spec.action, spaces.Box):
        others["action_mask"] = shape((*rows, spec.action.choices), bool)
    if state.actors is not None and state.actors.timestep.alive is not None:
        others["alive"] = shape(rows, bool)
    if labels := _labels_read(agent, state):
        others["labels"] = jax.tree.map(lambda x: shape((*batch, *x.shape), x.dtype), labels)
    with plain():  # the tricks are for this machine's hardware, and the file is for any
        exported = jax.export.export(jax.jit(policy), platforms=("cpu", "cuda", "tpu"))(
            jax.tree.map(lambda space: shape((*rows, *space.shape), space.dtype), spec.obs),
            shape((*batch, empty.size), jnp.float32),
            shape(batch, bool),
            shape((), jnp.uint32),
            **others,
        )
    write_whole(Path(out), bytes(exported.serialize()))
    return exported


def _starts(spec: Spec) -> tuple[list[np.ndarray], np.ndarray]:
    """What the environment's own observations and actions count from, repeated over frames."""
    parts = [*jax.tree.leaves(spec.obs), spec.action]
    starts = spec.constants.get("starts", [0] * len(parts))
    *obs, action = (np.resize(x, part.shape) for x, part in zip(starts, parts, strict=True))
    return obs, action


def _labels_read(agent: Agent, state: TrainState) -> dict[str, Array]:
    """One row's labels that acting depends on. Most labels only serve learning."""
    if state.actors is None or not state.actors.timestep.labels:
        return {}
    row, weights = select(state.actors.timestep, 0), state.agent.replace(per_env=None)

    def act(labels: dict[str, Array], key: Array) -> PyTree:
        memory, noise = agent.initial_memory(weights.spec), agent.noise(weights.spec, key)
        step = jax.tree.map(jnp.asarray, row.replace(labels=labels))
        return agent.act(weights, memory, step, noise, False)[:2]

    used = jax.export.export(jax.jit(act))(row.labels, jax.random.key(0)).module_kept_var_idx
    return {name: row.labels[name] for i, name in enumerate(sorted(row.labels)) if i in used}
