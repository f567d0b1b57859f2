"""Measurements that set no upper bound: a clock near saturation, or past it."""

from functools import cache
from math import inf, nan, sqrt

import numpy as np

from invprob._inverse.ages.finding import Finding, Status, finding
from invprob._inverse.ages.search import Search, Trial, crossing
from invprob._inverse.readings import allowed_misfit


def open_ended_age(search: Search, oldest: Trial, level: float, extra: np.ndarray) -> Finding:
    """The first time at which some state could have been empty, given that every time passes."""
    n, fitted = search.past.n, oldest.fitted
    nothing = np.full(n, nan)

    @cache
    def margins(tau: float) -> np.ndarray:
        """Each state's amount `tau` ago, free of sign, in its own standard deviations."""
        design = search.readings.seen(search.past.rows(tau).shapes)
        signals, scores = search.readings.linearised(design, fitted)
        size = np.abs(signals).max(0)
        result = np.full(n, inf)
        if (seen := np.abs(design).max(0) > 0).sum() > len(design) or not size[seen].all():
            return np.zeros(n)
        left, singular, right = np.linalg.svd(signals[:, seen] / size[seen], full_matrices=False)
        if singular[-1] < 1e-13 * singular[0]:
            return np.full(n, nan) if tau else np.zeros(n)
        inverse = right.T / singular
        result[seen] = inverse @ (scores @ left) / np.linalg.norm(inverse, axis=1)
        return result

    def first_below(margin: float) -> float:
        near, far = 0.0, 2.0**-6 / (search.past.fastest or 1.0)
        if margins(0.0).min() <= margin:
            return 0.0
        while near < oldest.tau and not np.isnan(least := margins(far).min()):
            if least <= margin:
                return crossing(
                    lambda tau: np.nan_to_num(margins(tau).min()) - margin, near, far, 1e-7
                )
            near, far = far, 2 * far
        return inf

    lower = first_below(sqrt(allowed_misfit(1, level)))
    if lower == inf:
        return finding(Status.INCONSISTENT, nan, nothing, extra, upper=inf, sigma=nan)
    found = finding(Status.LOWER_BOUND_ONLY, inf, nothing, extra, lower=lower, sigma=inf)
    if margins(lower).any():
        found = found._replace(state=int(margins(lower).argmin()))
    # One state that runs out is a clock, and has a best estimate. Several are noise.
    lone = np.count_nonzero(oldest.design.any(0)) - len(oldest.occupied) == 1
    if lone and 0 < (tau := first_below(0.0)) < inf:
        held = search.hold(np.delete(np.arange(n), state := int(margins(tau).argmin())), tau)
        origin = held.trial.origin(n)
        return found._replace(tau=held.tau, origin=origin, state=state, sigma=held.sigma)
    return found
