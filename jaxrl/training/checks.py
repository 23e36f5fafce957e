"""What is refused before anything compiles."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jax.extend.core import jaxprs_in_params

from jaxrl import spaces
from jaxrl.errors import BadInput
from jaxrl.learning.fit import check_divides
from jaxrl.settings import check_settings
from jaxrl.training.loop import advance
from jaxrl.training.rollout import size_in_bytes
from jaxrl.types import Agent, Env, TrainState

_SCALAR_BYTES_PER_ROW = 32
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_kinds(agent: Agent, env: Env) -> None:
    if not isinstance(agent, Agent):
        raise BadInput(f"{agent!r} is not an agent. Make one, as in jaxrl.agents.PPO().")
    if not isinstance(env, Env):
        raise BadInput(f"{env!r} is not a jaxrl environment. Pass it through jaxrl.make_env.")


def check(agent: Agent, env: Env, devices: int = 1) -> None:
    """Raises `BadInput` unless this agent can train on this environment."""
    check_kinds(agent, env)
    check_settings(agent)
    check_settings(env)
    spec = env.spec
    if agent.multi_agent and spec.agents is None:
        raise BadInput("This agent needs a multi-agent environment. For one agent use ppo or a2c.")
    if spec.agents is not None and not agent.multi_agent:
        raise BadInput(f"This environment has {spec.agents} agents, so it needs ic3net.")
    length, count = agent.batch_shape(spec)
    check_divides(count, "environments", devices, "devices")
    if spec.horizon is not None:
        check_divides(length, "steps of rollout_length", spec.horizon + 1, "rows of an episode")
    agent.check(spec, devices)
    row = size_in_bytes(spec.obs) * (spec.agents or 1) + _SCALAR_BYTES_PER_ROW
    check_fits((length + 1) * count * row // devices, agent, env)
    if length * count >= 2**30:
        raise BadInput(
            f"A batch of {length * count} steps is over the limit of 2^30. Make it less."
        )
    if spec.action_mask and isinstance(spec.action, spaces.Box):
        raise BadInput("An action mask needs discrete actions, but these are a Box. Remove it.")


def check_fits(needed: int, agent: Agent, env: Env) -> None:
    """Raises `BadInput` if one device lacks this many bytes."""
    if needed > (available := device_memory()):
        length, count = agent.batch_shape(env.spec)
        raise BadInput(
            f"A batch of {count} environments x {length} steps needs about {needed / 2**30:,.1f} "
            f"GiB of memory, but there are {available / 2**30:.1f}. "
            "Lower num_envs or rollout_length, or use smaller networks."
        )


def device_memory() -> int:
    """The bytes that one device offers; for a CPU, the machine's or its container's."""
    stats = jax.local_devices()[0].memory_stats() or {}
    container = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    machine = psutil.virtual_memory().total
    return stats.get("bytes_limit", machine if container == "max" else min(machine, int(container)))


def footprint(agent: Agent, env: Env, state: TrainState) -> int:
    """Estimates one run's bytes from shapes alone: its state, its window, and every product."""
    traced = advance.trace(agent, env, state, jax.ShapeDtypeStruct((), jnp.float32), None)
    return 2 * size_in_bytes(traced.out_info) + size_in_bytes(list(_products(traced.jaxpr.jaxpr)))


def _products(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield equation.outvars[0].aval
        for inner in jaxprs_in_params(equation.params):
            yield from _products(inner)
