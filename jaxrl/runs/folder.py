"""The run folder: where its files are, its lock, and writes that a crash cannot tear."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxrl.errors import BadInput
from jaxrl.runs.config import Config, read_config, resolve
from jaxrl.runs.naming import AgentSource


class Folder:
    """The paths of one run folder."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.toml"
        self.metrics = self.path / "metrics.csv"
        self.summary = self.path / "summary.json"
        self.curve = self.path / "curve.png"
        self.checkpoints = self.path / "checkpoints"
        self.waves = self.checkpoints / "waves.json"
        self.tensorboard = self.path / "tensorboard"
        self.diverged = self.path / "diverged"

    def check_unused(self) -> None:
        """Raises `BadInput` if a new run here would overwrite something."""
        for file in (self.config, self.metrics, self.summary, self.checkpoints):
            if os.path.exists(file):
                raise BadInput(
                    f"{self.path} holds a run already ({file.name}). "
                    "Choose another --out, or go on with `jaxrl resume`."
                )

    def read_table(self) -> dict[str, Any]:
        """The table in config.toml."""
        if not self.path.is_dir():
            raise BadInput(f"There is no folder {self.path}. Give the --out of a run.")
        if not self.config.exists():
            raise BadInput(f"{self.path} holds no run: config.toml is missing. Give a run's --out.")
        return read_config(self.config)

    def read_config(self, agent: AgentSource | None = None, env: Any = None) -> Config:
        """The run's configuration. No preset applies, so tuning cannot change a stored run."""
        return resolve(agent, env, file=self.read_table(), tuned=False)

    def read_waves(self, runs: int) -> list[list[int]] | None:
        """Which runs train together, or None if that is not recorded yet."""
        if not self.waves.exists():
            return None
        try:
            waves = json.loads(self.waves.read_bytes())
            if sorted(number for wave in waves for number in wave) == list(range(runs)):
                return waves
        except (ValueError, TypeError):
            pass
        raise BadInput(
            f"{self.waves} does not list the {runs} runs of config.toml. "
            "Restore whichever was changed."
        )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder and holds it. The system drops the lock if the process dies."""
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


def write_whole(path: Path, data: str | bytes) -> None:
    """Replaces a file in one step, so that a reader finds the old one or the new one."""
    if path.is_dir():
        raise BadInput(f"{path} is a folder. Give the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(_without_nan(value), indent=2) + "\n")


def _without_nan(value: Any) -> Any:
    """JSON has no NaN, so it becomes null."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
