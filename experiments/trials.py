"""A table of results that fills seed by seed, so that an experiment can stop, go on and grow.

A seed that is in the table is never trained again. To repeat one, delete its row and its folder.
Budgets count idle steps too, so that every seed takes the same number of updates.
"""

import dataclasses
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from tables import RESULTS, Row, read, replace_rows

import jaxrl
from jaxrl.runs.output.aggregates import interquartile_mean

FIRST_SEED = 100  # lower ones are for tuning
_KEY = ("env", "method", "seed")


@dataclasses.dataclass
class Trials:
    """NAME.csv has each seed's final evaluation."""

    name: str
    runs: Path  # where the run folders go
    results: Path = RESULTS

    def folder(self, env: str, method: str, seed: int) -> Path:
        return self.runs / env.replace(":", "-") / method.replace(" ", "-") / str(seed)

    def fill(
        self,
        env: str,
        method: str,
        seeds: int,
        agent: Any,
        extra: Callable[[Path], Row] = lambda folder: {},
        **settings: Any,
    ) -> None:
        """Trains the missing seeds. `extra` reads more figures from a finished run."""
        stored = {int(row["seed"]) for row in self.rows(env, method)}
        for seed in sorted({*range(FIRST_SEED, FIRST_SEED + seeds)} - stored):
            folder = self.folder(env, method, seed)
            place = {"env": env, "method": method, "seed": seed}
            run, seconds = _finish(folder, agent, env, seed=seed, **settings)
            scores = {"env_steps": run["env_steps"], "cpu_seconds": seconds} | run["eval"]
            scores |= extra(folder)
            replace_rows(self._path(), [place | _short(scores)], _KEY)

    def rows(self, env: str, method: str) -> list[Row]:
        return [x for x in read(self._path()) if (x["env"], x["method"]) == (env, method)]

    def report(self, env: str, methods: Iterable[str], *figures: str) -> None:
        """Prints each figure's interquartile mean, its 95% interval, the median and the range."""
        for method in methods:
            for figure in figures:
                if values := [float(x[figure]) for x in self.rows(env, method) if x.get(figure)]:
                    mean, low, high = interquartile_mean([values])
                    print(
                        f"{env}, {method}, {figure}: IQM {mean:.4g} [{low:.4g}, {high:.4g}], "
                        f"median {np.median(values):.4g}, from {min(values):.4g} "
                        f"to {max(values):.4g}, {len(values)} seeds"
                    )

    def _path(self) -> Path:
        return self.results / f"{self.name}.csv"


def _finish(folder: Path, agent: Any, env: str, **settings: Any) -> tuple[Row, int | str]:
    """The run's summary, and its CPU seconds if it was trained in one go."""
    start, is_new, summary = time.process_time(), not folder.exists(), folder / "summary.json"
    if is_new:
        jaxrl.runs.run(agent, env, folder, count_idle_steps=True, **settings)
    elif not summary.exists() or _run(summary)["status"] in ("interrupted", "stopped"):
        jaxrl.runs.resume(folder, agent=agent, env=env)
    if (run := _run(summary))["status"] != "finished":
        raise SystemExit(f"{folder} is {run['status']}, and has no row yet.")
    return run, round(time.process_time() - start) if is_new else ""


def _run(summary: Path) -> Row:
    return json.loads(summary.read_text())["runs"][0]


def _short(row: Row) -> Row:
    whole = ("env_steps", "cpu_seconds", "weights")
    return {name: x if name in whole else f"{float(x):.4g}" for name, x in row.items()}
