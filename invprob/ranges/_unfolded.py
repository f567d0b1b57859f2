"""An unfolded spectrum."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from invprob._model.errors import InputError
from invprob._model.results import Result

MISFIT = (
    "No spectrum explains these counts, so the intervals do not hold. Check the unit, the "
    "resolution and the background."
)


class Count(NamedTuple):
    """A number of particles, and its confidence interval."""

    estimate: float
    lower: float
    upper: float


class Unfolded(Result):
    """The number of particles in each bin of initial energy.

    Attributes:
        edges: The edges of the bins, in `unit`.
        estimate: The maximum-likelihood count in each bin.
        lower: With `upper`, each count's confidence interval at `level`.
        energy: The mean energy of the particles in each bin; NaN where there are none.
        range_edges: The edges of the histogram of ranges, whose `counts` the fit gives as `fitted`.
        consistent: Whether any spectrum explains the histogram.
    """

    edges: np.ndarray
    estimate: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    energy: np.ndarray
    range_edges: np.ndarray
    counts: np.ndarray
    fitted: np.ndarray
    consistent: bool = eqx.field(static=True)
    level: float = eqx.field(static=True)
    unit: str = eqx.field(static=True)
    range_unit: str = eqx.field(static=True)
    subject: str = eqx.field(static=True)
    _between: Callable[[float, float], Count] = eqx.field(static=True)

    @property
    def centres(self) -> np.ndarray:
        """The middle of each bin."""
        return (self.edges[1:] + self.edges[:-1]) / 2

    def between(self, lowest: float, highest: float) -> Count:
        """The number of particles between two energies, with its interval.

        Neighbouring bins trade counts, so this is far narrower than the sum of their intervals.
        """
        if not lowest < highest:
            raise InputError(f"The energies {lowest!r} and {highest!r} must rise.")
        return self._between(lowest, highest)

    def as_prior(self) -> tuple[np.ndarray, np.ndarray]:
        """`(edges, estimate)`."""
        return self.edges, self.estimate

    def headline(self) -> str:
        span = f"{self.edges[0]:.6g} to {self.edges[-1]:.6g} {self.unit}".rstrip()
        return (
            f"{self.subject}\n{self.estimate.sum():,.0f} particles from {span}, "
            f"with {100 * self.level:g}% intervals" + f"\n{MISFIT}" * (not self.consistent)
        )

    def to_frame(self) -> Any:
        import pandas as pd

        columns = {"from": self.edges[:-1], "to": self.edges[1:], "count": self.estimate}
        bounds = {"lower": self.lower, "upper": self.upper, "mean energy": self.energy}
        return pd.DataFrame(columns | bounds)
