"""The policy as one `jax.export` file, which runs at any batch size without jaxrl."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl import spaces
from jaxrl.agents.actor_critic import privileged_entries
from jaxrl.envs.foreign import from_zero
from jaxrl.envs.wrappers import ActionRepeat, FrameStack
from jaxrl.errors import BadInput
from jaxrl.networks.towers import without
from jaxrl.runs.output.instructions import instructions, instructions_path, layers
from jaxrl.runs.store.folder import write_whole
from jaxrl.training import keys
from jaxrl.training.evaluation import check_playable
from jaxrl.training.stacking import select
from jaxrl.tuning import plain
from jaxrl.types import Agent, Env, PyTree, Spec, TimeStep, TrainState


class Policy(NamedTuple):
    """For one environment: `act(obs, memory, first, key, others) -> action, memory`."""

    act: Callable[..., tuple[Array, Array]]
    obs: PyTree  # of spaces
    memory: int  # the length of its float32 vector


def export(
    agent: Agent,
    state: TrainState,
    out: str | os.PathLike[str],
    *,
    greedy: bool = False,
    env: Env | None = None,
    apply_wrappers: bool | None = None,
) -> jax.export.Exported:
    """Writes `policy(obs, memory, first, seed) -> action, memory`, for CPU, CUDA and TPU.

    All but `seed`, a uint32 scalar, have a leading batch axis. `memory` is a float32 matrix that
    starts as zeros; without memory it has no columns. `first` marks an episode's first observation.
    Environments that have them add the keywords `action_mask` and `alive`, and an agent that acts
    on some of a time step's labels adds `labels`, a dict of just those.

    Args:
        out: The file. How to call it is written beside it, with ".txt" added to the name.
        env: The environment as it was trained. The file then stacks frames and repeats actions as
            that did, and the text states its other wrappers. It is needed if the agent was
            trained with either, unless `apply_wrappers` is false.
        apply_wrappers: False leaves the stacking and the repeating to the caller.
    """
    spec, labels = state.agent.spec, _labels_read(agent, state)
    policy = _trained(agent, state, greedy)
    if env is not None:
        check_playable(agent, state.agent, env, 1)
    if apply_wrappers is None:
        apply_wrappers = env is not None or spec.stacks_or_repeats
    if apply_wrappers:
        policy = _wrapped(policy, env, bool(labels))

    def batched(obs: PyTree, memory: Array, first: Array, seed: Array, **others: Array) -> Any:
        key = keys.from_user(jax.random.key(seed))
        each = keys.per_env(key, keys.Use.ACT, jnp.arange(first.shape[0]))
        action, memory = jax.vmap(policy.act)(obs, memory, first, each, others)
        return _as_the_environment_takes(spec, action), memory

    batch = jax.export.symbolic_shape("batch")
    rows = batch if spec.agents is None else (*batch, spec.agents)
    shape, others = jax.ShapeDtypeStruct, {}
    if spec.action_mask and not isinstance(spec.action, spaces.Box):
        others["action_mask"] = shape((*rows, spec.action.choices), bool)
    has_alive = state.actors is not None and state.actors.timestep.alive is not None
    if has_alive or "agent_names" in spec.constants:
        others["alive"] = shape(rows, bool)
    if labels:
        others["labels"] = jax.tree.map(lambda x: shape((*batch, *x.shape), x.dtype), labels)
    with plain():  # the tricks are for this machine's hardware, and the file is for any
        exported = jax.export.export(jax.jit(batched), platforms=("cpu", "cuda", "tpu"))(
            jax.tree.map(lambda space: shape((*rows, *space.shape), space.dtype), policy.obs),
            shape((*batch, policy.memory), jnp.float32),
            shape(batch, bool),
            shape((), jnp.uint32),
            **others,
        )
    write_whole(Path(out), bytes(exported.serialize()))
    hidden = privileged_entries(agent, spec)
    text = instructions(exported, os.fspath(out), env, apply_wrappers, hidden)
    write_whole(instructions_path(out), text.encode(errors="backslashreplace"))
    return exported


def _trained(agent: Agent, state: TrainState, greedy: bool) -> Policy:
    spec, weights = state.agent.spec, state.agent.replace(per_env=None)
    empty, unflatten = ravel_pytree(agent.initial_memory(spec))
    obs_starts = _starts(spec)
    hidden, agents = privileged_entries(agent, spec), () if spec.agents is None else (spec.agents,)

    def act(obs: PyTree, memory: Array, first: Array, key: Array, others: Any) -> Any:
        obs = from_zero(obs, jax.tree.leaves(without(obs_starts, hidden)))
        for name in hidden:
            obs = obs | {name: jax.tree.map(lambda x: spaces.zeros(x, *agents), spec.obs[name])}
        timestep = TimeStep.start(obs, agents=spec.agents, **others).replace(first=first)
        memory = unflatten(memory.astype(empty.dtype))
        action, memory, _ = agent.act(weights, memory, timestep, agent.noise(spec, key), greedy)
        return action, _flat(memory)

    return Policy(act, without(spec.obs, hidden), empty.size)


def _wrapped(policy: Policy, env: Env | None, reads_labels: bool) -> Policy:
    """The policy for the bare environment. What the wrappers keep goes at the end of its memory."""
    if env is None:
        raise BadInput(
            "To stack frames and repeat actions as in training, an export needs the environment. "
            "Pass it as env=, such as runs.load_env(folder), or pass apply_wrappers=False."
        )
    for layer in layers(env):
        agents = () if layer.spec.agents is None else (layer.spec.agents,)
        if isinstance(layer, FrameStack):
            policy = _stacking(policy, layer, agents)
        elif isinstance(layer, ActionRepeat):
            if reads_labels:
                raise BadInput(
                    "This agent acts on labels, which action_repeat joins over its steps. "
                    "Export it with --no-apply-wrappers, and follow the text beside the file."
                )
            policy = _repeating(policy, layer.times, spaces.zeros(layer.spec.action, *agents))
        elif not type(layer).__module__.startswith("jaxrl.") and any(
            isinstance(inner, FrameStack | ActionRepeat) for inner in layers(layer)
        ):
            raise BadInput(
                f"A file cannot apply {type(layer).__name__}, nor the frame_stack or action_repeat "
                "inside it. Export with --no-apply-wrappers, and follow the text beside the file."
            )
    return policy


def _stacking(policy: Policy, wrapper: FrameStack, agents: tuple[int, ...]) -> Policy:
    frame = wrapper.env.spec.obs
    frame = {name: frame[name] for name in policy.obs} if isinstance(frame, dict) else frame
    blank = jax.tree.map(lambda x: jnp.zeros((*agents, *x.shape), jnp.float32), policy.obs)
    empty, unflatten = ravel_pytree(blank)

    def act(obs: PyTree, memory: Array, first: Array, key: Array, others: Any) -> Any:
        push = functools.partial(wrapper.push, first=first)
        stack = jax.tree.map(push, frame, unflatten(memory[policy.memory :]), obs)
        action, memory = policy.act(stack, memory[: policy.memory], first, key, others)
        return action, _flat((memory, stack))

    return Policy(act, frame, policy.memory + empty.size)


def _repeating(policy: Policy, times: int, blank: Array) -> Policy:
    def act(obs: PyTree, memory: Array, first: Array, key: Array, others: Any) -> Any:
        inner, held, left = memory[: policy.memory], memory[policy.memory : -1], memory[-1]
        action, after = policy.act(obs, inner, first, key, others)
        decides = first | (left == 0)
        action = jnp.where(decides, action, held.reshape(action.shape).astype(action.dtype))
        left = jnp.where(decides, times, left) - 1
        return action, _flat((jnp.where(decides, after, inner), action, left))

    return Policy(act, policy.obs, policy.memory + blank.size + 1)


def _as_the_environment_takes(spec: Spec, action: Array) -> PyTree:
    """In its own nesting, types and bounds. A flat tuple of choices stays one array."""
    if (actions := spec.constants.get("actions")) is None:
        return action
    own = actions.decode(action, jnp)
    return jnp.stack(own, -1) if actions.is_vector and isinstance(own, tuple) else own


def _flat(tree: PyTree) -> Array:
    return ravel_pytree(jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), tree))[0]


def _starts(spec: Spec) -> PyTree:
    """What the environment's own observations count from, repeated over frames."""

    def repeated(start: Any, space: spaces.Space) -> Any:
        return np.tile(start, space.shape[-1] // np.shape(start)[-1]) if np.ndim(start) else start

    parts, structure = jax.tree.flatten(spec.obs)
    return jax.tree.unflatten(
        structure, map(repeated, spec.constants.get("starts", [0] * len(parts)), parts)
    )


def _labels_read(agent: Agent, state: TrainState) -> dict[str, Array]:
    """One row's labels that acting depends on. Most labels only serve learning."""
    if state.actors is None:
        return {}
    row, weights = select(state.actors.timestep, 0), state.agent.replace(per_env=None)
    if weights.spec.state is not None:  # it is for the critic
        row = row.replace(labels={name: x for name, x in row.labels.items() if name != "state"})
    if not row.labels:
        return {}

    def act(labels: dict[str, Array], key: Array) -> PyTree:
        memory, noise = agent.initial_memory(weights.spec), agent.noise(weights.spec, key)
        step = jax.tree.map(jnp.asarray, row.replace(labels=labels))
        return agent.act(weights, memory, step, noise, False)[:2]

    used = jax.export.export(jax.jit(act))(row.labels, jax.random.key(0)).module_kept_var_idx
    return {name: row.labels[name] for i, name in enumerate(sorted(row.labels)) if i in used}
