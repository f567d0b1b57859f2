"""Laws of a duration or a rate, and averages over them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import numpy as np

from invprob._model.arrays import Array, checked, concrete, is_traced, namespace, real_array
from invprob._model.errors import AccuracyError, InputError
from invprob.mixtures._mixture import Mixture

# Averages stop when halving the step changes them by less than this share of their sum.
TOLERANCE = 1e-8
# Nodes go to the function this many at a time, so that it compiles once.
CHUNK = 64
MOST_NODES = 16384
TRACED_NODES = 512
# The nodes of an average leave out 2e-14 of the law at either end.
SPAN = 3.0


class Exponential(eqx.Module):
    """A duration that ends at a constant rate. Its `mean` may be traced."""

    mean: Array

    def __init__(self, mean: Any) -> None:
        mean = real_array(mean, "mean")
        if mean.ndim:
            raise InputError("Give one mean. For a batch, use jax.vmap.")
        self.mean = checked(
            mean,
            (mean > 1e-300) & (mean < 1e300),
            lambda _: f"The mean is {concrete(mean):g}; it must be positive and finite.",
        )

    def quantile(self, below: np.ndarray, above: np.ndarray) -> Array:
        """The value that has these probabilities on its two sides."""
        return self.mean * np.log1p(below / above)


class Discrete(eqx.Module):
    """A law with these `weights`, which sum to one, at the values `support`. Both may be traced."""

    support: Array
    weights: Array

    def __init__(self, support: Any, weights: Any) -> None:
        support, weights = real_array(support, "support"), real_array(weights, "weights")
        if support.ndim != 1 or support.shape != weights.shape:
            raise InputError("support and weights must be lists of the same length.")
        self.support = checked(
            support,
            (support >= 0) & (support < np.inf),
            lambda at: (
                f"The law has the value {concrete(support)[at]:g}; use finite values from 0."
            ),
        )
        self.weights = checked(
            weights,
            (weights >= 0).all() & (abs(weights.sum() - 1) < 1e-6),
            lambda _: (
                f"The weights sum to {concrete(weights).sum():g}; give probabilities, which are "
                "not negative and sum to 1."
            ),
        )


class _FromScipy:
    def __init__(self, law: Any) -> None:
        self.inverses = (law.ppf, law.isf) if hasattr(law, "ppf") else (law.icdf, law.iccdf)

    def quantile(self, below: np.ndarray, above: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            values = np.where(below < 0.5, self.inverses[0](below), self.inverses[1](above))
        if not (values >= 0).all():
            raise InputError(
                "The law gives negative values or NaN. Check its parameters, and cut it off at "
                "zero (scipy.stats.truncnorm for a normal law)."
            )
        return np.minimum(values, 1e300)


Law = Exponential | Discrete | _FromScipy


def as_law(law: Any, name: str) -> Law:
    """A law from one of ours, a fitted mixture, a SciPy distribution or one fixed value."""
    if isinstance(law, Exponential | Discrete):
        return law
    if isinstance(law, Mixture):
        return Discrete(law.support, law.weights)
    if getattr(getattr(law, "dist", None), "name", "") == "expon" and np.all(law.support()[0] == 0):
        return Exponential(law.mean())
    if hasattr(law, "ppf") or hasattr(law, "icdf"):
        if hasattr(law, "pdf") and np.ndim(law.median()) == 0:
            return _FromScipy(law)
    elif not callable(law) and not isinstance(law, list | tuple) and np.ndim(law) == 0:
        return Discrete(real_array(law, name)[None], [1.0])
    raise InputError(
        f"{name} must be mixtures.Exponential(mean), mixtures.Discrete(values, weights), a fitted "
        "mixture, one continuous SciPy distribution, or a number."
    )


def nodes(law: Exponential | _FromScipy, s: np.ndarray) -> tuple[Array, np.ndarray]:
    """The law's values at the places `s` of the tanh-sinh rule, and its density in s.

    The rule integrates over the probability, so a narrow law, a singular one and a heavy tail
    are all alike to it, and the trapezoid rule in s converges faster than any power.
    """
    odds = np.exp(np.pi * np.sinh(s))
    below, above = odds / (1 + odds), 1 / (1 + odds)
    return law.quantile(below, above), np.pi * np.cosh(s) * below * above


def average(function: Callable[[Array], Array], law: Law) -> Array:
    """The mean of a function of an array of values, whose result has a row for each."""

    def summed(values: Array, weights: Array) -> Array:
        total = 0.0
        for k in range(0, len(values), CHUNK):
            rows = real_array(function(values[k : k + CHUNK]), "The result")
            total = total + namespace(rows, weights).tensordot(weights[k : k + CHUNK], rows, 1)
        return total

    if isinstance(law, Discrete):
        return summed(law.support, law.weights)
    count, step = CHUNK, 2 * SPAN / CHUNK
    mean = step * summed(*nodes(law, step * np.arange(count) - SPAN))
    while True:
        between = step * summed(*nodes(law, step * (np.arange(count) + 0.5) - SPAN))
        ok = (
            abs(between - mean).sum(-1, keepdims=True)
            <= TOLERANCE * mean.sum(-1, keepdims=True) + 1e-300
        )
        mean, count, step = (mean + between) / 2, 2 * count, step / 2
        if count >= TRACED_NODES if is_traced(ok) else count >= MOST_NODES or ok.all():
            return checked(
                mean,
                ok,
                lambda _: (
                    "The average over the law did not converge: the law is rough, or the process "
                    "changes very quickly within it. Give it as mixtures.Discrete(values, weights)."
                ),
                AccuracyError,
            )
