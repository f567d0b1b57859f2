"""Reading a panel: from the user's table to visits that are sorted and checked."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from numbers import Real
from typing import Any, NoReturn

import jax
import numpy as np
import pandas as pd

from invprob._io.dates import DateError, read_dates
from invprob._model.arguments import as_count
from invprob._model.errors import ImpossibleError, InputError, InvprobError, LimitError
from invprob._model.labels import listing
from invprob.fit._families import FAMILIES
from invprob.fit._multistate import ObservationModel, TransitionGraph, as_plain

# A fit needs about 0.7 GB for each million rows.
MOST_ROWS = 20_000_000

YEAR = pd.Timedelta(days=365.25)
_EPOCH = pd.Timestamp("2000-01-01", tz="UTC")


def as_numbers(times: pd.Series) -> tuple[np.ndarray, bool]:
    """The times, NaN where they cannot be read, and whether they are dates.

    Dates and durations become years. Numbers that all spell dates, as 20000131 does, are dates.
    Text must leave no doubt about the order of day and month: 03/04/2020 alone is not read.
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
            if (spelt := _spelt_dates(numbers)) is None:
                return numbers, False
            times = spelt
    dates = pd.to_datetime(times, format="ISO8601", errors="coerce", utc=True)
    if dates.count() < times.count() and all(isinstance(t, str) for t in times.dropna()):
        with contextlib.suppress(DateError):
            dates = pd.to_datetime(times.map(read_dates(times.dropna())), utc=True)
    return ((dates - _EPOCH) / YEAR).to_numpy(float, na_value=np.nan), True


def _spelt_dates(numbers: np.ndarray) -> pd.Series | None:
    """The dates of recent centuries that these numbers spell as year, month and day, if all do."""
    given = numbers[~np.isnan(numbers)]
    if not (len(given) and given.min() > 18e6 and given.max() < 22e6 and not (given % 1).any()):
        return None
    parts = {"year": numbers // 10_000, "month": numbers // 100 % 100, "day": numbers % 100}
    dates = pd.to_datetime(pd.DataFrame(parts), errors="coerce")
    # A few that are no dates are slips, which the caller will refuse.
    return dates if dates.count() > 0.75 * len(given) else None


def floats(column: pd.Series) -> np.ndarray:
    """The column as numbers, NaN where it holds none."""
    if column.dtype.kind not in "biuf":
        column = pd.to_numeric(column.astype(object), errors="coerce")
    return column.to_numpy(float, na_value=np.nan)


class ChangePoints:
    """The times at which rates change, and how dates are counted.

    Dates count from each subject's first visit, unless the change points are dates too.

    Attributes:
        points: The change points, sorted; `names` holds them as they were given.
        calendar: Whether they are dates.
    """

    def __init__(self, change_points: Any) -> None:
        given = [] if change_points is None else as_plain(change_points)
        given = list(map(as_plain, given)) if pd.api.types.is_list_like(given) else [given]
        if isinstance(change_points, Mapping) or any(map(pd.api.types.is_list_like, given)):
            raise InputError("change_points must be a flat list of times.")
        points, self.calendar = as_numbers(pd.Series(given)) if given else (np.zeros(0), False)
        if not np.isfinite(points).all():
            raise InputError(f"change_points is {given!r}; give finite numbers, or dates.")
        self.points, order = np.unique(points, return_index=True)
        names = [f"{p:.12g}" if isinstance(p, Real) else str(p) for p in given]
        self.names = [names[i].removesuffix(" 00:00:00") for i in order]

    def read(self, time: Any) -> float:
        """One time, of the same kind as the change points."""
        time = as_plain(time)
        values, dated = as_numbers(pd.Series([None if pd.api.types.is_list_like(time) else time]))
        if np.isnan(values[0]) or (dated != self.calendar and len(self.points)):
            raise InputError(f"at is {time!r}; give a {'date' if self.calendar else 'number'}.")
        return float(values[0])


@dataclass(frozen=True)
class Columns:
    """The names of the columns.

    Attributes:
        at_start: The covariates of the rates, which every row that starts an interval needs.
        at_visit: The covariates of the outcome, which every row with a measurement needs.
        trials: The number of trials of a binomial outcome, or its column.
    """

    subject: Any
    time: Any
    state: Any
    exact_times: Any = False
    known: Any = None
    weights: Any = None
    at_start: tuple[Any, ...] = ()
    at_visit: tuple[Any, ...] = ()
    trials: Any = None


@dataclass
class PanelTable:
    """The user's table, how many of its rows were left out for each reason, and other notes."""

    data: pd.DataFrame
    columns: Columns
    dropped: dict[str, int] = field(default_factory=dict)
    assumed: list[str] = field(default_factory=list)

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
        if not index.is_unique and index.name not in ("line", "row"):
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

    def dropped_notes(self) -> list[str]:
        """A sentence for each reason for which rows were dropped, and for each assumption."""
        notes = [f"Rows dropped for {why}: {count:,}." for why, count in self.dropped.items()]
        return notes + self.assumed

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
    """A copy of `data`, which may be a mapping of columns, with its named index as columns."""
    try:
        if isinstance(data, Mapping):
            data = {k: np.asarray(v) if isinstance(v, jax.Array) else v for k, v in data.items()}
        if isinstance(data, list | tuple) and len({np.shape(row) for row in data}) > 1:
            raise ValueError("pandas would pad the shorter rows")
        frame = pd.DataFrame(data, copy=False)
    except (TypeError, ValueError):
        raise InputError("data must be a DataFrame with one row for each visit.") from None
    if len(frame) > MOST_ROWS:
        raise LimitError(f"There are {len(frame)} rows; at most {MOST_ROWS} can be fitted.")
    frame = frame.copy()
    for name in set(frame.index.names) - set(frame.columns) - {None}:
        frame[name] = frame.index.get_level_values(name)
    return frame


@dataclass(frozen=True)
class Visits:
    """One entry for each visit, by subject and then by time.

    Attributes:
        row: The position in the table.
        code: The row of `ObservationModel.sets`.
        value: The measured outcome, or NaN.
        trials: The number of trials of a binomial outcome, and otherwise 1.
        certain: Whether the code speaks of the true state.
        exact: Whether the previous state lasted until this time.
        real: False for a visit that was inserted at a change point. It repeats the row before it.
    """

    row: np.ndarray
    subject: np.ndarray
    time: np.ndarray
    code: np.ndarray
    value: np.ndarray
    trials: np.ndarray
    certain: np.ndarray
    exact: np.ndarray
    weight: np.ndarray
    real: np.ndarray

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, which: np.ndarray) -> "Visits":
        return Visits(*(getattr(self, item.name)[which] for item in fields(self)))

    @cached_property
    def first(self) -> np.ndarray:
        """Where a subject's visits begin."""
        return np.diff(self.subject, prepend=-1) != 0

    @cached_property
    def last(self) -> np.ndarray:
        """Where a subject's visits end."""
        return np.diff(self.subject, append=-1) != 0

    @cached_property
    def gap(self) -> np.ndarray:
        """The time since the subject's previous visit."""
        return np.where(self.first, 0.0, np.diff(self.time, prepend=self.time[:1]))

    @property
    def checksum(self) -> tuple[float, ...]:
        """A few numbers that tell different data apart."""
        sums = self.weight @ self.real, self.gap.sum(), np.nansum(self.value)
        return (*sums, *np.bincount(self.code[self.real]))

    @property
    def opening(self) -> np.ndarray:
        """The position of the subject's first visit."""
        return np.maximum.accumulate(np.where(self.first, np.arange(len(self)), 0))


def read_visits(
    table: PanelTable,
    graph: TransitionGraph,
    observation: ObservationModel,
    change_points: ChangePoints,
    has_initial: bool = False,
) -> Visits:
    """The usable visits, with one more at each change point inside an interval.

    `has_initial` says that the user gave the distribution of the state at each first visit.
    """
    names = table.columns
    rows = np.arange(len(table.data))
    needed = [names.subject, names.time]
    # If states are hidden, a row without a record still fixes a start, or holds a known state.
    needed += [] if observation.hidden else [names.state]
    needed += [] if names.weights is None else [names.weights]
    rows = table.keep(rows, table.present(*needed), "missing values")
    rows, weight = _weighted(table, rows)
    time, dated = as_numbers(table.column(names.time))
    time = time[rows]
    table.demand(np.isfinite(time), rows, names.time, "give finite numbers, or dates as 2020-03-31")
    if dated and table.column(names.time).dtype.kind in "iuf":
        table.assumed.append(f"The numbers in {names.time} were read as dates, and count in years.")
    if change_points.calendar and not dated:
        raise InputError("change_points holds dates, but the times are numbers; give numbers.")
    subject = pd.factorize(table.column(names.subject))[0][rows]
    code, value, trials, certain = _read_states(table, rows, graph, observation)
    exact = table.flags(names.exact_times, rows)
    real = np.ones_like(exact)
    visits = Visits(rows, subject, time, code, value, trials, certain, exact, weight, real)
    if not ((np.diff(subject) >= 0).all() and (visits.gap >= 0).all()):
        visits = visits[np.lexsort((time, subject))]
    steady = visits.first | (np.diff(visits.weight, prepend=0.0) == 0)
    table.demand(steady, visits.row, names.weights, "a subject's weight must not change")
    if observation.hidden:
        visits = _without_idle_blanks(table, visits, observation.anything)
    visits = _without_repeats(table, visits, observation)
    _check_deaths(table, visits, graph)
    complete = table.present(*names.at_start)[visits.row] | visits.last
    if observation.hidden:
        _check_anchors(table, visits, complete, has_initial)
    visits = table.keep(visits, complete, "missing values")
    visits = table.keep(visits, ~(visits.first & visits.last), "subjects seen only once")
    if not len(visits):
        raise InputError(
            " ".join(["No subject has two usable visits to fit.", *table.dropped_notes()])
        )
    # Outside this range, the squares of the rates in the Hessian would lose their accuracy.
    if not 1e-30 < (longest := visits.gap.max() or 1.0) < 1e30:
        raise InputError(f"The longest interval is {longest:g}; give the times in a nearer unit.")
    if dated and not change_points.calendar:
        visits = replace(visits, time=visits.time - visits.time[visits.opening])
    if not observation.hidden:
        _check_transitions(table, visits, graph, observation)
    return _split_at_change_points(visits, change_points.points, observation.anything)


def _weighted(table: PanelTable, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    name = table.columns.weights
    if name is None:
        return rows, np.ones(len(rows))
    weight = floats(table.column(name))
    table.demand(
        (weight[rows] >= 0) & (weight[rows] < 1e100), rows, name, "give a weight of 0 or more"
    )
    subjects = table.column(table.columns.subject).iloc[rows]
    counted = subjects.isin(subjects[weight[rows] > 0]).to_numpy()
    rows = table.keep(rows, counted, "subjects of weight 0")
    return rows, weight[rows]


def _read_states(
    table: PanelTable, rows: np.ndarray, graph: TransitionGraph, observation: ObservationModel
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each row's code, its outcome and trials, and whether the code is of the true state."""
    names = table.columns
    blank, trials = ~table.present(names.state)[rows], _read_trials(table, rows, observation)
    code = _codes_of(table.column(names.state), observation.codes)[rows]
    if observation.family is None:
        labels = listing(list(observation.codes), 20)
        remedy = f"use one of {labels}, or add it to transitions or censored"
        table.demand(blank | (code >= 0), rows, names.state, remedy)
        timed = np.isin(code, np.flatnonzero(graph.timed))
        certain = table.flags(names.known, rows) | timed | (not observation.hidden)
        code = np.where(blank, observation.anything, code)
        return code, np.full(len(rows), np.nan), trials, certain & ~blank
    family, certain = FAMILIES[observation.family], code >= 0
    value = np.where(certain, np.nan, floats(table.column(names.state))[rows])
    remedy = f"a {observation.family} outcome must be {family.demands}"
    unusable = ~(certain | blank) & ~(table.present(*names.at_visit)[rows] & (trials > 0))
    accepted = family.accepts(value, np.nan_to_num(trials, nan=np.inf))
    table.demand(certain | blank | accepted, rows, names.state, remedy)
    if unusable.any():
        value[unusable] = np.nan
        table.assumed.append(f"Outcomes left out for a missing value: {unusable.sum():,}.")
    trials = np.where(trials > 0, trials, 1.0)
    if names.known is not None:
        truth = _codes_of(table.column(names.known), {s: i for i, s in enumerate(graph.states)})[
            rows
        ]
        told = table.present(names.known)[rows]
        table.demand(
            ~told | (truth >= 0), rows, names.known, "give the true state, or leave it empty"
        )
        code, certain = np.where(certain, code, truth), certain | told
    return np.where(certain, code, observation.anything), value, trials, certain


def _read_trials(table: PanelTable, rows: np.ndarray, observation: ObservationModel) -> np.ndarray:
    name = table.columns.trials
    if name is None:
        return np.ones(len(rows))
    if observation.family != "binomial":
        raise InputError('trials is for "binomial" outcomes; leave it out.')
    if not isinstance(name, str) and np.ndim(name) == 0:
        return np.full(len(rows), float(as_count(name, "trials", least=1)))
    trials = floats(table.column(name))[rows]
    whole = ~table.present(name)[rows] | FAMILIES["poisson"].accepts(trials)
    table.demand(whole, rows, name, "give a whole number of trials")
    return trials


def _without_idle_blanks(table: PanelTable, visits: Visits, anything: int) -> Visits:
    """Drop the rows that record nothing, if they also start no interval that matters."""
    blank = (visits.code == anything) & np.isnan(visits.value)
    latest = np.full(visits.subject.max(initial=0) + 1, -np.inf)
    np.maximum.at(latest, visits.subject[~blank], visits.time[~blank])
    tied = ~visits.first & (visits.gap == 0)
    idle = (visits.time > latest[visits.subject]) | tied | np.roll(tied & ~blank, -1)
    return table.keep(visits, ~(blank & idle), "missing values")


def _check_anchors(
    table: PanelTable, visits: Visits, complete: np.ndarray, has_initial: bool
) -> None:
    """Refuse to drop a row that anchors the hidden states of a subject who stays in the fit."""
    stays = np.bincount(visits.subject, complete)[visits.subject] > 1
    anchors = visits.certain | (visits.first & has_initial)
    for name in table.columns.at_start:
        table.demand(
            complete | ~stays | ~anchors | table.present(name)[visits.row],
            visits.row,
            name,
            "the row holds a known or initial state, so fill in the covariate, or drop the subject",
        )


def _codes_of(column: pd.Series, codes: dict[Any, int]) -> np.ndarray:
    if column.dtype.kind == "f":
        # Measurements are nearly all distinct, so only those that are codes are looked up.
        column = column.where(column.isin([code for code in codes if isinstance(code, Real)]))
    which, labels = pd.factorize(column)
    return np.array([*(codes.get(label, -1) for label in labels.tolist()), -1])[which]


def _without_repeats(table: PanelTable, visits: Visits, observation: ObservationModel) -> Visits:
    names = table.columns
    again = ~visits.first & (visits.gap == 0) & np.isnan(visits.value + np.roll(visits.value, 1))
    # A state may be known in one row and measured in another at the same time.
    is_paired = np.isnan(visits.value) != np.isnan(np.roll(visits.value, 1))
    marked = _codes_of(table.column(names.state), observation.codes)[visits.row] >= 0
    again &= ~is_paired | marked | np.roll(marked, 1)
    for at in np.flatnonzero(again & (visits.code != np.roll(visits.code, 1)))[:1]:
        row, other = visits.row[at], visits.row[at - 1]
        table.refuse(
            row,
            f"two states at one time: at {table.cell(names.time, row)} the state is "
            f"{table.cell(names.state, row)}, but {table.place(other)} has "
            f"{table.cell(names.state, other)}. Remove one, or correct its time.",
        )
    return table.keep(visits, ~again, "repeated rows")


def _check_deaths(table: PanelTable, visits: Visits, graph: TransitionGraph) -> None:
    dead = np.isin(visits.code, np.flatnonzero(graph.timed))
    for at in np.flatnonzero(dead & ~visits.last)[:1]:
        table.refuse(
            visits.row[at + 1],
            f"a visit after entering the absorbing state {graph.states[visits.code[at]]!r} in "
            f"{table.place(visits.row[at])}. Remove the visit, or correct its time.",
            ImpossibleError,
        )


def _check_transitions(
    table: PanelTable, visits: Visits, graph: TransitionGraph, observation: ObservationModel
) -> None:
    sets, before, after = observation.sets, visits.code[:-1], visits.code[1:]
    ever, at_once = (sets @ (graph.distance <= most) @ sets.T for most in (graph.n, 1))
    possible = np.where(visits.exact[1:], at_once[before, after], ever[before, after])
    for at in np.flatnonzero(~possible & ~visits.first[1:])[:1]:
        earlier, row = visits.row[at], visits.row[at + 1]
        source, target = (table.cell(table.columns.state, r) for r in (earlier, row))
        why = "no chain of the transitions leads there"
        if ever[before[at], after[at]]:
            why = "exact times allow one transition only"
        elif not (sets[before[at]] & ~graph.absorbing).any():
            why = "it is a visit after entering an absorbing state"
        table.refuse(
            row,
            f"the move from state {source} in {table.place(earlier)} to state {target} is "
            f"impossible: {why}. Correct the row, or add to transitions.",
            ImpossibleError,
        )


def _split_at_change_points(visits: Visits, points: np.ndarray, anything: int) -> Visits:
    """`visits`, with an unobserved visit inserted at each change point inside an interval."""
    if not len(points):
        return visits
    low = np.searchsorted(points, visits.time, side="right")
    inside = np.where(visits.last, 0, np.searchsorted(points, np.roll(visits.time, -1)) - low)
    copies = 1 + np.maximum(inside, 0)
    if copies.sum() > 2 * MOST_ROWS:
        raise LimitError("The change points cut the intervals into too many pieces; use fewer.")
    source = np.repeat(np.arange(len(visits)), copies)
    nth = np.arange(len(source)) - np.repeat(np.cumsum(copies) - copies, copies)
    real, split = nth == 0, visits[source]
    return replace(
        split,
        time=np.where(real, split.time, points[low[source] + nth - 1]),
        code=np.where(real, split.code, anything),
        value=np.where(real, split.value, np.nan),
        exact=visits.exact[source + ~real],
        real=real,
    )
