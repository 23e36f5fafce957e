"""Checks that reject unsuitable agents, environments and sizes before training is compiled."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from jaxrl import spaces
from jaxrl.errors import BadInput, check_divides
from jaxrl.learning.fit import weights_of
from jaxrl.learning.replay import replays_in
from jaxrl.settings import check_settings
from jaxrl.training.abstract import abstract_env
from jaxrl.training.loop import advance, collect
from jaxrl.training.rollout import padded_to
from jaxrl.tuning.memory import device_memory, program_bytes, size_in_bytes
from jaxrl.types import CARRY, PRIVILEGED, Agent, Env, TrainState

_SCALAR_BYTES_PER_ROW = 32
_COPIES = 16  # a generous count of the copies of each layer's inputs and outputs, per sample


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
    if spec.agents is not None and not agent.plays_teams:
        raise BadInput(f"This environment has {spec.agents} agents, so it needs ic3net or ppo.")
    if (hidden := spec.constants.get(PRIVILEGED)) and not hasattr(agent, "privileged"):
        raise BadInput(
            f"The entry {hidden[0]} is for a critic alone, but this agent would act on it. Use "
            "ppo or sac, or give the environment the option actor_sees_privileged=true."
        )
    length, count = agent.batch_shape(spec)
    check_divides(count, "environments", devices, "devices")
    if (horizon := padded_to(agent, spec)) is not None:
        check_divides(length, "steps of rollout_length", horizon + 1, "time steps of an episode")
    if length * count * (spec.agents or 1) == 1 and getattr(agent, "standardize_advantages", False):
        raise BadInput(
            "A batch of one step has a standardised advantage of 0, so the policy would never "
            "change. Raise num_envs or rollout_length, or turn standardize_advantages off."
        )
    if isinstance(spec.action, spaces.MultiDiscrete) and len(spec.action.shape) > 1:
        raise BadInput(f"The actions have shape {spec.action.shape}. Make them a vector.")
    agent.check(spec, devices)
    row = size_in_bytes(spec.obs) * (spec.agents or 1) + _SCALAR_BYTES_PER_ROW
    check_fits((length + 1) * count * row // devices, agent, env)
    if length * count >= CARRY:
        raise BadInput(
            f"A batch of {length * count} steps is over the limit of 2^30. Make it smaller."
        )
    if spec.action_mask and isinstance(spec.action, spaces.Box):
        raise BadInput("An action mask needs discrete actions, but these are a Box. Remove it.")


@functools.partial(jax.jit, static_argnums=3)
def check_no_schedule(agent: Agent, env: Env, state: TrainState, axis_name: str | None) -> None:
    """Raises `BadInput` if an update depends on `progress`. Tracing this once is enough."""
    key, one = jax.random.key(0), abstract_env(env)
    window = collect(agent, env, state, 0.0)[1]

    def play(progress: Array) -> Any:
        return one.step(one.reset(key, progress)[0], window.action[0, 0], key, progress)

    def learn(progress: Array) -> Any:
        return agent.learn(state.agent, window, key, progress, axis_name)[0]

    for user, function in (("agent", learn), ("environment", play)):
        if _depends_on_argument(function):
            raise BadInput(
                f"The {user} follows a schedule, which would never advance. Give iterate the "
                "run's total as steps=N, or its progress from 0 to 1."
            )


def _depends_on_argument(function: Callable[[Array], Any]) -> bool:
    jaxpr = jax.make_jaxpr(function)(jnp.float32(0)).jaxpr
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][-1]


def check_fits(needed: int, agent: Agent, env: Env, state: TrainState | None = None) -> None:
    """Raises `BadInput` if one device has fewer than `needed` bytes of memory.

    If `state` is given, the message can name the replay buffer as the cause.
    """
    if needed <= (available := device_memory()):
        return
    length, count = agent.batch_shape(env.spec)
    cause = f"A batch of {count} environments x {length} steps"
    fix = "Lower num_envs or rollout_length, or use smaller networks."
    if state is not None and (replay := size_in_bytes(replays_in(state))) > needed / 5:
        cause, fix = f"Training with a replay of {replay / 2**30:,.1f} GiB", "Lower replay_size."
    raise BadInput(
        f"{cause} needs about {needed / 2**30:,.1f} GiB of memory, but there are "
        f"{available / 2**30:.1f}. {fix}"
    )


def footprint(agent: Agent, env: Env, state: TrainState, runs: int = 1, memories: int = 1) -> int:
    """Returns the bytes that one run needs.

    Raises `BadInput` if the run does not fit when it is spread over `memories` separate device
    memories. A generous estimate from the shapes is used if `runs` such runs fit with room to
    spare. Otherwise the update is compiled, and the compiler's figure is used. `env` must come from
    `abstract_env`.
    """
    margin = size_in_bytes(replays_in(state)) // 2  # the peak is up to 2.5 x the replay buffer
    check_fits((2 * size_in_bytes(state) + margin) // memories, agent, env, state)
    spec = env.spec
    rows = math.prod(agent.batch_shape(spec)) * (spec.agents or 1)
    widths = sum(x.shape[-1] for x in weights_of(state.agent.shared) if x.shape)
    inputs = sum(math.prod(space.shape) for space in jax.tree.leaves(spec.obs))
    needed = 3 * size_in_bytes(state) + rows * (inputs + widths) * _COPIES * 4
    if 2 * runs * needed > device_memory() * memories:
        shapes = jax.eval_shape(lambda *x: x, agent, env, state)
        update = jax.jit(lambda *x: advance(*x, jnp.float32(0), None)[:2])
        needed = program_bytes(update.lower(*shapes).compile()) + margin
        check_fits(needed // memories, agent, env, state)
    return needed
