"""Amounts of the nuclides of a chain, in any unit."""

import dataclasses
from typing import Any

import numpy as np

from invprob._model.errors import InputError
from invprob._model.results import Result
from invprob.decay._chain import Chain
from invprob.decay._units import amount_unit, readable, seconds_in


class Inventory(Result):
    """What `forward` and `backward` return. `inventory["Sr-90"]` is one nuclide's amount.

    Attributes:
        chain: The nuclides that it covers.
        atoms: The number of atoms of each (last axis); NaN if the data do not determine it.
        unit: The unit of `amounts`, `sigma` and `cov`; `to` changes it.
        seconds: The time since the measurement, negative for the past.
        assumptions: What the amounts rest on.
    """

    chain: Chain
    atoms: np.ndarray
    unit: str
    seconds: np.ndarray
    assumptions: tuple[str, ...]
    # What one sigma of each source does to the atoms, and whose half-life it is, if any.
    _shifts: tuple[tuple[int | None, np.ndarray], ...]
    _per: str

    def to(self, unit: str) -> "Inventory":
        """The same inventory in atoms, mol, g, Bq or Ci, with any prefix."""
        if amount_unit(unit).per != self._per:
            basis = f"per {self._per} of sample" if self._per else "for the whole sample"
            raise InputError(f"The amounts are {basis}, so they cannot be given in {unit}.")
        return dataclasses.replace(self, unit=unit)

    @property
    def nuclides(self) -> tuple[str, ...]:
        """The names, in the order of the last axis."""
        return self.chain.nuclides

    @property
    def amounts(self) -> np.ndarray:
        """The amount of each nuclide, in `unit`."""
        return self.atoms * self._per_atom()

    @property
    def sigma(self) -> np.ndarray:
        """Standard uncertainties, from those that the amounts and the half-lives came with."""
        return np.hypot.reduce(self._errors(), axis=0)

    @property
    def cov(self) -> np.ndarray:
        """The covariance matrix of `amounts`."""
        errors = self._errors()
        return np.einsum("k...i,k...j->...ij", errors, errors)

    def __getitem__(self, name: str) -> Any:
        i = self.chain.position(name)
        return self.atoms[..., i] * self.chain.per_atom(i, amount_unit(self.unit))

    def headline(self) -> str:
        if self.seconds.ndim:
            return "\n".join([f"Amounts in {self.unit}", *self.assumptions])
        unit = readable(abs(float(self.seconds)))
        when = f"{abs(self.seconds) / seconds_in(unit):.6g} {unit}"
        way = "earlier" if self.seconds < 0 else "later"
        return "\n".join([f"Amounts in {self.unit}, {when} {way}", *self.assumptions])

    def to_frame(self) -> Any:
        """A row for each nuclide; for many times, a row for each time and a column per nuclide."""
        import pandas as pd

        if self.seconds.ndim:
            unit = readable(self.seconds.max(initial=0.0))
            times = pd.Index(self.seconds / seconds_in(unit), name=f"time ({unit})")
            return pd.DataFrame(self.amounts, times, self.nuclides)
        columns = {self.unit: self.amounts} | ({"sigma": self.sigma} if self._shifts else {})
        return pd.DataFrame(columns, pd.Index(self.nuclides, name="nuclide"))

    def _per_atom(self) -> np.ndarray:
        unit = amount_unit(self.unit)
        if unit.kind == "activity":
            return self.chain.decay_constants / unit.size
        return np.array([self.chain.per_atom(i, unit) for i in range(len(self.nuclides))])

    def _errors(self) -> np.ndarray:
        errors = np.array([0 * self.atoms, *(shift for _, shift in self._shifts)])
        for k, (i, _) in enumerate(self._shifts, 1):
            if i is not None and amount_unit(self.unit).kind == "activity":
                share = self.chain.half_life_sigmas[i] / self.chain.half_lives[i]
                errors[k, ..., i] -= share * self.atoms[..., i]
        return errors * self._per_atom()
