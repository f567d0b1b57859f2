"""The distributions of a hidden state's outcome."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from invprob._model.arrays import Array, namespace


class Family(NamedTuple):
    """A density with a location, which covariates shift, and perhaps the logarithm of a spread.

    The last argument of each function is the number of trials, which only the binomial uses.

    Attributes:
        location: The name of the location parameter.
        link: What turns that parameter into the location: "identity", "log" or "logit".
        spread: The name of the spread parameter, if there is one.
        demands: What values must be, in words; `accepts` tests it.
        linear: Values on the scale of the location, for starting values.
        scores: The derivatives of `log_density` in the location and in the spread, on NumPy.
        curvatures: Its second derivatives: in the location, in both, and in the spread.
        cdf: The distribution function on NumPy arrays. It takes `scipy.special` first.
    """

    location: str
    link: str
    spread: str | None
    demands: str
    accepts: Callable[..., np.ndarray]
    linear: Callable[..., np.ndarray]
    log_density: Callable[..., Array]
    scores: Callable[..., tuple[Any, Any]]
    curvatures: Callable[..., tuple[Any, Any, Any]]
    draw: Callable[..., np.ndarray]
    cdf: Callable[..., np.ndarray]

    @property
    def effect(self) -> str:
        """What a covariate's coefficient is called."""
        return {"identity": "shift", "log": "ratio", "logit": "odds ratio"}[self.link]

    @property
    def effect_link(self) -> str:
        """The link of a covariate's coefficient."""
        return "identity" if self.link == "identity" else "log"


def _log_gamma(x: Any) -> Array:
    return import_module("scipy.special" if namespace(x) is np else "jax.scipy.special").gammaln(x)


def _normal(y: Array, location: Array, spread: Array, *_: Any) -> Array:
    z = (y - location) * namespace(spread).exp(-spread)
    return -0.5 * z**2 - (spread + 0.5 * np.log(2 * np.pi))


def _normal_scores(y: np.ndarray, location: Any, spread: Any, *_: Any) -> tuple[Any, Any]:
    slope = (gap := y - location) * np.exp(-2 * spread)
    return slope, gap * slope - 1


def _normal_curvatures(y: np.ndarray, location: Any, spread: Any, *_: Any) -> tuple[Any, Any, Any]:
    slope = (gap := y - location) * (-2 * np.exp(-2 * spread))
    return -np.exp(-2 * spread), slope, gap * slope


def _lognormal(y: Array, location: Array, spread: Array, *_: Any) -> Array:
    logs = namespace(y).log(y)
    return _normal(logs, location, spread) - logs


def _gamma(y: Array, location: Array, spread: Array, *_: Any) -> Array:
    xp = namespace(y, location, spread)
    shape, log_scaled = xp.exp(-2 * spread), xp.log(y) - location - 2 * spread
    return shape * log_scaled - xp.exp(log_scaled) - xp.log(y) - _log_gamma(shape)


def _gamma_scores(y: np.ndarray, location: Any, spread: Any, *_: Any) -> tuple[Any, Any]:
    from scipy.special import digamma

    shape, log_scaled = np.exp(-2 * spread), np.log(y) - location - 2 * spread
    slope = np.exp(log_scaled) - shape
    return slope, 2 * slope - 2 * shape * (log_scaled - digamma(shape))


def _gamma_curvatures(y: np.ndarray, location: Any, spread: Any, *_: Any) -> tuple[Any, Any, Any]:
    from scipy.special import polygamma

    shape, (slope, by_spread) = np.exp(-2 * spread), _gamma_scores(y, location, spread)
    return -slope - shape, -2 * slope, 4 * shape * (1 - shape * polygamma(1, shape)) - 2 * by_spread


def _poisson(y: Array, location: Array, *_: Any) -> Array:
    return y * location - namespace(location).exp(location) - _log_gamma(y + 1.0)


def _binomial(y: Array, location: Array, spread: Array, trials: Any = 1.0) -> Array:
    ways = _log_gamma(trials + 1.0) - _log_gamma(y + 1.0) - _log_gamma(trials - y + 1.0)
    softplus = functools.partial(namespace(location).logaddexp, 0.0)
    return ways - y * softplus(-location) - (trials - y) * softplus(location)


def _is_positive(y: np.ndarray, *_: Any) -> np.ndarray:
    return np.isfinite(y) & (y > 0)


def _is_count(y: np.ndarray, *_: Any) -> np.ndarray:
    return np.isfinite(y) & (y >= 0) & (y == np.round(y))


def _probability(log_odds: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0.0, -log_odds))


FAMILIES = {
    "normal": Family(
        "mean",
        "identity",
        "sd",
        "finite",
        lambda y, *_: np.isfinite(y),
        lambda y, *_: np.asarray(y),
        _normal,
        _normal_scores,
        _normal_curvatures,
        lambda rng, location, spread, *_: rng.normal(location, np.exp(spread)),
        lambda special, y, location, spread, _: special.ndtr((y - location) / np.exp(spread)),
    ),
    "lognormal": Family(
        "meanlog",
        "identity",
        "sdlog",
        "finite and positive",
        _is_positive,
        lambda y, *_: np.log(y),
        _lognormal,
        lambda y, *shape: _normal_scores(np.log(y), *shape),
        lambda y, *shape: _normal_curvatures(np.log(y), *shape),
        lambda rng, location, spread, *_: rng.lognormal(location, np.exp(spread)),
        lambda special, y, location, spread, _: special.ndtr(
            (np.log(y) - location) / np.exp(spread)
        ),
    ),
    "gamma": Family(
        "mean",
        "log",
        "cv",
        "finite and positive",
        _is_positive,
        lambda y, *_: np.log(y),
        _gamma,
        _gamma_scores,
        _gamma_curvatures,
        lambda rng, location, spread, *_: rng.gamma(
            np.exp(-2 * spread), np.exp(location + 2 * spread)
        ),
        lambda special, y, location, spread, _: special.gammainc(
            np.exp(-2 * spread), y / np.exp(location + 2 * spread)
        ),
    ),
    "poisson": Family(
        "mean",
        "log",
        None,
        "a whole number, not negative",
        _is_count,
        lambda y, *_: np.log(y + 0.5),
        _poisson,
        lambda y, location, *_: (y - np.exp(location), np.zeros(y.shape)),
        lambda y, location, *_: (-np.exp(location), 0.0, 0.0),
        lambda rng, location, *_: rng.poisson(np.exp(location)),
        lambda special, y, location, *_: special.pdtr(np.floor(y), np.exp(location)),
    ),
    "binomial": Family(
        "prob",
        "logit",
        None,
        "a whole number from 0 to trials, which is 1 unless you give it",
        lambda y, trials=1.0: _is_count(y) & (y <= trials),
        lambda y, trials=1.0: np.log((y + 0.5) / (trials - y + 0.5)),
        _binomial,
        lambda y, location, _, trials: (y - trials * _probability(location), np.zeros(y.shape)),
        lambda y, odds, _, trials: (-trials * _probability(odds) * _probability(-odds), 0.0, 0.0),
        lambda rng, location, _, trials=1: rng.binomial(np.int64(trials), _probability(location)),
        lambda special, y, location, _, trials: special.bdtr(
            np.minimum(np.floor(y), trials), np.int64(trials), _probability(location)
        ),
    ),
}
