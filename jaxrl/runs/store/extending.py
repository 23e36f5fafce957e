"""Before a run's total rises, the run as it was is kept as a run folder inside its own."""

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
    """Comes before config.toml gets the total `steps`, though the user may have put it there."""
    if not (checkpoints := _checkpoints(folder)):
        return
    # Only each group's newest counts, since the one before may be from before a total was lowered.
    found = _totals([folder.checkpoints / path / CONFIG for path in checkpoints])
    totals = dict({path.parents[1]: (total, path) for total, path in found}.values())
    totals = totals or dict(_totals([folder.config]))  # format 1 has no copies
    if (then := max(totals, default=steps)) >= steps:
        return
    kept = Folder(folder.path / f"steps-{then}")
    if _checkpoints(kept) != checkpoints:
        if kept.path.exists():
            folder.set_aside(kept.path, move=True)
        _copy(folder, totals[then], kept.path)
    warn(
        f"The total rises from {then:,} to {steps:,} steps. Schedules follow the new one, of which "
        f"the old is {then / steps:.0%}, so an annealed learning rate rises again. The run as it "
        f"was is kept in {kept.path}, which `jaxrl eval` and `jaxrl export` take like any run."
    )


def _checkpoints(folder: Folder) -> list[Path]:
    """Each group's, from its oldest to its newest."""
    found = [x.relative_to(folder.checkpoints) for x in folder.checkpoints.glob(_CHECKPOINTS)]
    return sorted(found, key=lambda path: (path.parent, len(path.name), path.name))


def _totals(configs: list[Path]) -> Iterator[tuple[int, Path]]:
    for path in configs:
        with contextlib.suppress(BadInput, KeyError):  # `resume` names a damaged file elsewhere
            yield settings_of(RunSettings)["steps"].parse(read_config(path)["steps"]), path


def _copy(folder: Folder, config: Path, path: Path) -> None:
    """Under another name, and then renamed in one step."""
    partial = Folder(path.with_name(f".{path.name}.partial"))
    shutil.rmtree(partial.path, ignore_errors=True)
    shutil.copytree(folder.checkpoints, partial.checkpoints, copy_function=_link_or_copy)
    shutil.copy(config, partial.config)
    for file in filter(Path.exists, (folder.metrics, folder.summary, folder.curve)):
        shutil.copy(file, partial.path)
    partial.path.rename(path)


def _link_or_copy(source: str, target: str) -> None:
    """A checkpoint is never written again, so a link is as good as a copy, and takes no room."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
