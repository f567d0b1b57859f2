"""Tables and errors in the terminal. No text is read as markup or as a control."""

import re
import sys
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from invprob.cli._report import Report, columns_of

SHOWN_ROWS = 200
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    """`text` with its control characters spelled out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def complain(message: str) -> None:
    """Print an error on one line."""
    print("invprob: error:", visible(" ".join(message.splitlines())), file=sys.stderr)


def show(report: Report) -> None:
    """Print the headline, the tables and the notes."""
    # Rich would cut digits off to fit a narrow window; a long line is the lesser harm.
    console = Console(width=100_000, highlight=False)
    for line in report.headline.split("\n"):
        print(visible(line))
    for name, table in report.tables.items():
        names, data = columns_of(table)
        rows = len(data[0]) if data else 0
        if not rows:
            continue
        print(
            f"\n{visible(name.replace('_', ' ').capitalize())}:" if len(report.tables) > 1 else ""
        )
        console.print(_table(names, [column[:SHOWN_ROWS] for column in data]))
        if rows > SHOWN_ROWS:
            print(f"... and {rows - SHOWN_ROWS:,} more rows: --output or --json gives them all.")
    for note in report.notes:
        print(f"\nNote: {visible(note)}")


def _table(names: list[str], data: list[list[Any]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for name, column in zip(names, data, strict=True):
        table.add_column(
            Text(visible(name)), justify="left" if isinstance(column[0], str) else "right"
        )
    for row in zip(*data, strict=True):
        table.add_row(*(Text(_cell(value)) for value in row))
    return table


def _cell(value: Any) -> str:
    if value is None or value != value:
        return "-"
    return f"{value + 0.0:.6g}" if isinstance(value, float) else visible(str(value))
