"""Tables of text, in which no character is markup."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table


def table_text(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """As wide as the terminal, where long cells are folded, or unbounded when piped."""
    folded = (Column(name, overflow="fold") for name in columns)
    table = Table(*folded, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else 10_000
    console = Console(markup=False, emoji=False, highlight=False, width=width, force_jupyter=False)
    with console.capture() as drawn:
        console.print(table)
    return "\n".join(line.rstrip() for line in drawn.get().splitlines())
