"""The run folder: the paths of its files, its lock, and atomic writes."""

import contextlib
import itertools
import json
import math
import operator
import os
import re
import shutil
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from jaxrl.errors import BadInput
from jaxrl.runs.config.layers import Config, read_config, resolve
from jaxrl.runs.config.naming import AgentSource
from jaxrl.runs.store import format_1


class Folder:
    """The paths of one run folder."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path))
        self.config = self.path / "config.toml"
        self.metrics = self.path / "metrics.csv"
        self.summary = self.path / "summary.json"
        self.curve = self.path / "curve.png"
        self.checkpoints = self.path / "checkpoints"
        older = self.checkpoints / format_1.GROUPS_FILE
        self.groups = older if os.path.exists(older) else self.checkpoints / "groups.json"
        self.tensorboard = self.path / "tensorboard"
        self.diverged = self.path / "diverged"
        self.replaced = self.path / "replaced"
        # A study's folder holds a copy of the study file. The user's own file may be next to it.
        self.study = self.path / "study.lock.toml"

    def check_name(self) -> None:
        """Raises `BadInput` if the folder's name could not be created, printed or plotted."""
        if re.search("[\0\ud800-\udfff]", name := str(self.path)):
            raise BadInput(f"The name {name!a} is not valid text. Choose another --out.")

    def check_unused(self) -> None:
        """Raises `BadInput` if a new run here would overwrite something."""
        for file in (self.config, self.metrics, self.summary, self.checkpoints):
            if os.path.exists(file):
                raise BadInput(
                    f"{self.path} holds a run already ({file.name}). Choose another --out, or "
                    "continue it with `jaxrl resume`."
                )

    def read_table(self) -> dict[str, Any]:
        """Returns the table in config.toml."""
        if not self.path.is_dir():
            raise BadInput(f"There is no folder {self.path}. Give the --out of a run.")
        if not self.config.exists():
            advice = self._where_a_copy_is() or "Give a run's --out."
            raise BadInput(f"{self.path} holds no run: config.toml is missing. {advice}")
        try:
            return read_config(self.config)
        except BadInput as error:
            raise BadInput(f"{error} {self._where_a_copy_is()}".strip()) from None

    def read_whole_table(self) -> dict[str, Any]:
        """Like `read_table`, but rejects a truncated file, which would restore the defaults."""
        if "sweep" not in (table := self.read_table()):
            lines = len(self.config.read_bytes().splitlines())
            advice = self._where_a_copy_is() or "Restore it, or if it is complete, add that line."
            raise BadInput(f"{self.config} ends at line {lines}, before its [sweep]. {advice}")
        return table

    def read_config(self, agent: AgentSource | None = None, env: Any = None) -> Config:
        """Returns the run's configuration.

        No preset is applied, so a change to the presets cannot affect a stored run.
        """
        table = self.read_whole_table()
        try:
            return resolve(agent, env, file=table, tuned=False)
        except BadInput as error:
            named = [key for key in table if re.search(rf"(^|'){re.escape(key)}[' ]", str(error))]
            if not named:
                raise
            raise BadInput(f"{self.line_of(named[0])}: {error}") from None

    def line_of(self, key: str) -> str:
        """Returns the file and line where config.toml sets this key, for use in a message."""
        pattern = re.compile(rf'\s*"?{re.escape(key.replace("-", "_"))}"?\s*=')
        lines = self.config.read_text("utf-8-sig").replace("-", "_").splitlines()
        found = [number for number, line in enumerate(lines, 1) if pattern.match(line)]
        return f"{self.config}, line {found[0]}" if found else str(self.config)

    def read_groups(self, runs: int, warn: Callable[[str], None]) -> list[list[int]] | None:
        """Returns which runs train together, or None if that has to be worked out again."""
        groups = self._stored_groups()
        if groups is not None and (listed := sum(map(len, groups))) != runs:
            raise BadInput(
                f"{self.groups} lists {listed} runs, but the seeds and the [sweep] of "
                f"{self.config} make {runs}. Restore whichever was changed. "
                f"{self._where_a_copy_is()}".strip()
            )
        if groups is None and any(self.checkpoints.glob("*")):
            warn(f"{self.groups} is damaged or missing. Working the groups out again.")
        return groups

    def write_plan(self, config: str, groups: list[list[int]], warn: Callable[[str], None]) -> None:
        """Updates the stored settings and groups."""
        stored = self.config.read_text("utf-8-sig")
        if (table := tomllib.loads(stored)) != tomllib.loads(config):
            if stored != tomli_w.dumps(table):  # the user has added comments or changed the layout
                warn(f"Rewriting {self.config}. The edited one is {self.set_aside(self.config)}.")
            write_whole(self.config, config)
        if self._stored_groups() != groups:
            write_json(self.groups, groups)

    def set_aside(self, path: Path, move: bool = False) -> Path:
        """Keeps a copy of a file or folder that is about to be replaced, and returns its path."""
        stem = f"{path.parent.name}-{path.name}" if path.is_dir() else path.stem
        names = (self.replaced / f"{stem}.{n}{path.suffix}" for n in itertools.count(1))
        kept = next(name for name in names if not name.exists())
        self.replaced.mkdir(exist_ok=True)
        (shutil.move if move else shutil.copytree if path.is_dir() else shutil.copy)(path, kept)
        return kept

    def _stored_groups(self) -> list[list[int]] | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            groups = json.loads(self.groups.read_bytes())
            numbers = sorted(operator.index(number) for group in groups for number in group)
            if numbers and all(groups) and numbers == list(range(len(numbers))):
                return groups
        return None

    def _where_a_copy_is(self) -> str:
        copies = sorted(self.checkpoints.glob("*/*[0-9]/config.toml"), key=os.path.getmtime)
        return f"{copies[-1]} is a copy of the settings." if copies else ""

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder and locks it. The system releases the lock if the process dies."""
        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise BadInput(f"Another process is training in {self.path}. Stop it first.") from None
        except OSError as error:
            raise BadInput(f"Cannot write to {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()


@contextlib.contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """Adds `path` to an `OSError`, since a failed write does not name its file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_whole(path: Path, data: str | bytes) -> None:
    """Replaces a file atomically, so that a reader finds either the old or the new contents."""
    if path.is_dir():
        raise BadInput(f"{path} is a folder. Give the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with naming_errors(path):
            with open(partial, "wb") as file:
                file.write(data.encode() if isinstance(data, str) else data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(_without_nan(value), indent=2) + "\n")


def _without_nan(value: Any) -> Any:
    """Replaces NaN and infinities with None, since JSON cannot hold them."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
