"""Generators as SciPy matrices, for the tests and the benchmarks."""

from typing import Any

import numpy as np
from scipy import sparse


def balanced(R: Any) -> sparse.csr_array:
    """The generator with the off-diagonal rates R."""
    R = sparse.csr_array(R)
    R = R - sparse.diags_array(R.diagonal())
    return (R - sparse.diags_array(R.sum(1))).tocsr()


def line(up: np.ndarray, down: np.ndarray) -> sparse.csr_array:
    """A birth and death chain."""
    return balanced(sparse.diags_array([up, down], offsets=[1, -1]))


def lattice(*sides: int, seed: int = 0) -> sparse.csr_array:
    """A walk on a box, with a random rate for each step along each axis."""
    rng = np.random.default_rng(seed)
    Q = sparse.csr_array((1, 1))
    for side in sides:
        Q = sparse.kronsum(line(*rng.uniform(0.5, 1, (2, side - 1))), Q, format="csr")
    return Q


def ring(n: int) -> sparse.csr_array:
    """A one-way cycle of unit rates."""
    states = np.arange(n)
    return balanced(sparse.coo_array((np.ones(n), (states, (states + 1) % n))))


def irregular(n: int, seed: int = 0) -> sparse.csr_array:
    """Random edges, from one to dozens in a row, about six on average."""
    rng = np.random.default_rng(seed)
    degrees = np.minimum(1 + rng.poisson(rng.lognormal(1.2, 0.8, n)), 200)
    sources = np.repeat(np.arange(n), degrees)
    rates = rng.random(len(sources)) / degrees[sources]
    return balanced(
        sparse.coo_array((rates, (sources, rng.integers(n, size=len(sources)))), (n, n))
    )


def ornstein_uhlenbeck(n: int) -> sparse.csr_array:
    """Unit diffusivity and drift -x, on n cells from -6 to 6."""
    h = 12 / n
    faces = -6 + h * np.arange(1, n)
    return line(np.exp(-faces * h / 2) / h**2, np.exp(faces * h / 2) / h**2)


def point(n: int, state: int = 0) -> np.ndarray:
    """All the mass in one state."""
    p = np.zeros(n)
    p[state] = 1
    return p
