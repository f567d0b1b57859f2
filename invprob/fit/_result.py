"""What every fit reports."""

import math
import warnings
from html import escape
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from invprob._model.errors import InputError
from invprob._model.labels import listing
from invprob._model.results import Result
from invprob.fit._links import unlinked
from invprob.fit._model import Model
from invprob.fit._optimise import Point, Progress
from invprob.fit._profile import limits
from invprob.fit._uncertainty import Spread, Uncertainty, normal_quantile

BOUNDARY, NOT_IDENTIFIED = "on a boundary", "not identified"


class LikelihoodRatio(NamedTuple):
    """Twice the gain in log-likelihood, the extra parameters, and the chi-square p-value."""

    statistic: float
    df: int
    p_value: float


class Summary(str):
    """Text that shows as itself in a terminal and a notebook."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{escape(self)}</pre>"


class Fit(Result):
    """A maximum of a likelihood.

    Attributes:
        model: What was fitted; `model.loglik` is the likelihood as a pure JAX function.
        theta: The parameter vector at the maximum, in the order of `model.names`.
        loglik: The log-likelihood there.
        converged: Whether the exact gradient and Hessian show that this is a maximum.
        level: The coverage of the intervals.
    """

    model: Any
    theta: np.ndarray
    loglik: float
    converged: bool
    level: float
    _point: Point
    _uncertainty: Uncertainty
    _table: Spread

    @classmethod
    def _of(cls, model: Model, level: float, progress: Progress | None) -> Self:
        normal_quantile(level)
        point, converged = model.search(progress)
        if not converged:
            warnings.warn(
                "The fit did not converge, so its estimates and intervals cannot be trusted. "
                "Simplify the model, or give other starting values.",
                stacklevel=4,
            )
        theta, loglik = point.x * model.scale, float(point.value * model.unit)
        errors = Uncertainty(model, point)
        return cls(model, theta, loglik, converged, level, point, errors, errors.of(model.reported))

    @property
    def n_parameters(self) -> int:
        """The number of free parameters."""
        return len(self.theta)

    @property
    def aic(self) -> float:
        """Akaike's criterion; the lower the better."""
        return 2 * (self.n_parameters - self.loglik)

    @property
    def covariance(self) -> pd.DataFrame:
        """The covariance of `theta`, from the observed information."""
        names = list(self.model.names)
        return pd.DataFrame(self._uncertainty.covariance, index=names, columns=names)

    @property
    def boundary(self) -> tuple[str, ...]:
        """The parameters whose best value is at an end of their range, such as 0 or infinity."""
        return self._named(BOUNDARY)

    @property
    def unidentified(self) -> tuple[str, ...]:
        """The parameters that the data do not determine."""
        return self._named(NOT_IDENTIFIED)

    @property
    def notes(self) -> list[str]:
        """What was left out of the data, and which parameters have no Wald interval."""
        causes = {
            "On a boundary (profile() gives their limits)": self.boundary,
            "Not identified by the data": self.unidentified,
        }
        named = [f"{cause}: {'; '.join(names)}." for cause, names in causes.items() if names]
        return [*self.model.remarks(), *named]

    def to_frame(self, level: float | None = None) -> pd.DataFrame:
        """Each parameter's estimate, standard error and Wald interval.

        Intervals are symmetric in the logarithm of a rate or ratio, and the logit of a probability.
        """
        quantities = self.model.quantities
        columns = self._table.natural([q.link for q in quantities], self._level(level))
        notes = [
            ", ".join(filter(None, (status, quantity.remark)))
            for status, quantity in zip(self._statuses(), quantities, strict=True)
        ]
        index = pd.Index([q.name for q in quantities], name="parameter")
        return pd.DataFrame({"kind": [q.kind for q in quantities], **columns, "note": notes}, index)

    def profile(self, parameters: Any = None, *, level: float | None = None) -> pd.DataFrame:
        """Profile-likelihood intervals for the named parameters, or for all that are not fixed."""
        quantities, z = self.model.quantities, normal_quantile(self._level(level))
        free = {q.name: k for k, q in enumerate(quantities) if q.remark != "fixed"}
        names = [parameters] if isinstance(parameters, str | tuple) else parameters
        names = list(free) if names is None else [self.model.name_of(name) for name in names]
        for name in names:
            if name not in free:
                raise InputError(
                    f"{name!r} is not a free parameter; use {listing(list(free), 30)}."
                )
        found = [limits(self.model, self._point, self._table, free[n], z) for n in names]
        links = [[quantities[free[name]].link] for name in names]
        table = self.to_frame().loc[names, ["kind", "estimate"]]
        table[["lower", "upper"]] = unlinked(
            np.reshape(found, (-1, 2)), np.reshape(links, (-1, 1))
        )[0]
        return table

    def lr_test(self, other: "Fit") -> LikelihoodRatio:
        """The likelihood-ratio test between this fit and a nested one, in either order."""
        from scipy.special import chdtrc

        if not isinstance(other, Fit):
            raise InputError(f"lr_test needs another fit, not {type(other).__name__}.")
        mine, theirs = self.model.fingerprint, other.model.fingerprint
        if len(mine) != len(theirs) or not np.allclose(mine, theirs, rtol=1e-12):
            raise InputError(
                "The two fits used different data, perhaps because rows with a missing covariate "
                "were left out of one; fit both to the same rows."
            )
        small, large = sorted((self, other), key=lambda fit: fit.n_parameters)
        statistic, df = 2 * (large.loglik - small.loglik), large.n_parameters - small.n_parameters
        if df == 0 or statistic < -1e-3:
            raise InputError(
                "The test needs one model to be a special case of the other, with fewer parameters "
                "and no higher likelihood; compare these by aic."
            )
        statistic = max(statistic, 0.0)
        return LikelihoodRatio(statistic, df, float(chdtrc(df, statistic)))

    def headline(self) -> str:
        verdict = "converged" if self.converged else "DID NOT CONVERGE"
        return (
            f"{self.model.description()}: {verdict}\n-2 log-likelihood {-2 * self.loglik:.3f}, "
            f"{self.n_parameters} parameters, AIC {self.aic:.3f}; {100 * self.level:g}% intervals"
        )

    def summary(self) -> Summary:
        """The headline, the table of estimates and the notes, as text."""
        table = self.to_frame()
        table = table if table["note"].any() else table.drop(columns="note")
        text = table.rename_axis(None).to_string(float_format="{:.4g}".format, na_rep="")
        return Summary("\n\n".join(filter(None, [self.headline(), text, "\n".join(self.notes)])))

    def _level(self, level: float | None) -> float:
        return self.level if level is None else level

    def _statuses(self) -> list[str]:
        return [
            "" if not math.isnan(se) else BOUNDARY if runaway else NOT_IDENTIFIED
            for se, runaway in zip(self._table.se, self._table.runaway, strict=True)
        ]

    def _named(self, status: str) -> tuple[str, ...]:
        pairs = zip(self.model.quantities, self._statuses(), strict=True)
        return tuple(quantity.name for quantity, own in pairs if own == status)


class Estimates(Result):
    """Quantities predicted by a fit. Each attribute is a Series or a DataFrame, labelled alike.

    Attributes:
        estimate: The value at the maximum of the likelihood.
        se: Its standard error; NaN, like the interval, where the data do not bound it.
        lower: The lower end of the interval.
        upper: The upper end of the interval.
    """

    title: str
    estimate: Any
    se: Any
    lower: Any
    upper: Any

    def headline(self) -> str:
        return self.title

    def to_frame(self) -> pd.DataFrame:
        """One row for each quantity."""
        return self._long("estimate", "se", "lower", "upper")

    def _long(self, *names: str) -> pd.DataFrame:
        shape = self.estimate
        index = shape.index if shape.ndim == 1 else pd.MultiIndex.from_product(shape.axes)
        return pd.DataFrame({name: getattr(self, name).to_numpy().ravel() for name in names}, index)


def labelled(columns: dict[str, np.ndarray], *axes: pd.Index) -> dict[str, Any]:
    """Each flat array as a Series or a DataFrame on these axes."""
    kind, shape = pd.Series if len(axes) == 1 else pd.DataFrame, [len(axis) for axis in axes]
    return {name: kind(values.reshape(shape), *axes) for name, values in columns.items()}
