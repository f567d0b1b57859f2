"""Detailed balance, pi[i] R[i, j] = pi[j] R[j, i], tested on ratios so that no scale is special."""

import numpy as np

from invprob._evolve.structure import Classes, from_roots, spanning_forest
from invprob._model.storage import Storage

# How far the logarithm of the two flows along one transition may differ.
TOLERANCE = 1e-10


def balanced_laws(
    rates: Storage, classes: Classes, tolerance: float = TOLERANCE
) -> tuple[np.ndarray, tuple[int, int] | None]:
    """The laws that balance the closed classes, side by side, and a transition that breaks them.

    The laws mean nothing unless that transition is None. Their range is unlimited: weights are
    multiplied along a tree as a power of two, which is exact, and a small logarithm.
    """
    inner, parent = spanning_forest(rates, classes.of)
    recurrent, n = classes.closed[classes.of], rates.n
    sources, targets, forth = (a[recurrent[inner.row]] for a in (inner.row, inner.col, inner.data))
    back = inner.tocsr()[targets, sources] if len(forth) else forth
    if not back.all():
        worst = np.argmin(back)
        return np.zeros(n), (int(sources[worst]), int(targets[worst]))
    (top, top_power), (bottom, bottom_power) = np.frexp(forth), np.frexp(back)
    ratios = np.stack([top_power - bottom_power, np.log2(top / bottom)], axis=-1)
    steps, in_tree = np.zeros((n, 2)), parent[targets] == sources
    steps[targets[in_tree]] = ratios[in_tree]
    # Move all but the last bits of each logarithm to the part that adds exactly.
    coarse = np.round(steps[:, 1] * 2**20) / 2**20
    weights = from_roots(parent, steps + coarse[:, None] * [1, -1])
    misfit = abs((weights[targets] - weights[sources] - ratios).sum(-1)) * np.log(2)
    largest = np.full(len(classes.closed), -np.inf)
    np.maximum.at(largest, classes.of, weights[:, 0])
    with np.errstate(under="ignore"):
        laws = np.exp2(weights[:, 0] - largest[classes.of]) * np.exp2(weights[:, 1])
    laws *= recurrent / np.bincount(classes.of, laws)[classes.of]
    if (misfit <= tolerance).all():
        return laws, None
    return laws, (int(sources[misfit.argmax()]), int(targets[misfit.argmax()]))
