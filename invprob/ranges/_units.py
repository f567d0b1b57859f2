"""Units of range: lengths, and masses per area."""

from typing import Any

from invprob._model.errors import InputError

# Each unit in g/cm² (by mass) or in cm.
BY_MASS = {"g/cm2": 1.0, "mg/cm2": 1e-3, "kg/m2": 0.1, "mwe": 100.0}
BY_LENGTH = {"km": 1e5, "m": 100.0, "cm": 1.0, "mm": 0.1, "um": 1e-4}
_SPELLING = str.maketrans({"²": "2", "µ": "u", "μ": "u", "^": None, " ": None, ".": None})


def as_unit(unit: str) -> str:
    """A unit of length or of mass thickness, as `BY_MASS` or `BY_LENGTH` spells it."""
    spelt = (
        str(unit).translate(_SPELLING).lower().replace("gcm-2", "g/cm2").replace("gcm2", "g/cm2")
    )
    if spelt not in BY_MASS | BY_LENGTH:
        raise InputError(f"The unit {unit!r} is not known; use {', '.join(BY_MASS | BY_LENGTH)}.")
    return spelt


def convert(values: Any, unit: str, to: str) -> Any:
    """`values` in another unit of the same kind."""
    unit, to = as_unit(unit), as_unit(to)
    for units in (BY_MASS, BY_LENGTH):
        if unit in units and to in units:
            return values if unit == to else values * (units[unit] / units[to])
    raise InputError(f"Some lengths are in {unit} and some in {to}; give them all in one of these.")
