"""Trains a group of runs, which share one compiled program.

Training proceeds in chunks, each of which is one compiled call that runs many updates. Logging,
evaluation and checkpoints happen between chunks.
"""

import functools
import importlib
import io
import math
import time
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxrl.errors import BadInput, warn
from jaxrl.runs.config.plan import Placement, stage_programs
from jaxrl.runs.config.seeding import seeded
from jaxrl.runs.execute.beginning import beginning, clear_after
from jaxrl.runs.execute.device_states import DeviceStates
from jaxrl.runs.execute.session import Session
from jaxrl.runs.execute.stopping import abandonable, max_over_processes
from jaxrl.runs.output.display import evaluating, warn_if_cut
from jaxrl.runs.store.checkpoints import Checkpoints
from jaxrl.runs.store.folder import write_whole
from jaxrl.runs.store.metrics import PLACE
from jaxrl.runs.store.progress import Progress
from jaxrl.runs.store.schema import by_path
from jaxrl.training.chunk import Budget
from jaxrl.training.loop import FAULTS
from jaxrl.training.program import Program, Span
from jaxrl.training.stacking import select
from jaxrl.types import Stage, TrainState

CHUNK_SECONDS = 2.0  # short, so that a request to stop takes effect soon
CHECKPOINT_SECONDS = 30.0
_SAVE_SHARE = 0.02  # the largest fraction of the time that automatic checkpoints may take


class Group:
    """Runs that train in one program."""

    def __init__(self, session: Session, number: int, placement: Placement, title: str) -> None:
        runs = placement.runs
        self.session, self.runs, self.title = session, runs, title
        self.settings = session.config.run
        self.stages = stage_programs(runs, self.settings.steps, placement.devices)
        self.batches = [math.prod(s.agent.batch_shape(runs[0].env.spec)) for s, _ in self.stages]
        self.checkpoints = Checkpoints(session.folder.checkpoints, number)
        self.episodes = self.settings.eval_episodes or runs[0].env.eval_episodes
        self._restore()
        self.saved_update = self.progress.update
        self.save_due = time.monotonic() + CHECKPOINT_SECONDS
        self.mean_return = np.nan

    @property
    def has_work(self) -> bool:
        progress = self.progress
        is_last = progress.stage + 1 == len(self.stages)
        return not is_last or self._left(progress, progress.env_steps).max() > 0

    def train(self) -> bool:
        """Trains to the end, unless asked to stop. Returns whether the end was reached."""
        progress = self.progress
        for index, (stage, program) in enumerate(self.stages):
            if index > progress.stage:
                self._enter(index)
            if index == progress.stage:
                with seeded(self.runs[0].seed, progress.update, jax.process_index()):
                    reached_end = self._train_stage(stage, program)
                program.close()
                if not reached_end or not progress.healthy.any():
                    return reached_end
        return True

    def final_scores(self) -> dict[str, dict[str, np.ndarray]]:
        """Runs the final evaluations.

        If a signal interrupts them, the result is empty. Everything else has been saved by then.
        """
        with abandonable():
            if self.stages[-1][1].on_host:
                self.session.display.say(f"Evaluating on {self.episodes} episodes")
            return {"eval": self.evaluate(False), "eval_greedy": self.evaluate(True)}
        return {}

    def evaluate(
        self, greedy: bool, state: TrainState | None = None, chosen: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Returns each `chosen` run's mean scores over new episodes, and NaN for the other runs.

        By default, every run that has not diverged is evaluated in its latest saved state.
        """
        progress, limit = self.progress, self.settings.eval_max_length
        program, chosen = (
            self.stages[progress.stage][1],
            progress.healthy if chosen is None else chosen,
        )
        # An evaluation has its own random generators, so that it does not affect training.
        own_draws = seeded(self.runs[0].seed, progress.update)
        with own_draws, evaluating(self.session.display.say, limit):
            scores = program.evaluate(
                state or progress.latest, chosen, self.episodes, greedy, limit
            )
        warn_if_cut(scores["length"], limit)
        places = chosen.cumsum() - 1
        return {name: np.where(chosen, x.mean(1)[places], np.nan) for name, x in scores.items()}

    def _done(self, progress: Progress, env_steps: ArrayLike) -> np.ndarray:
        """Returns the steps that each run has taken in this stage, given its environment steps."""
        if self.settings.count_idle_steps:
            return np.full(len(self.runs), progress.iteration * self.batches[progress.stage])
        return np.subtract(env_steps, progress.stage_start)

    def _left(self, progress: Progress, env_steps: ArrayLike) -> np.ndarray:
        """Returns the iterations that each run needs to end the stage, assuming no reset steps."""
        steps = self.stages[progress.stage][0].steps
        return -((self._done(progress, env_steps) - steps) // self.batches[progress.stage])

    def _restore(self) -> None:
        progress, drops = beginning(self.session, self.runs, self.stages, self.checkpoints)
        self.progress = progress
        if self._left(progress, progress.env_steps).min() < 0:
            raise BadInput(
                f"steps is the run's total, and it has done more than {self.settings.steps} "
                "already. Give a larger number."
            )
        max_over_processes(0)  # waits until every process has read, before the first cleans up
        if self.session.logs is not None:
            clear_after(self.session, self.runs, progress, self.checkpoints)
            if drops and self.has_work:
                kept = self.session.folder.set_aside(self.checkpoints.path / str(progress.update))
                self.session.warn(f"A copy of the checkpoint as it was is {kept}.")

    def _enter(self, index: int) -> None:
        progress, (stage, program) = self.progress, self.stages[index]
        progress.latest = progress.best = program.init(index, stage, progress.latest)
        progress.stage, progress.iteration, progress.stage_start = index, 0, progress.env_steps
        progress.best_scores = [None] * len(self.runs)

    def _train_stage(self, stage: Stage, program: Program) -> bool:
        """Trains one stage, and returns whether it reached the end.

        A chunk ends before any run can pass its total steps or its next evaluation. A run that has
        reached its total waits for the others.
        """
        progress, settings, batch = self.progress, self.settings, self.batches[self.progress.stage]
        left = self._left(progress, progress.env_steps)
        if not (active := progress.healthy & (left > 0)).any():
            return True
        steps = settings.log_every, settings.checkpoint_every
        log, checkpoint = (n and -(-n // batch) for n in steps)
        self.session.display.begin(self.title + (f" {stage.name}" if len(self.stages) > 1 else ""))
        names, states = program.metric_names, DeviceStates(program, progress)
        valid_steps = 0 if settings.count_idle_steps else stage.steps
        program.budget = Budget.of(progress.stage_start, valid_steps)
        if (every := settings.eval_every) and not progress.update:
            self._log(states, names, active, active, math.nan)  # while the chunk compiles
        if program is self.stages[-1][1] and not program.on_host:
            self._prepare_the_end(program)
        program.compile(states.placed, progress.device_totals(names))
        progress.compile_seconds += program.compile_seconds
        pace, seconds, logged_steps, stop = 1, 0.0, states.env_steps.sum(), 0

        while active.any():
            save_due = not checkpoint and time.monotonic() > self.save_due
            stop, slowest, saves = max_over_processes(self.session.stop.is_set(), -pace, save_due)
            if stop:
                break
            start, before = progress.iteration, states.env_steps
            marks = [(start // n + 1) * n for n in (log, checkpoint) if n]
            marks += [start - ((before[active] % every).max() - every) // batch] if every else []
            end = int(min(start + left[active].min(), start - slowest, *marks))
            began = time.perf_counter()
            self._run_chunk(states, names, active, (start, end, start + int(left[active].max())))
            elapsed, now = time.perf_counter() - began, states.env_steps
            progress.train_seconds, seconds = progress.train_seconds + elapsed, seconds + elapsed
            pace = max(1, int(CHUNK_SECONDS * (end - start) / elapsed))

            trained, left = active & progress.healthy, self._left(progress, now)
            active = trained & (left > 0)
            ended = trained & ~active
            evaluated = ended | trained & (now // every > before // every) if every else ended
            if (logged := trained if _reached(end, log) else evaluated).any():
                speed = float(now.sum() - logged_steps) / seconds
                self._log(states, names, logged, evaluated, speed)
                seconds, logged_steps = 0.0, now.sum()
            if saves or _reached(end, checkpoint):
                self._save(states)
            done = self._done(progress, now).min(where=active, initial=stage.steps) / stage.steps
            wait = left.max(where=active, initial=0) * elapsed / (end - start)
            self.session.display.advance(
                done, self.mean_return, (now - before).sum() / elapsed, wait
            )
        self._save(states)
        return not stop

    def _prepare_the_end(self, program: Program) -> None:
        """Prepares the final evaluation and imports its libraries while the chunk compiles."""
        progress, limit = self.progress, self.settings.eval_max_length
        program.evaluator(progress.latest, progress.healthy, self.episodes, limit)
        if self.session.logs is not None:
            importlib.import_module("matplotlib.backends.backend_agg")
            importlib.import_module("matplotlib.figure")
            if self.settings.tensorboard:
                importlib.import_module("tensorboardX")

    def _run_chunk(
        self, states: DeviceStates, names: list[str], active: np.ndarray, span: Span
    ) -> None:
        progress = self.progress
        on_fault = functools.partial(self._report_fault, states, span[2])
        try:
            totals = states.run(active, progress.device_totals(names), span, on_fault)
        except Exception:  # such as a simulator's error; other processes would not join a save
            if jax.process_count() == 1 and states.is_between_chunks:
                self._save(states)
            raise
        progress.keep_totals(names, totals, active & progress.healthy)
        progress.update += span[1] - span[0]
        progress.iteration = span[1]

    def _report_fault(
        self, states: DeviceStates, total: int, run: int, fault: int, iteration: int
    ) -> None:
        quantity, update = FAULTS[fault], int(states.updates[run]) + 1
        self.progress.faults[run] = {"quantity": quantity, "update": update}
        good = select(states.playable(), run)  # all processes take part in fetching it
        if self.session.logs is None:
            return
        number, seed = self.runs[run].number, self.runs[run].seed
        path, data = self.session.folder.diverged / f"run-{number}.npz", io.BytesIO()
        warn(
            f"Run {number} (seed {seed}) diverged: non-finite {quantity} at update {update}. "
            f"Its checkpoint keeps the last good state, and the batch is in {path}."
        )
        budget = select(states.program.budget, run)
        done = budget.progress(good.env_steps, np.float32(iteration) / np.float32(total))
        batch = by_path(states.program.window(run, good, float(done)))
        np.savez_compressed(data, **{".".join(name): x for name, x in batch.items()})
        write_whole(path, data.getvalue())

    def _log(
        self,
        states: DeviceStates,
        names: list[str],
        logged: np.ndarray,
        evaluated: np.ndarray,
        steps_per_second: float,
    ) -> None:
        """Writes a row of metrics for each `logged` run.

        With `eval_every`, the `evaluated` runs are scored as well. All processes take part in
        fetching a state, but only the first process has the scores.
        """
        progress, logs = self.progress, self.session.logs
        means = progress.take_means(names, logged)
        # An agent's metric must not replace one of the columns that identify the row.
        means = {f"agent_{k}" if k in PLACE else k: x for k, x in means.items()}
        scores = np.where(logged, means["episode_return"], np.nan)
        if len(known := scores[np.isfinite(scores)]):
            self.mean_return = known.mean()
        if self.settings.eval_every:
            state = states.playable() if evaluated.any() else None
            figures = self.evaluate(False, state, evaluated) if state and logs else {}
            means |= {f"eval_{name}": values for name, values in figures.items()}
            scores = figures.get("return", np.full(len(self.runs), np.nan))
        better = progress.enter_scores(scores) & (logs is not None)
        states.keep_as_best(np.array(max_over_processes(*better), bool))
        if logs is None:
            return
        counts = {"env_steps": states.env_steps, "update": states.updates}
        rows = [
            {"run": self.runs[index].number, **_plain(select(counts, index))}
            | {"stage": progress.stage, **_plain(select(means, index))}
            for index in np.flatnonzero(logged)
        ]
        self.session.log(rows, steps_per_second)

    def _save(self, states: DeviceStates) -> None:
        if self.progress.update == self.saved_update:
            return
        began = time.monotonic()
        states.copy_to_host()
        if self.session.logs is not None:
            self.session.logs.sync()
            programs, numbers = [each for _, each in self.stages], [run.number for run in self.runs]
            self.progress.save(self.checkpoints, programs, numbers, self.session.config_text)
        self.saved_update, now = self.progress.update, time.monotonic()
        wait = max(CHECKPOINT_SECONDS, (now - began) / _SAVE_SHARE)
        self.save_due = math.inf if self.session.logs is None else now + wait


def _reached(iteration: int, interval: int | None) -> bool:
    return interval is not None and iteration % interval == 0


def _plain(values: dict[str, Any]) -> dict[str, int | float]:
    """Converts the values to Python numbers, with only the digits that float32 holds."""
    return {name: type(x.item())(str(x)) for name, x in values.items()}
