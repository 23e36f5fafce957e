"""Trains one group chunk by chunk, and does the host's work between chunks."""

import functools
import io
import math
import time
from typing import Any

import jax
import numpy as np

from jaxrl.errors import BadInput
from jaxrl.runs.config.plan import Placement, stage_programs
from jaxrl.runs.config.seeding import seeded
from jaxrl.runs.execute import advice
from jaxrl.runs.execute.beginning import beginning, clear_after
from jaxrl.runs.execute.resident import Resident
from jaxrl.runs.execute.session import Session
from jaxrl.runs.execute.stopping import abandonable, largest
from jaxrl.runs.output.display import evaluating, warn, warn_if_cut
from jaxrl.runs.store.checkpoints import Checkpoints
from jaxrl.runs.store.folder import write_whole
from jaxrl.runs.store.metrics import PLACE
from jaxrl.runs.store.progress import Progress
from jaxrl.runs.store.schema import by_path
from jaxrl.training.loop import FAULTS
from jaxrl.training.program import Program, Span
from jaxrl.training.stacking import select
from jaxrl.training.trainer import iterations_for
from jaxrl.types import Stage, TrainState

CHUNK_SECONDS = 2.0  # so a request to stop is met soon
CHECKPOINT_SECONDS = 30.0
_SAVE_SHARE = 0.02  # of the time, at most, for checkpoints that are not asked for


class Group:
    """Runs that train in one program."""

    def __init__(self, session: Session, number: int, placement: Placement, title: str) -> None:
        runs = placement.runs
        self.session, self.runs, self.title = session, runs, title
        self.settings = session.config.run
        self.stages = stage_programs(runs, self.settings.steps, placement.devices)
        self.iterations = [iterations_for(s.agent, runs[0].env, s.steps) for s, _ in self.stages]
        self.checkpoints = Checkpoints(session.folder.checkpoints, number)
        self.episodes = self.settings.eval_episodes or runs[0].env.eval_episodes
        self.progress = self._restored()
        self.saved_update = self.progress.update
        self.save_due = time.monotonic() + CHECKPOINT_SECONDS
        self.mean_return = np.nan

    @property
    def has_work(self) -> bool:
        return self.progress.stage + 1 < len(self.stages) or self._left(self.progress) > 0

    def train(self) -> bool:
        """Trains to the end, unless asked to stop. Returns whether it got there."""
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
        """The closing evaluations, or none if a signal ends them: all else is saved by now."""
        with abandonable():
            if self.stages[-1][1].collector.evaluates_slowly:
                self.session.display.say(f"Evaluating on {self.episodes} episodes")
            return {"eval": self.evaluate(False), "eval_greedy": self.evaluate(True)}
        return {}

    def evaluate(self, greedy: bool, state: TrainState | None = None) -> dict[str, np.ndarray]:
        """Each run's means over fresh episodes, by default from its latest saved state."""
        program = self.stages[self.progress.stage][1]
        limit = self.settings.eval_max_length
        # With generators of its own, an evaluation takes no draws away from training.
        own_draws = seeded(self.runs[0].seed, self.progress.update)
        with own_draws, evaluating(self.session.display.say, limit):
            scores = program.evaluate(state or self.progress.latest, self.episodes, greedy, limit)
        warn_if_cut(scores["length"][self.progress.healthy], limit)
        return {name: values.mean(1) for name, values in scores.items()}

    def _left(self, progress: Progress) -> int:
        """The iterations that remain in the current stage."""
        return self.iterations[progress.stage] - progress.iteration

    def _restored(self) -> Progress:
        progress = beginning(self.session, self.runs, self.stages, self.checkpoints)
        if self._left(progress) < 0:
            raise BadInput(
                f"steps is the run's total, and it has done more than {self.settings.steps} "
                "already. Give a larger number."
            )
        largest(0)  # every process has read before the first one tidies up
        if self.session.logs is not None:
            clear_after(self.session, self.runs, progress, self.checkpoints)
        return progress

    def _enter(self, index: int) -> None:
        progress, (stage, program) = self.progress, self.stages[index]
        progress.latest = progress.best = program.init(index, stage, progress.latest)
        progress.stage, progress.iteration = index, 0
        progress.best_scores = [None] * len(self.runs)

    def _train_stage(self, stage: Stage, program: Program) -> bool:
        progress, env = self.progress, self.runs[0].env
        total = self.iterations[progress.stage]
        if progress.iteration >= total or not progress.healthy.any():
            return True
        steps = self.settings.log_every, self.settings.eval_every, self.settings.checkpoint_every
        log, evaluation, checkpoint = (n and iterations_for(stage.agent, env, n) for n in steps)
        self.session.display.begin(self.title + (f" {stage.name}" if len(self.stages) > 1 else ""))
        names, resident = program.metric_names(progress.latest), Resident(program, progress)
        if self.settings.eval_every and self.session.logs is not None:
            # It compiles beside the chunk.
            program.evaluator(progress.latest, self.episodes, False, self.settings.eval_max_length)
        program.compile(resident.placed, progress.device_totals(names))
        progress.compile_seconds += program.compile_seconds
        pace, seconds, logged_steps, stop = 1, 0.0, resident.env_steps.sum(), 0

        while progress.iteration < total and progress.healthy.any():
            save_due = not checkpoint and time.monotonic() > self.save_due
            stop, slowest, saves = largest(self.session.stop.is_set(), -pace, save_due)
            if stop:
                break
            start = progress.iteration
            marks = [(start // n + 1) * n for n in (log, evaluation, checkpoint) if n]
            end = min(total, start - slowest, *marks)
            began, steps_before = time.perf_counter(), resident.env_steps.sum()
            self._run_chunk(resident, names, (start, end, total))
            elapsed, steps_now = time.perf_counter() - began, resident.env_steps.sum()
            progress.train_seconds, seconds = progress.train_seconds + elapsed, seconds + elapsed
            pace = max(1, int(CHUNK_SECONDS * (end - start) / elapsed))

            evaluates = _reached(end, evaluation)
            if evaluates or _reached(end, log) or end == total:
                self._log(resident, float(steps_now - logged_steps) / seconds, evaluates)
                seconds, logged_steps = 0.0, steps_now
            if saves or _reached(end, checkpoint):
                self._save(resident)
            speed = (steps_now - steps_before) / elapsed
            left = (total - end) * elapsed / (end - start)
            self.session.display.advance(end / total, self.mean_return, speed, left)
        self._save(resident)
        return not stop

    def _run_chunk(self, resident: Resident, names: list[str], span: Span) -> None:
        progress = self.progress
        on_fault = functools.partial(self._report_fault, resident, span[2])
        try:
            totals = resident.run(progress.healthy, progress.device_totals(names), span, on_fault)
        except Exception:  # such as a simulator's; other processes would not join in a save
            if jax.process_count() == 1 and resident.is_between_chunks:
                self._save(resident)
            raise
        progress.keep_totals(names, totals)
        progress.update += span[1] - span[0]
        progress.iteration = span[1]

    def _report_fault(
        self, resident: Resident, total: int, run: int, fault: int, iteration: int
    ) -> None:
        quantity, update = FAULTS[fault], int(resident.updates[run]) + 1
        self.progress.faults[run] = {"quantity": quantity, "update": update}
        good = select(resident.playable(), run)  # all processes take part in fetching it
        if self.session.logs is None:
            return
        number, seed = self.runs[run].number, self.runs[run].seed
        path, data = self.session.folder.diverged / f"run-{number}.npz", io.BytesIO()
        warn(
            f"Run {number} (seed {seed}) diverged: non-finite {quantity} at update {update}. "
            f"Its checkpoint keeps the last good state, and the batch is in {path}."
        )
        batch = by_path(resident.program.window(run, good, iteration / total))
        np.savez_compressed(data, **{".".join(name): x for name, x in batch.items()})
        write_whole(path, data.getvalue())

    def _log(self, resident: Resident, steps_per_second: float, evaluates: bool) -> None:
        """All processes take part in fetching a state, but only the first has the scores."""
        progress, logs = self.progress, self.session.logs
        # An agent's metric may not take the place of a column that locates the row.
        means = {f"agent_{k}" if k in PLACE else k: x for k, x in progress.take_means().items()}
        scores, state = means["episode_return"], resident.playable() if evaluates else None
        if len(known := scores[progress.healthy & np.isfinite(scores)]):
            self.mean_return = known.mean()
        if self.settings.eval_every:
            figures = self.evaluate(False, state) if evaluates and logs is not None else {}
            means |= {f"eval_{name}": values for name, values in figures.items()}
            scores = figures.get("return", np.full(len(self.runs), np.nan))
        better = progress.enter_scores(scores) & (logs is not None)
        resident.keep_as_best(np.array(largest(*better), bool))
        if logs is None:
            return
        place = {"update": progress.update, "stage": progress.stage}
        counts = resident.env_steps.tolist()
        rows = [
            {"run": run.number, "env_steps": steps, **place, **_plain(select(means, index))}
            for index, (run, steps) in enumerate(zip(self.runs, counts, strict=True))
            if progress.faults[index] is None
        ]
        self.session.log(rows, steps_per_second)
        self.session.advise(advice.on_rewards(self.session.config, self.runs, means))
        if len(self.stages) == 1 and progress.healthy[0]:
            self.session.advise(advice.on_idle_rows(self.runs[0], counts[0], progress.iteration))

    def _save(self, resident: Resident) -> None:
        if self.progress.update == self.saved_update:
            return
        began = time.monotonic()
        resident.copy_to_host()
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
    """Python numbers, with only the digits that float32 holds."""
    return {name: type(x.item())(str(x)) for name, x in values.items()}
