"""The policy as one file that runs at any batch size without jaxrl, for JAX or for ONNX."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.agents.actor_critic import privileged_entries
from jaxrl.learning.raw import raw_action
from jaxrl.runs.deploy import to_onnx
from jaxrl.runs.deploy.actor import Actor, other_inputs, trained, wrapped
from jaxrl.runs.deploy.instructions import (
    instructions,
    instructions_path,
    jax_example,
    onnx_example,
)
from jaxrl.runs.store.folder import write_whole
from jaxrl.training import keys
from jaxrl.training.evaluation import check_playable
from jaxrl.tuning import plain
from jaxrl.types import Agent, Env, PyTree, Spec, TrainState


def export(
    agent: Agent,
    state: TrainState,
    out: str | os.PathLike[str],
    *,
    greedy: bool = False,
    env: Env | None = None,
    apply_wrappers: bool | None = None,
) -> Any:
    """Writes `policy(obs, memory, first, seed) -> action, memory`, for CPU, CUDA and TPU.

    All but `seed`, a uint32 scalar, have a leading batch axis. `memory` is a float32 matrix that
    starts as zeros; without memory it has no columns. `first` marks an episode's first observation.
    Environments that have them add the keywords `action_mask` and `alive`, and an agent that acts
    on some of a time step's labels adds `labels`, a dict of just those.

    If `out` ends in ".onnx", it writes the greedy policy as an ONNX model, which needs `env` and
    the extra `onnx`. Returns the `jax.export.Exported` or the `onnx.ModelProto`.

    Args:
        out: The file. How to call it is written beside it, with ".txt" added to the name.
        env: The environment as it was trained. The file then stacks frames and repeats actions as
            that did, and the text states its other wrappers. It is needed if the agent was
            trained with either, unless `apply_wrappers` is false.
        apply_wrappers: False leaves the stacking and the repeating to the caller.
    """
    spec, path = state.agent.spec, os.fspath(out)
    if is_onnx := Path(path).suffix.lower() == ".onnx":
        agent = to_onnx.convertible(agent, env)
    hidden, others = privileged_entries(agent, spec), other_inputs(agent, state)
    actor = trained(agent, state, greedy or is_onnx, hidden)
    if env is not None:
        check_playable(agent, state.agent, env, 1)
    if apply_wrappers is None:
        apply_wrappers = env is not None or spec.stacks_or_repeats
    if apply_wrappers:
        actor = wrapped(actor, env, "labels" in others)

    if is_onnx:
        assert env is not None
        graph = to_onnx.Graph(actor, spec, others)
        needs, example = "onnxruntime", onnx_example(graph.inputs, graph.outputs, path)
        text = instructions(env, apply_wrappers, hidden, needs, example)
        exported = graph.converted(text)
        graph.check(data := exported.SerializeToString(), agent, state, env)
    else:
        exported, needs = _for_jax(actor, spec, others), f"flatbuffers and jax {jax.__version__}"
        data, example = bytes(exported.serialize()), jax_example(exported, path)
        text = instructions(env, apply_wrappers, hidden, f"{needs} or later", example)
    write_whole(Path(path), data)
    write_whole(instructions_path(path), text.encode(errors="backslashreplace"))
    return exported


def _for_jax(actor: Actor, spec: Spec, others: dict[str, Any]) -> jax.export.Exported:
    def batched(obs: PyTree, memory: Array, first: Array, seed: Array, **others: Array) -> Any:
        key = keys.from_user(jax.random.key(seed))
        each = keys.per_env(key, keys.Use.ACT, jnp.arange(first.shape[0]))
        action, memory, _ = jax.vmap(actor.act)(obs, memory, first, each, others)
        return raw_action(spec, action, jnp), memory

    batch, shape = jax.export.symbolic_shape("batch"), jax.ShapeDtypeStruct
    rows = batch if spec.agents is None else (*batch, spec.agents)
    with plain():  # the tricks are for this machine's hardware, and the file is for any
        return jax.export.export(jax.jit(batched), platforms=("cpu", "cuda", "tpu"))(
            jax.tree.map(lambda space: shape((*rows, *space.shape), space.dtype), actor.obs),
            shape((*batch, actor.memory), jnp.float32),
            shape(batch, bool),
            shape((), jnp.uint32),
            **jax.tree.map(lambda x: shape((*batch, *x.shape), x.dtype), others),
        )
