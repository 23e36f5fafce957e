"""What the command line prints when a run ends."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.cli import DONE, FAILED, INTERRUPTED
from jaxrl.cli.flags import resume_command
from jaxrl.runs.output.tables import table_text


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(table_text(columns, rows))


def describe(overrides: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in overrides.items())


def conclude(summary: dict[str, Any], folder: str, *more: str) -> int:
    """Prints the results, or the command that resumes with `more` flags. Gives the exit status."""
    statuses = {run["status"] for run in summary["runs"]}
    if jax.process_index() == 0:
        if "interrupted" in statuses:
            command = resume_command(folder, summary["agent"], summary["env"], *more)
            print(f"Stopped and saved. To go on:\n  {command}")
        else:
            _print_ranking(summary["runs"])
            _print_outcomes(summary["runs"])
            print(
                f"{summary['steps_per_second']:,.0f} steps/s over {summary['train_seconds']:.1f} s"
                f", after {summary['compile_seconds']:.1f} s of compiling. Saved in {folder}"
            )
    return INTERRUPTED if "interrupted" in statuses else FAILED if "diverged" in statuses else DONE


def _print_ranking(runs: list[dict[str, Any]]) -> None:
    """One row for each swept setting, best first, with medians over its seeds."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for run in runs:
        groups.setdefault(describe(run["overrides"]), []).append(run)
    others = sorted({name for run in runs for name in run["eval"] or {}} - {"return"})
    ranked = []
    for label, group in groups.items():
        done = [run for run in group if run["eval"]]
        count = f"{len(done)}" + (f" of {len(group)}" if len(done) < len(group) else "")
        if not done:
            quantity = group[0]["fault"]["quantity"]
            ranked.append((-np.inf, [label, count, f"diverged: non-finite {quantity}"]))
            continue
        returns = [run["eval"]["return"] for run in done]
        spread = f" ({min(returns):.4g} to {max(returns):.4g})" if len(done) > 1 else ""
        medians = [np.median([run["eval_greedy"]["return"] for run in done])]
        medians += [np.median([run["eval"].get(name, np.nan) for run in done]) for name in others]
        cells = [f"{np.median(returns):.4g}{spread}", *(f"{median:.4g}" for median in medians)]
        ranked.append((np.median(returns), [label, count, *cells]))
    ranked.sort(key=lambda entry: -entry[0])
    columns = ["rank", "settings", "seeds", "return", "greedy return", *others]
    skip = 0 if runs[0]["overrides"] else 2
    print("Final evaluation" + (", median over seeds:" if len(runs) > len(groups) else ":"))
    print_table(columns[skip:], ([str(n), *row][skip:] for n, (_, row) in enumerate(ranked, 1)))


def _print_outcomes(runs: list[dict[str, Any]]) -> None:
    """What the greedy policies arrived at, the commonest first."""
    counts = collections.Counter(run["outcome"] for run in runs if "outcome" in run)
    for text, count in counts.most_common():
        print(f"Greedy {text}" + (f" in {count} of {len(runs)} runs" if len(runs) > 1 else ""))
