"""Reads the checkpoints of jaxrl 0.1, in which orbax wrote the state's tree as it was in memory."""

import logging
import pathlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.errors import BadInput
from jaxrl.runs.store.names import Path
from jaxrl.runs.store.schema import Parts, Roles, to_parts

GROUPS_FILE = "waves.json"
GROUP_FOLDER = "wave-{}"
_WRAPPERS = ("normalize_observations", "normalize_rewards", "curiosity")  # the outermost first


def holds(path: pathlib.Path) -> bool:
    return (path / "arrays").exists()


def checksum(path: pathlib.Path) -> str:
    """Returns the checksum of a checkpoint.

    It leaves out arrays with a "/" in their name, which orbax stores one folder deeper.
    """
    total = 0
    for pattern in ("record.json", "arrays/_METADATA", "arrays/*/.zarray", "arrays/*/[0-9]*"):
        for file in sorted(path.glob(pattern)):
            total = zlib.crc32(file.read_bytes(), total)
    return f"{total:08x}"


def read_arrays(path: pathlib.Path) -> dict[str, np.ndarray]:
    """Returns the arrays by their dotted paths.

    An example is "latest.agent.shared.inner.model.params.policy.head.log_std".
    """
    import orbax.checkpoint as ocp  # slow to import

    if "\\" in path.as_posix():
        raise BadInput(f"orbax cannot read {path}, because of its backslash. Rename that folder.")
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, multiprocessing_options=alone)
    # When an array is damaged, asyncio logs a traceback for every failed read after the first.
    logging.getLogger("asyncio").addFilter(_is_not_orbaxs)
    return ocp.Checkpointer(handler, multiprocessing_options=alone).restore(path / "arrays")


def _is_not_orbaxs(record: logging.LogRecord) -> bool:
    return "orbax" not in record.getMessage()


def migrated_record(old: Mapping[str, Any]) -> dict[str, Any]:
    """Converts a record of format 1, which lists neither its runs nor their number of stages."""
    totals = old["totals"].items()
    return {
        "format": 1,
        "stage": old["stage"],
        "stages": None,
        "iteration": old["iteration"],
        "update": old["update"],
        "compile_seconds": old["compile_seconds"],
        "train_seconds": old["train_seconds"],
        "runs": None,
        "best_scores": old["best_scores"],
        "faults": old["faults"],
        "unlogged": {name: {"sums": sums, "weights": weights} for name, (sums, weights) in totals},
    }


def migrated_parts(
    arrays: Mapping[str, np.ndarray], which: str, roles: Roles, order: Sequence[Path] = ()
) -> Parts:
    """Returns the "latest" or the "best" state under the current names.

    Args:
        order: The paths of the state in memory. The optimiser's stored moments are flat vectors in
            the order of the parameters. That is the order of their names, unless they are held in a
            user's own class.
    """
    paths = {tuple(name.split(".")): x for name, x in arrays.items()}
    own = {path[1:]: np.asarray(x) for path, x in paths.items() if path[0] == which}
    places = {path: place for place, path in enumerate(order)}
    if all(path in places for path in own if "params" in path):
        ordered = sorted(own, key=lambda path: (places.get(path, -1), _as_jax_sorts(path)))
    else:
        ordered = sorted(own, key=_as_jax_sorts)
    models = [p[: p.index("optimizer_state") + 1] for p in ordered if "optimizer_state" in p]
    roles = roles._replace(optimizers=list(dict.fromkeys(models + roles.optimizers)))
    return to_parts({path: own[path] for path in ordered}, roles)


def roles_from(settings: Mapping[str, Any]) -> Roles:
    """Returns the roles that can be inferred from one run's settings, without its agent."""
    return Roles([name for name in _WRAPPERS if settings.get(name) is True], [], [])


def _as_jax_sorts(path: Path) -> list[tuple[int, str]]:
    return [(int(word), "") if word.isdecimal() else (-1, word) for word in path]
