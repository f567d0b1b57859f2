"""From depths in the user's units to a posterior, or to the reason why there is none."""

from typing import Any

import numpy as np

from invprob._model.errors import ImpossibleError, InputError, LimitError
from invprob.ranges import _posterior
from invprob.ranges._absorber import Absorber
from invprob.ranges._law import reweighted
from invprob.ranges._observations import as_counts, as_level, as_spread
from invprob.ranges._posterior import Likelihood, Posterior, Stops
from invprob.ranges._quadrature import Summary, summarise
from invprob.ranges._setup import Setup
from invprob.ranges._slowing import HEADROOM, Slowing
from invprob.ranges._spectra import as_density

MOST_PARTICLES = 10**7
# A prior reaches this far below the model's limit, where the range goes on as a power law.
_FOOTROOM = 1e-3
# A prior that puts the energy more standard deviations than this from a range rules it out.
_CONFLICT = 9.0


class Question:
    """What energy stops between these depths?"""

    def __init__(
        self,
        setup: Setup,
        absorber: Absorber,
        low: np.ndarray,
        high: np.ndarray,
        resolution: Any,
        shared: np.ndarray,
        prior: Any,
        level: float,
    ) -> None:
        self.setup, self.shape, self.shared = setup, low.shape, shared
        self.curves, self.level = absorber.law(), as_level(level)
        self.depths = low.ravel(), high.ravel()
        lowest, highest = setup.limits
        self.prior = as_density(prior, _FOOTROOM * lowest, HEADROOM * highest, "prior")
        resolution = np.ravel(as_spread(resolution, "resolution", low.shape))
        # Without a detector's error, nothing can stop before it has entered.
        if (negative := (low.ravel() <= 0) & (high.ravel() <= 0) & (resolution == 0)).any():
            raise InputError(f"{self._told(negative.argmax())} is not positive; check its sign.")
        exact = (low == high).all()
        near, near_slope = absorber.equivalent(low.ravel())
        far, far_slope = (near, near_slope) if exact else absorber.equivalent(high.ravel())
        near = np.where((near == 0) & (far > 0), -np.inf, near)
        blurs = ((resolution * slope) ** 2 for slope in (near_slope, far_slope))
        self.stops = Stops(*np.broadcast_arrays(near, far, *blurs))

    def of_each(self, labelled: Any) -> Posterior:
        """One posterior for each particle, labelled as the Series `labelled` is."""
        if len(self.stops.low) > MOST_PARTICLES:
            raise LimitError(f"The limit is {MOST_PARTICLES:,} posteriors; work in parts.")
        stops, first, index = self._distinct()
        curves = reweighted(self.curves, 1, 1, self.shared) if self.shared.any() else self.curves
        likelihood = _posterior.separate(curves, stops)
        found = summarise(*likelihood, self.prior, self.level)
        self._refuse_unsound(found, curves, stops, lambda row: self._told(first[row]))
        labels = labelled.index if labelled is not None and labelled.ndim == 1 else None
        return self._result(found, likelihood, index.reshape(self.shape), "", labels)

    def of_beam(self, counts: Any, spread: float) -> Posterior:
        """One posterior for the energy that all particles share."""
        each = np.ones(self.shape) if counts is None else as_counts(counts, self.shape)
        stops, _, index = self._distinct()
        totals = np.bincount(index, each.ravel())
        stops, totals = Stops(*(values[totals > 0] for values in stops)), totals[totals > 0]
        slope = self.curves.mean.slope(np.exp(self.curves.mean.nodes))
        curves = reweighted(self.curves, 1, 1, (spread * slope) ** 2)
        likelihood = _posterior.one_beam(curves, stops, totals, self.shared)
        found = summarise(*likelihood, self.prior, self.level)
        middle = np.argsort(stops.low)[[len(totals) // 2]]
        self._refuse_unsound(
            found,
            reweighted(curves, 1, 1, self.shared),
            Stops(*(values[middle] for values in stops)),
            lambda _: "Where the beam stopped",
        )
        return self._result(found, likelihood, np.array(0), f"; one beam of {totals.sum():,.0f}")

    def _distinct(self) -> tuple[Stops, np.ndarray, np.ndarray]:
        """Intervals repeat, as plates are few: the distinct ones, an instance of each, the index."""
        if (self.stops.low == self.stops.high).all():
            return self.stops, *[np.arange(len(self.stops.low))] * 2
        order = np.lexsort(self.stops)
        ordered = np.array(self.stops)[:, order]
        new = np.append(True, (ordered[:, 1:] != ordered[:, :-1]).any(0))
        index = np.empty_like(order)
        index[order] = new.cumsum() - 1
        return Stops(*ordered[:, new]), order[new], index

    def _told(self, row: Any) -> str:
        low, high = (depths[row] for depths in self.depths)
        span = f"{low:g}" if low == high else f"{low:g} to {high:g}"
        return f"The range {span} {self.setup.unit}" + f" (entry {row})" * bool(self.shape)

    def _refuse_unsound(self, found: Summary, curves: Slowing, stops: Stops, told: Any) -> None:
        (lowest, highest), unit = self.setup.limits, self.setup.energy_unit
        span = curves.mean(np.array([lowest, highest]))
        ruled_out = found.log_evidence == -np.inf
        ruled_out |= ~(np.abs(stops.distance(curves, found.mean)) < _CONFLICT)
        outside = ~((found.mean >= 0.99 * lowest) & (found.mean <= 1.01 * highest))
        outside = np.where(ruled_out, (stops.high < span[0]) | (stops.low > span[1]), outside)
        # What a prior holds beyond the model is unknown; its last factor of 1.5 stands for it.
        last = self.prior.masses(np.array([highest, np.inf]))
        tail = last / np.exp(np.maximum(found.log_evidence, -700))
        if (unbounded := (stops.high == np.inf) & ~outside & (tail > 1e-3)).any():
            raise InputError(
                f"{told(unbounded.argmax())} has no upper end, so the energy rests on the prior. "
                f"Give a prior that ends or dies away below {highest:g} {unit}."
            )
        if outside.any():
            raise InputError(
                f"{told(outside.argmax())} means an energy outside the model's {lowest:g} to "
                f"{highest:g} {unit}. Check the unit, or narrow the prior."
            )
        if ruled_out.any():
            raise ImpossibleError(
                f"{told(ruled_out.argmax())} is out of reach of every energy that the prior "
                "allows. Check the units, or widen the prior."
            )

    def _result(
        self,
        found: Summary,
        likelihood: Likelihood,
        index: np.ndarray,
        note: str,
        labels: Any = None,
    ) -> Posterior:
        errors = "with shared errors" if self.shared.any() else "no shared errors"
        subject = f"{self.setup.subject}{note}; {errors}"
        return _posterior.as_result(
            found,
            likelihood,
            self.prior,
            index,
            labels,
            self.level,
            self.setup.energy_unit,
            subject,
        )
