"""A fitted mixing law, and what can be asked of it."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from invprob._model.arrays import Array, is_traced, real_array
from invprob._model.errors import InputError
from invprob._model.results import Result
from invprob.mixtures._bounds import Bounds, profile
from invprob.mixtures._simplex import at_optimum, loglik
from invprob.mixtures._support import Family


class Mixture(Result):
    """The likeliest law of a rate or a duration. It is always a few atoms.

    Quite different laws fit almost as well, so read `bounds` and `cdf` rather than the atoms.

    Attributes:
        support: Where the atoms are, in increasing order.
        weights: Their probabilities.
        loglik: The log-likelihood.
        gap: No law at all has a log-likelihood above `loglik + gap`.
        frequencies: The data: how often each observation was made.
    """

    support: Array
    weights: Array
    loglik: Array
    gap: Array
    frequencies: Array
    family: Family

    @property
    def fitted(self) -> Array:
        """The probability of each observation under this law."""
        return self.family.likelihoods(self.support) @ self.weights

    @property
    def posterior(self) -> Array:
        """For each observation (rows), the probability of each atom; NaN if it is impossible."""
        joint = self.family.likelihoods(self.support) * self.weights
        with np.errstate(invalid="ignore"):
            return joint / joint.sum(-1, keepdims=True)

    def bounds(self, function: Callable[[np.ndarray], Any], level: float = 0.95) -> Bounds:
        """The mean of `function(parameter)`, and its range over all laws that fit well enough.

        `function` takes an array, and returns one like it or a stack of them. If it grows without
        limit so does its upper bound, unless the fit was given a greatest parameter.
        """
        return self._bounds(function, np.zeros(0), level)

    def cdf(self, points: Any, level: float = 0.95) -> Bounds:
        """The probability that the parameter is at most each of `points`, with its bounds."""
        points = np.asarray(real_array(points, "points"))
        if np.isnan(points).any():
            raise InputError("points holds NaN; give numbers.")
        beside = np.append(points, np.nextafter(points, np.inf))
        return self._bounds(lambda x: x <= points[..., None], beside, level)

    def _bounds(self, function: Callable[..., Any], extra: np.ndarray, level: float) -> Bounds:
        if is_traced(self) or np.ndim(self.loglik):
            raise InputError("Bounds need one fit, made outside jit, vmap and grad.")
        family, counts, support = jax.tree.map(
            np.asarray, (self.family, self.frequencies, self.support)
        )
        scan = family.scan(counts > 0)
        extra = extra[
            (extra >= scan[0]) & (extra <= (1e200 if family.is_unbounded() else scan[-1]))
        ]
        parameters = np.unique(np.concatenate([scan, support, extra]))
        weights = np.bincount(np.searchsorted(parameters, support), self.weights, len(parameters))
        table = family.likelihoods(np.minimum(parameters, scan[-1]))[counts > 0]
        if family.is_unbounded():
            parameters, weights = np.append(parameters, np.inf), np.append(weights, 0.0)
            table = np.hstack([table, table[:, -1:]])
        with np.errstate(all="ignore"):
            sums = np.array(real_array(function(parameters), "The function's values"))
        if sums.shape[-1:] != parameters.shape or np.isnan(sums[..., parameters < np.inf]).any():
            raise InputError(f"The function must give a number for each {family.name}, not NaN.")
        sums[..., -1] = np.where(
            np.isnan(sums[..., -1]), sums[..., len(weights) - 2], sums[..., -1]
        )
        return profile(table, counts[counts > 0], weights, sums, level)

    def headline(self) -> str:
        if np.ndim(self.loglik):
            return f"{np.size(self.loglik)} mixtures"
        atoms = np.count_nonzero(self.weights)
        return (
            f"{atoms} {self.family.name}{'s' * int(atoms != 1)}; log-likelihood "
            f"{self.loglik:.10g}, within {self.gap:.1g} of the maximum"
        )

    def to_frame(self) -> Any:
        import pandas as pd

        frame = pd.DataFrame(
            {self.family.name: np.ravel(self.support), "weight": np.ravel(self.weights)}
        )
        if np.ndim(self.loglik):
            frame.insert(0, "mixture", frame.index // self.weights.shape[-1])
        return frame[frame.weight != 0]


@eqx.filter_jit
def differentiable(
    family: Family, counts: Array, support: Array, weights: Array, gap: Array, ends: Array
) -> Mixture:
    """A fit with its derivatives. Empty atoms stay empty, and those at the `ends` stay there."""
    shares, used = counts / counts.sum(), weights > 0
    likelihoods = family.near(support)

    def objective(x: Array) -> Array:
        atoms, masses = jnp.split(x, 2)
        return loglik(likelihoods(atoms) @ masses, shares) - masses.sum()

    free = jnp.append(used & (support > ends[0]) & (support < ends[1]), used)
    support, weights = jnp.split(at_optimum(objective, jnp.append(support, weights), free), 2)
    value = loglik(likelihoods(support) @ weights, counts)
    return Mixture(support, weights, value, gap, counts, family)
