"""One wave's checkpoints: named arrays, written by orbax, and a JSON record."""

import json
import logging
import shutil
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.errors import BadInput
from jaxrl.runs.folder import write_whole
from jaxrl.tuning.weights import split_like
from jaxrl.types import PyTree

KEPT = 2  # the newest, and one to fall back on


class Saved(NamedTuple):
    """What a checkpoint holds."""

    arrays: dict[str, np.ndarray]
    record: dict[str, Any]

    def tree(self, prefix: str, template: PyTree, runs: int) -> PyTree:
        """The arrays under `prefix`, in the structure of one run's `template`."""

        def lookup(name: str, wanted: Any) -> np.ndarray:
            shape = (runs, *wanted.shape)
            if 0 in shape:
                return np.zeros(shape, wanted.dtype)
            if (found := arrays.get(name)) is None or found.shape != shape:
                has = "lacks it" if found is None else f"has {found.shape}"
                raise BadInput(
                    f"The settings need {name} with shape {shape}, but the checkpoint {has}. "
                    "Use the config.toml and the environment that it was trained with."
                )
            return found

        shapes = named_arrays({prefix: template})
        arrays = _with_moments_split(self.arrays, shapes, runs)
        leaves = [lookup(name, x) for name, x in shapes.items()]
        return jax.tree.unflatten(jax.tree.structure(template), leaves)


def _with_moments_split(
    arrays: dict[str, np.ndarray], shapes: dict[str, Any], runs: int
) -> dict[str, np.ndarray]:
    """jaxrl 0.1 stored the moments of every optimiser as flat vectors, a user's own too.

    Each is cut into the tree that it stood for. An optimiser that keeps something else for a tree
    than for a vector, as Muon does, starts again from zeros.
    """
    missing = {name: x for name, x in shapes.items() if name not in arrays}
    split: dict[str, np.ndarray] = {}
    restarted = set()
    for name, vector in arrays.items():
        parts = {part: x for part, x in missing.items() if part.startswith(f"{name}.")}
        if ".optimizer_state." not in name:
            continue
        if name in shapes and vector.shape == (runs, shapes[name].size):
            split[name] = vector.reshape(runs, *shapes[name].shape)  # the weights were one array
        if parts:
            if vector.shape == (runs, sum(x.size for x in parts.values())):
                split |= dict(zip(parts, split_like(vector, list(parts.values())), strict=True))
            else:
                restarted.add(name.partition(".optimizer_state.")[0] + ".optimizer_state.")
    for owner in restarted:
        message = f"The stored {owner[:-1]} does not suit its optimiser, which starts again."
        warnings.warn(message, stacklevel=2)
        own = {name: x for name, x in missing.items() if name.startswith(owner)}
        split |= {name: np.zeros((runs, *x.shape), x.dtype) for name, x in own.items()}
    return arrays | split


def named_arrays(tree: PyTree) -> dict[str, Any]:
    """The leaves by dotted path, such as "latest.agent.shared.model.params.policy"."""
    paths = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in paths}


class Checkpoints:
    """A folder with one checkpoint for each saved update."""

    def __init__(self, root: Path, wave: int) -> None:
        self.path = root.absolute() / f"wave-{wave}"

    def updates(self) -> list[int]:
        """Those that were saved, newest first."""
        names = [entry.name for entry in self.path.glob("*")]
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)

    def save(self, update: int, trees: dict[str, PyTree], record: dict[str, Any]) -> None:
        """Saves under another name, renames in one step, and then prunes."""
        path, partial = self.path / str(update), self.path / f"{update}.partial"
        # orbax rejects arrays with no entries.
        arrays = {name: x for name, x in named_arrays(trees).items() if x.size}
        try:
            _checkpointer().save(partial / "arrays", arrays, force=True)
            write_whole(partial / "record.json", json.dumps(record))
            write_whole(partial / "checksum", _checksum(partial))
            partial.rename(path)
        except Exception as error:
            reason = str(error).split(" [source locations")[0][:300]
            raise OSError(f"Cannot save a checkpoint in {self.path}: {reason}") from error
        finally:
            self.keep_only(self.updates()[:KEPT])

    def restore(self, warn: Callable[[str], None]) -> tuple[int, Saved] | None:
        """The newest checkpoint that is whole, with its update; None if there never was one."""
        updates = self.updates()
        for update in updates:
            path = self.path / str(update)
            if _is_whole(path):
                record = json.loads((path / "record.json").read_bytes())
                return update, Saved(_checkpointer().restore(path / "arrays"), record)
            if update == updates[-1]:
                raise BadInput(
                    f"The checkpoint {path} is damaged, and there is no earlier one. Restore it "
                    "from a copy, or remove it to start again."
                )
            warn(f"The checkpoint {path} is damaged. Falling back to the one before.")
        return None

    def keep_only(self, updates: list[int]) -> None:
        """Removes all else, unfinished saves included."""
        for entry in self.path.glob("*"):
            if entry.name not in map(str, updates):
                shutil.rmtree(entry, ignore_errors=True)


def _is_whole(path: Path) -> bool:
    """A failure to read is no proof of damage, so it is raised: a damaged one gets deleted."""
    stored = path / "checksum"
    return stored.exists() and stored.read_bytes() == _checksum(path).encode()


def _checkpointer() -> Any:
    """One that acts alone: states are gathered before saving, and each process reads all."""
    import orbax.checkpoint as ocp  # slow to import, and not needed until the first save

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    # OCDBT globs its own path, and so writes an unreadable checkpoint under a name with brackets.
    logging.getLogger("absl").addFilter(_is_not_about_ocdbt)
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _is_not_about_ocdbt(record: logging.LogRecord) -> bool:
    """With OCDBT off, orbax warns at every save that it found no such files."""
    return "Skipping merge of OCDBT" not in str(record.msg)


def _checksum(path: Path) -> str:
    """The CRC-32 of the files that hold data, since orbax does not notice every changed byte."""
    total = 0
    for pattern in ("record.json", "arrays/_METADATA", "arrays/*/.zarray", "arrays/*/[0-9]*"):
        for file in sorted(path.glob(pattern)):
            total = zlib.crc32(file.read_bytes(), total)
    return f"{total:08x}"
