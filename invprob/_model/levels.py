"""The confidence level of an interval."""

from numbers import Real
from typing import Any

from invprob._model.errors import InputError


def as_level(level: Any) -> float:
    """A confidence level, provided that it is a probability."""
    if not isinstance(level, float | Real) or not 0 < float(level) < 1:
        raise InputError(f"level is {level!r}; give a number between 0 and 1, such as 0.95.")
    return float(level)
