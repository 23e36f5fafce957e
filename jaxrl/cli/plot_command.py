"""`jaxrl plot`."""

import dataclasses
from collections.abc import Sequence

import tyro

from jaxrl.cli import DONE, flags
from jaxrl.cli.compare_command import labelled
from jaxrl.runs import plot


@dataclasses.dataclass
class Plot:
    """Draw the median over seeds with its quartiles, in a panel for each task."""

    folders: tyro.conf.Positional[list[str]]
    """Run folders, or folders of them. NAME=DIR names the line of DIR."""
    out: str = "curves.png"
    """The picture to write: .png, .svg, .pdf or .jpg."""
    metric: str = "episode_return"
    """A column of metrics.csv."""


def main(arguments: Sequence[str]) -> int:
    options = flags.parse(Plot, "plot", arguments)
    plot(labelled(options.folders), options.out, metric=options.metric)
    print(f"Wrote {options.out}")
    return DONE
