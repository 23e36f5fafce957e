"""The state of a group of runs during training. It stays on the devices until a checkpoint."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl.learning.replay import without_replays
from jaxrl.runs.store.progress import Progress, where
from jaxrl.training.chunk import Totals
from jaxrl.training.program import Program, Span
from jaxrl.types import TrainState


class DeviceStates:
    """The latest and the best state of each run. `progress` has only the last copy of them.

    A replay buffer is never held more than twice: either before and after a chunk of updates, or
    here and in `progress`.
    """

    def __init__(self, program: Program, progress: Progress) -> None:
        self.program, self.progress = program, progress
        progress.best = without_replays(progress.best)
        self.placed = program.place(progress.latest)
        self.best: Any = None  # set only while some run has `improved`
        self.improved = np.zeros(program.runs, bool)  # runs whose best state is newer here
        self.env_steps, self.updates = np.array(progress.env_steps), progress.latest.updates
        self.is_between_chunks = True  # False if an error left `placed` partway through a chunk

    def run(
        self,
        active: np.ndarray,
        totals: Totals,
        span: Span,
        on_fault: Callable[[int, int, int], None],
    ) -> Totals:
        """Trains the `active` runs over a span of iterations. The others keep their states.

        A run that diverges also keeps its state from that update on. `on_fault` is then called with
        the run's index, the index into FAULTS, and the iteration.
        """
        self.progress.latest = without_replays(self.progress.latest)
        while active.any():
            totals, reached, faults = self._run_to_a_fault(active, totals, span)
            if not faults.any():
                break
            self.is_between_chunks = False
            for run in np.flatnonzero(faults).tolist():
                on_fault(run, faults[run], reached)
            active, span = active & (faults == 0), (reached, *span[1:])
        self.is_between_chunks = True
        return totals

    def playable(self) -> TrainState:
        """Returns a copy of the state that evaluation needs, which leaves out the replay buffer."""
        return self.program.fetch(self.placed.with_per_env(None))

    def keep_as_best(self, better: np.ndarray) -> None:
        if better.any():
            best = without_replays(self.placed)
            if (self.improved & ~better).any():
                best = self.program.sharding.where(better, best, self.best)
            self.best, self.improved = self.program.held(best), self.improved | better

    def copy_to_host(self) -> None:
        """Brings `progress` up to date."""
        progress, fetch = self.progress, self.program.fetch
        progress.latest = fetch(self.placed)
        if self.improved.any():
            progress.best = where(self.improved, fetch(self.best), progress.best)
            self.best, self.improved = None, np.zeros_like(self.improved)
        unscored = np.array([score is None for score in progress.best_scores])
        progress.best = where(unscored, without_replays(progress.latest), progress.best)

    def _run_to_a_fault(
        self, active: np.ndarray, totals: Totals, span: Span
    ) -> tuple[Totals, int, np.ndarray]:
        """Returns the totals, the iteration reached, and each run's fault in the next iteration."""
        program, (start, end, total) = self.program, span
        totals = totals._replace(fault=np.zeros_like(totals.fault))
        before = program.held(self.placed)
        try:
            self.placed, after = program.run(self.placed, totals, span)
            faults = np.where(active, after.fault, 0)
            if faults.any():
                iterations = start + after.fault_update - self.updates
                end = int(iterations[faults > 0].min())
                faults = np.where(iterations == end, faults, 0)
                self.placed = self.placed.with_per_env(None)  # to make room for the second pass
                good = start, end, total
                self.placed, after = program.last_good(before, self.placed, totals, good)
            if not active.all():
                self.placed = program.sharding.where(active, self.placed, before, in_place=True)
        except Exception:
            self.placed = before
            raise
        self.env_steps = program.env_steps(self.placed)
        self.updates = self.updates + active * (end - start)
        return after, end, faults
