"""`jaxrl plot`."""

import dataclasses
from collections.abc import Sequence

import tyro

from jaxrl.cli import DONE, flags
from jaxrl.errors import BadInput
from jaxrl.runs import plot


@dataclasses.dataclass
class Plot:
    """Draw the median over seeds with its quartiles, one colour per folder or swept setting."""

    folders: tyro.conf.Positional[list[str]]
    """Run folders."""
    out: str = "curves.png"
    """The picture to write: .png, .svg, .pdf or .jpg."""
    metric: str = "episode_return"
    """A column of metrics.csv."""


def main(arguments: Sequence[str]) -> int:
    options = flags.parse(Plot, "plot", arguments)
    if not options.folders:
        raise BadInput("Name at least one run folder: jaxrl plot DIR...")
    plot(options.folders, options.out, metric=options.metric)
    print(f"Wrote {options.out}")
    return DONE
