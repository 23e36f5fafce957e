"""The `jaxrl compare` command."""

import dataclasses
import os
from collections.abc import Sequence

import tyro

from jaxrl.cli import DONE, flags
from jaxrl.runs import compare


@dataclasses.dataclass
class Compare:
    """Compare methods over tasks by interquartile mean and probability of improvement."""

    folders: tyro.conf.Positional[list[str]]
    """Run folders, or folders that contain them. NAME=DIR gives the method in DIR a name."""
    out: str = "comparison.png"
    """The image file to write: .png, .svg, .pdf or .jpg."""
    json: str | None = None
    """Write all statistics and each seed's score to this JSON file."""
    report: str | None = None
    """Write Markdown and LaTeX tables, learning curves and performance profiles to this folder."""
    baseline: str | None = None
    """The method that the others are compared with."""
    reference: str | None = None
    """A TOML file of the scores that are normalised to 0 and 1, as in "CartPole-v1" = [22, 500]."""
    metric: str = "return"
    """The metric of the final evaluation to compare, such as success."""
    greedy: bool = False
    """Use the evaluation of the greedy policy instead of the sampled one."""
    skip_unfinished: bool = False
    """Leave out unfinished runs instead of stopping with an error."""


def main(arguments: Sequence[str]) -> int:
    options = dict(vars(flags.parse(Compare, "compare", arguments)))
    folders, path = labelled(options.pop("folders")), options.pop("json")
    comparison = compare(folders, **options)
    if path is not None:
        comparison.write_json(path)
    print(f"Wrote {' and '.join(filter(None, [options['out'], path, options['report']]))}")
    return DONE


def labelled(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Groups paths by the NAME of NAME=DIR, with unnamed paths under "".

    Both a name and a path may contain "=".
    """
    folders: dict[str, list[str]] = {}
    for text in arguments:
        splits = [(text[:at], text[at + 1 :]) for at, x in enumerate(text) if x == "="]
        existing = (x for x in [("", text), *splits] if os.path.isdir(os.path.expanduser(x[1])))
        label, path = next(existing, ("", text))
        folders.setdefault(label, []).append(path)
    return folders
