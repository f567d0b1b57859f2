"""The user's table: its columns by name, refusals that name a row, and a count of dropped rows."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from invprob._model.errors import InputError, InvprobError, LimitError
from invprob._model.labels import listing
from invprob.fit._clock import floats

MOST_ROWS = 20_000_000


@dataclass(frozen=True)
class Columns:
    """The names of the columns. Those in `at_start` and `at_visit` must not be missing there."""

    subject: Any
    time: Any
    state: Any
    exact_times: Any = False
    known: Any = None
    weights: Any = None
    at_start: tuple[Any, ...] = ()
    at_visit: tuple[Any, ...] = ()


@dataclass
class Table:
    """The user's table, and how many of its rows were left out for each reason."""

    data: pd.DataFrame
    columns: Columns
    dropped: dict[str, int] = field(default_factory=dict)

    def column(self, name: Any) -> pd.Series:
        """The column of that name, which must be there once."""
        if not pd.api.types.is_hashable(name) or name not in self.data.columns:
            shown = (
                repr(name) if pd.api.types.is_hashable(name) else f"of type {type(name).__name__}"
            )
            raise InputError(
                f"The data have no column {shown}; name one of {listing(self.data.columns, 20)}."
            )
        column = self.data[name]
        if column.ndim > 1:
            raise InputError(f"The data have two columns {name!r}; keep one.")
        return column

    def cell(self, name: Any, row: int) -> str:
        """One cell, for a message."""
        value = self.column(name).iloc[row]
        return str(value) if isinstance(value, pd.Timestamp) else listing([value])

    def place(self, row: int) -> str:
        """A row, by its label in the table's index."""
        index = self.data.index
        if not index.is_unique:
            return f"row {row} (counting from 0)"
        return f"{'line' if index.name == 'line' else 'row'} {listing([index[row]])}"

    def refuse(self, row: int, fault: str, error: type[InvprobError] = InputError) -> NoReturn:
        """Raise an error that names the subject and the row."""
        raise error(f"Subject {self.cell(self.columns.subject, row)}, {self.place(row)}: {fault}")

    def demand(self, ok: np.ndarray, rows: np.ndarray, name: Any, remedy: str) -> None:
        """Refuse the first of `rows` that is not `ok`, showing its cell in column `name`."""
        if not ok.all():
            row = rows[np.argmin(ok)]
            self.refuse(row, f"{name} is {self.cell(name, row)}; {remedy}.")

    def keep(self, items: Any, wanted: np.ndarray, reason: str) -> Any:
        """`items[wanted]`, counting the others."""
        if wanted.all():
            return items
        self.dropped[reason] = self.dropped.get(reason, 0) + int((~wanted).sum())
        return items[wanted]

    def losses(self) -> list[str]:
        """A sentence for each reason for which rows were dropped."""
        return [f"Rows dropped for {why}: {count:,}." for why, count in self.dropped.items()]

    def present(self, *names: Any) -> np.ndarray:
        """The rows in which none of these columns is missing."""
        present = np.ones(len(self.data), dtype=bool)
        for name in names:
            present &= self.column(name).notna().to_numpy()
        return present

    def flags(self, name: Any, rows: np.ndarray) -> np.ndarray:
        """A column of true and false, or one such value for all rows. Missing is false."""
        if name is None or isinstance(name, bool | np.bool_):
            return np.full(len(rows), bool(name))
        numbers = np.where(self.present(name), floats(self.column(name)), 0.0)[rows]
        self.demand((numbers == 0) | (numbers == 1), rows, name, "give 1 or 0, or True or False")
        return numbers == 1


def as_frame(data: Any) -> pd.DataFrame:
    """`data`, which may also be a mapping of columns or hold the subject or time in its index."""
    try:
        frame = data.copy(deep=False) if isinstance(data, pd.DataFrame) else pd.DataFrame(data)
    except (TypeError, ValueError):
        raise InputError("data must be a DataFrame with one row for each visit.") from None
    if len(frame) > MOST_ROWS:
        raise LimitError(f"There are {len(frame)} rows; at most {MOST_ROWS} can be fitted.")
    for name in set(frame.index.names) - set(frame.columns) - {None}:
        frame[name] = frame.index.get_level_values(name)
    return frame
