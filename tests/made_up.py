"""Run folders with given scores and no training behind them."""

import csv
import itertools
import json
import math

import numpy as np
import tomli_w

ROWS = 20


def made_up(path, scores, agent="ppo", env="CartPole-v1", *, start=10.0, **settings):
    """Each run's return rises from `start` to its score. A score may be a status instead."""
    sweep = settings.get("sweep", {})
    combinations = [dict(zip(sweep, x, strict=True)) for x in itertools.product(*sweep.values())]
    table = {"format": 1, "agent": agent, "env": env, "steps": 1000, "seed": 0, **settings}
    table |= {"seeds": len(scores) // len(combinations), "log_every": table["steps"] // ROWS}
    runs = itertools.product(combinations, range(table["seed"], table["seed"] + table["seeds"]))
    entries, rows = [], []
    for number, ((overrides, seed), score) in enumerate(zip(runs, scores, strict=True)):
        status = score if isinstance(score, str) else "finished"
        entry = {
            "seed": seed,
            "overrides": overrides,
            "status": status,
            "env_steps": table["steps"],
        }
        entries.append(entry | {"eval": None, "eval_greedy": None})
        end = score if status == "finished" else start
        if status in ("finished", "stopped"):
            entries[-1] |= {"eval": {"return": end}, "eval_greedy": {"return": end + 1}}
        returns = start + (end - start) * np.sin(np.linspace(0, math.pi / 2, ROWS))
        rows += [(number, n * table["log_every"], x, n, 0) for n, x in enumerate(returns, 1)]
    table |= {"env_options": table.pop("env_options", {}), "sweep": table.pop("sweep", {})}
    path.mkdir(parents=True)
    (path / "config.toml").write_text(tomli_w.dumps(table), "utf-8")
    (path / "summary.json").write_text(json.dumps({"runs": entries}))
    with open(path / "metrics.csv", "w", newline="") as file:
        header = ["run", "env_steps", "episode_return", "update", "stage"]
        csv.writer(file).writerows([header, *sorted(rows, key=lambda row: row[1])])
    return path
