"""Maximising a likelihood without tuning: trust-region steps, ending on an exact Hessian.

Parameters are scaled so that a change of 1 is large but not absurd. Between exact Hessians, which
cost many gradients, the curvature is carried along by BFGS updates.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# The search ends when a Newton step promises less log-likelihood than this.
GAIN = 1e-8
# Along a direction of less curvature the standard error would exceed 100: the data are silent.
FLAT = 1e-4
LONGEST_STEP = 3.0
MOST_STEPS = 1000
STEPS_BETWEEN_HESSIANS = 12


class Point(NamedTuple):
    """The log-likelihood at `x`, its gradient, and minus its Hessian if that was asked for."""

    x: np.ndarray
    value: float
    gradient: np.ndarray
    information: np.ndarray | None

    @property
    def finite(self) -> bool:
        """Whether every number is finite."""
        return all(np.isfinite(part).all() for part in self[1:] if part is not None)


# (x, whether the Hessian is wanted) -> the point.
Evaluate = Callable[[np.ndarray, bool], Point]
Progress = Callable[[int, float], None]


class Optimum(NamedTuple):
    """Where a search ended. The point holds an exact Hessian."""

    point: Point
    converged: bool
    steps: int


def maximise(evaluate: Evaluate, x: np.ndarray, progress: Progress | None = None) -> Optimum:
    """The local maximum that is reached from `x`."""
    here = evaluate(x, True)
    if not here.finite or not len(x):
        return Optimum(here, here.finite, 0)
    curvature, radius, age, polished, converged = _exact(here), 1.0, 0, 0, False
    for steps in range(MOST_STEPS):
        if progress is not None:
            progress(steps, here.value)
        values, axes = np.linalg.eigh(curvature)
        slopes = here.gradient @ axes
        # Taking sizes turns a step toward a saddle into one away from it.
        sizes = np.maximum(abs(values), max(GAIN, 1e-15 * abs(values).max()))
        noise = 1e-14 * abs(here.value)
        settled = (slopes**2 / sizes).sum() / 2 < GAIN + noise
        stuck = radius < 1e-9
        if here.information is None and (settled or stuck or age >= STEPS_BETWEEN_HESSIANS):
            here = evaluate(here.x, True)
            if not here.finite:
                break
            curvature, age, radius = _exact(here), 0, max(radius, 0.1)
            continue
        if stuck:
            break
        if settled:
            # A curved ridge has a false curvature of the size of the gradient: polish it away.
            unclear = ((sizes > FLAT) & (sizes < 30 * abs(slopes).max())).any() and polished < 4
            if not unclear:
                better = _off_saddle(evaluate, here, axes[:, values < -10 * GAIN], GAIN + noise)
                if better is None:
                    converged = bool(values[0] > -max(FLAT, 1e-12 * values[-1]))
                    # The last Newton step is too small to need checking, and doubles the digits.
                    last = np.where(values > 1e3 * FLAT, slopes / sizes, 0.0)
                    here = here._replace(
                        x=here.x + axes @ last, value=here.value + last @ slopes / 2
                    )
                    break
                here, curvature, radius = better, _exact(better), 1.0
                continue
            polished += 1
        moves = _damped(slopes, sizes, axes, radius)
        step, promised = axes @ moves, moves @ (slopes - sizes * moves / 2)
        trial = evaluate(here.x + step, False)
        kept = (trial.value - here.value + noise) / (promised + noise) if trial.finite else -1.0
        if kept < 0.25:
            radius = abs(step).max() / 3
        elif kept > 0.7:
            radius = min(max(radius, 2 * abs(step).max()), LONGEST_STEP)
        if kept > 0:
            change = here.gradient - trial.gradient
            here, curvature = trial, _updated((axes * sizes) @ axes.T, step, change)
        age += 1
    return Optimum(
        here if here.information is not None else evaluate(here.x, True), converged, steps
    )


def _exact(point: Point) -> np.ndarray:
    assert point.information is not None
    return point.information


def _damped(slopes: np.ndarray, sizes: np.ndarray, axes: np.ndarray, radius: float) -> np.ndarray:
    """The Newton step along `axes`, damped until no parameter moves by more than `radius`."""
    damping = 0.0
    while abs(axes @ (moves := slopes / (sizes + damping))).max() > radius:
        length = np.linalg.norm(moves)
        # Newton's method on 1 / length, which is nearly linear in the damping.
        excess = abs(axes @ moves).max() / (0.9 * radius) - 1
        damping += excess / ((moves / length) ** 2 / (sizes + damping)).sum()
    return moves


def _updated(curvature: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """BFGS, with Powell's damping to keep the curvature positive."""
    expected = curvature @ step
    along, seen = step @ expected, step @ change
    if not along > 0:
        return curvature
    if seen < 0.2 * along:
        share = 0.8 * along / (along - seen)
        change, seen = share * change + (1 - share) * expected, 0.2 * along
    return curvature + np.outer(change, change / seen) - np.outer(expected, expected / along)


def _off_saddle(evaluate: Evaluate, here: Point, axes: np.ndarray, least: float) -> Point | None:
    """A higher point along the axes on which the likelihood curves upward, if there is one."""
    for axis in axes.T[:3]:
        for length in (3.0, -3.0, 0.3, -0.3):
            if evaluate(here.x + length * axis, False).value > here.value + least:
                better = evaluate(here.x + length * axis, True)
                if better.finite:
                    return better
    return None
