"""The share of subjects in each state: as observed, and as a fit expects it."""

from typing import Any

import numpy as np
import pandas as pd

from invprob.fit._blocks import groups
from invprob.fit._course import Course
from invprob.fit._links import log_odds
from invprob.fit._result import Estimates

# Subjects unlike in covariates are thinned to this many for the slopes behind the intervals.
CASES_FOR_SLOPES = 128


class Prevalence(Estimates):
    """The share of subjects in each state (columns) at each time since their first visit (rows).

    Attributes:
        estimate: The share that the fit expects, with `se`, `lower` and `upper`.
        observed: The share last seen in each state, corrected for those who have dropped out.
        subjects: The number who are still followed, and not absorbed.
    """

    observed: Any
    subjects: Any

    def to_frame(self) -> pd.DataFrame:
        """One row for each time and state."""
        return self._long("observed", "estimate", "se", "lower", "upper")


def observed(model: Any, states: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share of each state at the sorted `times`, and the weight of the subjects still followed.

    `states` is -1 where a visit shows no one state. Counting the absorbed beside the followed
    would overstate them as others drop out, so their share is the Aalen-Johansen estimate.
    """
    visits, n, absorbing = model.visits, model.scheme.n, model.scheme.absorbing
    told = (states >= 0) | visits.first
    states = states[np.maximum.accumulate(np.where(told, np.arange(len(states)), 0))]
    since, ended = visits.time - visits.time[visits.opening], absorbing[states] & (states >= 0)
    # Times that differ by rounding, as after a change of origin, are the same time.
    slack = 1e-12 * abs(visits.time).max()
    begin = np.searchsorted(times, since - slack)
    end = np.where(visits.last, np.searchsorted(times, since + slack), np.roll(begin, -1))
    live = (states >= 0) & ~ended
    enter, leave = (
        np.bincount((at * n + states)[live], visits.weight[live], (len(times) + 1) * n)
        for at in (begin, end)
    )
    counts = (enter - leave).reshape(-1, n).cumsum(0)[:-1]
    counts = np.where(counts > 1e-9 * model.unit, counts, 0.0)

    # Each subject's exit: the first visit of a final stay in an absorbing state, or else the last.
    exits = np.maximum.accumulate(
        np.where(visits.first | ~(ended & np.roll(ended, 1)), np.arange(len(states)), 0)
    )[visits.last]
    exits = exits[np.lexsort((~ended[exits], since[exits] - slack * ended[exits]))]
    weight = visits.weight[exits]
    hazard = ended[exits] * weight / weight[::-1].cumsum()[::-1]
    lost = hazard * np.cumprod(np.append(1.0, 1 - hazard[:-1]))
    cells = begin[exits] * n + np.maximum(states[exits], 0)
    absorbed = np.bincount(cells, lost, (len(times) + 1) * n).reshape(-1, n).cumsum(0)[:-1]
    followed, alive = counts.sum(1), 1 - absorbed.sum(1)
    each = np.where(alive > 1e-12, alive / np.where(followed > 0, followed, np.nan), 0.0)
    return absorbed + counts * each[:, None], followed


class Cohort:
    """The subjects as they were at their first visits, where `laws` gives their true states."""

    def __init__(self, model: Any, laws: np.ndarray, times: np.ndarray) -> None:
        visits, self._model, self._times = model.visits, model, times
        first = visits.first
        covariates = model.design[1 : 1 + len(model.effects.names), first]
        entry = visits.time[first] * bool(len(model.clock.points))
        case, example = groups(entry, *covariates)
        self._covariates, self._entry = covariates.T[example], entry[example]
        self._mass = np.zeros((len(example), laws.shape[1]))
        np.add.at(self._mass, case, laws[first] * visits.weight[first, None])

    def expected(self, theta: np.ndarray) -> np.ndarray:
        """The log odds of being recorded in each state at each time, flattened."""
        cases = np.arange(len(self._mass))
        parts = np.array_split(cases, -(-len(cases) // 4096))
        return self._recorded(theta, sum(self._amounts(theta, p, self._mass[p]) for p in parts))

    def roughly(self, theta: np.ndarray) -> np.ndarray:
        """`expected` for a sample of the subjects, drawn in proportion to their weights."""
        cases, mass = np.arange(len(self._mass)), self._mass
        if len(cases) > CASES_FOR_SLOPES:
            order = np.lexsort((*self._covariates.T, mass.argmax(1)))
            total = mass.sum(1)[order].cumsum()
            marks = (np.arange(CASES_FOR_SLOPES) + 0.5) / CASES_FOR_SLOPES * total[-1]
            cases = order[np.searchsorted(total, marks)]
            mass = mass[cases] / mass[cases].sum(1, keepdims=True)
        return self._recorded(theta, self._amounts(theta, cases, mass))

    def _amounts(self, theta: np.ndarray, cases: np.ndarray, mass: np.ndarray) -> np.ndarray:
        course = Course(self._model, theta, self._covariates[cases])
        amounts, previous, mass = [], np.array(np.nan), mass[:, None]
        for earlier, time in zip([0.0, *self._times[:-1]], self._times, strict=True):
            spans = course.spans(self._entry[cases] + earlier, time - earlier)
            if not np.allclose(spans, previous, rtol=1e-12, atol=0.0):
                step, previous = course.transition(spans), spans
            mass = mass @ step
            amounts.append(mass.sum((-3, -2)))
        return np.stack(amounts, axis=-2)

    def _recorded(self, theta: np.ndarray, amounts: Any) -> np.ndarray:
        layout = self._model.parameters.layout
        errors = layout.chances(layout.coefficients(theta).odds)[..., :-1, :]
        return log_odds(amounts @ errors).reshape(*theta.shape[:-1], -1)
