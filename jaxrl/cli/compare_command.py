"""`jaxrl compare`."""

import dataclasses
import os
from collections.abc import Sequence

import tyro

from jaxrl.cli import DONE, flags
from jaxrl.runs import compare


@dataclasses.dataclass
class Compare:
    """Compare methods over tasks: interquartile means and the probability of improvement."""

    folders: tyro.conf.Positional[list[str]]
    """Run folders, or folders of them. NAME=DIR names the method in DIR."""
    out: str = "comparison.png"
    """The picture to write: .png, .svg, .pdf or .jpg."""
    json: str | None = None
    """A file for all figures and each seed's score."""
    report: str | None = None
    """A folder for tables in Markdown and LaTeX, learning curves and performance profiles."""
    baseline: str | None = None
    """The method to improve on."""
    reference: str | None = None
    """A TOML file with the scores that count as 0 and 1, as in "CartPole-v1" = [22, 500]."""
    metric: str = "return"
    """A figure of the final evaluation, such as success."""
    greedy: bool = False
    """Take the greedy policy's evaluation."""
    skip_unfinished: bool = False
    """Leave out unfinished runs, in place of refusing them."""


def main(arguments: Sequence[str]) -> int:
    options = dict(vars(flags.parse(Compare, "compare", arguments)))
    folders, path = labelled(options.pop("folders")), options.pop("json")
    comparison = compare(folders, **options)
    if path is not None:
        comparison.write_json(path)
    print(f"Wrote {' and '.join(filter(None, [options['out'], path, options['report']]))}")
    return DONE


def labelled(arguments: Sequence[str]) -> dict[str, list[str]]:
    """The paths under each NAME of NAME=DIR, and the others under "". Both may hold a "="."""
    folders: dict[str, list[str]] = {}
    for text in arguments:
        splits = [(text[:at], text[at + 1 :]) for at, x in enumerate(text) if x == "="]
        existing = (x for x in [("", text), *splits] if os.path.isdir(os.path.expanduser(x[1])))
        label, path = next(existing, ("", text))
        folders.setdefault(label, []).append(path)
    return folders
