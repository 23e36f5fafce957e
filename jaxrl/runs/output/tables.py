"""Formats tables for a terminal, Markdown and LaTeX. A cell's text is never treated as markup."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import rich.table
from rich import box
from rich.console import Console

from jaxrl.runs.store.folder import write_whole

_LATEX = {x: f"\\{x}" for x in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau"
_LATEX |= {x: f"$\\{name}$" for x, name in zip("αβγδεζηθικλμνξπρστ", _GREEK.split(), strict=True)}


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""


def table_text(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Formats a table as text. Long cells wrap to fit a terminal, but not when output is piped."""
    folded = (rich.table.Column(name, overflow="fold") for name in columns)
    table = rich.table.Table(*folded, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else 10_000
    console = Console(markup=False, emoji=False, highlight=False, width=width, force_jupyter=False)
    with console.capture() as drawn:
        console.print(table)
    return "\n".join(line.rstrip() for line in drawn.get().splitlines())


def write_tables(stem: Path, tables: Mapping[str, Table], notes: Sequence[str] = ()) -> None:
    """Writes all tables to `stem`.md, and each table to its own .tex file in the same folder."""
    paragraphs = [*map(markdown, tables.values()), *(_in_markdown(f"Note: {x}") for x in notes)]
    write_whole(stem.with_suffix(".md"), "\n\n".join(paragraphs) + "\n")
    for name, table in tables.items():
        write_whole(stem.with_name(f"{name}.tex"), latex(table))


def markdown(table: Table) -> str:
    head, *rows = (" | ".join(map(_in_markdown, row)) for row in (table.columns, *table.rows))
    lines = [f"| {head} |", "|" + "---|" * len(table.columns), *(f"| {row} |" for row in rows)]
    return "\n".join([_in_markdown(table.caption), "", *lines]).lstrip()


def latex(table: Table) -> str:
    """Returns a `tabular` for use with `\\input`. It needs the package booktabs."""
    head, *rows = (" & ".join(map(_in_latex, x)) + r" \\" for x in (table.columns, *table.rows))
    lines = [
        f"% {' '.join(table.caption.split())} Needs \\usepackage{{booktabs}}.",
        f"\\begin{{tabular}}{{{'l' * len(table.columns)}}}",
        *(r"\toprule", head, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""),
    ]
    return "\n".join(lines)


def _in_markdown(text: str) -> str:
    """Escapes Markdown.

    Brackets need escaping only before a parenthesis, and underscores only at the edge of a word.
    """
    return re.sub(r"[\\`*<>|$&~]|\](?=\()|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def _in_latex(text: str) -> str:
    escaped = "".join(_LATEX.get(x, x) for x in " ".join(text.split()))
    escaped = re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # LaTeX would join two into one sign
    if re.fullmatch(r"[-\d.]+( \[[-\d.]+, [-\d.]+\])?", text):
        return re.sub(r"-(?=\d)", "$-$", escaped)
    # Or LaTeX would read it as an option of the preceding `\\`.
    return f"{{}}{escaped}" if escaped.startswith(("[", "*")) else escaped
