"""The program for a run whose environments step outside JAX while the agent learns."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.errors import BadInput
from jaxrl.training.chunk import Budget, Totals, run_chunk
from jaxrl.training.collectors.overlapped import OverlappedCollector
from jaxrl.training.loop import collect
from jaxrl.training.program import Program, Span
from jaxrl.training.stacking import over_runs, select
from jaxrl.training.trainer import overlaps
from jaxrl.tuning.choice import using
from jaxrl.tuning.compiler import compiler_options
from jaxrl.types import Agent, Env, TrainState


def program_for(
    agents: Sequence[Agent], envs: Sequence[Env], seeds: Sequence[int], devices: int | None
) -> Program:
    if not overlaps(agents[0], envs[0]):
        return Program(agents, envs, seeds, devices)
    if (program := Overlapped(agents, envs, seeds, devices)).devices > 1:
        raise BadInput("overlap on a host environment works in one process only. Turn it off.")
    return program


class Overlapped(Program):
    """A program whose chunks are Python loops over the compiled acting and learning halves."""

    _ahead: Any = None

    def place(self, state: TrainState) -> TrainState:
        if self._ahead is not None:
            self._ahead.next = None  # that rollout was collected for another state
        return super().place(state)

    def compile(self, placed: TrainState, totals: Totals) -> None:
        if self.compiled is not None:
            return
        agent, env = select(self._settings, 0)
        acts = over_runs(lambda state: collect(agent, env, state, 0.0), 1)

        def learn(state: TrainState, collected: Any, totals: Totals, budget: Any, span: Any) -> Any:
            def one(state: TrainState, collected: Any, totals: Totals, budget: Budget) -> Any:
                return run_chunk(agent, env, state, totals, budget, span, None, collected)

            return over_runs(one, 1)(state, collected, totals, budget)

        with self._timed(), using(self.tuning):
            others = totals, self.budget, np.zeros(3, np.int32)
            self._ahead = OverlappedCollector(acts, learn, placed, others, compiler_options())
        self.compiled = self._ahead.learning

    def run(self, placed: TrainState, totals: Totals, span: Span) -> tuple[TrainState, Totals]:
        self.compile(placed, totals)
        start, end, total = span

        def others(index: int, previous: Any) -> tuple[Totals, Budget, np.ndarray]:
            one = np.array([start + index, start + index + 1, total], np.int32)
            return totals if previous is None else previous[1], self.budget, one

        latest = placed, totals, self._window
        with contextlib.closing(self._ahead.run(placed, others, end - start, end < total)) as each:
            for latest in each:
                if np.any(np.asarray(latest[1].fault)):
                    break
        self._window = latest[2]
        return latest[0], self.sharding.gather(latest[1])

    def close(self) -> None:
        self._ahead = None
        super().close()
