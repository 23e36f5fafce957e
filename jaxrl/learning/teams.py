"""Lets a single-agent algorithm train a team, with parameters that all members share.

Each member is treated as a separate environment, and sees its index as well as its own observation.
Its episode ends when it leaves the game. A new one starts when it comes back, or when the label
"completed" says that another member has taken its slot.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.types import PyTree, Spec, TimeStep, Trajectory

INDEX, GLOBAL = "agent index", "global state"  # the entries that a member's observation gains
Act = Callable[[PyTree, TimeStep, PyTree], tuple[Array, PyTree, PyTree]]


class Memory(NamedTuple):
    own: PyTree  # [A]
    absent: Array  # [A]; whether each member was absent at the previous time step


class TeamView:
    """Presents a team's environment as one single-agent environment for each member.

    With `central`, a member's observation also holds the global state, or all members' observations
    if the environment has no global state.
    """

    def __init__(self, team: Spec, central: bool) -> None:
        assert team.agents is not None
        self.team, self.size, self.central = team, team.agents, central
        obs = self._entries(
            team.obs, spaces.Discrete(self.size), team.state or (team.obs,) * self.size
        )
        # The environment as a single member sees it.
        self.spec = dataclasses.replace(team, obs=obs, agents=None, horizon=None, state=None)

    def memory(self, one: PyTree) -> Memory:
        own = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.size, *x.shape)), one)
        return Memory(own, jnp.zeros(self.size, bool))

    def noise(self, one: Callable[[Array], PyTree], key: Array) -> PyTree:
        return jax.vmap(one)(jax.random.split(key, self.size))

    def act(self, one: Act, memory: Memory, timestep: TimeStep, noise: PyTree) -> Any:
        action, own, extras = jax.vmap(one)(memory.own, self.rows(timestep, memory.absent), noise)
        return action, Memory(own, self._absent(timestep)), extras

    def window(self, trajectory: Trajectory) -> Trajectory:
        """Folds the agent axis of a rollout into its environments: [T, B, A] -> [T, B * A]."""
        start, end = trajectory.start_memory, trajectory.end_memory
        absent = jnp.concatenate([start.absent[None], self._absent(trajectory.before)])
        steps = jax.vmap(jax.vmap(self.rows))(trajectory.steps, absent)
        ends = jax.tree.map(
            functools.partial(jnp.repeat, repeats=self.size, axis=1),
            (trajectory.ended, trajectory.episodes),
        )
        rows = _folded((steps, trajectory.action, trajectory.extras), 1)
        window = Trajectory(*rows, *_folded((start.own, end.own), 0), *ends)
        return window.replace(acting_log_probs=_folded(trajectory.acting_log_probs, 1))

    def _absent(self, step: TimeStep) -> Array:
        if step.alive is None or self.team.constants.get("dead_share_rewards"):
            return jnp.zeros_like(step.terminated)
        return ~step.alive

    def rows(self, step: TimeStep, was_absent: Array) -> TimeStep:
        """Splits one time step of the team into [A] single-agent time steps."""
        if self.team.state is None:
            each = (jax.tree.map(lambda x, i=i: x[i], step.obs) for i in range(self.size))
            shared: PyTree = tuple(each)
        else:  # an exported policy has no global state, which only the critic reads
            shared = step.labels.get("state", spaces.zeros(self.team.state))
        shared = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.size, *x.shape)), shared)
        completed = step.labels.get("completed", False)
        return TimeStep(
            obs=self._entries(step.obs, jnp.arange(self.size, dtype=jnp.int32), shared),
            first=step.first | was_absent | completed,
            last=step.last | step.terminated | self._absent(step),
            reward=step.reward,
            terminated=step.terminated | completed,
            action_mask=step.action_mask,
        )

    def _entries(self, own: PyTree, index: Any, shared: PyTree) -> dict[str, PyTree]:
        entries = (own if isinstance(own, dict) else {"obs": own}) | {INDEX: index}
        return entries | {GLOBAL: shared} if self.central else entries


def _folded(tree: PyTree, axis: int) -> Any:
    return jax.tree.map(lambda x: jax.lax.collapse(x, axis, axis + 2), tree)
