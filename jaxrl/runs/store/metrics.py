"""Reads metrics.csv, which a crash, an editor or a spreadsheet may have altered."""

import csv
import io
import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.errors import BadInput

LEADING = ["run", "env_steps", "episode_return", "episode_length"]
PLACE = ("run", "env_steps", "update", "stage")  # these identify a row; the rest are metrics

Gap = tuple[int, int]  # rows are missing between these two counts of steps


def read_metrics(
    path: Path, *, runs: float = math.inf, warn: Callable[[str], None] | None = None
) -> tuple[list[str], list[dict[str, str]]]:
    """Returns the columns and the rows as text. Raises `BadInput` at the first invalid line.

    Args:
        runs: The number of runs, if it is known.
        warn: Called if the last line is incomplete, in which case that line is left out.
    """
    try:
        text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}, is not UTF-8 text. Save it as UTF-8.") from None
    reader = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True)
    try:
        cut = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise BadInput(f"{path}, line {reader.line_num}: {error}. Correct that line.") from None
    lines = [(line, cells) for line, cells in cut if any(cells)]
    if lines and not text.endswith(("\n", "\r")) and _is_unfinished(lines):
        line = lines.pop()[0]
        if warn is not None:
            warn(f"{path}, line {line}, was never finished, and is left out.")
    if not lines:
        return list(LEADING), []
    (line, header), *body = lines
    columns = list(filter(None, header))  # a spreadsheet may add empty columns
    if len(set(columns)) < len(columns) or (body and not set(PLACE) <= set(columns)):
        raise BadInput(
            f"{path}, line {line}, must name each column once, {', '.join(PLACE)} among them, "
            "with commas between. Save the file with commas, and with that line first: any run "
            "with the same settings has it."
        )
    seen: dict[tuple[str, ...], int] = {}
    rows = []
    for line, cells in body:
        values = [x for n, x in enumerate(cells) if x or any(header[n : n + 1])]
        row = dict(zip(columns, values, strict=False))
        row |= {name: row[name].removesuffix(".0") for name in PLACE if name in row}  # from pandas
        fault = _fault(row, len(values) - len(columns), runs)
        if (
            not fault
            and (first := seen.setdefault(tuple(map(row.__getitem__, PLACE)), line)) < line
        ):
            fault = f"repeats line {first}"
        if fault:
            raise BadInput(
                f"{path}, line {line}, {fault}. Correct or delete that line; the others are kept."
            )
        rows.append(row)
    return columns, rows


def gaps(
    rows: Sequence[Mapping[str, Any]], log_every: int | None = None, end: int = 0
) -> list[Gap]:
    """Returns the ranges of steps in which one run's rows are missing.

    Args:
        log_every: The run's setting, which reveals a gap even when there are very few rows.
        end: A step count at which the run is known to have logged a row.
    """
    places = sorted((int(row["update"]), int(row["env_steps"]), int(row["stage"])) for row in rows)
    # Evaluations log rows of their own, at uneven intervals.
    slack = math.inf if rows and "eval_return" in rows[0] else 1
    pairs = [(a, b) for a, b in itertools.pairwise([(0, 0, 0), *places]) if b[0] > a[0]]
    found = []
    for _, grouped in itertools.groupby(pairs, lambda pair: pair[1][2]):
        spans = [(b[0] - a[0], a[1], b[1]) for a, b in grouped]
        usual = statistics.median_high(updates for updates, _, _ in spans)
        # An update also has reset steps, so this is a lower bound on its batch size.
        batch = statistics.median_low(
            (after - before) / updates for updates, before, after in spans
        )
        found += [
            (before, after)
            for updates, before, after in spans
            if updates > slack * usual or (updates - 1) * batch >= (log_every or math.inf)
        ]
    last = places[-1][1] if places else 0
    return found + [(last, end)] * (end > last)


def describe_gaps(path: Path, found: Mapping[int, list[Gap]]) -> str:
    """Describes the rows that are missing from each run, or returns "" if none are."""
    told = [
        f"run {run} between steps " + ", ".join(f"{a:,} and {b:,}" for a, b in ranges[:3])
        for run, ranges in found.items()
        if ranges
    ]
    more = f"; and of {len(told) - 4} more runs" if len(told) > 4 else ""
    return f"{path} lacks the rows of {'; of '.join(told[:4])}{more}." if told else ""


def _is_unfinished(lines: list[tuple[int, list[str]]]) -> bool:
    """Returns whether a last line without a newline is also missing some of its content."""
    columns, cells = lines[0][1], lines[-1][1]
    is_cut = len(cells) < len(columns) or (bool(columns[-1]) and not _is_number(cells[-1]))
    return is_cut or len(lines) == 1


def _fault(row: dict[str, str], surplus: int, runs: float) -> str | None:
    if surplus:
        return f"has {abs(surplus)} values too {'many' if surplus > 0 else 'few'} for its columns"
    for name, text in row.items():
        if name in PLACE and not text.isdecimal():
            return f"has {text[:40]!r} for {name}, which must be a whole number"
        if text and not _is_number(text):
            return f"has {text[:40]!r} for {name}, which must be a number such as 0.5"
    if int(row["run"]) >= runs:
        return f"is of run {row['run']}, but config.toml has only {runs}, from 0"
    return None


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
