"""The `jaxrl plot` command."""

import dataclasses
from collections.abc import Sequence

import tyro

from jaxrl.cli import DONE, flags
from jaxrl.cli.compare_command import labelled
from jaxrl.runs import plot


@dataclasses.dataclass
class Plot:
    """Plot learning curves: the median and quartiles over seeds, with one panel for each task."""

    folders: tyro.conf.Positional[list[str]]
    """Run folders, or folders that contain them. NAME=DIR labels the line of DIR as NAME."""
    out: str = "curves.png"
    """The image file to write: .png, .svg, .pdf or .jpg."""
    metric: str = "episode_return"
    """The column of metrics.csv to plot."""


def main(arguments: Sequence[str]) -> int:
    options = flags.parse(Plot, "plot", arguments)
    plot(labelled(options.folders), options.out, metric=options.metric)
    print(f"Wrote {options.out}")
    return DONE
