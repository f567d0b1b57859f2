"""Moves along the axes of a grid, stored as whole diagonals: no index is ever built."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from invprob._model.arrays import Array, namespace
from invprob._model.generator import DENSE_TABLE_STATES
from invprob._model.layouts import Diagonals
from invprob._model.storage import Dense, Pattern, Sparse, Storage


class Move(NamedTuple):
    """`rates` broadcast against the grid, and are zero wherever the step would leave it."""

    axis: int
    step: int
    rates: Array


def lattice(shape: tuple[int, ...], moves: Iterable[Move]) -> Storage:
    """The storage of these moves. Moves between the same cells add up."""
    n, diagonals = math.prod(shape), dict[int, Array]()
    for axis, step, rates in moves:
        if 0 < abs(step) < shape[axis]:
            offset = step * math.prod(shape[axis + 1 :])
            diagonals[offset] = diagonals[offset] + rates if offset in diagonals else rates
    xp, offsets = namespace(*diagonals.values()), tuple(sorted(diagonals))
    parts = [
        xp.broadcast_to(diagonals[k], shape).ravel()[max(0, -k) : n - max(0, k)] for k in offsets
    ]
    storage = Sparse(xp.concatenate([xp.zeros(0), *parts]), Pattern(Diagonals(n, offsets)))
    return Dense(storage.to_dense()) if n <= DENSE_TABLE_STATES else storage
