"""The training progress of a group of runs, which is everything that its checkpoint holds."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl.errors import BadInput
from jaxrl.learning.replay import without_replays
from jaxrl.runs.store.checkpoints import Checkpoints, Saved
from jaxrl.runs.store.restoring import from_parts
from jaxrl.runs.store.schema import EXPERIENCE, Roles, by_path, to_parts
from jaxrl.training.chunk import Totals
from jaxrl.training.program import Program
from jaxrl.training.stacking import select
from jaxrl.types import PyTree, TrainState


@dataclasses.dataclass
class Progress:
    """The states and counters of a group. Arrays and lists have one entry for each run."""

    latest: TrainState  # a diverged run keeps its last good state
    best: TrainState  # held without replay buffers once training starts
    best_scores: list[float | None]
    faults: list[dict[str, Any] | None]  # {"quantity", "update"} of a diverged run
    stage_start: list[int]  # the environment steps of the earlier stages
    stage: int = 0
    iteration: int = 0  # within the stage
    update: int = 0  # over all stages; a run that waited for the others has fewer of its own
    # Each metric's [sums, weights] since the last log row.
    totals: dict[str, list[list[float]]] = dataclasses.field(default_factory=dict)
    compile_seconds: float = 0.0
    train_seconds: float = 0.0

    @staticmethod
    def at_start(state: TrainState, stage: int = 0) -> "Progress":
        runs = len(state.updates)
        return Progress(state, state, [None] * runs, [None] * runs, [0] * runs, stage)

    @staticmethod
    def from_saved(
        saved: Saved, programs: list[Program], warn: Callable[[str], None]
    ) -> "Progress":
        """Restores the progress from a checkpoint, given the program of each stage.

        `warn` is called for each part of the state that has to be initialised again.
        """
        record, told = saved.record, list[str]()
        if record["stage"] >= len(programs) or record["stages"] not in (None, len(programs)):
            raise BadInput(
                f"{saved.path} is of an agent with other stages. Use the settings and the code "
                "that it was trained with."
            )
        program = programs[record["stage"]]
        template, fresh = program.template, functools.cache(program.init)
        roles, order = Roles.of(program.agents, template), list(by_path(template))
        parts, of_best = (saved.parts(which, roles, order) for which in ("latest", "best"))
        latest = from_parts(parts, template, roles, fresh, told.append)
        if EXPERIENCE not in parts or len(of_best[EXPERIENCE]) < len(parts[EXPERIENCE]):
            template = without_replays(template)
        best = from_parts(of_best, template, roles, fresh, told.append)
        for text in dict.fromkeys(told):
            warn(text)
        return Progress(
            latest,
            best,
            best_scores=record["best_scores"],
            faults=record["faults"],
            stage_start=record.get("stage_start", [0] * len(record["faults"])),
            stage=record["stage"],
            iteration=record["iteration"],
            update=record["update"],
            totals={name: [x["sums"], x["weights"]] for name, x in record["unlogged"].items()},
            compile_seconds=record["compile_seconds"],
            train_seconds=record["train_seconds"],
        )

    def save(
        self,
        checkpoints: Checkpoints,
        programs: list[Program],
        runs: list[int] | None = None,
        config: str = "",
    ) -> None:
        """Saves a checkpoint.

        `runs` are the runs' numbers in the folder, and `config` is the text of its config.toml.
        """
        record = {
            "stage": self.stage,
            "stages": len(programs),
            "stage_start": self.stage_start,
            "iteration": self.iteration,
            "update": self.update,
            "compile_seconds": self.compile_seconds,
            "train_seconds": self.train_seconds,
            "runs": runs,
            "best_scores": self.best_scores,
            "faults": self.faults,
            "unlogged": {name: {"sums": x[0], "weights": x[1]} for name, x in self.totals.items()},
        }
        roles = Roles.of(programs[self.stage].agents, self.latest)
        states = {"latest": self.latest, "best": self.best}
        parts = {which: to_parts(by_path(state), roles) for which, state in states.items()}
        checkpoints.save(record, parts, config)

    @property
    def healthy(self) -> np.ndarray:
        return np.array([fault is None for fault in self.faults])

    @property
    def env_steps(self) -> list[int]:
        return [int(select(self.latest.env_steps, run)) for run in range(len(self.faults))]

    def device_totals(self, names: list[str]) -> Totals:
        runs = len(self.faults)
        table = np.array([self.totals.get(name, np.zeros((2, runs))) for name in names], np.float32)
        no_fault = np.zeros(runs, np.int32)
        return Totals(table[:, 0].T, table[:, 1].T, no_fault, no_fault)

    def keep_totals(self, names: list[str], totals: Totals, kept: np.ndarray) -> None:
        """Stores the totals of the `kept` runs, and resets those of the others."""
        table = np.where(kept, np.stack([totals.sums.T, totals.weights.T], axis=1), 0)
        self.totals = dict(zip(names, table.tolist(), strict=True)) if table.any() else {}

    def take_means(self, names: list[str], chosen: np.ndarray) -> dict[str, np.ndarray]:
        """Returns each metric's mean since it was last taken, and resets it for the `chosen` runs.

        The metric "episodes" is a count instead of a mean.
        """
        totals = self.device_totals(names)
        self.keep_totals(names, totals, ~chosen)
        with np.errstate(invalid="ignore"):
            means = dict(zip(names, (totals.sums / totals.weights).T, strict=True))
        return means | {"episodes": totals.sums[:, names.index("episodes")].astype(np.int64)}

    def enter_scores(self, scores: np.ndarray) -> np.ndarray:
        """Records each score that is its run's best so far, and returns a mask of those runs."""
        records = np.array([-np.inf if score is None else score for score in self.best_scores])
        better = self.healthy & (scores >= records)
        for run in np.flatnonzero(better):
            self.best_scores[run] = float(scores[run])
        return better


def where(chosen: np.ndarray, these: PyTree, others: PyTree) -> PyTree:
    """Takes the `chosen` runs from `these` and the rest from `others`."""
    if chosen.all() or not chosen.any():
        return these if chosen.all() else others
    return jax.tree.map(lambda x, y: np.where(chosen, x.T, y.T).T, these, others)
