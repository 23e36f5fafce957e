"""The greedy policy as an ONNX model, converted by jax2onnx and checked with onnxruntime."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from jaxrl import __version__
from jaxrl.agents import PQN, SAC
from jaxrl.agents.actor_critic import Towers
from jaxrl.errors import BadInput
from jaxrl.importing import require
from jaxrl.learning import raw
from jaxrl.learning.wrapper import innermost
from jaxrl.runs.config.seeding import seeded
from jaxrl.runs.deploy.actor import Actor
from jaxrl.training.evaluation import transitions
from jaxrl.training.stacking import select
from jaxrl.tuning import plain
from jaxrl.types import Agent, Env, Spec, TrainState

OPSET = 18
_EPISODES, _STEPS = 8, 64  # of the check
_TOLERANCE = 1e-4  # as a share of an output's largest value, or of 1


def convertible(agent: Agent, env: Env | None) -> Agent:
    """The agent in float32, which every runtime has. Raises `BadInput` if it has no ONNX form."""
    if not isinstance(inner := innermost(agent), Towers | PQN | SAC):
        raise BadInput(
            f"{type(inner).__name__} has no ONNX export, which is for PPO, A2C, IMPALA, PQN, SAC, "
            "BC and DAgger. Export it for JAX, with a name such as policy.jax."
        )
    if env is None:
        raise BadInput(
            "An ONNX file is checked on real observations. Pass the environment as env=."
        )
    require("onnx", "An ONNX export", "jax2onnx", "onnxruntime")
    return agent.replace(precision="float32")


class Graph:
    """An actor as a function of named arrays. `inputs` are one environment's shapes."""

    def __init__(self, actor: Actor, spec: Spec, others: dict[str, Any]) -> None:
        shape, team = jax.ShapeDtypeStruct, () if spec.agents is None else (spec.agents,)
        obs = jax.tree.map(lambda space: shape((*team, *space.shape), space.dtype), actor.obs)
        shapes = [obs, shape((actor.memory,), jnp.float32), shape((), bool), *others.values()]
        self.actor, self.names = actor, ["obs", "memory", "first", *others]
        self.inputs = self._named(shapes)
        self.outputs = [*raw.named("action", raw.raw_action_shapes(spec)), "next_memory"]

        def act(*arrays: Array) -> list[Array]:
            obs, memory, first, *rest = jax.tree.unflatten(jax.tree.structure(shapes), arrays)
            given = dict(zip(others, rest, strict=True))
            action, memory, _ = actor.act(obs, memory, first, jax.random.key(0), given)
            return [*jax.tree.leaves(raw.raw_action(spec, action, jnp)), memory]

        self.act = act

    def converted(self, usage: str) -> Any:
        """The `onnx.ModelProto`. `usage` goes into its metadata."""
        import onnx

        # jax2onnx replaces JAX's and flax's functions while it traces. Tracing beforehand keeps
        # those out of JAX's caches, and drops the critic and the random numbers.
        with plain(), jax.disable_jit():  # so a scan over one step is no loop
            traced = jax.make_jaxpr(self.act)(*self.inputs.values())
        needed = dce_jaxpr(traced.jaxpr, [True] * len(self.outputs), instantiate=True)[0]
        each = jax.vmap(lambda arrays: jax.core.eval_jaxpr(needed, traced.consts, *arrays))

        def act(*arrays: Array) -> list[Array]:
            *actions, memory = each(arrays)
            if not self.actor.memory:  # onnxruntime refuses to make an empty array by broadcasting
                memory = jax.lax.neg(arrays[list(self.inputs).index("memory")])
            return [*actions, memory]

        batched = [jax.ShapeDtypeStruct(("batch", *x.shape), x.dtype) for x in self.inputs.values()]
        names: Any = {"input_names": list(self.inputs), "output_names": self.outputs}
        with _unconvertible(), _keeping_jax():
            import jax2onnx

            model: Any = jax2onnx.to_onnx(act, batched, model_name="policy", opset=OPSET, **names)
        model.producer_name, model.producer_version, model.doc_string = "jaxrl", __version__, usage
        shapes = {name: ["batch", *x.shape] for name, x in self.inputs.items()}
        onnx.helper.set_model_props(model, {"usage": usage, "inputs": json.dumps(shapes)})
        return model

    def check(self, data: bytes, agent: Agent, state: TrainState, env: Env) -> None:
        """Raises `BadInput` unless the file acts and remembers as the agent does in real play."""
        import onnxruntime

        with _unconvertible():
            session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
        act = jax.jit(jax.vmap(self.act))
        memory = np.zeros((_EPISODES, self.actor.memory), np.float32)
        with seeded(0):
            steps = list(transitions(agent, state, env, jax.random.key(0), _EPISODES, True, _STEPS))
        for time, (episodes, rows, _, _) in enumerate(x for x in steps if len(x[0])):
            others = [getattr(rows, name) for name in self.names[3:]]
            given = self._named(
                [self._own(env.spec, rows.obs), memory[episodes], rows.first, *others]
            )
            given = {name: given[name].astype(x.dtype) for name, x in self.inputs.items()}
            with plain(), jax.default_matmul_precision("highest"):
                padded = select(list(given.values()), np.resize(range(len(episodes)), _EPISODES))
                expected = select(jax.device_get(act(*padded)), slice(len(episodes)))
            with _unconvertible():
                memory[episodes], found = expected[-1], session.run(self.outputs, given)
            for name, x, y in zip(self.outputs, found, expected, strict=True):
                if not _agree(x, y):
                    raise BadInput(
                        f"The ONNX model's {name} differs from the agent's at step {time} of a "
                        "real episode, so nothing was written. Export it for JAX instead."
                    )

    def _own(self, spec: Spec, obs: Any) -> Any:
        """The actor's raw observations, from those that the agent saw."""
        obs, rows = raw.raw_observation(spec, obs), 1 + (spec.agents is not None)
        obs = {name: obs[name] for name in self.actor.obs} if isinstance(obs, dict) else obs
        return jax.tree.map(
            lambda space, x: x if x.shape[rows:] == space.shape else raw.newest_frame(space, x),
            self.actor.obs,
            obs,
        )

    def _named(self, trees: list[Any]) -> dict[str, Any]:
        pairs = zip(self.names, trees, strict=True)
        return {key: x for name, tree in pairs for key, x in raw.named(name, tree).items()}


@contextlib.contextmanager
def _unconvertible() -> Iterator[None]:
    """Neither jax2onnx nor onnxruntime has one class for what it cannot handle."""
    try:
        yield
    except Exception as error:
        raise BadInput(
            f"jax2onnx cannot convert this network ({str(error)[:200]}). Export it for JAX, with a "
            "name such as policy.jax."
        ) from error


@contextlib.contextmanager
def _keeping_jax() -> Iterator[None]:
    """Puts JAX's functions back. jax2onnx 0.20 leaves its own `cumsum`, which takes no `axis` by
    position, in place for the rest of the process."""
    before = [(module, dict(vars(module))) for module in (jax, jnp, jax.lax, jax.nn, jax.random)]
    try:
        yield
    finally:
        for module, names in before:
            vars(module).update(names)


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    if found.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    return np.allclose(found, expected, 0, _TOLERANCE * np.abs(expected).max(initial=1))
