"""Combines named agents, each with its own spaces, into one team with an agent axis.

Spaces that are equal for all agents stay as they are. Unequal observations become vectors of
floats, padded with zeros. Unequal actions are padded too: the mask forbids the discrete choices
that an agent does not have, and continuous values that it does not have are dropped. The methods
take NumPy or `jax.numpy` as `xp`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.envs.actions import Actions, flat_mask, flat_space, split
from jaxrl.spaces import Box, Discrete, Space, sizes_of
from jaxrl.types import PyTree


class Roster:
    """The agents of a team. `observations` holds a tree of jaxrl's spaces for each agent."""

    def __init__(
        self, names: Sequence[Any], observations: Sequence[PyTree], actions: Sequence[Actions]
    ) -> None:
        self.names, self.observations, self.actions = tuple(names), observations, actions
        self.pads_obs = len({repr(each) for each in observations}) > 1  # bounds do not matter
        self.pads_actions = len(set(actions)) > 1
        width = max(sum(map(_width, jax.tree.leaves(each))) for each in observations)
        self.obs = Box((width,)) if self.pads_obs else observations[0]
        self.action = _padded_space(actions) if self.pads_actions else actions[0].space
        self.needs_mask = any(each.sizes != sizes_of(self.action) for each in actions)

    @property
    def constants(self) -> dict[str, Any]:
        """The spec constants that an export needs."""
        shared = {} if self.pads_actions else {"actions": self.actions[0]}
        padded = self.pads_obs or self.pads_actions
        return {"agent_names": tuple(map(str, self.names)), "padded": padded, **shared}

    def stack(self, observed: Sequence[PyTree], xp: Any) -> PyTree:
        """Stacks the agents' observations into [A, ...]."""
        if not self.pads_obs:
            return jax.tree.map(lambda *each: xp.stack(each), *observed)
        rows = []
        for spaces, obs in zip(self.observations, observed, strict=True):
            pairs = zip(jax.tree.leaves(spaces), jax.tree.leaves(obs), strict=True)
            row = xp.concatenate([_as_vector(space, x, xp) for space, x in pairs])
            rows.append(xp.pad(row, (0, self.obs.shape[0] - len(row))))
        return xp.stack(rows)

    def masks(self, given: Sequence[Any], xp: Any) -> Any:
        """Stacks the agents' masks into [A, choices]. A mask of None allows every action."""
        widths, rows = sizes_of(self.action), []
        for actions, mask in zip(self.actions, given, strict=True):
            own = xp.ones(sum(actions.sizes), bool) if mask is None else flat_mask(mask, xp)
            parts = xp.split(own, np.cumsum(actions.sizes))[: len(actions.sizes)]
            parts += [xp.ones(1, bool)] * (len(widths) - len(parts))
            padded = [xp.pad(x, (0, n - len(x))) for x, n in zip(parts, widths, strict=True)]
            rows.append(xp.concatenate(padded))
        return xp.stack(rows)

    def decode(self, action: Any, xp: Any) -> dict[Any, Any]:
        """Converts the team's [A, ...] action to a dict of each agent's own action."""
        choices, numbers = split(self.action, action)
        return {
            name: actions.assemble(choices[index], numbers[index], xp)
            for index, (name, actions) in enumerate(zip(self.names, self.actions, strict=True))
        }

    def gather(self, by_name: Mapping[Any, Any], dtype: Any, xp: Any) -> Any:
        """Stacks a number or flag for each agent into [A], with 0 for an agent that is missing."""
        return xp.stack(
            [xp.asarray(by_name.get(name, 0), dtype).reshape(()) for name in self.names]
        )


def _padded_space(actions: Sequence[Actions]) -> Space:
    def columns(rows: list[Any], fill: float) -> np.ndarray:
        width = max(map(len, rows))
        return np.array([[*row, *[fill] * (width - len(row))] for row in rows])

    sizes = columns([each.sizes for each in actions], 1).max(0)
    low = columns([each.bounds[0] for each in actions], np.inf).min(0)
    high = columns([each.bounds[1] for each in actions], -np.inf).max(0)
    scalar = all(isinstance(each.space, Discrete) for each in actions)
    return flat_space(tuple(sizes.tolist()), low, high, scalar)


def _width(space: Space) -> int:
    return math.prod(space.shape) if isinstance(space, Box) else space.choices


def _as_vector(space: Space, x: Any, xp: Any) -> Any:
    x, sizes = xp.ravel(x), sizes_of(space)
    if isinstance(space, Box):
        return x.astype(np.float32) / (255 if space.dtype == np.uint8 else 1)
    values = np.concatenate([np.arange(n) for n in sizes])
    return (x[np.repeat(np.arange(len(sizes)), sizes)] == values).astype(np.float32)
