"""Splitting a stretch of time into panels, on each of which the rates are a polynomial.

Panels shrink towards a jump, a kink or a singular start until what they miss is negligible. The
stepper never crosses the edge of a panel, so it meets only smooth rates. The search is written once
for NumPy and JAX.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from invprob._model.arrays import EPS, Array, namespace
from invprob._model.backend import while_loop
from invprob._solvers.varying.sources import NODE_COUNT, lagrange, margin, nodes

# A polynomial must match each rate to this share of itself, or its integral to the second figure.
_OF_ITSELF, _OF_INTEGRAL = 2e-12, 1e-13
# The ends of a panel stand for this share of it: the part that lies beyond the outer nodes.
_END_SHARE = 2e-3
# Where the resolution of t stops the panels from shrinking, they may miss this much of an integral.
MOST_MISSED = 1e-9
# Each panel takes about two trials, and finding a jump about sixty.
_TRIALS_PER_PANEL = 8


class Panels(NamedTuple):
    """The result of the search, with room for more panels than it found.

    Attributes:
        edges: Rising times. The search stopped at the last, which fills the unused room.
        fastest: The largest exit rate in each panel.
        count: How many panels there are.
        invalid: A time at which the rates were not valid, or NaN.
        missed: How much of an integral was missed at the start, where t has too few digits.
    """

    edges: Array
    fastest: Array
    count: Any
    invalid: Any
    missed: Any


@cache
def _trial_points(checks: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The shares of a panel to sample, the checks' weights, and the upper half of a series."""
    shares = np.concatenate([nodes(), [0.0, 1.0], (np.arange(checks) + 0.5) / (checks or 1)])
    series = np.linalg.inv(np.polynomial.chebyshev.chebvander(2 * nodes() - 1, NODE_COUNT - 1))
    return shares, np.array([_END_SHARE] * 2 + [1.0] * checks)[:, None], series[NODE_COUNT // 2 :]


def find_panels(
    sample: Callable[[Array], tuple[Array, Any]],
    fine: bool,
    window: tuple[Array, Array],
    marks: Array,
    room: int,
    keep: Callable[[], None] = lambda: None,
) -> Panels:
    """Cover the `window` with at most `room` panels.

    Args:
        sample: From times to the rates that must be smooth (times, rates), and the fastest exit.
        fine: Sample at least 500 times in search of pulses, and not 48.
        marks: Rows (time, period) at which a panel must end.
        keep: Called on NumPy whenever the latest samples have become a panel.
    """
    first, last = window
    xp = namespace(first, last, marks)
    least_panels, checks = (4, 102) if fine else (1, 22)
    longest = (last - first) / least_panels * (1 + 1e-9)

    def attempt(state: Any) -> Any:
        panels, low, length, ceiling, trials = state
        stop = xp.minimum(_next_mark(marks, low), last)
        parts = xp.ceil((stop - low) / xp.minimum(length, longest))
        high = xp.where(parts > 1, low + (stop - low) / parts, stop)
        high = xp.minimum(xp.maximum(high, low + 16 * EPS * abs(low)), stop)
        width, inset = high - low, margin(low, high)
        # The nodes of a short panel lie closer than the checks of a long one. NumPy can skip those.
        count = int(checks * width / longest + 0.5) if xp is np else checks
        shares, weights, upper_series = _trial_points(count)
        times = xp.clip(low + shares * width, low + inset, high - inset)
        rates, fastest = sample(times)
        known, checked = rates[:NODE_COUNT], rates[NODE_COUNT:]
        gaps = abs(lagrange(shares[NODE_COUNT:]) @ (known - known[0]) - (checked - known[0]))
        error, low_rate, high_rate = (gaps * weights).max(0), known.min(0), known.max(0)
        # A time is itself rounded, which moves a steep rate.
        rounding = 8 * EPS * (abs(high_rate) + (high_rate - low_rate) * abs(high) / width)
        allowed = _OF_ITSELF * abs(low_rate) + _OF_INTEGRAL / width + rounding
        # Rounding inside the function shows as a series that has stopped falling at a low level.
        tail = abs(upper_series @ (known - known[0])).max(0)
        noise = 16 * EPS * xp.maximum(panels.fastest.max(), fastest) + 1e-10 * abs(low_rate)
        is_noise = (xp.maximum(tail, gaps.max(0)) <= noise) & (tail <= 4 * error)
        excess = xp.where(is_noise, xp.minimum(error / allowed, 0.01), error / allowed).max()
        is_shortest = width <= 32 * EPS * abs(high)
        fits = (excess <= 1) | is_shortest
        is_valid = xp.isfinite(rates).all(-1)
        unresolved = (panels.count == 0) & (width < 1e4 * EPS * abs(low))
        found = Panels(
            set_at(panels.edges, panels.count + 1, high),
            set_at(panels.fastest, panels.count, xp.where(fits, fastest, 0.0)),
            panels.count + fits,
            xp.where(is_valid.all(), np.nan, times[xp.argmin(is_valid)]),
            xp.where(unresolved, high_rate.max() * width, panels.missed),
        )
        if xp is np and fits:
            keep()
        # Past a failure the next panel stops short of it, which bisects towards a jump.
        ceiling = xp.where(fits, ceiling, high)
        growth = xp.clip(0.9 * (excess + 1e-300) ** (-1 / NODE_COUNT), 0.3, 4.0)
        length = width * xp.where(fits, xp.where(excess < 0.1, 2.0, 1.0) * growth, 0.5)
        length = xp.where(fits & (ceiling > high), xp.minimum(length, ceiling - high), length)
        length = xp.where(fits & (high == stop), longest, length)
        length = xp.where(~fits & (low == first) & (trials > 3), width / 16, length)
        return found, xp.where(fits, high, low), length, ceiling, trials + 1

    def goes_on(state: Any) -> Any:
        panels, low, _, _, trials = state
        has_room = (panels.count < room) & (trials < _TRIALS_PER_PANEL * room)
        return (low < last) & has_room & xp.isnan(panels.invalid)

    zero = xp.zeros(())
    empty = Panels(
        first + xp.zeros(room + 1), xp.zeros(room), zero.astype(int), zero + np.nan, zero
    )
    with np.errstate(all="ignore"):
        panels, reached, *_ = while_loop(goes_on, attempt, (empty, first, longest, first, 0))
    return panels._replace(
        edges=xp.where(np.arange(room + 1) < panels.count, panels.edges, reached)
    )


def _next_mark(marks: Array, after: Array) -> Array:
    """The first mark that lies more than rounding beyond the time `after`."""
    xp, (times, periods) = namespace(marks, after), marks.T
    after = after + 16 * EPS * xp.abs(after)
    turns = xp.floor((after - times) / xp.where(periods > 0, periods, 1.0)) + 1
    times = times + turns * periods
    return xp.where(times > after, times, np.inf).min(initial=np.inf)


def set_at(array: Any, index: Any, value: Any) -> Array:
    """`array` with one entry replaced. NumPy does that in place."""
    if isinstance(array, np.ndarray):
        array[index] = value
        return array
    return array.at[index].set(value)
