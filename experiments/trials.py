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
from jaxrl.runs.store.metrics import read_metrics

FIRST_SEED = 100  # lower ones are for tuning
_KEY = ("env", "method", "seed")
_THINNING = 3  # a stored curve has every third row of the log


@dataclasses.dataclass
class Trials:
    """NAME.csv has each seed's final evaluation, and NAME_curves.csv its `metrics` over time."""

    name: str
    runs: Path  # where the run folders go
    metrics: tuple[str, ...] = ("episode_return",)
    results: Path = RESULTS
    first_seed: int = FIRST_SEED

    def folder(self, env: str, method: str, seed: int | None = None) -> Path:
        seed = seed or self.first_seed
        return self.runs / env.replace(":", "-") / method.replace(" ", "-") / str(seed)

    def fill(
        self,
        env: str,
        method: str,
        seeds: int,
        agent: Any,
        extra: Callable[[Path], Row] = lambda folder: {},
        source: str | None = None,
        **settings: Any,
    ) -> None:
        """Trains the missing seeds. `extra` reads more figures from a finished run, and
        `source` is the environment to train on, if it is not the one that `env` names."""
        stored = {int(row["seed"]) for row in self.rows(env, method)}
        for seed in sorted({*range(self.first_seed, self.first_seed + seeds)} - stored):
            folder = self.folder(env, method, seed)
            place = {"env": env, "method": method, "seed": seed}
            run, seconds = _finish(folder, agent, source or env, seed=seed, **settings)
            log = read_metrics(folder / "metrics.csv")[1][::-_THINNING][::-1]
            points = [
                {"env_steps": row["env_steps"]} | {x: row[x] for x in self.metrics if row.get(x)}
                for row in log
            ]
            # Of the metrics, those that no evaluation reports count as they were last logged.
            last = {x: value for x, value in points[-1].items() if not x.startswith("episode_")}
            scores = last | {"cpu_seconds": seconds} | run["eval"] | extra(folder)
            if self.metrics:
                replace_rows(self._path("_curves"), [place | _short(x) for x in points], _KEY)
            replace_rows(self._path(), [place | _short(scores)], _KEY)

    def rows(self, env: str, method: str, suffix: str = "") -> list[Row]:
        return [x for x in read(self._path(suffix)) if (x["env"], x["method"]) == (env, method)]

    def curves(self, env: str, method: str, metric: str) -> list[np.ndarray]:
        """[points, 2] for each seed: the steps and the metric."""
        found: dict[str, list[tuple[str, str]]] = {}
        for row in self.rows(env, method, "_curves"):
            if np.isfinite(float(row.get(metric) or "nan")):  # NaN before any episode has ended
                found.setdefault(row["seed"], []).append((row["env_steps"], row[metric]))
        return [np.array(points, float) for points in found.values()]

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

    def _path(self, suffix: str = "") -> Path:
        return self.results / f"{self.name}{suffix}.csv"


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
