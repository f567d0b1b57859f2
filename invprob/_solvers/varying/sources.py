"""Rates as a table of polynomials in time, which NumPy can read too, and so a callback."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np

from invprob._model.arrays import EPS, Array, namespace
from invprob._model.generator import Generator, assemble
from invprob._model.storage import Storage

# With this many nodes a panel takes about a period of a sine, or a doubling of a power of t.
NODE_COUNT = 24


@cache
def nodes(count: int = NODE_COUNT) -> np.ndarray:
    """Chebyshev's points in (0, 1), rising. They avoid the ends, where a rate may jump."""
    return np.sin(np.pi / 2 * (np.arange(count) + 0.5) / count) ** 2


@cache
def _denominators(count: int) -> np.ndarray:
    return (nodes(count)[:, None] - nodes(count) + np.eye(count)).prod(-1)


def lagrange(shares: Array, count: int = NODE_COUNT) -> Array:
    """The weights (..., count) that interpolate from the nodes to these `shares` of a panel."""
    xp = namespace(shares)
    gaps = xp.where(
        np.eye(count, dtype=bool), 1.0, (shares[..., None] - nodes(count))[..., None, :]
    )
    weights = gaps.prod(-1) / _denominators(count)
    return weights / weights.sum(-1, keepdims=True)


@cache
def integrals(count: int = NODE_COUNT) -> np.ndarray:
    """Row j holds the Chebyshev series, on (-1, 1), of the integral from 0 of weight j."""
    series = np.linalg.inv(np.polynomial.chebyshev.chebvander(2 * nodes(count) - 1, count - 1))
    return np.polynomial.chebyshev.chebint(series, lbnd=-1, scl=0.5).T


def margin(low: Array, high: Array) -> Array:
    """How far inside a panel a time must lie to be on the right side of a jump at either end."""
    xp = namespace(low, high)
    return xp.minimum(4 * EPS * xp.maximum(abs(low), abs(high)), (high - low) / 2)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Table:
    """The stored rates and the loss at the nodes of each panel: (panels, nodes, ...)."""

    values: Array
    loss: Array

    def sample(self, k: Any, low: Array, high: Array, times: Array) -> tuple[Array, Array]:
        """The rates and the loss at a list of `times` in panel k, which spans `low` to `high`."""
        xp, count = namespace(self.values, self.loss, times), self.loss.shape[1]
        weights = lagrange((times - low) / xp.where(high > low, high - low, 1.0), count)
        values, loss = xp.asarray(self.values)[k], xp.asarray(self.loss)[k]
        flat = weights @ values.reshape(count, -1)
        return flat.reshape(len(times), *values.shape[1:]), weights @ loss

    def sampler(
        self, k: Any, low: Array, high: Array, times: Array
    ) -> Callable[[Any], tuple[Array, Array]]:
        """A function from a position in `times` to the `sample` there."""
        # One product reads the table for all the times.
        values, loss = self.sample(k, low, high, times)
        return lambda j: (values[j], loss[j])

    def generators(self, like: Storage) -> Generator:
        """The generators at all the nodes, as a batch."""
        return assemble(like.with_values(self.values), self.loss)
