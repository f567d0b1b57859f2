"""Distributions of a continuous outcome, given the hidden state."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from invprob._model.arrays import Array


class Family(NamedTuple):
    """A density with a location, which covariates shift, and perhaps the logarithm of a spread.

    Attributes:
        location: The name of the location parameter.
        link: "log" if the location is the logarithm of that parameter, else "identity".
        spread: The name of the spread parameter, if there is one.
        demands: What values must be, in words; `accepts` tests it.
        linear: Values on the scale of the location, for starting values.
    """

    location: str
    link: str
    spread: str | None
    demands: str
    accepts: Callable[[np.ndarray], np.ndarray]
    linear: Callable[[np.ndarray], np.ndarray]
    log_density: Callable[[Array, Array, Array], Array]
    draw: Callable[[np.random.Generator, np.ndarray, np.ndarray], np.ndarray]


def _normal(y: Array, location: Array, spread: Array) -> Array:
    return -0.5 * ((y - location) * jnp.exp(-spread)) ** 2 - spread - 0.5 * math.log(2 * math.pi)


def _gamma(y: Array, location: Array, spread: Array) -> Array:
    shape, ratio = jnp.exp(-2 * spread), jnp.log(y) - location
    return shape * (ratio - jnp.exp(ratio) - 2 * spread) - jnp.log(y) - jax.lax.lgamma(shape)


FAMILIES = {
    "normal": Family(
        "mean",
        "identity",
        "sd",
        "finite",
        np.isfinite,
        np.asarray,
        _normal,
        lambda rng, location, spread: rng.normal(location, np.exp(spread)),
    ),
    "lognormal": Family(
        "meanlog",
        "identity",
        "sdlog",
        "finite and positive",
        lambda y: np.isfinite(y) & (y > 0),
        np.log,
        lambda y, location, spread: _normal(jnp.log(y), location, spread) - jnp.log(y),
        lambda rng, location, spread: rng.lognormal(location, np.exp(spread)),
    ),
    "gamma": Family(
        "mean",
        "log",
        "cv",
        "finite and positive",
        lambda y: np.isfinite(y) & (y > 0),
        np.log,
        _gamma,
        lambda rng, location, spread: rng.gamma(np.exp(-2 * spread), np.exp(location + 2 * spread)),
    ),
    "poisson": Family(
        "mean",
        "log",
        None,
        "a whole number, not negative",
        lambda y: np.isfinite(y) & (y >= 0) & (y == np.round(y)),
        lambda y: np.log(y + 0.5),
        lambda y, location, _: y * location - jnp.exp(location) - jax.lax.lgamma(y + 1),
        lambda rng, location, _: rng.poisson(np.exp(location)),
    ),
}
