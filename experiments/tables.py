"""Where the experiments keep their results, and how they update a CSV file piece by piece."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).resolve().parent / "results"
IMAGES = RESULTS.parents[1] / "docs" / "images"

Row = dict[str, Any]


def read(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def replace_rows(path: Path, rows: list[Row], by: Sequence[str]) -> list[Row]:
    """Writes `rows` in place of the stored ones that match any of them in the columns `by`."""
    new = {tuple(str(row[column]) for column in by) for row in rows}
    rows = [row for row in read(path) if tuple(row[column] for column in by) not in new] + rows
    with path.open("w", newline="") as file:
        columns = dict.fromkeys(column for row in rows for column in row)
        writer = csv.DictWriter(file, list(columns), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return rows
