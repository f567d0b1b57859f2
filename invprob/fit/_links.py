"""The scales on which estimates are nearly normal: "identity", "log" and "logit"."""

from typing import Any

import numpy as np

# The logarithm that stands for zero: its exponential is exactly 0, yet it is finite.
NEVER = -1000.0


def linked(values: Any, link: str) -> np.ndarray:
    """`values` on the scale of the link, finite at the ends of their range."""
    values = np.asarray(values, dtype=float)
    if link == "identity":
        return values
    with np.errstate(divide="ignore"):
        logs = np.log(values) - (np.log1p(-np.minimum(values, 1.0)) if link == "logit" else 0.0)
    return np.clip(logs, NEVER, -NEVER)


def log_odds(chances: np.ndarray) -> np.ndarray:
    """The logit of each share of the last axis, without the rounding of 1 - p."""
    others = chances @ (1 - np.eye(chances.shape[-1]))
    with np.errstate(divide="ignore"):
        return np.clip(np.log(chances) - np.log(others), NEVER, -NEVER)


def unlinked(values: Any, links: Any) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `linked`, for one link or one for each value, and its derivative."""
    log, logit = np.asarray(links) == "log", np.asarray(links) == "logit"
    with np.errstate(over="ignore"):
        up, down = np.exp(values), np.exp(-np.asarray(values))
    chance = 1 / (1 + down)
    natural = np.where(log, up, np.where(logit, chance, values))
    return natural, np.where(log, up, np.where(logit, chance / (1 + up), 1.0))
