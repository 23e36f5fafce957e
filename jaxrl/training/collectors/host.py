"""The collector for host environments, which run outside JAX, as Gymnasium and envpool do.

The copies of such an environment form a pool, which is already batched and resets itself. A pool
cannot be traced, vmapped, saved or rolled back, and a program is compiled for one particular pool.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl.training import rollout
from jaxrl.training.rollout import Play
from jaxrl.tuning import scans
from jaxrl.types import (
    Actors,
    Agent,
    AgentState,
    Env,
    PyTree,
    Trajectory,
)


class HostCollector:
    """Collects rollouts by calling the pool from within the compiled update."""

    def __init__(self, env: Env) -> None:
        self.env = env
        self.actors: Actors | None = None  # set by `start`, and cleared by `close`

    def start(self, agent: Agent, key: Array, processes: int = 1) -> Actors:
        """Opens this process's share of the environments, unless they are open already."""
        if self.actors is None:
            count = agent.batch_shape(self.env.spec)[1] // processes
            indices = jax.process_index() % processes * count + jnp.arange(count)
            self.actors = rollout.start(agent, self.env, self.reset, key, indices)
        return self.actors

    def collect(
        self,
        agent: Agent,
        state: AgentState,
        actors: Actors,
        key: Array,
        progress: ArrayLike,
        device: ArrayLike = 0,
    ) -> tuple[Actors, Trajectory]:
        length, count = agent.batch_shape(self.env.spec)[0], len(actors.timestep.last)
        draws = rollout.draws(agent, self.env, key, device * count + jnp.arange(count), length)

        def step(carry: tuple[Play, PyTree], draw: dict[str, Any]) -> tuple[Any, Any]:
            play, memory = carry
            action, memory, extras = rollout.act(agent, state, memory, play[1], draw["act"], False)
            stepped = self.step(play, action, draw["step"], progress)
            return (stepped, memory), (play[1], action, extras)

        start = (actors.env_state, actors.timestep), actors.memory
        end, rows = scans.rollout(step, start, draws, length, count, heavy=True)
        return rollout.window(actors, *end, *rows)

    def reset(self, keys: Array, progress: ArrayLike) -> Play:
        return self.env.reset(keys, progress)

    def step(self, play: Play, actions: Array, keys: Array, progress: ArrayLike) -> Play:
        return self.env.step(play[0], actions, keys, progress)

    def close(self) -> None:
        """Closes the pool. No program that was compiled for it may run afterwards."""
        actors, self.actors = self.actors, None
        for state in pool_states(actors):
            state.close()


def pool_states(tree: PyTree) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: hasattr(node, "pool"))
    return [node for node in nodes if hasattr(node, "pool")]
