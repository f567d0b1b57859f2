"""What a subcommand returns, and its JSON form."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from invprob._model.arrays import is_pandas


@dataclass
class Report:
    """A subcommand's findings, ready to be printed, written or drawn.

    Attributes:
        headline: The answer in a line or a few, printed above the tables.
        values: The top-level keys of the JSON. They are not printed: say them in the headline.
        tables: Each a DataFrame or `{column: values}`. In JSON each is a list of records under
            its name. A CSV file gets the first; a workbook gets all.
        notes: Assumptions and warnings, printed last.
        draw: Returns the matplotlib axes for --plot.
    """

    headline: str
    values: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    draw: Callable[[], Any] | None = None

    def to_json(self) -> str:
        """Strict JSON: numbers keep every digit, and those that are not finite become null."""
        document = dict(self.values)
        for name, table in self.tables.items():
            names, data = columns_of(table)
            document[name] = [dict(zip(names, row, strict=True)) for row in zip(*data, strict=True)]
        return json.dumps(plain({**document, "notes": self.notes}), allow_nan=False)


def columns_of(table: Any) -> tuple[list[str], list[list[Any]]]:
    """The names and the values of a table's columns; a DataFrame's own index comes first."""
    if is_pandas(table):
        frame = table.to_frame() if table.ndim == 1 else table
        counted = type(frame.index).__name__ == "RangeIndex" and frame.index.name is None
        table = frame if counted else frame.reset_index(allow_duplicates=True)
    items = list(table.items())
    data = [values.tolist() if hasattr(values, "tolist") else list(values) for _, values in items]
    return [str(name) for name, _ in items], data


def plain(value: Any) -> Any:
    """`value` in the types that JSON has."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)
