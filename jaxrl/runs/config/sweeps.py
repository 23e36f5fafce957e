"""Expands a sweep into its combinations of values."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from jaxrl.errors import BadInput

Sweep = Mapping[str, list[Any]]


def combinations(sweep: Sweep, zipped: bool) -> list[dict[str, Any]]:
    """Returns every combination of the values, or with `zipped` pairs them by position."""
    lists = sweep.values()
    rows = zip(*lists, strict=False) if zipped and sweep else itertools.product(*lists)
    return [dict(zip(sweep, row, strict=True)) for row in rows]


def count_combinations(sweep: Sweep, zipped: bool) -> int:
    lengths = list(map(len, sweep.values()))
    return min(lengths, default=1) if zipped else math.prod(lengths)


def check_sweep(sweep: Sweep, zipped: bool) -> None:
    lengths = {name: len(values) for name, values in sweep.items()}
    if zipped and len({*lengths.values()}) > 1:
        raise BadInput(f"zip_sweep needs equally many values of each setting, but has {lengths}.")
    for name, values in sweep.items():
        if not zipped and any(values.count(value) > 1 for value in values):
            raise BadInput(f"The sweep of {name} lists a value twice: {values}. Remove one.")
