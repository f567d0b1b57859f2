"""Transition matrices in ball arithmetic."""

import numpy as np
from flint import arb, arb_mat, ctx


def ball_exponential(rates, t, loss=None, bits=1000):
    """expm(Q t) with the diagonal summed exactly. Go on with it inside `ctx.workprec`."""
    n = len(rates)
    with ctx.workprec(bits):
        Q = arb_mat([[arb(rate) for rate in row] for row in np.asarray(rates, object).tolist()])
        for i in range(n):
            leak = 0 if loss is None else arb(float(loss[i]))
            Q[i, i] = -sum((Q[i, j] for j in range(n) if j != i), arb(leak))
        return (Q * arb(t)).exp()


def exponential(rates, t, loss=None):
    return np.array(ball_exponential(rates, t, loss).tolist(), dtype=float)


def log_sensitivities(rates, t, i, j):
    """d log P[i, j] / d log rate, for each positive rate, by differences of 1e-40."""
    found = np.zeros(rates.shape)
    with ctx.workprec(1200):
        base, step = ball_exponential(rates, t)[i, j], arb(10) ** -40
        for at in zip(*np.nonzero(rates), strict=True):
            moved = rates.astype(object)
            moved[at] = arb(float(rates[at])) * (1 + step)
            found[at] = float((ball_exponential(moved, t)[i, j] / base - 1) / step)
    return found


def assert_each_entry(actual, expected, tolerance=1e-10):
    actual = np.asarray(actual)
    assert actual.shape == expected.shape
    assert (actual >= 0).all()
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=1e-260)


YEAR = 365.25 * 86400
# The main line from U-238 to Po-210, in seconds.
URANIUM_HALF_LIVES = np.array(
    [
        *(4.468e9 * YEAR, 24.1 * 86400, 69.5, 2.455e5 * YEAR, 7.54e4 * YEAR, 1600 * YEAR),
        *(3.8235 * 86400, 186.0, 1608.0, 1194.0, 164e-6, 22.2 * YEAR, 5.012 * 86400, 138.4 * 86400),
    ]
)


def uranium(seed=0):
    """The rates of the U-238 chain with its states shuffled, and where each state went."""
    order = np.random.default_rng(seed).permutation(15)
    return np.diag(np.log(2) / URANIUM_HALF_LIVES, 1)[np.ix_(order, order)], np.argsort(order)
