"""Decides which part of a checkpoint holds each array of a state, and under which name."""

import collections
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.agents import WRAPPERS
from jaxrl.learning.fit import Model
from jaxrl.learning.wrapper import AgentWrapper
from jaxrl.runs.store.names import Path, Shape, mirrored, state_names, weight_names
from jaxrl.types import Agent, Counter, Persistent, PyTree, TrainState

# A checkpoint is unusable without the first two parts. Training can recreate the others.
PROGRESS, POLICY = ESSENTIAL = "progress", "policy"
OPTIMIZER, EXPERIENCE, ENVIRONMENTS = "optimizer", "experience", "environments"
PARTS = (*ESSENTIAL, OPTIMIZER, EXPERIENCE, ENVIRONMENTS)
PERSISTENT = "persistent"  # the prefix, in the policy part, of what an environment has learned
ACTING = "acting"  # the parameters from one update earlier

Parts = dict[str, dict[str, np.ndarray]]  # arrays by part and name; each is [runs, ...]


class Piece(NamedTuple):
    """One stored array. An array in memory is one piece, or several joined in a vector."""

    part: str
    name: str
    shape: Shape
    unit: str  # pieces that are restored together or not at all
    slot: str = ""  # what an optimiser keeps for `name`, such as ":adam.mu"


class Roles(NamedTuple):
    """What the arrays of a state are for, where their paths do not show it."""

    wrappers: list[str]  # the outermost first
    optimizers: list[Path]
    persistent: list[Path]

    @staticmethod
    def of(agent: Agent, state: TrainState) -> "Roles":
        wrappers = []
        while isinstance(agent, AgentWrapper):
            ours = [name for name, cls in WRAPPERS.items() if isinstance(agent, cls)]
            wrappers.append(ours[0] if ours else type(agent).__name__)
            agent = agent.agent
        numbered = [name + "+" * wrappers[n + 1 :].count(name) for n, name in enumerate(wrappers)]
        nodes = by_path(state, lambda x: isinstance(x, Model | Persistent) or _is_optimizer(x))
        optimizers = [
            (*path, "optimizer_state") if isinstance(node, Model) else path
            for path, node in nodes.items()
            if path[:2] == ("agent", "shared") and (isinstance(node, Model) or _is_optimizer(node))
        ]
        persistent = [path for path, node in nodes.items() if isinstance(node, Persistent)]
        return Roles(numbered, optimizers, persistent)


def by_path(tree: PyTree, is_leaf: Any = None) -> dict[Path, Any]:
    """Returns the leaves in order, by path. A dot in a key splits the key, as in format 1."""
    return {
        tuple(jax.tree_util.keystr(path, simple=True, separator=".").split(".")): leaf
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)
    }


def lay_out(shapes: Mapping[Path, Shape], roles: Roles) -> dict[Path, list[Piece]]:
    """Returns the stored pieces of each agent and actor array, given its shape in one run."""
    layout: dict[Path, list[Piece]] = {}
    policy: dict[Path, Path] = {}
    optimizers = collections.defaultdict(list)
    for path, shape in shapes.items():
        if not math.prod(shape):
            continue
        if root := _root(path, roles.persistent):
            policy[path] = PERSISTENT, str(roles.persistent.index(root)), *path[len(root) + 1 :]
        elif path[0] == "actors":
            # These names only show whether the episodes still suit the environment.
            layout[path] = [Piece(ENVIRONMENTS, "/".join(path[1:]), shape, ENVIRONMENTS)]
        elif path[0] == ACTING:
            layout[path] = [Piece(EXPERIENCE, "/".join(path), shape, ACTING)]
        elif path[:2] == ("agent", "per_env"):
            owned = _owned(path, roles)
            layout[path] = [Piece(EXPERIENCE, "/".join(owned), shape, owned[0])]
        elif root := _root(path, roles.optimizers):
            optimizers[root].append(path)
        elif path[0] == "agent":
            policy[path] = _owned(path, roles)
    by_owner = weight_names({owned: shapes[path] for path, owned in policy.items()})
    names = {path: by_owner[owned] for path, owned in policy.items()}
    layout |= {path: [Piece(POLICY, name, shapes[path], name)] for path, name in names.items()}
    for root, paths in optimizers.items():
        owner = _owned(root[:-1] if root[-1] == "optimizer_state" else root, roles)
        layout |= _optimizer_pieces(root, paths, "/".join(owner), shapes, names)
    return layout


def to_parts(arrays: Mapping[Path, np.ndarray], roles: Roles) -> Parts:
    """Sorts a state's arrays, each of shape [runs, ...], into parts under their stored names."""
    parts: Parts = {part: {} for part in PARTS}
    for path, pieces in lay_out({p: x.shape[1:] for p, x in arrays.items()}, roles).items():
        array = arrays[path]
        ends = np.cumsum([math.prod(piece.shape) for piece in pieces])
        shares = np.split(array, ends[:-1], axis=1) if len(pieces) > 1 else [array]
        for piece, share in zip(pieces, shares, strict=True):
            parts[piece.part][piece.name + piece.slot] = share.reshape(len(array), *piece.shape)
    counters = map(Counter, arrays["env_steps", "high"], arrays["env_steps", "low"])
    steps = np.array([int(counter) for counter in counters], np.int64)
    parts[PROGRESS] = {"key": arrays["key",], "updates": arrays["updates",], "env_steps": steps}
    return parts


def _optimizer_pieces(
    root: Path,
    paths: list[Path],
    owner: str,
    shapes: Mapping[Path, Shape],
    names: Mapping[Path, str],
) -> dict[Path, list[Piece]]:
    """Names each optimiser moment after its parameter, whether it is held in a tree or a vector."""
    depth = len(root)
    beside: dict[Path, dict[Path, Shape]] = collections.defaultdict(dict)
    for path in sorted(names, key=lambda path: path[depth - 1 : depth] != ("params",)):
        if path[: depth - 1] == root[:-1]:
            beside[path[:depth]][path[depth:]] = shapes[path]
    found = {}
    for path in paths:
        found[path] = path[depth:], {owner: shapes[path]}
        for tree, weights in beside.items():
            if match := mirrored(path[depth:], shapes[path], weights):
                found[path] = match[0], {names[tree + w]: each for w, each in match[1].items()}
                break
    states = state_names(slot for slot, _ in found.values())
    layout = {}
    for path, (slot, shares) in found.items():
        state, field = states[slot[:-1]], "".join(slot[-1:])
        layout[path] = [
            Piece(OPTIMIZER, name, shape, f"{owner}:{state}", f":{state}.{field}")
            for name, shape in shares.items()
        ]
    return layout


def _owned(path: Path, roles: Roles) -> Path:
    """Rewrites a path in the agent's state to start at its owner, a wrapper or "agent"."""
    rest = path[2:]
    for wrapper in roles.wrappers:
        if rest[:1] == ("own",):
            return wrapper, *rest[1:]
        if rest[:1] != ("inner",):
            return wrapper, *rest
        rest = rest[1:]
    return "agent", *rest


def _root(path: Path, roots: list[Path]) -> Path | None:
    return next((root for root in roots if path[: len(root)] == root), None)


def _is_optimizer(node: Any) -> bool:
    if type(node) is tuple:  # a chain
        return bool(node) and all(map(_is_optimizer, node))
    return type(node).__module__.partition(".")[0] == "optax"
