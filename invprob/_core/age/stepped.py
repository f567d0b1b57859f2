"""The first zero of a spectrum that is run backward under rates that change, on many states.

Taylor polynomials need constant rates, so here `push` takes the steps. The root is trusted by the
same rule as in the Taylor search. Otherwise a fit of the origin takes over.
"""

from typing import NamedTuple

import numpy as np

from invprob._core.age.finding import Finding, Status, finding
from invprob._core.age.taylor import SLACK, distances_to_zero, is_well_posed, starting_error
from invprob._model.arrays import Array
from invprob._model.process import Process, generator_at, kinks_of, start_of
from invprob._model.rounding import probes
from invprob._model.schedule import Schedule
from invprob._solvers.expm.action import push
from invprob._solvers.roots import crossing
from invprob._solvers.varying.history import History
from invprob._solvers.varying.resolved import Resolved, resolved

# A step holds this many jumps of the fastest state, and the search gives up after so many steps.
_STEP, _MOST_STEPS = 1.5, 400
# Once errors have grown to this share of the largest entry, no root can be trusted.
_HOPELESS = 1e-3
# Random probes give a typical error, and this many times that stands for the worst.
_WORST = 3.0
# A root that lies within this share of its own time is reached by one step of Newton's method.
_NEAR = 1e-8


class _Zero(NamedTuple):
    """The spectrum and its grown probes at a time `tau` ago, and how the spectrum ages there."""

    tau: float
    vectors: np.ndarray
    slope: np.ndarray


def stepped_age(process: Process, p: np.ndarray, rounding: np.ndarray) -> Finding | None:
    """The age if it is well posed. `rounding` is the most by which each entry of `p` may be off."""
    size, times, jumps = p.max(), *_jumps_back(process)
    p = np.maximum(p, 0.0) / size
    least_error = starting_error(p, rounding / size, np.ones(len(p), bool))
    slack, vectors = SLACK * least_error, np.concatenate([p[None], probes(least_error * (p > 0))])
    stops = np.interp(_STEP * np.arange(1, _MOST_STEPS), jumps, times)
    if (zero := _first_zero(process, vectors, slack, stops)) is None:
        return None
    value, slope = zero.vectors[0], zero.slope
    state = int(distances_to_zero(value + slack, slope).argmin())
    move = -value[state] / slope[state]
    value, tau = value + move * slope, zero.tau + move
    if not (passed := np.interp(tau, times, jumps)) > _NEAR:
        return None
    error = np.maximum(_WORST * abs(zero.vectors[1:]).max(0), least_error)
    shift, emptied = error[state] / -slope[state], np.arange(len(p)) == state
    in_jumps = slope * tau / passed, error, passed, shift * passed / tau
    if not is_well_posed(value, *in_jumps, emptied, p > 0, np.asarray(rounding.any())):
        return None
    shift, origin = shift * rounding.any(), np.maximum(value, 0.0) * ~emptied * size
    interval = {"lower": tau - shift, "upper": tau + shift, "sigma": shift / 2}
    return finding(Status.FINITE, tau, origin, np.zeros(len(p)), state=state, **interval)


def _jumps_back(process: Process) -> tuple[np.ndarray, np.ndarray]:
    """Rising times before the end, and how many jumps the fastest state has made since each."""
    if isinstance(process, Schedule):
        widths = process.durations
        rates = np.array([G.exit_rates.max() for G in process.generators])
    else:
        assert isinstance(process, Resolved)
        widths, rates = np.diff(process.edges), np.asarray(process.fastest)
    times, jumps = (np.append(0.0, x[::-1].cumsum()) for x in (widths, widths * rates))
    # Before the start the first rates go on, unless they have died down there.
    rate = max(rates[0], jumps[-1] / (times[-1] or 1.0)) or 1.0
    beyond = _STEP * _MOST_STEPS
    return np.append(times, times[-1] + beyond / rate), np.append(jumps, jumps[-1] + beyond)


def _first_zero(
    process: Process, vectors: np.ndarray, slack: Array, stops: np.ndarray
) -> _Zero | None:
    """Where an entry first falls below `-slack`, going back from one of the `stops` to the next."""
    history = History(process, None, None) if isinstance(process, Resolved) else None
    duration, tau = float(start_of(process, 0.0)), 0.0
    # Steps also end at the start and where the rates jump, so that each has one slope at its root.
    kinks = duration - np.append(0.0, kinks_of(process))
    stops = np.union1d(stops, kinks[kinks < stops[-1]])

    def earlier(x: Array, time: float) -> np.ndarray:
        return np.asarray(push(process, x, time - tau, duration - time, inverse=True))

    def reached(time: float) -> _Zero:
        found, inset = earlier(vectors, time), _NEAR * (end - tau)
        clock = np.asarray(duration - np.clip(time, tau + inset, end - inset))
        G = generator_at(resolved(process, clock - inset / 2, clock), clock)
        return _Zero(time, found, np.asarray(found[0] * G.exit_rates - G.rates.left(found[0])))

    def is_root(zero: _Zero) -> bool:
        distance = distances_to_zero(zero.vectors[0] + slack, zero.slope).min()
        return bool(abs(distance) <= _NEAR * zero.tau)

    def depth(time: float) -> float:
        return -(earlier(vectors[0], time) + slack).min()

    for end in stops[stops > 0]:
        if history is not None and not history.covers(end):
            return None
        if not abs((zero := reached(end)).vectors[1:]).max() < _HOPELESS:
            return None
        # An origin at the very start must be found without rates from before it.
        if is_root(zero):
            return zero
        if (zero.vectors[0] + slack).min() < 0:
            root = crossing(depth, tau, end, end, x_tolerance=_NEAR / 10 * (end - tau))
            return zero if tau < root <= end and is_root(zero := reached(root)) else None
        vectors, tau = zero.vectors, end
    return None
