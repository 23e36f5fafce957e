"""Trains one wave chunk by chunk, and does the host's work between chunks."""

import dataclasses
import io
import math
import threading
import time
from typing import Any

import numpy as np

from jaxrl.errors import BadInput
from jaxrl.runs.checkpoints import Checkpoints, named_arrays
from jaxrl.runs.config import Config, Run
from jaxrl.runs.display import Display, warn, warn_if_cut
from jaxrl.runs.folder import Folder, write_whole
from jaxrl.runs.logs import Logs
from jaxrl.runs.machine import devices_for
from jaxrl.runs.plan import stage_programs
from jaxrl.runs.resident import Resident
from jaxrl.runs.reuse import reused_state
from jaxrl.runs.standing import Standing
from jaxrl.runs.stopping import abandonable, largest
from jaxrl.training.chunk import Totals
from jaxrl.training.loop import FAULTS
from jaxrl.training.program import Program, Span, select, stack
from jaxrl.training.trainer import iterations_for
from jaxrl.types import Stage, TrainState

CHUNK_SECONDS = 2.0  # so a request to stop is met soon
CHECKPOINT_SECONDS = 30.0
_SAVE_SHARE = 0.02  # of the time, at most, for checkpoints that are not asked for


@dataclasses.dataclass
class Session:
    """What the waves of one process share. Only the first process has logs, and writes."""

    config: Config
    folder: Folder
    display: Display
    logs: Logs | None
    stop: threading.Event


class Wave:
    """Runs that train in one program."""

    def __init__(self, session: Session, number: int, runs: list[Run], title: str) -> None:
        self.session, self.runs, self.title = session, runs, title
        self.settings = session.config.run
        self.stages = stage_programs(runs, self.settings.steps, devices_for(session.config, runs))
        self.iterations = [iterations_for(s.agent, runs[0].env, s.steps) for s, _ in self.stages]
        self.checkpoints = Checkpoints(session.folder.checkpoints, number)
        self.episodes = self.settings.eval_episodes or runs[0].env.eval_episodes
        self.standing = self._restored()
        self.saved_update = self.standing.update
        self.save_due = time.monotonic() + CHECKPOINT_SECONDS
        self.mean_return = np.nan

    @property
    def has_work(self) -> bool:
        return self.standing.stage + 1 < len(self.stages) or self._left(self.standing) > 0

    def train(self) -> bool:
        """Trains to the end, unless asked to stop. Returns whether it got there."""
        standing = self.standing
        for index, (stage, program) in enumerate(self.stages):
            if index > standing.stage:
                self._enter(index)
            if index == standing.stage:
                reached_end = self._train_stage(stage, program)
                program.close()
                if not reached_end or not standing.healthy.any():
                    return reached_end
        return True

    def final_scores(self) -> dict[str, dict[str, np.ndarray]]:
        """The closing evaluations, or none if a signal ends them: all else is saved by now."""
        with abandonable():
            if self.runs[0].env.on_host:  # where it can take longer than the training did
                self.session.display.say(f"Evaluating on {self.episodes} episodes")
            return {"eval": self.evaluate(False), "eval_greedy": self.evaluate(True)}
        return {}

    def evaluate(self, greedy: bool, state: TrainState | None = None) -> dict[str, np.ndarray]:
        """Each run's means over fresh episodes, by default from its latest saved state."""
        program = self.stages[self.standing.stage][1]
        scores = program.evaluate(state or self.standing.latest, self.episodes, greedy)
        warn_if_cut(scores["length"][self.standing.healthy])
        return {name: values.mean(1) for name, values in scores.items()}

    def _left(self, standing: Standing) -> int:
        """The iterations that remain in the current stage."""
        return self.iterations[standing.stage] - standing.iteration

    def _restored(self) -> Standing:
        programs, logs = [program for _, program in self.stages], self.session.logs
        found = self.checkpoints.restore(warn)
        if found is None and self.settings.reuse is not None:
            previous = stack([reused_state(self.session.config, self.runs)] * len(self.runs))
            index, (stage, program) = len(programs) - 1, self.stages[-1]
            standing = Standing.at_start(program.init(index, stage, previous))
            standing.stage = index
        elif found is None:
            programs[0].start_compiling()
            standing = Standing.at_start(programs[0].init())
        else:
            standing = Standing.from_saved(found[1], programs)
        if self._left(standing) < 0:
            raise BadInput(
                f"steps is the run's total, and it has done more than {self.settings.steps} "
                "already. Give a larger number."
            )
        largest(0)  # every process has read before the first one tidies up
        if logs is not None:
            self.checkpoints.keep_only(
                [u for u in self.checkpoints.updates() if u <= standing.update]
            )
            logs.rewind([run.number for run in self.runs], standing.update)
        return standing

    def _enter(self, index: int) -> None:
        standing, (stage, program) = self.standing, self.stages[index]
        standing.latest = standing.best = program.init(index, stage, standing.latest)
        standing.stage, standing.iteration = index, 0
        standing.best_scores = [None] * len(self.runs)

    def _train_stage(self, stage: Stage, program: Program) -> bool:
        standing, env = self.standing, self.runs[0].env
        total = self.iterations[standing.stage]
        if standing.iteration >= total or not standing.healthy.any():
            return True
        steps = self.settings.log_every, self.settings.eval_every, self.settings.checkpoint_every
        log, evaluation, checkpoint = (n and iterations_for(stage.agent, env, n) for n in steps)
        self.session.display.begin(self.title + (f" {stage.name}" if len(self.stages) > 1 else ""))
        names, resident = program.metric_names(standing.latest), Resident(program, standing)
        if self.settings.eval_every and self.session.logs is not None:
            program.evaluator(standing.latest, self.episodes, False)  # beside the chunk's compiling
        program.compile(resident.placed, standing.device_totals(names))
        standing.compile_seconds += program.compile_seconds
        pace, seconds, logged_steps, stop = 1, 0.0, resident.env_steps.sum(), 0

        while standing.iteration < total and standing.healthy.any():
            save_due = not checkpoint and time.monotonic() > self.save_due
            stop, slowest, saves = largest(self.session.stop.is_set(), -pace, save_due)
            if stop:
                break
            start = standing.iteration
            marks = [(start // n + 1) * n for n in (log, evaluation, checkpoint) if n]
            end = min(total, start - slowest, *marks)
            began, steps_before = time.perf_counter(), resident.env_steps.sum()
            self._run_chunk(resident, names, (start, end, total))
            elapsed, steps_now = time.perf_counter() - began, resident.env_steps.sum()
            standing.train_seconds, seconds = standing.train_seconds + elapsed, seconds + elapsed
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
        standing = self.standing
        before = standing.device_totals(names)
        totals = resident.run(before, span)
        for run, good, progress in resident.rewind(before, totals, span):
            self._report_fault(resident.program, run, select(good, run), totals, progress)
        standing.keep_totals(names, totals)
        standing.update += span[1] - span[0]
        standing.iteration = span[1]

    def _report_fault(
        self, program: Program, run: int, good: TrainState, totals: Totals, progress: float
    ) -> None:
        quantity, update = FAULTS[totals.fault[run]], int(totals.fault_update[run]) + 1
        self.standing.faults[run] = {"quantity": quantity, "update": update}
        if self.session.logs is None:
            return
        number, seed = self.runs[run].number, self.runs[run].seed
        path, data = self.session.folder.diverged / f"run-{number}.npz", io.BytesIO()
        warn(
            f"Run {number} (seed {seed}) diverged: non-finite {quantity} at update {update}. "
            f"Its checkpoint keeps the last good state, and the batch is in {path}."
        )
        np.savez_compressed(data, **named_arrays(program.window(run, good, progress)))
        write_whole(path, data.getvalue())

    def _log(self, resident: Resident, steps_per_second: float, evaluates: bool) -> None:
        """All processes take part in fetching a state, but only the first has the scores."""
        standing, logs = self.standing, self.session.logs
        means = standing.take_means()
        scores, state = means["episode_return"], resident.playable() if evaluates else None
        if len(known := scores[standing.healthy & np.isfinite(scores)]):
            self.mean_return = known.mean()
        if self.settings.eval_every:
            figures = self.evaluate(False, state) if evaluates and logs is not None else {}
            means |= {f"eval_{name}": values for name, values in figures.items()}
            scores = figures.get("return", np.full(len(self.runs), np.nan))
        better = standing.enter_scores(scores) & (logs is not None)
        resident.keep_as_best(np.array(largest(*better), bool))
        if logs is None:
            return
        place = {"update": standing.update, "stage": standing.stage}
        counts = resident.env_steps.tolist()
        rows = [
            {"run": run.number, "env_steps": steps, **place, **_plain(select(means, index))}
            for index, (run, steps) in enumerate(zip(self.runs, counts, strict=True))
            if standing.faults[index] is None
        ]
        logs.write(rows, steps_per_second)

    def _save(self, resident: Resident) -> None:
        if self.standing.update == self.saved_update:
            return
        began = time.monotonic()
        resident.copy_to_host()
        if self.session.logs is not None:
            self.session.logs.sync()
            self.standing.save(self.checkpoints)
        self.saved_update, now = self.standing.update, time.monotonic()
        wait = max(CHECKPOINT_SECONDS, (now - began) / _SAVE_SHARE)
        self.save_due = math.inf if self.session.logs is None else now + wait


def _reached(iteration: int, interval: int | None) -> bool:
    return interval is not None and iteration % interval == 0


def _plain(values: dict[str, Any]) -> dict[str, int | float]:
    """Python numbers, with only the digits that float32 holds."""
    return {name: type(x.item())(str(x)) for name, x in values.items()}
