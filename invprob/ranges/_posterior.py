"""Eq. 23: the posterior of the initial energy, given where particles stopped."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from invprob._model.arrays import Array
from invprob._model.errors import ImpossibleError
from invprob._model.results import Result
from invprob.ranges._law import law_at, log_between, reweighted
from invprob.ranges._observations import as_known
from invprob.ranges._quadrature import LogLikelihood, Summary, Window, summarise
from invprob.ranges._readings import Stops, plain_stops
from invprob.ranges._slowing import Slowing
from invprob.ranges._spectra import Density

# Ranges may scatter this much more than the model says, beyond chance, and still be one beam.
SCATTER_TOLERANCE = 0.1
_BLOCK = 2**16
_SUMMARIES = ("mean", "sd", "mode", "median", "lower", "upper")


class Likelihood(NamedTuple):
    """`rows` likelihoods of the energy, and where to look for each."""

    rows: int
    log: LogLikelihood
    window: Window


def separate(curves: Slowing, stops: Stops) -> Likelihood:
    """Each particle has its own energy."""
    return Likelihood(
        len(stops.exact), partial(stops.loglik, curves), partial(stops.window, curves)
    )


def one_beam(curves: Slowing, stops: Stops, counts: np.ndarray, shared: Array) -> Likelihood:
    """All particles have one energy. `shared` is the variance of the shift that they all share."""
    if stops.exact.all() and len(stops.low.place) == 1:
        # The mean range holds all but 1e-3 of the information, and its cumulants are known.
        (places,), (blurs,), _ = stops.low
        weights = 1 / (curves.variance(curves.energy(np.average(places, weights=counts))) + blurs)
        weights /= weights @ counts
        mean, blur = (counts * weights) @ places, (counts * weights**2) @ blurs
        _refuse_scatter(curves, stops, counts, curves.energy(mean))
        averaged = reweighted(curves, counts @ weights**2, counts @ weights**3, shared)
        return separate(averaged, plain_stops(mean, mean, blur))
    joint = Likelihood(
        1, partial(_product, curves, stops, counts), partial(_overlap, curves, stops)
    )
    ends = np.exp(joint.window(np.arange(1), 12.0)[:, 0])
    found = summarise(*joint, Density(ends, np.array([1j, 1])), 0.5)
    _refuse_scatter(curves, stops, counts, found.mode[0])
    if not np.any(shared):
        return joint
    # Tabulate the joint likelihood, and average it over the shared shift of the mean range.
    cells = int(np.clip(2e7 / stops.low.place.size, 200, 2000))
    log_edges = np.linspace(found.start[0], found.end[0], cells + 1)
    logs = joint.log(np.arange(1), (log_edges[None, 1:] + log_edges[None, :-1]) / 2)
    ranges, shift = np.exp(curves.mean.at_log(log_edges)), reweighted(curves, 1e-12, 1e-24, shared)
    window = separate(shift, plain_stops(ranges[0], ranges[-1])).window
    return Likelihood(1, partial(_shifted, shift, ranges, logs), window)


def _product(
    curves: Slowing, stops: Stops, counts: np.ndarray, _: np.ndarray, log_energy: np.ndarray
) -> np.ndarray:
    pieces = min(len(counts), 1 + stops.low.place.size * log_energy.size // _BLOCK)
    total = np.zeros_like(log_energy)
    for rows in np.array_split(np.arange(len(counts)), pieces):
        total += counts[rows] @ np.maximum(stops.loglik(curves, rows, log_energy), -1e200)
    return total


def _overlap(curves: Slowing, stops: Stops, _: np.ndarray, z: float) -> np.ndarray:
    starts, ends = stops.window(curves, np.arange(len(stops.exact)), z)
    start, end = starts.max(), ends.min()
    return np.array([[start], [end]] if start < end else [[starts.min()], [ends.max()]])


def _shifted(
    shift: Slowing, ranges: np.ndarray, logs: np.ndarray, _: np.ndarray, log_energy: np.ndarray
) -> np.ndarray:
    from scipy.special import logsumexp

    z = law_at(shift, log_energy.T).score(ranges)[0]
    return logsumexp(logs + log_between(z[:, :-1], z[:, 1:]), axis=1)[None]


def _refuse_scatter(curves: Slowing, stops: Stops, counts: np.ndarray, energy: Array) -> None:
    if (freedom := counts.sum() - 1) < 1:
        return
    ratio = np.sqrt(counts @ stops.distance(curves, energy) ** 2 / freedom)
    if ratio > (1 + SCATTER_TOLERANCE) * (1 + 4.5 / np.sqrt(2 * freedom)):
        raise ImpossibleError(
            f"These ranges scatter {ratio:.3g} times as widely as those of one energy would. Give "
            "the detector's resolution or the beam's spread, leave out particles lost to nuclear "
            "collisions, or unfold the spectrum instead."
        )


class Posterior(Result):
    """The posterior of the initial energy: one, or one for each particle.

    Attributes:
        mean: The posterior mean, in `unit`, as are `sd`, `mode` and `median`.
        lower: With `upper`, the central credible interval that holds the share `level`.
        extent: The energies between which the density is not negligible, on the last axis.
    """

    mean: Any
    sd: Any
    mode: Any
    median: Any
    lower: Any
    upper: Any
    extent: np.ndarray
    level: float = eqx.field(static=True)
    unit: str = eqx.field(static=True)
    subject: str = eqx.field(static=True)
    _density: Callable[[np.ndarray], np.ndarray] = eqx.field(static=True)

    @property
    def interval(self) -> tuple[Any, Any]:
        """`(lower, upper)`."""
        return self.lower, self.upper

    def density(self, energy: Any) -> np.ndarray:
        """The density per unit of energy: the shape of `mean`, followed by that of `energy`."""
        energy = as_known(energy, "energy")
        return self._density(energy.ravel()).reshape(np.shape(self.mean) + energy.shape)[()]

    def headline(self) -> str:
        if np.ndim(self.mean):
            return f"{self.subject}\nEnergies in {self.unit}, with {self.level:.0%} intervals"
        digits = int(np.clip(1 - np.floor(np.log10(max(self.sd, 1e-9 * self.mean))), 0, 6))
        mean, sd, lower, upper = (
            f"{value:.{digits}f}" for value in (self.mean, self.sd, self.lower, self.upper)
        )
        return (
            f"{self.subject}\nEnergy {mean} ± {sd} {self.unit}; "
            f"{100 * self.level:g}% interval {lower} to {upper}"
        )

    def to_frame(self) -> Any:
        import pandas as pd

        columns = {name: np.ravel(getattr(self, name)) for name in _SUMMARIES}
        return pd.DataFrame(columns, index=getattr(self.mean, "index", None))


def as_result(
    found: Summary,
    likelihood: Likelihood,
    prior: Density,
    index: np.ndarray,
    labels: Any,
    level: float,
    unit: str,
    subject: str,
) -> Posterior:
    """The rows `index` of `found`, as Series if there are `labels`."""
    columns = {name: getattr(found, name)[index][()] for name in _SUMMARIES}
    if labels is not None:
        import pandas as pd

        columns = {name: pd.Series(column, index=labels) for name, column in columns.items()}
    return Posterior(
        **columns,
        extent=np.exp(np.stack([found.start, found.end], axis=-1))[index],
        level=level,
        unit=unit,
        subject=subject,
        _density=partial(_density, likelihood.log, prior, found.log_evidence, index),
    )


def _density(
    loglik: LogLikelihood,
    prior: Density,
    evidence: np.ndarray,
    index: np.ndarray,
    energy: np.ndarray,
) -> np.ndarray:
    heights = prior.at(energy)
    log_energy = np.log(np.where(heights > 0, energy, 1.0))[None]
    parts = np.array_split(
        np.arange(len(evidence)), 1 + (len(evidence) - 1) * len(energy) // _BLOCK
    )
    logs = np.concatenate(
        [loglik(rows, log_energy) - evidence[rows, None] for rows in parts if len(rows)]
    )
    return (np.exp(np.minimum(logs, 700)) * heights)[index]
