"""A wave's state while it trains. It stays on the devices until a checkpoint or a fault."""

from collections.abc import Iterator

import numpy as np

from jaxrl.runs.standing import Standing, where
from jaxrl.training.chunk import Totals
from jaxrl.training.program import Program, Span
from jaxrl.types import TrainState


class Resident:
    """The latest and the best state of each run, of which `standing` has only the last copy."""

    def __init__(self, program: Program, standing: Standing) -> None:
        self.program, self.standing = program, standing
        self.placed = self.before = self.best = program.place(standing.latest)
        self.improved = np.zeros(program.runs, bool)  # the runs whose best is newer here
        self.env_steps = np.array(standing.env_steps)

    def run(self, totals: Totals, span: Span) -> Totals:
        self.before = self.program.held(self.placed)
        self.placed, totals = self.program.run(self.placed, totals, span)
        counted = self.program.env_steps(self.placed)
        self.env_steps = np.where(self.standing.healthy, counted, self.env_steps)
        return totals

    def rewind(
        self, before: Totals, after: Totals, span: Span
    ) -> Iterator[tuple[int, TrainState, float]]:
        """Leaves each run that has just diverged at its last good state in `standing`.

        Yields those runs, with the states of all and the progress at that moment.
        """
        program, standing = self.program, self.standing
        failing = standing.healthy & (after.fault > 0)
        for update in np.unique(after.fault_update[failing]).tolist():
            failed = failing & (after.fault_update == update)
            iteration = span[0] + update - standing.update
            good = self.placed  # on a host environment, the chunk has stopped there by itself
            if not program.on_host:
                good = program.run(self.before, before, (span[0], iteration, span[2]))[0]
            standing.latest = where(failed, program.fetch(good), standing.latest)
            self.env_steps = np.where(failed, standing.env_steps, self.env_steps)
            for run in np.flatnonzero(failed).tolist():
                yield run, standing.latest, iteration / span[2]

    def playable(self) -> TrainState:
        """A copy of all that evaluation reads, which leaves out the replay."""
        placed, saved = (
            state.replace(agent=state.agent.replace(per_env=None))
            for state in (self.placed, self.standing.latest)
        )
        return where(self.standing.healthy, self.program.fetch(placed), saved)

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
        """Brings `standing` up to date."""
        standing, fetch = self.standing, self.program.fetch
        standing.latest = where(standing.healthy, fetch(self.placed), standing.latest)
        if self.improved.any():
            standing.best = where(self.improved, fetch(self.best), standing.best)
            self.improved = np.zeros_like(self.improved)
        unscored = np.array([score is None for score in standing.best_scores])
        standing.best = where(unscored, standing.latest, standing.best)
