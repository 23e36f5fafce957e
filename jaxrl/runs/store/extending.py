"""Keeps a copy of a run, in a subfolder, before its total number of steps is raised."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxrl.errors import BadInput
from jaxrl.runs.config.layers import read_config
from jaxrl.runs.config.run_settings import RunSettings
from jaxrl.runs.store.checkpoints import CONFIG
from jaxrl.runs.store.folder import Folder
from jaxrl.settings import settings_of

_CHECKPOINTS = "*/*[0-9]"


def keep_if_extended(folder: Folder, steps: int, warn: Callable[[str], None]) -> None:
    """Copies the run if `steps` is more than its previous total.

    Call this before the new total is written to config.toml. The user may already have edited that
    file, so the previous total is read from the checkpoints.
    """
    if not (checkpoints := _checkpoints(folder)):
        return
    # Only each group's newest checkpoint counts, since the one before it may date from before the
    # total was lowered.
    found = _totals([folder.checkpoints / path / CONFIG for path in checkpoints])
    totals = dict({path.parents[1]: (total, path) for total, path in found}.values())
    totals = totals or dict(_totals([folder.config]))  # format 1 has no copies of the config
    if (then := max(totals, default=steps)) >= steps:
        return
    kept = Folder(folder.path / f"steps-{then}")
    if _checkpoints(kept) != checkpoints:
        if kept.path.exists():
            folder.set_aside(kept.path, move=True)
        _copy(folder, totals[then], kept.path)
    warn(
        f"The total rises from {then:,} to {steps:,} steps. Schedules follow the new total, of "
        f"which the old is {then / steps:.0%}, so an annealed learning rate rises again. The run "
        f"as it was is kept in {kept.path}, which `jaxrl eval` and `jaxrl export` accept like any "
        "run."
    )


def _checkpoints(folder: Folder) -> list[Path]:
    """Returns each group's checkpoints, from oldest to newest."""
    found = [x.relative_to(folder.checkpoints) for x in folder.checkpoints.glob(_CHECKPOINTS)]
    return sorted(found, key=lambda path: (path.parent, len(path.name), path.name))


def _totals(configs: list[Path]) -> Iterator[tuple[int, Path]]:
    for path in configs:
        with contextlib.suppress(BadInput, KeyError):  # `resume` reports damaged files elsewhere
            yield settings_of(RunSettings)["steps"].parse(read_config(path)["steps"]), path


def _copy(folder: Folder, config: Path, path: Path) -> None:
    """Copies the run under a temporary name, and then renames it atomically."""
    partial = Folder(path.with_name(f".{path.name}.partial"))
    shutil.rmtree(partial.path, ignore_errors=True)
    shutil.copytree(folder.checkpoints, partial.checkpoints, copy_function=_link_or_copy)
    shutil.copy(config, partial.config)
    for file in filter(Path.exists, (folder.metrics, folder.summary, folder.curve)):
        shutil.copy(file, partial.path)
    partial.path.rename(path)


def _link_or_copy(source: str, target: str) -> None:
    """Hard-links a file if possible, which saves space and is safe as checkpoints never change."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
