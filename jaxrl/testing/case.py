"""Runs a few updates of one agent on one environment, in several ways that must agree."""

import dataclasses
import functools
import typing
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jaxrl.envs import make_env
from jaxrl.errors import BadInput
from jaxrl.settings import check_settings, settings_of
from jaxrl.training import iterate
from jaxrl.training.checks import check
from jaxrl.training.loop import advance
from jaxrl.training.trainer import initial_state
from jaxrl.tuning import plain
from jaxrl.types import Agent, Env, Metrics, PyTree, TrainState, Trajectory

UPDATES = 3
_AXIS = "devices"
_SHORT_TASKS: dict[str, dict[str, Any]] = {
    "CartPole-v1": {"max_steps_in_episode": 7, "theta_threshold_radians": 0.07},
    "Pendulum-v1": {"max_steps_in_episode": 4},
    "PredatorPrey-easy": {"max_steps": 4},
}


class Update(NamedTuple):
    before: TrainState
    window: Trajectory
    metrics: Metrics
    after: TrainState


class Case:
    """An agent and an environment to test. The reference is a single run with no optimisations."""

    def __init__(self, agent: Agent, env: Env | None) -> None:
        if not isinstance(agent, Agent):
            raise BadInput(f"agent is {agent!r}. Set it in your subclass, as in agent = MyAgent().")
        self.env = _short_task(agent) if env is None else env
        check(agent, self.env)
        if self.env.on_host:
            raise BadInput("The contract needs a JAX environment. Give one, or leave env unset.")
        self.agent = _comparable(agent)

    @functools.cached_property
    def updates(self) -> list[Update]:
        return self.alone(self.agent)

    def alone(
        self, agent: Agent, seed: int = 0, state: TrainState | None = None, env: Env | None = None
    ) -> list[Update]:
        """Returns the updates of a single run, from `state` or else from the start.

        Changing a float setting or the seed needs no new compilation.
        """
        agent, env, updates = as_arrays(agent), env or self.env, []
        with plain():
            if state is None:
                state = _on_host(initial_state(agent, env, jax.random.key(seed)))
            for index in range(int(state.updates), UPDATES):
                progress = np.float32(index / UPDATES)
                after, metrics, window = advance(agent, env, state, progress, None)
                updates.append(Update(state, window, metrics, _on_host(after)))
                state = updates[-1].after
        return updates

    def vmapped(self, agents: list[Agent], seeds: list[int]) -> list[TrainState]:
        """Returns the final states of several runs that train in one vmapped program."""

        def run(agent: Agent, seed: Array) -> TrainState:
            return self._scan(agent, initial_state(agent, self.env, jax.random.key(seed)), None)

        stacked = jax.tree.map(lambda *x: np.stack(x), *map(as_arrays, agents))
        return _unstacked(jax.jit(jax.vmap(run))(stacked, np.array(seeds)), len(seeds))

    def sharded(self, devices: int) -> list[TrainState]:
        """Returns one final state for each device, after training under `shard_map`.

        Each state holds all the environments, and that device's own copy of the parameters.
        """
        check(self.agent, self.env, devices)
        split, whole = PartitionSpec(_AXIS), PartitionSpec()

        def on_device(per_env: PyTree, common: TrainState) -> PyTree:
            per_env, common = _parts(self._scan(self.agent, _joined(per_env, common), _AXIS))
            return per_env, jax.tree.map(lambda x: x[None], common)

        mesh = Mesh(jax.local_devices()[:devices], (_AXIS,))
        run = jax.shard_map(
            on_device, mesh=mesh, in_specs=(split, whole), out_specs=split, check_vma=False
        )
        per_env, common = jax.device_get(jax.jit(run)(*_parts(self.updates[0].before)))
        return [_joined(per_env, replica) for replica in _unstacked(common, devices)]

    def _scan(self, agent: Agent, state: TrainState, axis_name: str | None) -> TrainState:
        def update(state: TrainState, index: Array) -> tuple[TrainState, None]:
            return iterate(as_arrays(agent), self.env, state, index / UPDATES, axis_name)[0], None

        return jax.lax.scan(update, state, jnp.arange(UPDATES))[0]


def as_arrays(agent: Agent) -> Agent:
    """Converts the float settings to one type, so that programs can share their traces."""
    return jax.tree.map(lambda x: x if isinstance(x, Array) else np.float32(x), agent)


def is_equal(a: PyTree, b: PyTree) -> bool:
    return all(map(np.array_equal, jax.tree.leaves(a), jax.tree.leaves(b)))


def is_refused(agent: Agent, env: Env) -> bool:
    try:
        check(agent, env)
    except BadInput:
        return True
    return False


def _short_task(agent: Agent) -> Env:
    for name, options in _SHORT_TASKS.items():
        if not is_refused(agent, env := make_env(name, **options)):
            return env
    check_settings(agent)
    raise BadInput(
        f"The agent refuses each of {', '.join(_SHORT_TASKS)}. Set env in your subclass."
    )


def _comparable(agent: Agent) -> Agent:
    """Returns the agent with SGD and a single minibatch, so that runs can be compared.

    Unlike Adam, SGD reveals a wrongly scaled gradient. Several minibatches would differ between
    runs, since each device shuffles its own samples.
    """
    settings = settings_of(type(agent))
    changes: dict[str, Any] = {
        name: _comparable(inner) for name, inner in vars(agent).items() if isinstance(inner, Agent)
    }
    if "optimizer" in settings and "sgd" in typing.get_args(settings["optimizer"].kind):
        changes["optimizer"] = "sgd"
    if "minibatches" in settings:
        changes["minibatches"] = 1
    return dataclasses.replace(agent, **changes)  # type: ignore[type-var]


def _on_host(state: TrainState) -> TrainState:
    for path, x in jax.tree.leaves_with_path(state):
        assert not jnp.issubdtype(x.dtype, jax.dtypes.prng_key), (
            f"state{jax.tree_util.keystr(path)} is a typed key, which a run cannot save. "
            "Keep its jax.random.key_data."
        )
    return jax.device_get(state)


def _unstacked(tree: PyTree, count: int) -> list[PyTree]:
    leaves, structure = jax.tree.flatten(jax.device_get(tree))
    return [jax.tree.unflatten(structure, [x[index] for x in leaves]) for index in range(count)]


def _parts(state: TrainState) -> tuple[PyTree, TrainState]:
    """Splits a state into the parts that have an environment axis, and the rest."""
    common = state.replace(actors=None, agent=state.agent.replace(per_env=None))
    return (state.actors, state.agent.per_env), common


def _joined(per_env: PyTree, common: TrainState) -> TrainState:
    return common.replace(actors=per_env[0], agent=common.agent.replace(per_env=per_env[1]))
