"""`study`: the folder of a study, from its file to its tables."""

import csv
import io
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import filelock
import tomli_w

from jaxrl.errors import BadInput, warn
from jaxrl.importing import require
from jaxrl.runs.config.layers import read_config
from jaxrl.runs.output.comparing import compare
from jaxrl.runs.output.comparison import Comparison
from jaxrl.runs.output.methods import PathLike, find_folders, name_tasks, read_variants
from jaxrl.runs.output.scores import reference_ranges
from jaxrl.runs.output.tables import Table, write_tables
from jaxrl.runs.store.folder import Folder, write_whole
from jaxrl.runs.studies import trials
from jaxrl.runs.studies.design import read_design


def study(
    file: PathLike, out: PathLike, *, trusted: Collection[str] = (), quiet: bool = False
) -> Comparison:
    """Does what `jaxrl study` does on one machine, and returns the comparison.

    Args:
        file: The study's TOML file.
        out: Its folder. A study that was begun there goes on.
        trusted: The names of your own code that the file may run, such as "my_module:Mine".
    """
    return Study(file, out, trusted, quiet).finish()


class Study:
    """A checked study and its folder, which holds a copy of the file."""

    def __init__(
        self, file: PathLike, out: PathLike, trusted: Collection[str], quiet: bool
    ) -> None:
        require("study", "A study", "optuna")
        folder, table = Folder(out), read_config(os.path.expanduser(file))
        folder.check_name()
        folder.check_unused()
        self.out, self.quiet, copy = folder.path, quiet, folder.study
        if copy.exists() and (changed := next(_changes(read_config(copy), table), None)):
            raise BadInput(
                f"{file} has changed since this study began, in {changed}. Put that back from "
                f"{copy}, or choose another --out."
            )
        try:
            self.design = design = read_design(
                table, [trusted] if isinstance(trusted, str) else trusted
            )
            if design.reference is not None:
                reference_ranges(design.reference, {part.task: part.task for part in design.parts})
        except BadInput as error:
            raise BadInput(f"{file}: {error}") from None
        if not copy.exists():
            if taken := [name for name in _WRITTEN if (self.out / name).exists()]:
                raise BadInput(
                    f"A study would overwrite {self.out / taken[0]}. Choose another --out."
                )
            write_whole(copy, tomli_w.dumps(table))

    def train(self, number: int) -> list[trials.Trial]:
        """Finishes one part. If another process has it, as after a lost connection, it waits."""
        part = self.design.parts[number]
        lock = filelock.FileLock(self.out / "tuning" / part.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            warn(f"Waiting for the process that trains {part.method} on {part.task}.")
            lock.acquire()
        try:
            return trials.train(part, self.design.budget, self.out, self.quiet)
        finally:
            lock.release()

    def unfinished(self) -> list[int]:
        """The numbers of the parts that have training left."""
        seeds, parts = self.design.budget.seeds, enumerate(self.design.parts)
        return [
            n for n, x in parts if not trials.is_over(Folder(self.out / "final" / x.path), seeds)
        ]

    def finish(self) -> Comparison:
        """Trains what is left, and writes the results."""
        budget, parts = self.design.budget, self.design.parts
        tried = [self.train(number) for number in range(len(parts))]
        finals = [self.out / "final" / part.path for part in parts]
        folders = {
            x.method: [y for p, y in zip(parts, finals, strict=True) if p.method == x.method]
            for x in parts
        }
        comparison = compare(
            folders,
            report=self.out,
            baseline=budget.baseline,
            reference=self.design.reference,
            metric=budget.metric,
            greedy=budget.greedy,
            quiet=self.quiet,
        )
        variants = [read_variants(*found, warn)[0] for found in find_folders(finals)]
        places = [
            (task, part.method)
            for task, part in zip(name_tasks(variants).values(), parts, strict=True)
        ]
        write_tables(self.out / "settings", {"settings": _winners(places, tried)})
        write_whole(self.out / "trials.csv", _trials_text(places, tried))
        return comparison


_WRITTEN = (
    *("tuning", "final", "jobs", "results.md", "results.json", "settings.md", "trials.csv"),
    *(f"{name}.tex" for name in ("tasks", "overall", "settings")),
    *(f"{name}.{kind}" for name in ("comparison", "curves", "profiles") for kind in ("pdf", "png")),
)


def _changes(old: Any, new: Any, name: str = "") -> Iterator[str]:
    """The keys whose values differ. The order of the methods counts, and comments do not."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        yield from [name] if old != new else []
        return
    old, new = ({key.replace("-", "_"): x for key, x in each.items()} for each in (old, new))
    for key in {**old, **new}:
        yield from _changes(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    if name == "methods" and list(old) != list(new):
        yield "the order of the methods"


def _winners(places: list[tuple[str, str]], tried: list[list[trials.Trial]]) -> Table:
    def text(value: Any) -> str:
        return f"{value:.3g}" if isinstance(value, float) else str(value).lower()

    rows = [
        [
            *place,
            str(len(each)),
            ", ".join(f"{k} = {text(x)}" for k, x in trials.winner(each).items()),
        ]
        for place, each in zip(places, tried, strict=True)
    ]
    return Table(["task", "method", "trials", "best settings"], rows, "What the tuning chose.")


def _trials_text(places: list[tuple[str, str]], tried: list[list[trials.Trial]]) -> str:
    rows = [
        {"task": task, "method": method, "trial": number, "score": trial.score} | trial.settings
        for (task, method), each in zip(places, tried, strict=True)
        for number, trial in enumerate(each)
    ]
    columns = dict.fromkeys(["task", "method", "trial", "score", *(k for x in rows for k in x)])
    writer = csv.DictWriter(text := io.StringIO(), list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
