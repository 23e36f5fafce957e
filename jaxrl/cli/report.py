"""What the command line prints when a run ends."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.cli import DONE, FAILED, INTERRUPTED
from jaxrl.cli.flags import resume_command
from jaxrl.runs.output.scores import final_score
from jaxrl.runs.output.tables import table_text


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(table_text(columns, rows))


def describe(overrides: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in overrides.items())


def conclude(summary: dict[str, Any], folder: str, *more: str) -> int:
    """Prints the results of a run, and returns the exit status.

    For an interrupted run it prints the command that resumes it, with the flags in `more`.
    """
    statuses = {run["status"] for run in summary["runs"]}
    if jax.process_index() == 0:
        if "interrupted" in statuses:
            command = resume_command(folder, summary["agent"], summary["env"], *more)
            print(f"Stopped and saved. To continue:\n  {command}")
        else:
            _print_ranking(summary["runs"])
            _print_outcomes(summary["runs"])
            print(
                f"{summary['steps_per_second']:,.0f} steps/s over {summary['train_seconds']:.1f} s"
                f", after {summary['compile_seconds']:.1f} s of compiling. Saved in {folder}"
            )
    return INTERRUPTED if "interrupted" in statuses else FAILED if "diverged" in statuses else DONE


def _print_ranking(runs: list[dict[str, Any]]) -> None:
    """Prints a row for each combination of swept values, best first, with medians over seeds."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for run in runs:
        groups.setdefault(describe(run["overrides"]), []).append(run)
    others = sorted({name for run in runs for name in run["eval"] or {}} - {"return"})
    ranked = sorted(groups, key=lambda label: _merit(groups[label]), reverse=True)
    rows = ([str(n), label, *_cells(groups[label], others)] for n, label in enumerate(ranked, 1))
    columns = ["rank", "settings", "seeds", "return", "greedy return", *others]
    skip = 0 if runs[0]["overrides"] else 2
    print("Final evaluation" + (", median over seeds:" if len(runs) > len(groups) else ":"))
    print_table(columns[skip:], (row[skip:] for row in rows))


def _returns(seeds: list[dict[str, Any]], evaluation: str = "eval") -> np.ndarray:
    return np.array([final_score(run, evaluation, "return") for run in seeds])


def _merit(seeds: list[dict[str, Any]]) -> tuple[float, ...]:
    """Returns the sort key: the median return, then fewer diverged seeds, then the best seed."""
    returns = _returns(seeds)
    return float(np.median(returns)), np.isfinite(returns).mean(), returns.max()


def _cells(seeds: list[dict[str, Any]], others: list[str]) -> list[str]:
    """Returns the cells of one row.

    The metrics in `others` have no worst value to give a diverged seed, so their medians cover only
    the seeds that finished.
    """
    returns = _returns(seeds)
    done = [run["eval"] for run, x in zip(seeds, returns, strict=True) if x > -np.inf]
    count = f"{len(done)}" + (f" of {len(seeds)}" if len(done) < len(seeds) else "")
    if not done:
        quantity = seeds[0].get("fault", {}).get("quantity", "return")
        return [count, f"diverged: non-finite {quantity}"]
    spread = f" ({_figure(returns.min())} to {_figure(returns.max())})" if len(seeds) > 1 else ""
    medians = [np.median(_returns(seeds, "eval_greedy"))]
    medians += [np.median([scores.get(name, np.nan) for scores in done]) for name in others]
    return [count, _figure(np.median(returns)) + spread, *map(_figure, medians)]


def _figure(value: Any) -> str:
    return "diverged" if value == -np.inf else f"{value:.4g}"


def _print_outcomes(runs: list[dict[str, Any]]) -> None:
    """Prints the outcomes of the greedy policies, the most common first."""
    counts = collections.Counter(run["outcome"] for run in runs if "outcome" in run)
    for text, count in counts.most_common():
        print(f"Greedy {text}" + (f" in {count} of {len(runs)} runs" if len(runs) > 1 else ""))
