"""Off-diagonal rates, dense or sparse, behind one small interface."""

import abc
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from invprob._model.arrays import Array, concrete, namespace


class Storage(eqx.Module):
    """The matrix R of off-diagonal rates. `values` holds its numbers, batch axes first."""

    values: eqx.AbstractVar[Array]

    @property
    @abc.abstractmethod
    def n(self) -> int:
        """The number of states."""

    @property
    @abc.abstractmethod
    def batch(self) -> tuple[int, ...]:
        """The shape of the batch axes."""

    @abc.abstractmethod
    def with_values(self, values: Array) -> Self:
        """The same structure holding other numbers."""

    @abc.abstractmethod
    def row_sums(self) -> Array:
        """R @ 1."""

    @abc.abstractmethod
    def left(self, p: Array) -> Array:
        """p @ R, states last."""

    @abc.abstractmethod
    def right(self, v: Array) -> Array:
        """R @ v, states last."""

    @abc.abstractmethod
    def to_dense(self) -> Array:
        """R as an array."""

    @abc.abstractmethod
    def edges(self) -> tuple[np.ndarray, np.ndarray, Array]:
        """Sources, targets and rates (last axis) of every stored entry; rates may be zero."""

    def to_scipy(self) -> Any:
        """One known R as a SciPy CSR array without stored zeros."""
        from scipy import sparse

        sources, targets, rates = self.edges()
        matrix = sparse.csr_array((concrete(rates), (sources, targets)), shape=(self.n, self.n))
        matrix.eliminate_zeros()
        return matrix


class Dense(Storage):
    """`values[..., i, j]` is the rate from i to j; the diagonal is zero."""

    values: Array

    @property
    def n(self) -> int:
        return self.values.shape[-1]

    @property
    def batch(self) -> tuple[int, ...]:
        return self.values.shape[:-2]

    def with_values(self, values: Array) -> "Dense":
        return Dense(values)

    def row_sums(self) -> Array:
        return self.values.sum(-1)

    def left(self, p: Array) -> Array:
        return (p[..., None, :] @ self.values)[..., 0, :]

    def right(self, v: Array) -> Array:
        return (self.values @ v[..., None])[..., 0]

    def to_dense(self) -> Array:
        return self.values

    def edges(self) -> tuple[np.ndarray, np.ndarray, Array]:
        sources, targets = np.nonzero(~np.eye(self.n, dtype=bool))
        return sources, targets, self.values[..., sources, targets]


class Pattern:
    """Which entries a sparse matrix stores. It is static, and compares by content."""

    def __init__(self, n: int, sources: np.ndarray, targets: np.ndarray) -> None:
        self.n, self.sources, self.targets = n, sources, targets
        self._key = (n, sources.tobytes(), targets.tobytes())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._key == other._key


class Sparse(Storage):
    """`values[..., k]` is the rate along the k-th edge of `pattern`."""

    values: Array
    pattern: Pattern = eqx.field(static=True)

    @property
    def n(self) -> int:
        return self.pattern.n

    @property
    def batch(self) -> tuple[int, ...]:
        return self.values.shape[:-1]

    def with_values(self, values: Array) -> "Sparse":
        return Sparse(values, self.pattern)

    def row_sums(self) -> Array:
        return _scatter(self.values, self.pattern.sources, self.n)

    def left(self, p: Array) -> Array:
        return _scatter(p[..., self.pattern.sources] * self.values, self.pattern.targets, self.n)

    def right(self, v: Array) -> Array:
        return _scatter(v[..., self.pattern.targets] * self.values, self.pattern.sources, self.n)

    def to_dense(self) -> Array:
        flat = _scatter(
            self.values, self.pattern.sources * self.n + self.pattern.targets, self.n**2
        )
        return flat.reshape(*self.batch, self.n, self.n)

    def edges(self) -> tuple[np.ndarray, np.ndarray, Array]:
        return self.pattern.sources, self.pattern.targets, self.values


def from_edges(n: int, sources: np.ndarray, targets: np.ndarray, rates: Array) -> Storage:
    """Sparse storage from off-diagonal edges; `rates` may be traced, and repeats add up."""
    codes, slot = np.unique(np.asarray(sources, np.int64) * n + targets, return_inverse=True)
    return Sparse(_scatter(rates, slot, len(codes)), Pattern(n, codes // n, codes % n))


def _scatter(values: Array, index: np.ndarray, size: int) -> Array:
    shape = (*values.shape[:-1], size)
    if namespace(values) is jnp:
        return jnp.zeros(shape).at[..., index].add(values)
    total = np.zeros(shape)
    np.add.at(total, (..., index), values)
    return total
