"""Starting values for a panel model, from crude counts."""

import numpy as np

from invprob.fit._families import FAMILIES
from invprob.fit._parameters import Coefficients
from invprob.fit._scheme import Scheme, Sighting
from invprob.fit._visits import Visits

# A transition that was never seen starts as if it had been seen this often.
UNSEEN = 0.2
MISREAD = 0.08


def guessed_states(visits: Visits, scheme: Scheme, sighting: Sighting, flip: bool) -> np.ndarray:
    """A state for each visit, or -1.

    Outcomes are cut into equal shares for the measured states, in the order of the states if
    outcomes mostly rise over time, and the other way if they fall; `flip` does the opposite.
    """
    states = np.where(visits.code < scheme.n, visits.code, -1)
    open_ = ~np.isnan(visits.value) & (states < 0)
    if not open_.any():
        return states
    measured, values = np.flatnonzero(sighting.measured), visits.value[open_]
    cuts = np.quantile(values, np.arange(1, len(measured)) / len(measured))
    share = np.searchsorted(cuts, values)
    told = ~np.isnan(visits.value) & (states >= 0)
    if len(np.unique(states[told])) > 1:
        rising = np.cov(states[told], visits.value[told])[0, 1] >= 0
    else:
        rising = np.diff(share)[np.diff(visits.subject[open_]) == 0].sum() >= 0
    states[open_] = measured[share] if rising != flip else measured[::-1][share]
    return states


def crude(
    visits: Visits, states: np.ndarray, scheme: Scheme, sighting: Sighting, like: Coefficients
) -> Coefficients:
    """Coefficients, shaped as `like`, as if `states` were true and changed by the shortest way."""
    n = scheme.n
    rates, odds, location, spread = (np.zeros(part.shape) for part in like)
    rates[:, 0] = np.log(_crude_rates(visits, states, scheme))
    odds[:n] = np.log(MISREAD)
    firsts = first_states(visits, states, n) + 1
    odds[n] = np.log(firsts / firsts.max())
    if sighting.family is not None:
        family, seen = FAMILIES[sighting.family], ~np.isnan(visits.value)
        values = family.linear(visits.value[seen])
        for state in np.flatnonzero(sighting.measured):
            own = values[states[seen] == state]
            own = own if len(own) else values if len(values) else np.zeros(1)
            location[state, 0] = own.mean()
            spread[state] = np.log(max(own.std(), 0.2 * outcome_spread(visits, sighting)))
    return Coefficients(rates, odds, location, spread)


def first_states(visits: Visits, states: np.ndarray, n: int) -> np.ndarray:
    """How many subjects whose first state is in doubt seem to begin in each state."""
    return np.bincount(states[visits.first & ~visits.sure & (states >= 0)], minlength=n)


def outcome_spread(visits: Visits, sighting: Sighting) -> float:
    """The standard deviation of all outcomes on the scale of their location, or 1."""
    values = visits.value[~np.isnan(visits.value)]
    if sighting.family is None or not len(values):
        return 1.0
    return float(FAMILIES[sighting.family].linear(values).std()) or 1.0


def _crude_rates(visits: Visits, states: np.ndarray, scheme: Scheme) -> np.ndarray:
    n, distance = scheme.n, scheme.distance
    seen = np.flatnonzero(states >= 0)
    same = visits.subject[seen[1:]] == visits.subject[seen[:-1]]
    before, after = seen[:-1][same], seen[1:][same]
    weight = visits.weight[after] / min(1.0, visits.weight.mean())
    pair = states[before] * n + states[after]
    counts = np.bincount(pair, weight, n * n).reshape(n, n)
    time = np.bincount(pair, weight * (visits.time[after] - visits.time[before]), n * n)
    # A move counts for each step of its shortest ways, and its time is shared among their states.
    i, j, reachable = scheme.sources, scheme.targets, np.isfinite(distance)
    on_way = reachable & (distance.T[i, :, None] + 1 + distance[j, None, :] == distance)
    ways = on_way.sum(0) / np.maximum(distance, 1)
    events = (on_way * (counts / np.where(ways > 0, ways, 1.0))).sum((1, 2))
    passed = (distance.T[:, :, None] + distance[:, None, :] == distance) & reachable
    passed &= ~scheme.absorbing[:, None, None]
    exposure = (passed * (time.reshape(n, n) / np.maximum(passed.sum(0), 1))).sum((1, 2))
    typical = visits.gap.sum() / max(1, np.count_nonzero(visits.gap)) or 1.0
    return (events + UNSEEN) / (exposure[i] + typical)
