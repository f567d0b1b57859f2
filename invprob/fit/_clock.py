"""Times as numbers, whether they came as numbers, dates or durations."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from invprob._model.errors import InputError

YEAR = pd.Timedelta(days=365.25)
_EPOCH = pd.Timestamp("2000-01-01", tz="UTC")


def as_numbers(times: pd.Series) -> tuple[np.ndarray, bool]:
    """The times, NaN where they cannot be read, and whether they are dates.

    Dates and durations become years. Text must be numbers or year-first dates: 03/04/2020 is
    ambiguous.
    """
    if isinstance(times.dtype, pd.CategoricalDtype):
        times = times.astype(times.cat.categories.dtype if times.notna().all() else object)
    if isinstance(times.dtype, pd.PeriodDtype):
        times = times.dt.to_timestamp()
    if times.dtype == object:
        times = times.infer_objects()
    if times.dtype.kind == "m":
        return (times / YEAR).to_numpy(float, na_value=np.nan), False
    if times.dtype.kind != "M":
        numbers = floats(times)
        if times.dtype.kind in "iuf" or 2 * np.isfinite(numbers).sum() >= times.count():
            return numbers, False
    dates = pd.to_datetime(times, format="ISO8601", errors="coerce", utc=True)
    return ((dates - _EPOCH) / YEAR).to_numpy(float, na_value=np.nan), True


def floats(column: pd.Series) -> np.ndarray:
    """The column as numbers, NaN where it holds none."""
    if column.dtype.kind not in "biuf":
        column = pd.to_numeric(column.astype(object), errors="coerce")
    return column.to_numpy(float, na_value=np.nan)


class Clock:
    """The times at which rates change, and how dates are counted.

    Dates count from each subject's first visit, unless the change points are dates too.

    Attributes:
        points: The change points, sorted; `names` holds them as they were given.
        calendar: Whether they are dates.
    """

    def __init__(self, change_points: Any) -> None:
        given = [] if change_points is None else change_points
        given = [given] if np.ndim(given) == 0 else list(given)
        points, self.calendar = as_numbers(pd.Series(given)) if given else (np.zeros(0), False)
        if not np.isfinite(points).all():
            raise InputError(f"change_points is {given!r}; give finite numbers, or dates.")
        self.points, order = np.unique(points, return_index=True)
        names = [f"{p:.12g}" if isinstance(p, Real) else str(p) for p in given]
        self.names = [names[i].removesuffix(" 00:00:00") for i in order]

    def read(self, time: Any) -> float:
        """One time, of the same kind as the change points."""
        values, dated = as_numbers(pd.Series([time]))
        if np.isnan(values[0]) or (dated != self.calendar and len(self.points)):
            raise InputError(f"at is {time!r}; give a {'date' if self.calendar else 'number'}.")
        return float(values[0])
