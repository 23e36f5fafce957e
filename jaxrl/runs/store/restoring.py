"""Rebuilds a state from a checkpoint, even if the code has changed since it was written."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.errors import BadInput
from jaxrl.learning.replay import is_replay, resized
from jaxrl.runs.store.names import Path, former_names, layers
from jaxrl.runs.store.schema import (
    ACTING,
    ENVIRONMENTS,
    EXPERIENCE,
    OPTIMIZER,
    PERSISTENT,
    POLICY,
    PROGRESS,
    Parts,
    Piece,
    Roles,
    by_path,
    lay_out,
)
from jaxrl.training.loop import without_lag
from jaxrl.types import CARRY, Counter, TrainState

_ANEW = {
    POLICY: "The environment's {} is initialised again",
    OPTIMIZER: "The optimiser {} starts again",
    EXPERIENCE: "What {} kept of earlier steps, such as a replay buffer, starts again",
    ENVIRONMENTS: "Episodes start again",
}


def from_parts(
    parts: Parts,
    template: TrainState,
    roles: Roles,
    fresh: Callable[[], TrainState],
    warn: Callable[[str], None],
) -> TrainState:
    """Returns the state of all runs, in the structure of one run's `template`.

    The agent's parameters must fit. Anything else that is missing or does not fit is taken from
    `fresh`, and reported to `warn`.
    """
    shapes, counts = by_path(template), parts[PROGRESS]
    layout = lay_out({path: x.shape for path, x in shapes.items()}, roles)
    pieces = [piece for each in layout.values() for piece in each]
    former = _check_policy(pieces, parts[POLICY], warn)
    if EXPERIENCE in parts:
        parts = parts | {
            EXPERIENCE: _with_replays_resized(parts[EXPERIENCE], template, layout, warn)
        }

    if "episode/length" in parts.get(ENVIRONMENTS, {}):
        parts = parts | {ENVIRONMENTS: _with_agent_returns(parts[ENVIRONMENTS], pieces)}

    def stored(piece: Piece) -> Any:
        array = parts.get(piece.part, {}).get(former.get(piece.name, piece.name) + piece.slot)
        return array if array is not None and array.shape[1:] == piece.shape else None

    lost = {(piece.part, piece.unit): piece for piece in pieces if stored(piece) is None}
    for (part, unit), piece in lost.items():
        if unit == ACTING:  # the latest parameters can collect that one rollout instead
            continue
        cause = f"has no {piece.name}{piece.slot} of shape {piece.shape}"
        warn(f"{_ANEW[part].format(unit)}: the checkpoint {cause if part in parts else 'lost it'}.")
    for part in {OPTIMIZER, EXPERIENCE} - {part for part, _ in lost}:
        used = {former.get(p.name, p.name) + p.slot for p in pieces if p.part == part}
        if unused := sorted(parts.get(part, {}).keys() - used):
            warn(f"The agent has no place for the checkpoint's {unused[0]}, in {part}.npz.")
    anew, runs = by_path(fresh()) if lost else {}, len(counts["updates"])

    def leaf(path: tuple[str, ...], wanted: Any) -> np.ndarray:
        if path not in layout:  # it is empty, or one of the counts
            return np.zeros((runs, *wanted.shape), wanted.dtype)
        if (layout[path][0].part, layout[path][0].unit) in lost:
            return anew[path]
        shares = [stored(piece).reshape(runs, -1) for piece in layout[path]]
        joined = np.concatenate(shares, axis=1) if len(shares) > 1 else shares[0]
        return joined.reshape(runs, *wanted.shape).astype(wanted.dtype, copy=False)

    leaves = [leaf(path, wanted) for path, wanted in shapes.items()]
    state = jax.tree.unflatten(jax.tree.structure(template), leaves)
    high, low = (x.astype(np.int32) for x in np.divmod(counts["env_steps"], CARRY))
    place: Any = counts["key"], counts["updates"], Counter(high, low)  # type: ignore[arg-type]
    state = TrainState(state.agent, state.actors, *place, state.acting)  # type: ignore[call-arg]
    return without_lag(state) if (EXPERIENCE, ACTING) in lost else state


def _with_replays_resized(
    arrays: Mapping[str, np.ndarray],
    template: TrainState,
    layout: Mapping[Path, list[Piece]],
    warn: Callable[[str], None],
) -> dict[str, np.ndarray]:
    """Returns the stored experience, with each replay buffer resized to the template's capacity."""
    arrays = dict(arrays)
    for root, replay in by_path(template, is_replay).items():
        paths = [root + path for path in by_path(replay)] if is_replay(replay) else []
        names = [layout[path][0].name for path in paths if path in layout]
        if not names or len(names) < len(paths) or not arrays.keys() >= set(names):
            continue
        stored = jax.tree.unflatten(jax.tree.structure(replay), [arrays[name] for name in names])
        envs, capacity = stored.steps.last.shape[1:]
        if envs == len(replay.head) and capacity != replay.capacity:
            stored, is_whole = resized(stored, replay.capacity)
            arrays |= dict(zip(names, jax.tree.leaves(stored), strict=True))
            if not is_whole:
                warn("The replay buffer is smaller now, and keeps only its newest time steps.")
    return arrays


def _with_agent_returns(
    arrays: dict[str, np.ndarray], pieces: list[Piece]
) -> dict[str, np.ndarray]:
    """Adds each agent's return, which format 2 lacked. It is NaN for episodes in progress."""
    unknown = np.where(arrays["episode/length"] > 0, np.nan, 0)
    return {
        piece.name: np.zeros((len(unknown), *piece.shape)) if "stats" in piece.name else unknown
        for piece in pieces
        if piece.name.startswith(("episode/agent_", "timestep/stats/agent_rewards"))
    } | arrays


def _check_policy(
    pieces: list[Piece], arrays: Mapping[str, np.ndarray], warn: Callable[[str], None]
) -> dict[str, str]:
    """Raises `BadInput` unless all of the agent's arrays are stored. Returns their former names."""
    wanted = {p.name: p.shape for p in pieces if p.part == POLICY and is_agents(p.name)}
    stored = {name: x.shape[1:] for name, x in arrays.items() if is_agents(name)}
    former = former_names(wanted, stored)
    for name, shape in wanted.items():
        if (found := stored.get(former.get(name, name))) != shape:
            has = "lacks it" if found is None else f"has {found}"
            raise BadInput(
                f"The settings need {name} with shape {shape}, but the checkpoint {has}. Use the "
                "config.toml, the code and the environment that it was trained with, or take what "
                "fits into a new run with --init-from."
            )
    if former:
        pairs = dict.fromkeys(
            " from ".join(x.rpartition("/")[0] for x in p) for p in former.items()
        )
        warn(f"Layers have been renamed. By their shapes, taking {'; '.join(pairs)}.")
    used = {former.get(name, name) for name in wanted}
    if unused := layers({name: shape for name, shape in stored.items() if name not in used}):
        warn(f"The agent has no place for the checkpoint's arrays in {', '.join(unused)}.")
    return former


def is_agents(name: str) -> bool:
    """Returns whether an array of the policy belongs to the agent or its wrappers."""
    return not name.startswith(f"{PERSISTENT}/")
