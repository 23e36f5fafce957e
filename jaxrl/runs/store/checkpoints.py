"""The checkpoints of one group of runs.

Each checkpoint is a folder with a JSON record and one NumPy archive for each part of the state.

orbax's CheckpointManager (0.12.13) is not used because it is less safe. It restores an array with a
flipped bit without an error. In a folder named a[0], or with a backslash in its name, it saves
checkpoints that it then cannot load.
"""

import contextlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jaxrl.errors import BadInput
from jaxrl.runs.config import FORMAT
from jaxrl.runs.store import format_1
from jaxrl.runs.store.schema import ESSENTIAL, PARTS, Parts, Roles

KEPT = 2  # the newest, and one to fall back on
RECORD, CHECKSUM, CONFIG = "record.json", "checksum", "config.toml"


class Saved(NamedTuple):
    """The contents of a checkpoint, as far as they could be read."""

    path: Path
    record: dict[str, Any]
    arrays: Parts  # by part, and then as "latest/NAME" or "best/NAME"; format 1 is one part
    config: str | None  # the text of config.toml at that time
    damaged: list[Path]

    def parts(self, which: str, roles: Roles, order: Sequence[tuple[str, ...]] = ()) -> Parts:
        """Returns the "latest" or the "best" state. Only format 1 needs the other arguments."""
        if self.record["format"] == 1:
            return format_1.migrated_parts(self.arrays["all"], which, roles, order)
        start = f"{which}/"
        return {
            part: {n.removeprefix(start): x for n, x in arrays.items() if n.startswith(start)}
            for part, arrays in self.arrays.items()
        }


class _Damaged(Exception):
    """Raised with the essential files of a checkpoint that are damaged or missing."""


class Checkpoints:
    """A folder with one checkpoint for each saved update."""

    def __init__(self, root: Path, group: int) -> None:
        older = root.absolute() / format_1.GROUP_FOLDER.format(group)
        self.path = older if older.exists() else root.absolute() / f"group-{group}"

    def updates(self) -> list[int]:
        """Returns the numbers of the updates that were saved, newest first."""
        names = [entry.name for entry in self.path.glob("*")]
        return sorted((int(n) for n in names if n.isdecimal() and n == str(int(n))), reverse=True)

    def save(self, record: dict[str, Any], states: Mapping[str, Parts], config: str) -> None:
        """Saves under a temporary name, renames atomically, and then removes old checkpoints."""
        path = self.path / str(record["update"])
        partial = path.with_suffix(".partial")
        try:
            partial.mkdir(parents=True, exist_ok=True)
            sums = {CONFIG: _write(partial / CONFIG, config)}
            for part in PARTS:
                arrays = {
                    f"{k}/{n}": x for k, each in states.items() for n, x in each[part].items()
                }
                sums[f"{part}.npz"] = _write(partial / f"{part}.npz", arrays)
            text = json.dumps({"format": FORMAT, **record, "checksums": sums})
            _write(partial / CHECKSUM, _write(partial / RECORD, text))
            partial.rename(path)
        except OSError as error:
            reason = f"Cannot save a checkpoint: {error.strerror}"
            raise OSError(error.errno, reason, str(self.path)) from None
        finally:
            self.prune()

    def prune(self) -> None:
        """Removes the older checkpoints, and unfinished saves."""
        for update in self.updates()[KEPT:]:
            # After the rename, a reader finds a checkpoint either complete or absent, and never
            # mistakes it for a damaged one.
            with contextlib.suppress(OSError):
                (self.path / str(update)).rename(self.path / f"{update}.partial")
        for entry in self.path.glob("*.partial"):
            shutil.rmtree(entry, ignore_errors=True)

    def restore(self, warn: Callable[[str], None], to_train: bool = True) -> Saved | None:
        """Returns the newest checkpoint with an intact policy, or None if none was ever saved.

        Args:
            to_train: Whether to prefer an older checkpoint whose parts are all intact.
        """
        updates, usable, damaged = self.updates(), [], {}
        for update in updates:
            path = self.path / str(update)
            try:
                usable.append(saved := _read(path))
                files = saved.damaged
            except _Damaged as error:
                saved, files = None, list(error.args)
            if files and not path.exists():  # a run that is still training has removed it
                return self.restore(warn, to_train)
            damaged[path] = files
            if saved is not None and not (files and to_train):
                break
        if not updates:
            return None
        if not usable:
            raise BadInput(
                f"{_listed(damaged)} damaged or missing, and there is no earlier checkpoint. "
                "Restore one from a copy, or repeat the run in another folder with --config."
            )
        chosen = usable[0] if usable[-1].damaged else usable[-1]
        if newer := {
            p: files for p, files in damaged.items() if int(p.name) > int(chosen.path.name)
        }:
            warn(f"{_listed(newer)} damaged or missing. Falling back to {chosen.path}.")
        if chosen.damaged:
            warn(
                f"{_listed({chosen.path: chosen.damaged})} damaged or missing. The policy is whole."
            )
        return chosen


def _listed(damaged: Mapping[Path, list[Path]]) -> str:
    files = [str(file) for each in damaged.values() for file in each]
    return " and ".join(files) + (" is" if len(files) == 1 else " are")


def _write(path: Path, content: str | Mapping[str, np.ndarray]) -> str:
    """Writes text or arrays to the disk, and returns their checksum."""
    with open(path, "w+b") as file:
        if isinstance(content, str):
            file.write(content.encode())
        else:
            # NumPy's format has no bfloat16 and the like, all of which float32 holds exactly.
            plain = {n: x if x.dtype.isbuiltin == 1 else np.float32(x) for n, x in content.items()}
            np.savez(file, **plain)  # type: ignore[arg-type]
        file.flush()
        os.fsync(file.fileno())
        return _checksum(file)


def _checksum(file: IO[bytes]) -> str:
    """Returns the CRC-32 of a file."""
    total = file.seek(0)
    while block := file.read(2**22):
        total = zlib.crc32(block, total)
    file.seek(0)
    return f"{total:08x}"


def _read(path: Path) -> Saved:
    """Reads a checkpoint.

    An error in reading a file that exists does not prove that it is damaged, so such an error is
    raised.
    """
    if format_1.holds(path):
        return _read_format_1(path)
    archives = {f"{part}.npz": part for part in PARTS}
    with contextlib.ExitStack() as stack:
        files = {}  # opened together, since an open file survives deletion
        for name in (CHECKSUM, RECORD, CONFIG, *archives):
            with contextlib.suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
                files[name] = stack.enter_context(open(path / name, "rb"))
        if lacking := [path / name for name in (CHECKSUM, RECORD) if name not in files]:
            raise _Damaged(*lacking)
        if files[CHECKSUM].read().strip() != _checksum(files[RECORD]).encode():
            raise _Damaged(f"{path / RECORD} or its {CHECKSUM}")
        record = json.load(files[RECORD])
        if record["format"] > FORMAT:
            raise BadInput(f"{path} has format {record['format']}, above {FORMAT}. Upgrade jaxrl.")
        sums = record["checksums"]
        whole = [name for name in sums if name in files and _checksum(files[name]) == sums[name]]
        damaged = [path / name for name in sums if name not in whole]
        if any(file.stem in ESSENTIAL for file in damaged):
            raise _Damaged(*damaged)
        arrays = {part: dict(np.load(files[n])) for n, part in archives.items() if n in whole}
        config = files[CONFIG].read().decode() if CONFIG in whole else None
    return Saved(path, record, arrays, config, damaged)


def _read_format_1(path: Path) -> Saved:
    try:
        if (path / CHECKSUM).read_bytes() != format_1.checksum(path).encode():
            raise _Damaged(path)
        record = format_1.migrated_record(json.loads((path / RECORD).read_bytes()))
        return Saved(path, record, {"all": format_1.read_arrays(path)}, None, [])
    except (FileNotFoundError, NotADirectoryError):
        raise _Damaged(path) from None
    except (BadInput, ImportError, OSError):
        raise
    except Exception:  # orbax has no class for an array that it cannot decode
        raise _Damaged(path) from None
