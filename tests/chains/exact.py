"""Exact answers in rational arithmetic, and chains that are hard for floating point."""

from fractions import Fraction

import numpy as np
from flint import fmpq, fmpq_mat
from scipy import sparse


def _minus_generator(rates, keep):
    rates = [
        [fmpq(*Fraction(x).as_integer_ratio()) for x in row] for row in np.array(rates).tolist()
    ]
    total = [sum(row) - row[i] for i, row in enumerate(rates)]
    return rates, fmpq_mat([[total[i] if i == j else -rates[i][j] for j in keep] for i in keep])


def _floats(values):
    return np.array([float(Fraction(int(x.p), int(x.q))) for x in values])


def stationary(rates):
    """The stationary law of the irreducible chain with these off-diagonal entries."""
    rest = range(1, len(rates))
    rates, M = _minus_generator(rates, rest)
    x = [fmpq(1), *M.transpose().solve(fmpq_mat([[rates[0][j]] for j in rest])).entries()]
    return _floats([entry / sum(x) for entry in x])


def hitting_times(rates, target):
    rest = [i for i in range(len(rates)) if i != target]
    times = _minus_generator(rates, rest)[1].solve(fmpq_mat([[1]] * len(rest)))
    return np.insert(_floats(times.entries()), target, 0.0)


def birth_death(n, up, down):
    return sparse.diags_array([np.full(n - 1, up), np.full(n - 1, down)], offsets=[1, -1]).tocsr()


def lattice(*sides):
    graph = sparse.csr_array((1, 1))
    for side in sides:
        graph = sparse.kronsum(graph, birth_death(side, 1.0, 1.0))
    return sparse.csr_array(graph)


def tangle(n, links=4, seed=0):
    """A random directed graph in which each state has as much weight in as out."""
    random = np.random.default_rng(seed)
    total = sparse.csr_array((n, n))
    for _ in range(links):
        cycle = random.permutation(n)
        total += sparse.csr_array((np.full(n, random.random() + 0.5), (cycle, np.roll(cycle, 1))))
    return total


def with_law(flows, law):
    """Rates whose stationary law is `law`, from flows that balance at each state."""
    return sparse.csr_array(sparse.diags_array(1 / law) @ flows)


def with_stays(rates):
    """The transition matrix with these off-diagonal entries."""
    if sparse.issparse(rates):
        return (rates + sparse.diags_array(np.maximum(1 - rates.sum(1), 0))).tocsr()
    return rates + np.diag(np.maximum(1 - rates.sum(1), 0))


def coupled_blocks(size, coupling, seed=0):
    rates = np.random.default_rng(seed).random((2 * size, 2 * size)) / (2 * size)
    rates[:size, size:] *= coupling
    rates[size:, :size] *= 3 * coupling
    np.fill_diagonal(rates, 0)
    return rates
