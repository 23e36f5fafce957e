"""A trained agent as one pure function of raw observations, with its memory as one vector."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl import spaces
from jaxrl.envs.foreign import from_zero
from jaxrl.envs.wrappers import ActionRepeat, FrameStack, layers
from jaxrl.errors import BadInput
from jaxrl.learning.raw import newest_frame, starts
from jaxrl.networks.towers import without
from jaxrl.training.stacking import select
from jaxrl.types import Agent, Env, PyTree, Spec, TimeStep, TrainState


class Actor(NamedTuple):
    """For one environment: `act(obs, memory, first, key, others) -> action, memory, seen`.

    `others` are further fields of the time step, and `seen` are the memory and the time step that
    the agent itself was given.
    """

    act: Callable[..., tuple[Array, Array, Any]]
    obs: PyTree  # of spaces
    memory: int  # the length of its float32 vector


def other_inputs(agent: Agent, state: TrainState) -> dict[str, Any]:
    """The shapes of `others`."""
    spec, shape, others = state.agent.spec, jax.ShapeDtypeStruct, dict[str, Any]()
    agents = () if spec.agents is None else (spec.agents,)
    if spec.action_mask and not isinstance(spec.action, spaces.Box):
        others["action_mask"] = shape((*agents, spec.action.choices), bool)
    has_alive = state.actors is not None and state.actors.timestep.alive is not None
    if has_alive or "agent_names" in spec.constants:
        others["alive"] = shape(agents, bool)
    if labels := _labels_read(agent, state):
        others["labels"] = jax.tree.map(lambda x: shape(x.shape, x.dtype), labels)
    return others


def trained(agent: Agent, state: TrainState, greedy: bool, hidden: tuple[str, ...]) -> Actor:
    """It takes no entries of the observation that are `hidden`, and gives the agent zeros."""
    spec, weights = state.agent.spec, state.agent.replace(per_env=None)
    empty, unflatten = ravel_pytree(agent.initial_memory(spec))
    obs_starts = starts(spec)
    agents = () if spec.agents is None else (spec.agents,)

    def act(obs: PyTree, memory: Array, first: Array, key: Array, others: Any) -> Any:
        obs = from_zero(obs, jax.tree.leaves(without(obs_starts, hidden)))
        for name in hidden:
            obs = obs | {name: jax.tree.map(lambda x: spaces.zeros(x, *agents), spec.obs[name])}
        timestep = TimeStep.start(obs, agents=spec.agents, **others).replace(first=first)
        memory = unflatten(memory.astype(empty.dtype) if empty.size else empty)
        action, after, _ = agent.act(weights, memory, timestep, agent.noise(spec, key), greedy)
        return action, _flat(after), (memory, timestep)

    return Actor(act, without(spec.obs, hidden), empty.size)


def wrapped(actor: Actor, env: Env | None, reads_labels: bool) -> Actor:
    """The policy for the bare environment. What the wrappers keep goes at the end of its memory."""
    if env is None:
        raise BadInput(
            "To stack frames and repeat actions as in training, a policy needs the environment. "
            "Pass it as env=, such as runs.load_env(folder), or export with apply_wrappers=False."
        )
    for layer in layers(env):
        agents = () if layer.spec.agents is None else (layer.spec.agents,)
        if isinstance(layer, FrameStack):
            actor = _stacking(actor, layer, agents)
        elif isinstance(layer, ActionRepeat):
            if reads_labels:
                raise BadInput(
                    "This agent reads the time step's labels, so the export cannot apply "
                    "action_repeat. Export with --no-apply-wrappers, and repeat actions yourself."
                )
            actor = _repeating(actor, layer.times, spaces.zeros(layer.spec.action, *agents))
        elif not type(layer).__module__.startswith("jaxrl.") and any(
            isinstance(inner, FrameStack | ActionRepeat) for inner in layers(layer)
        ):
            raise BadInput(
                f"An export cannot apply {type(layer).__name__}, or a frame_stack or action_repeat "
                "inside it. Export with --no-apply-wrappers, and apply the wrappers yourself."
            )
    return actor


def for_student(actor: Actor, own: Spec, student: Spec) -> Actor:
    """The actor for a student's task, which may have more entries, or stack frames."""
    seen = student.obs
    if isinstance(seen, dict) and isinstance(actor.obs, dict):
        seen = {name: seen.get(name) for name in actor.obs}
    unstacks = student.stacks_or_repeats and not own.stacks_or_repeats

    def view(obs: PyTree) -> PyTree:
        def frame(space: spaces.Space, x: Array) -> Array:
            return newest_frame(space, x) if unstacks and x.shape != space.shape else x

        obs = {name: obs[name] for name in actor.obs} if isinstance(actor.obs, dict) else obs
        return jax.tree.map(frame, actor.obs, obs)

    def shapes(tree: PyTree) -> list[tuple[int, ...]]:
        return [x.shape for x in jax.tree.leaves(tree)]

    fits = jax.tree.structure(seen) == jax.tree.structure(actor.obs)  # type: ignore[operator]
    fits = fits and shapes(view(spaces.zeros(seen))) == shapes(actor.obs)
    if not fits or (own.action, own.action_mask) != (student.action, student.action_mask):
        raise BadInput(
            f"The teacher takes {actor.obs} and gives {own.action}, but this task has "
            f"{student.obs} and {student.action}. Train both on one environment, and give the "
            "student the teacher's frame_stack if that has one."
        )
    return Actor(lambda obs, *rest: actor.act(view(obs), *rest), student.obs, actor.memory)


def _stacking(actor: Actor, wrapper: FrameStack, agents: tuple[int, ...]) -> Actor:
    frame = wrapper.env.spec.obs
    frame = {name: frame[name] for name in actor.obs} if isinstance(frame, dict) else frame
    blank = jax.tree.map(lambda x: jnp.zeros((*agents, *x.shape), jnp.float32), actor.obs)
    empty, unflatten = ravel_pytree(blank)

    def act(obs: PyTree, memory: Array, first: Array, key: Array, others: Any) -> Any:
        push = functools.partial(wrapper.push, first=first)
        stack = jax.tree.map(push, frame, unflatten(memory[actor.memory :]), obs)
        action, memory, seen = actor.act(stack, memory[: actor.memory], first, key, others)
        return action, _flat((memory, stack)), seen

    return Actor(act, frame, actor.memory + empty.size)


def _repeating(actor: Actor, times: int, blank: Array) -> Actor:
    def act(obs: PyTree, memory: Array, first: Array, key: Array, others: Any) -> Any:
        inner, held, left = memory[: actor.memory], memory[actor.memory : -1], memory[-1]
        action, after, seen = actor.act(obs, inner, first, key, others)
        decides = first | (left == 0)
        action = jnp.where(decides, action, held.reshape(action.shape).astype(action.dtype))
        left = jnp.where(decides, times, left) - 1
        return action, _flat((jnp.where(decides, after, inner), action, left)), seen

    return Actor(act, actor.obs, actor.memory + blank.size + 1)


def _flat(tree: PyTree) -> Array:
    """It leaves out empty arrays, which onnxruntime cannot reshape."""
    return ravel_pytree([jnp.float32(x) for x in jax.tree.leaves(tree) if jnp.size(x)])[0]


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
