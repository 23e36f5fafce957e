"""A group's state while it trains. It stays on the devices until a checkpoint or a fault."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrl.runs.store.progress import Progress, where
from jaxrl.training.chunk import Totals
from jaxrl.training.program import Program, Span
from jaxrl.types import TrainState


class Resident:
    """The latest and the best state of each run, of which `progress` has only the last copy."""

    def __init__(self, program: Program, progress: Progress) -> None:
        self.program, self.progress = program, progress
        self.placed = program.place(progress.latest)
        self.before: Any = None  # from a chunk's start until `rewind` is through with it
        self.best: Any = None  # only while some run has `improved`
        self.improved = np.zeros(program.runs, bool)  # the runs whose best is newer here
        self.env_steps = np.array(progress.env_steps)

    def run(self, totals: Totals, span: Span) -> Totals:
        self.before = self.program.held(self.placed)
        self.placed, totals = self.program.run(self.placed, totals, span)
        counted = self.program.env_steps(self.placed)
        self.env_steps = np.where(self.progress.healthy, counted, self.env_steps)
        return totals

    def rewind(
        self, before: Totals, after: Totals, span: Span
    ) -> Iterator[tuple[int, TrainState, float]]:
        """Leaves each run that has just diverged at its last good state in `progress`.

        Yields those runs, with the states of all and the share of the stage that was done.
        """
        program, progress = self.program, self.progress
        failing = progress.healthy & (after.fault > 0)
        for update in np.unique(after.fault_update[failing]).tolist():
            failed = failing & (after.fault_update == update)
            iteration = span[0] + update - progress.update
            good = program.last_good(
                self.before, self.placed, before, (span[0], iteration, span[2])
            )
            progress.latest = where(failed, program.fetch(good), progress.latest)
            self.env_steps = np.where(failed, progress.env_steps, self.env_steps)
            for run in np.flatnonzero(failed).tolist():
                yield run, progress.latest, iteration / span[2]
        self.before = None

    def playable(self) -> TrainState:
        """A copy of all that evaluation reads, which leaves out the replay."""
        placed, saved = (state.with_per_env(None) for state in (self.placed, self.progress.latest))
        return where(self.progress.healthy, self.program.fetch(placed), saved)

    def keep_as_best(self, better: np.ndarray) -> None:
        if better.any():
            keeps_others = (self.improved & ~better).any()
            best = (
                self.program.sharding.where(better, self.placed, self.best)
                if keeps_others
                else self.placed
            )
            self.best, self.improved = self.program.held(best), self.improved | better

    def copy_to_host(self) -> None:
        """Brings `progress` up to date."""
        progress, fetch = self.progress, self.program.fetch
        progress.latest = where(progress.healthy, fetch(self.placed), progress.latest)
        if self.improved.any():
            progress.best = where(self.improved, fetch(self.best), progress.best)
            self.best, self.improved = None, np.zeros_like(self.improved)
        unscored = np.array([score is None for score in progress.best_scores])
        progress.best = where(unscored, progress.latest, progress.best)
