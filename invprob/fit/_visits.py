"""From a long table to sorted, checked visits."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from invprob._model.errors import ImpossibleError, InputError, LimitError
from invprob._model.labels import listing
from invprob.fit._clock import Clock, as_numbers, floats
from invprob.fit._families import FAMILIES
from invprob.fit._scheme import Scheme, Sighting
from invprob.fit._table import MOST_ROWS, Table


@dataclass(frozen=True)
class Visits:
    """One entry for each visit, by subject and then by time.

    Attributes:
        row: The position in the table.
        code: The row of `Sighting.sets`.
        value: The continuous outcome, or NaN.
        sure: Whether the code speaks of the true state.
        exact: Whether the previous state lasted until this time.
        real: False for a visit put in at a change point, which repeats the row before it.
    """

    row: np.ndarray
    subject: np.ndarray
    time: np.ndarray
    code: np.ndarray
    value: np.ndarray
    sure: np.ndarray
    exact: np.ndarray
    weight: np.ndarray
    real: np.ndarray

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, which: np.ndarray) -> "Visits":
        return Visits(*(getattr(self, item.name)[which] for item in fields(self)))

    @property
    def first(self) -> np.ndarray:
        """Where a subject's visits begin."""
        return np.diff(self.subject, prepend=-1) != 0

    @property
    def last(self) -> np.ndarray:
        """Where a subject's visits end."""
        return np.diff(self.subject, append=-1) != 0

    @property
    def gap(self) -> np.ndarray:
        """The time since the subject's previous visit."""
        return np.where(self.first, 0.0, np.diff(self.time, prepend=self.time[:1]))

    @property
    def fingerprint(self) -> tuple[float, ...]:
        """A few numbers that tell different data apart."""
        sums = self.weight @ self.real, self.gap.sum(), np.nansum(self.value)
        return (*sums, *np.bincount(self.code[self.real]))

    @property
    def opening(self) -> np.ndarray:
        """The position of the subject's first visit."""
        return np.maximum.accumulate(np.where(self.first, np.arange(len(self)), 0))


def read_visits(table: Table, scheme: Scheme, sighting: Sighting, clock: Clock) -> Visits:
    """The usable visits, with one more at each change point inside an interval."""
    names = table.columns
    rows = np.arange(len(table.data))
    needed = [names.subject, names.time, names.state]
    needed += [] if names.weights is None else [names.weights]
    rows = table.keep(rows, table.present(*needed), "missing values")
    rows, weight = _weighted(table, rows)
    time, dated = as_numbers(table.column(names.time))
    time = time[rows]
    table.demand(np.isfinite(time), rows, names.time, "give finite numbers, or dates as 2020-03-31")
    if clock.calendar and not dated:
        raise InputError("change_points holds dates, but the times are numbers; give numbers.")
    subject = pd.factorize(table.column(names.subject))[0][rows]
    code, value, sure = _read_states(table, rows, scheme, sighting)
    exact = table.flags(names.exact_times, rows)
    visits = Visits(rows, subject, time, code, value, sure, exact, weight, np.ones_like(exact))
    if not ((np.diff(subject) >= 0).all() and (visits.gap >= 0).all()):
        visits = visits[np.lexsort((time, subject))]
    steady = visits.first | (np.diff(visits.weight, prepend=0.0) == 0)
    table.demand(steady, visits.row, names.weights, "a subject's weight must not change")
    visits = _without_repeats(table, visits)
    _check_deaths(table, visits, scheme)
    complete = table.present(*names.at_start)[visits.row] | visits.last
    complete &= table.present(*names.at_visit)[visits.row] | np.isnan(visits.value)
    visits = table.keep(visits, complete, "missing values")
    visits = table.keep(visits, ~(visits.first & visits.last), "subjects seen only once")
    if not len(visits):
        raise InputError(" ".join(["No subject has two usable visits to fit.", *table.losses()]))
    if not 1e-30 < (longest := visits.gap.max() or 1.0) < 1e30:
        raise InputError(f"The longest interval is {longest:g}; give the times in a nearer unit.")
    if dated and not clock.calendar:
        visits = replace(visits, time=visits.time - visits.time[visits.opening])
    if not sighting.hidden:
        _check_moves(table, visits, scheme, sighting)
    return _split(visits, clock.points, sighting.anything)


def _weighted(table: Table, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
    table: Table, rows: np.ndarray, scheme: Scheme, sighting: Sighting
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's code, its outcome, and whether the code is of the true state."""
    names = table.columns
    code = _coded(table.column(names.state), sighting.codes)[rows]
    if sighting.family is None:
        remedy = (
            f"use one of {listing(list(sighting.codes), 20)}, or add it to transitions or censored"
        )
        table.demand(code >= 0, rows, names.state, remedy)
        timed = np.isin(code, np.flatnonzero(scheme.timed))
        sure = table.flags(names.known, rows) | timed | (not sighting.hidden)
        return code, np.full(len(rows), np.nan), sure
    family, sure = FAMILIES[sighting.family], code >= 0
    value = np.where(sure, np.nan, floats(table.column(names.state))[rows])
    remedy = f"a {sighting.family} outcome must be {family.demands}"
    table.demand(sure | family.accepts(value), rows, names.state, remedy)
    if names.known is not None:
        truth = _coded(table.column(names.known), {s: i for i, s in enumerate(scheme.states)})[rows]
        told = table.present(names.known)[rows]
        table.demand(
            ~told | (truth >= 0), rows, names.known, "give the true state, or leave it empty"
        )
        code, sure = np.where(sure, code, truth), sure | told
    return np.where(sure, code, sighting.anything), value, sure


def _coded(column: pd.Series, codes: dict[Any, int]) -> np.ndarray:
    which, labels = pd.factorize(column)
    return np.array([*(codes.get(label, -1) for label in labels.tolist()), -1])[which]


def _without_repeats(table: Table, visits: Visits) -> Visits:
    names = table.columns
    again = ~visits.first & (visits.gap == 0) & np.isnan(visits.value + np.roll(visits.value, 1))
    for at in np.flatnonzero(again & (visits.code != np.roll(visits.code, 1)))[:1]:
        row, other = visits.row[at], visits.row[at - 1]
        table.refuse(
            row,
            f"two states at one time: at {table.cell(names.time, row)} the state is "
            f"{table.cell(names.state, row)}, but {table.place(other)} has "
            f"{table.cell(names.state, other)}. Remove one, or correct its time.",
        )
    return table.keep(visits, ~again, "repeated rows")


def _check_deaths(table: Table, visits: Visits, scheme: Scheme) -> None:
    dead = np.isin(visits.code, np.flatnonzero(scheme.timed))
    for at in np.flatnonzero(dead & ~visits.last)[:1]:
        table.refuse(
            visits.row[at + 1],
            f"a visit after entering the absorbing state {scheme.states[visits.code[at]]!r} in "
            f"{table.place(visits.row[at])}. Remove the visit, or correct its time.",
            ImpossibleError,
        )


def _check_moves(table: Table, visits: Visits, scheme: Scheme, sighting: Sighting) -> None:
    sets, before, after = sighting.sets, visits.code[:-1], visits.code[1:]
    ever, at_once = (sets @ (scheme.distance <= most) @ sets.T for most in (scheme.n, 1))
    possible = np.where(visits.exact[1:], at_once[before, after], ever[before, after])
    for at in np.flatnonzero(~possible & ~visits.first[1:])[:1]:
        earlier, row = visits.row[at], visits.row[at + 1]
        source, target = (table.cell(table.columns.state, r) for r in (earlier, row))
        why = "no chain of the transitions leads there"
        if ever[before[at], after[at]]:
            why = "exact times allow one transition only"
        elif not (sets[before[at]] & ~scheme.absorbing).any():
            why = "it is a visit after entering an absorbing state"
        table.refuse(
            row,
            f"the move from state {source} in {table.place(earlier)} to state {target} is "
            f"impossible: {why}. Correct the row, or add to transitions.",
            ImpossibleError,
        )


def _split(visits: Visits, points: np.ndarray, anything: int) -> Visits:
    """`visits`, and one that sees nothing at each change point inside an interval."""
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
