"""The results of dating: each chronometer's age, and the sample's."""

import dataclasses
import datetime
import math
from typing import Any, NamedTuple

from invprob._model.results import Result
from invprob.decay._units import readable, seconds_in

THREE_SIGMA = math.erf(3 / math.sqrt(2))


class Chronometer(NamedTuple):
    """The time in which one daughter grew in from nothing.

    `status` is "finite"; "lower bound only" if the daughter may be in equilibrium; "upper bound
    only" if it was not detected; or "inconsistent" if there is more of it than can grow in.
    `budget` holds each source's share of `sigma`, the standard uncertainty; they add in squares.
    """

    daughter: str
    parents: tuple[str, ...]
    age: float
    sigma: float
    lower: float
    upper: float
    status: str
    budget: dict[str, float]

    @property
    def name(self) -> str:
        """Such as "Th-230/U-234"."""
        return f"{self.daughter}/{'+'.join(self.parents)}"

    def scaled(self, factor: float) -> "Chronometer":
        """With every time multiplied by `factor`."""
        times = {name: factor * getattr(self, name) for name in ("age", "sigma", "lower", "upper")}
        return self._replace(**times, budget={k: factor * v for k, v in self.budget.items()})


class ModelAge(Result):
    """What `age` returns. Times are in `unit`, which `to` changes.

    Attributes:
        age: That of the most precise chronometer. NaN if there is none, or if they disagree.
        sigma: Its standard uncertainty.
        lower: With `upper`, its interval at `level`.
        upper: If the chronometers disagree, the youngest one's: a closed system is no older.
        status: The chronometer's, or "discordant".
        budget: Each measurement's and half-life's share of `sigma`; they add in squares.
        chronometers: Every `Chronometer`, the youngest first.
        assumptions: What the age rests on.
        measured_on: The date that the age refers to, if one was given.
    """

    age: float
    sigma: float
    lower: float
    upper: float
    status: str
    budget: dict[str, float]
    chronometers: tuple[Chronometer, ...]
    assumptions: tuple[str, ...]
    unit: str
    level: float
    measured_on: datetime.datetime | None

    @property
    def concordant(self) -> bool:
        """Whether one age suits every chronometer, to three standard deviations."""
        return self.status != "discordant"

    @property
    def date(self) -> datetime.datetime | None:
        """When the age began; None without a date of measurement, or before the year 1."""
        return self._before(self.age)

    @property
    def dates(self) -> tuple[datetime.datetime | None, datetime.datetime | None]:
        """The earliest and the latest such date, at `level`."""
        return self._before(self.upper), self._before(self.lower)

    def to(self, unit: str) -> "ModelAge":
        """The same result in another unit of time."""
        factor = seconds_in(self.unit) / seconds_in(unit)
        return dataclasses.replace(
            self,
            **{name: factor * getattr(self, name) for name in ("age", "sigma", "lower", "upper")},
            budget={source: factor * share for source, share in self.budget.items()},
            chronometers=tuple(clock.scaled(factor) for clock in self.chronometers),
            unit=unit,
        )

    def natural_unit(self) -> str:
        """The unit of time in which the age reads best."""
        times = [self.age, self.upper, self.lower, *(clock.age for clock in self.chronometers)]
        size = next((time for time in times if 0 < time < math.inf), 2.0)
        return readable(size * seconds_in(self.unit))

    def verdict(self, unit: str | None = None) -> str:
        """The result in a sentence or two."""
        own = self.to(unit or self.natural_unit())
        unit, level = own.unit, f"{100 * self.level:g}%"
        if self.status == "inconsistent":
            return "No age: there is more of the daughter than its parent can have made."
        if self.status == "discordant":
            bound = f" A closed system is at most {own.upper:.4g} {unit} old ({level})."
            return "No single age: the chronometers disagree." + bound * (own.upper < math.inf)
        if self.status == "lower bound only":
            best = f"; the best fit is {own.age:.4g} {unit}" * (own.age < math.inf)
            return f"At least {own.lower:.4g} {unit} ({level}){best}. It may be in equilibrium."
        if self.status == "upper bound only":
            return f"At most {own.upper:.4g} {unit} ({level}); the daughter was not detected."
        age, sigma, lower, upper = _rounded(own.age, own.sigma, own.lower, own.upper)
        text = f"Model age {age} ± {sigma} {unit} (1σ); {level} interval {lower} to {upper} {unit}."
        if self.date is None:
            return text
        form = "%Y-%m-%d" if unit in ("y", "Ma") else "%Y-%m-%d %H:%M:%S"
        date, *ends = (f"{day:{form}}" if day else "?" for day in (self.date, *self.dates))
        return f"{text}\nModel date {date} ({ends[0]} to {ends[1]})."

    def headline(self) -> str:
        shares = self.to(unit := self.natural_unit()).budget.items()
        budget = ", ".join(f"{source} {share:.2g}" for source, share in shares)
        lines = [self.verdict(), f"Budget in {unit}: {budget}." * bool(budget), *self.assumptions]
        return "\n".join(filter(None, lines))

    def to_frame(self) -> Any:
        """A row for each chronometer."""
        import pandas as pd

        names = pd.Index([clock.name for clock in self.chronometers], name="chronometer")
        frame = pd.DataFrame(self.chronometers, names)
        return frame[["age", "sigma", "lower", "upper", "status"]].rename_axis(
            columns=f"in {self.unit}"
        )

    def _before(self, age: float) -> datetime.datetime | None:
        if self.measured_on is None or not math.isfinite(age):
            return None
        try:
            return self.measured_on - datetime.timedelta(seconds=round(age * seconds_in(self.unit)))
        except OverflowError:
            return None


def in_words(seconds: float) -> str:
    """A time in the unit that suits it."""
    unit = readable(seconds)
    return f"{seconds / seconds_in(unit):.5g} {unit}"


def _rounded(age: float, sigma: float, *ends: float) -> list[str]:
    """The numbers to the second digit of `sigma`."""
    if not 1e-9 * age < sigma < math.inf:
        return [f"{age:.10g}", f"{sigma:.2g}", *(f"{end:.10g}" for end in ends)]
    places = 1 - math.floor(math.log10(sigma))
    return [f"{round(value, places):.{max(places, 0)}f}" for value in (age, sigma, *ends)]
