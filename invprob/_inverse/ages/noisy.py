"""The age of a measured spectrum: an estimate, an interval, and the reading that cuts it short."""

from collections.abc import Callable
from functools import cache
from math import inf, log, nan, sqrt

import numpy as np

from invprob._inverse.ages.finding import (
    Finding,
    Status,
    finding,
    grid_error,
    has_grid,
    limiting_state,
    redundancy,
)
from invprob._inverse.ages.open_ended import open_ended_age
from invprob._inverse.ages.points import point_origins
from invprob._inverse.ages.search import Estimate, Search, Trial, crossing
from invprob._inverse.ladder import Past
from invprob._inverse.nonnegative import column_gains
from invprob._inverse.readings import allowed_misfit, readings_of, seen_states
from invprob._model.generator import Generator
from invprob._model.noise import Gaussian, Noise
from invprob._model.schedule import Schedule

# Which states are empty is decided at this level, so that one draw in twenty does not lose them.
_GENEROUS = 0.9995
# Relative errors on another solver's tails are errors on dust; this share of the mass covers it.
_DUST = 1e-12
_CLEAR = 5.0
# A fall in misfit that does not earn an origin more states, but hints that it is no single one.
_HINT = 8.0
# A reading cuts the age short if the age is this many times as long without it. Any clock does a
# little of that, so the second factor applies unless the other readings confirm each other.
_CUT, _DEEP_CUT = 1.5, 10.0


def noisy_age(
    process: Generator | Schedule,
    data: np.ndarray,
    noise: Noise,
    level: float,
    tick: Callable[[], None],
    outliers: bool = True,
) -> Finding:
    """The age from one set of `data`, whose `noise` is bound to them."""
    past = Past(process, seen=seen_states(data, noise))

    def attempt(extra: np.ndarray) -> _Attempt:
        return _Attempt(Search(past, readings_of(data, noise, extra), tick), extra, level)

    best = attempt(dust := relative_dust(data, noise))
    if has_grid(process):
        best = _with_grid_error(process, noise, best, attempt)
    elif dust.any() and best.spare < 5:
        best = attempt(np.zeros(len(data)))
    found = best.finding()
    if not outliers or best.high is None or best.simple:
        return found
    for channel in best.suspects(found.upper):
        without = np.where(np.arange(len(data)) == channel, np.nan, data)
        readings = readings_of(without, noise, best.extra)
        if Search(past, readings, tick).at(_CUT * np.nan_to_num(found.upper)).passes(level):
            search = Search(Past(process, seen=seen_states(without, noise)), readings, tick)
            other = _Attempt(search, best.extra, level)
            cut = _CUT if other.spare > other.occupied else _DEEP_CUT
            if other.held is not None and not other.held.tau < cut * found.upper:
                return found._replace(outlier=channel, tau_without_outlier=other.held.tau)
    return found


class _Attempt:
    """The estimate for one set of readings; `held` is None if they set no bound or fit no origin."""

    def __init__(self, search: Search, extra: np.ndarray, level: float) -> None:
        self.search, self.extra, self.level = search, extra, level
        self.held: Estimate | None = None
        self.spare = self.occupied = 0
        strictness = max(level, _GENEROUS)
        self.low, self.high = search.bracket(strictness)
        if self.high is None and self.low is not None and not self.low.passes(level):
            self.low, self.high = search.bracket(strictness := level)
        if self.low is not None and self.high is not None:
            held, self.low, self.high = search.estimate(self.low, self.high, strictness)
            held = self._completed(held)
            self.held = self._simplified(held)
            self.spread_out = self.held.trial.mix.misfit > held.trial.mix.misfit + _HINT
            self.spare, self.occupied = redundancy(search, self.held, _CLEAR)
            self.rivals = [self.held]
            if self.simple:
                self.rivals = point_origins(search, self.held, allowed_misfit(1, level))
                self.held = self.rivals[0]

    @property
    def simple(self) -> bool:
        """Whether one state explains many readings, so that no reading alone decides."""
        return self.spare >= 5 and len(self.held.trial.occupied) == 1  # type: ignore[union-attr]

    def finding(self) -> Finding:
        search, held, nothing = self.search, self.held, np.full(self.search.past.n, nan)
        if self.low is None:
            return finding(Status.INCONSISTENT, nan, nothing, self.extra, sigma=nan)
        if held is None:
            return open_ended_age(search, self.low, self.level, self.extra)
        youngest = min(self.rivals, key=lambda rival: rival.tau)
        lower = 0.0 if self.spread_out or self._is_broad(held) else self._end(youngest, 0.0)
        return finding(
            Status.FINITE if held.tau else Status.ZERO,
            held.tau,
            held.trial.origin(search.past.n),
            self.extra,
            state=limiting_state(search, held),
            lower=lower,
            upper=self._upper(held),
            sigma=held.sigma,
        )

    def suspects(self, upper: float) -> np.ndarray:
        """The channels that fit worst where the fit fails."""
        assert self.high is not None
        if len(self.search.readings.measured) < 3:
            return np.zeros(0, int)
        return self.search.readings.measured[np.argsort(-np.abs(self.high.mix.residual))[:3]]

    @property
    def _significant(self) -> float:
        """The fall in misfit that the best of all the states would seldom give by chance."""
        return 6.0 + 2 * log(self.search.past.n)

    def _completed(self, held: Estimate) -> Estimate:
        """Release held states that the data ask for: the bound empties more than the truth does."""
        search = self.search
        while held.trial.mix.misfit > max(self._significant, held.trial.mix.freedom):
            free, whole = (
                held.trial.occupied,
                search.readings.seen(search.past.rows(held.tau).shapes),
            )
            if len(free) + 2 > min(whole.shape):
                break
            signals, scores = search.readings.linearised(whole, held.trial.fitted)
            signals = np.column_stack([signals, held.slope])
            signals = signals / np.maximum(np.abs(signals).max(0), 1e-300)
            used = np.isin(np.arange(len(signals.T)), [*free, search.past.n])
            gains = column_gains(signals, used, scores)
            if not gains.max() > self._significant:
                break
            wider = search.hold(np.sort([*free, gains.argmax()]), held.tau)
            gain = held.trial.mix.misfit - wider.trial.mix.misfit
            if gain < self._significant or wider.tau < held.tau / 2:
                break
            held = wider
        return held

    def _simplified(self, held: Estimate) -> Estimate:
        """Empty the states of a sparse origin that only fit noise."""
        while 1 < len(free := held.trial.occupied) <= min(6, len(held.slope) / 4):
            trial = held.trial
            weakest = np.argmin((trial.mix.amounts * trial.design.sum(0))[trial.mix.amounts > 0])
            narrower = self.search.hold(np.delete(free, weakest), held.tau)
            if narrower.trial.mix.misfit > trial.mix.misfit + self._significant:
                break
            held = narrower
        return held

    def _is_broad(self, held: Estimate) -> bool:
        """Whether the origin's several spikes could stand for a smooth one of any younger age."""
        free = held.trial.occupied
        others = np.setdiff1d(np.arange(self.search.past.n), free)
        if len(free) < 2 or len(others) < 3:
            return False
        # Of a smooth origin the neighbours can take over; of a decay chain the parents cannot.
        trial = held.trial
        strongest = free[
            np.argmax((trial.mix.amounts * trial.design.sum(0))[trial.mix.amounts > 0])
        ]
        without = np.delete(np.arange(self.search.past.n), strongest)
        return self.search.at(held.tau / 2, without).passes(_GENEROUS)

    def _profile(self, held: Estimate) -> Callable[[float], float]:
        """How many standard deviations past the interval's end a time lies, states held empty."""
        free, least = held.trial.occupied, held.trial.mix.misfit
        end = sqrt(allowed_misfit(1, self.level))

        @cache
        def excess(tau: float) -> float:
            misfit = least if tau == held.tau else self.search.at(tau, free).mix.misfit
            return sqrt(max(misfit - least, 0.0)) - end

        return excess

    def _end(self, held: Estimate, limit: float) -> float:
        """The end of the held fit's interval on the way to `limit`."""
        excess, near = self._profile(held), held.tau
        reach = max(-1.003 * excess(near) * held.sigma, 1e-14 * near)
        while near != limit:
            far = (
                limit
                if reach >= abs(limit - held.tau)
                else held.tau + np.sign(limit - near) * reach
            )
            if excess(far) >= -0.01:
                return crossing(excess, near, far, 0.01)
            near, reach = far, 2 * reach
        return limit

    def _upper(self, held: Estimate) -> float:
        """The later of the held fit's end and the last time at which any origin passes."""
        assert self.high is not None
        upper = self._end(held, max(self.high.tau, held.tau))
        # Above this baseline the misfit's root is nearly straight.
        least = min(held.trial.mix.misfit, held.trial.mix.freedom)

        @cache
        def excess(tau: float) -> float:
            trial: Trial = self.high if tau == self.high.tau else self.search.at(tau)  # type: ignore[union-attr, assignment]
            allowed = allowed_misfit(trial.mix.freedom, self.level)
            return sqrt(max(trial.mix.misfit - least, 0.0)) - sqrt(max(allowed - least, 0.0))

        if upper >= self.high.tau or excess(upper) > -1e-3:
            return upper
        return crossing(excess, upper, self.high.tau, 0.05)


def relative_dust(data: np.ndarray, noise: Noise) -> np.ndarray:
    floor = _DUST * np.nansum(np.abs(data))
    if isinstance(noise, Gaussian) and noise.response is None and noise.cov is None:
        if (noise.readings(data)[1] < floor).any():
            return np.full(len(data), floor)
    return np.zeros(len(data))


def _with_grid_error(
    process: Generator | Schedule,
    noise: Noise,
    best: _Attempt,
    attempt: Callable[[np.ndarray], _Attempt],
) -> _Attempt:
    """The grid's error depends on the age, so estimate each from the other until they agree."""
    past, dust = best.search.past, best.extra
    for _ in range(5):
        trial = best.held.trial if best.held else best.low or best.high
        assert trial is not None
        error = channel_grid_error(process, past, noise, trial)
        best = attempt(np.hypot(dust, error))
        if best.held is None or best.held.tau < 1.1 * trial.tau:
            break
    return best


def channel_grid_error(
    process: Generator | Schedule, past: Past, noise: Noise, trial: Trial
) -> np.ndarray:
    """The grid's error in each channel, for the spectrum that `trial` fitted."""
    spectrum = trial.mix.amounts @ past.rows(trial.tau, trial.among).shapes
    error = grid_error(process, spectrum, trial.tau)
    return error if noise.response is None else error @ np.abs(noise.response)
