"""A dataset of demonstrations, read from NumPy arrays and checked against a task."""

import functools
import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl import spaces
from jaxrl.errors import BadInput
from jaxrl.learning import raw
from jaxrl.networks.towers import without
from jaxrl.types import PyTree, Spec

MAX_BYTES = 2**30  # it becomes a constant of the compiled program
_READ = ("obs", "action", "first")  # how the names of the arrays that are read begin


class Rows(NamedTuple):
    """[N] steps, as an agent has them."""

    obs: PyTree  # without privileged entries
    action: np.ndarray  # float32
    action_mask: np.ndarray | None
    first: np.ndarray | None


class Dataset:
    """The arrays of a .npz file, or of a dict like that from `Policy.rollout`.

    It compares by identity, so that an agent can hold it as a static field.
    """

    def __init__(self, source: Any) -> None:
        self.source = source if isinstance(source, Mapping) else os.fspath(source)
        self.name = "the dataset" if isinstance(source, Mapping) else self.source
        self.rows = functools.cache(self._rows)

    def _rows(self, spec: Spec, hidden: tuple[str, ...]) -> Rows:
        """Raises `BadInput` for the first row that does not suit the task."""
        try:
            return _checked(self._arrays(), spec, hidden)
        except BadInput as error:
            raise BadInput(f"Cannot learn from {self.name}. {error}") from None

    def _arrays(self) -> dict[str, Any]:
        if isinstance(self.source, Mapping):
            return _flattened(self.source)
        try:
            with open(os.path.expanduser(self.source), "rb") as file:
                members = zipfile.ZipFile(file).infolist()
                _check_size(sum(x.file_size for x in members if x.filename.startswith(_READ)))
                file.seek(0)
                archive = np.load(file)
                return {name: archive[name] for name in archive if name.startswith(_READ)}
        except OSError as error:
            raise BadInput(f"{error.strerror or error}. Give the path of a .npz file.") from None
        except BadInput:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            raise BadInput(
                f"It is not an archive of numeric arrays ({error}). Save it with "
                "numpy.savez(path, obs=..., action=...), with rows of equal shape."
            ) from None


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise BadInput(f"Its {size / 2**30:.1f} GiB are over the limit of 1 GiB. Use fewer rows.")


def _flattened(table: Any, prefix: str = "") -> dict[str, Any]:
    """By the names in a file. A list stays whole, since it holds rows."""
    found: dict[str, Any] = {}
    for key, x in table.items() if isinstance(table, Mapping) else enumerate(table):
        name = f"{prefix}{key}"
        found |= _flattened(x, f"{name}.") if isinstance(x, Mapping | tuple) else {name: x}
    return found


def _checked(given: dict[str, Any], spec: Spec, hidden: tuple[str, ...]) -> Rows:
    seen, shapes = without(spec.obs, hidden), raw.raw_action_shapes(spec)
    starts = raw.named("obs", without(raw.starts(spec), hidden))
    wanted, sizes = raw.named("obs", seen), spaces.sizes_of(spec.action)
    wanted |= {name: spaces.Box(x.shape) for name, x in raw.named("action", shapes).items()}
    if lacking := [name for name in wanted if name not in given]:
        raise BadInput(f"It has no array {lacking[0]}. This task needs {', '.join(wanted)}.")
    if spec.action_mask and "action_mask" in given:
        wanted["action_mask"] = spaces.Box((sum(sizes),), bool)
    if "first" in given:
        wanted["first"] = spaces.Box((), bool)

    arrays = {name: np.atleast_1d(raw.arranged(None, given[name], name)) for name in wanted}
    _check_size(sum(x.nbytes for x in arrays.values()))
    shortest, longest = (pick(arrays, key=lambda name: len(arrays[name])) for pick in (min, max))
    if (count := len(arrays[shortest])) < len(arrays[longest]):
        raise BadInput(f"Row {count} has {longest}, but no {shortest}. Make them equally long.")
    if not count:
        raise BadInput("It has no rows.")
    for name, space in wanted.items():
        arrays[name] = raw.checked_rows(space, arrays[name], name, starts.get(name, 0))

    obs = [arrays[name] - at if np.any(at) else arrays[name] for name, at in starts.items()]
    action = raw.agent_action(spec, [arrays[name] for name in raw.named("action", shapes)], np)
    raw.check_rows(np.isfinite(action), f"action is outside of {spec.action}")
    mask = arrays.get("action_mask")
    if mask is not None:
        places = action.reshape(count, -1)[:, : len(sizes)].astype(int) + np.cumsum(
            (0, *sizes[:-1])
        )
        raw.check_rows(np.take_along_axis(mask, places, 1), "action is one that its mask forbids")
    elif spec.action_mask:
        mask = np.ones((count, sum(sizes)), bool)
    obs = jax.tree.unflatten(jax.tree.structure(seen), obs)
    return Rows(obs, action, mask, arrays.get("first"))
