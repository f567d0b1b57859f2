"""The age of a measurement. Typed values count as exact unless their rounding decides it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import invprob as ip
from invprob._model.errors import AccuracyError, ImpossibleError, LimitError
from invprob._model.generator import Generator
from invprob.cli._measurements import Measurement

# Rounding matters once it moves an answer by this share of itself.
MATERIAL = 0.01
# Values as short as 0.1 and 0.25 are more likely chosen than rounded.
ROUNDED_DIGITS = 3


@dataclass(frozen=True)
class Dating:
    """An age, the precision that it assumes, and what the user must know about that."""

    age: Any
    precision: str
    notes: list[str]


def date(Q: Generator, data: Measurement, level: float) -> Dating:
    """The age at the stated precision, or else at the one that the values support."""
    if data.precision != "digits":
        return Dating(ip.age(Q, data.values, noise=data.noise, level=level), data.precision, [])
    try:
        rounded = ip.age(Q, data.values, noise=data.noise, level=level)
    except LimitError as error:
        raise LimitError(f"{error} If the values are exact as typed, add --exact.") from None
    try:
        exact = ip.age(Q, data.values, level=level) if data.may_be_exact else None
    except (AccuracyError, ImpossibleError):
        exact = None
    if exact is None or _decided_by_rounding(float(exact.tau), rounded, data.digits):
        why = (
            "" if exact is None else f" Taken as exact (--exact) they give {float(exact.tau):.6g}."
        )
        return Dating(rounded, "digits", [digits_note(data) + why])
    tau, lower, upper = float(exact.tau), float(rounded.lower), float(rounded.upper)
    note = (
        "The values were taken as exact. If they are rounded to the digits typed, the age lies "
        f"between {lower:.3g} and {upper:.3g}; a sigma column states their real precision."
    )
    loose = lower < tau * (1 - MATERIAL) or upper > tau * (1 + MATERIAL)
    return Dating(exact, "exact", [note] * loose)


def _decided_by_rounding(tau: float, rounded: Any, digits: int) -> bool:
    """Whether rounding cut the exact age short. The fewer the digits, the more proof it takes."""
    estimate, lower = float(rounded.tau), float(rounded.lower)
    if estimate < MATERIAL * float(rounded.upper) < np.inf:
        return False  # both ages are zero, as far as the digits can tell
    if digits > 1 and tau < rounded.upper == np.inf:
        return True  # a rounded equilibrium
    if digits >= ROUNDED_DIGITS:
        return tau < max(lower * (1 - 1e-9), estimate * (1 - MATERIAL / 10))
    many = len(rounded.origin) > 8
    return 3 * tau < estimate if digits == 2 or many else 0 < 10 * tau < lower


def digits_note(data: Measurement) -> str:
    """Says that the precision was taken from the digits."""
    return (
        "The file states no uncertainties, so each value was taken as rounded to its typed digits "
        f"({data.digits} significant at most). If it is less precise, add a sigma column."
    )
