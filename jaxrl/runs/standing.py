"""Where a wave stands: all that its checkpoint holds."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxrl.runs.checkpoints import Checkpoints, Saved
from jaxrl.training.chunk import Totals
from jaxrl.training.program import Program, select
from jaxrl.types import PyTree, TrainState

_TREES = ("latest", "best")


@dataclasses.dataclass
class Standing:
    """Arrays and lists have one entry for each run of the wave."""

    latest: TrainState  # a diverged run keeps its last good state
    best: TrainState
    best_scores: list[float | None]
    faults: list[dict[str, Any] | None]  # {"quantity", "update"} of a diverged run
    stage: int = 0
    iteration: int = 0  # within the stage
    update: int = 0  # over all stages
    # Each metric's [sums, weights] since the last log row.
    totals: dict[str, list[list[float]]] = dataclasses.field(default_factory=dict)
    compile_seconds: float = 0.0
    train_seconds: float = 0.0

    @staticmethod
    def at_start(state: TrainState) -> "Standing":
        runs = len(state.updates)
        return Standing(state, state, [None] * runs, [None] * runs)

    @staticmethod
    def from_saved(saved: Saved, programs: list[Program]) -> "Standing":
        program = programs[saved.record["stage"]]
        trees = {name: saved.tree(name, program.template, program.runs) for name in _TREES}
        return Standing(**trees, **saved.record)

    def save(self, checkpoints: Checkpoints) -> None:
        record = {name: value for name, value in vars(self).items() if name not in _TREES}
        checkpoints.save(self.update, {"latest": self.latest, "best": self.best}, record)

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

    def keep_totals(self, names: list[str], totals: Totals) -> None:
        table = np.stack([totals.sums.T, totals.weights.T], axis=1)
        self.totals = dict(zip(names, table.tolist(), strict=True))

    def take_means(self) -> dict[str, np.ndarray]:
        """Each metric since the last call: a mean, but for the count of episodes."""
        totals, self.totals = {k: np.array(v, np.float32) for k, v in self.totals.items()}, {}
        with np.errstate(invalid="ignore"):
            means = {name: sums / weights for name, (sums, weights) in totals.items()}
        return {**means, "episodes": totals["episodes"][0].astype(np.int64)}

    def enter_scores(self, scores: np.ndarray) -> np.ndarray:
        """Records the scores that are their run's best so far, and tells which those are."""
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
