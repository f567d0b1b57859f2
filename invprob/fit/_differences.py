"""Derivatives of a smooth function of a few parameters, by differences that choose their steps."""

from collections.abc import Callable
from functools import cached_property
from itertools import combinations

import numpy as np

# With a rule of fourth order, this step leaves about twelve digits if the unit is a natural scale.
_FIRST_STEP = 1e-3
# A step is short enough once the rules of second and fourth order agree to this share. The error
# of the second is then about the square of it.
_AGREEMENT = 1e-4
# At a kink they never agree, so the step is shortened tenfold only this often.
_MOST_SHORTENINGS = 3
# Differences below this share of the function's values may be only the solver's error.
_NOISE = 1e-9
# A one-sided difference takes this share of the step. It leaves about six digits.
_ONE_SIDED_SHARE = 1e-3


class Differences:
    """The derivatives at `x` of a `function` that gives an array, or NaN where it has no value.

    Each is computed when it is first asked for. Slopes have the parameters on a new first axis.
    """

    def __init__(
        self, function: Callable[[np.ndarray], np.ndarray], x: np.ndarray, scale: np.ndarray
    ) -> None:
        self._function, self.x, self.value = function, x, function(x)
        self._steps = np.diag(_FIRST_STEP * scale)
        # For each parameter, the changes of the value at 1, -1, 2 and -2 steps.
        self._changes = np.full((len(x), 4, *self.value.shape), np.nan)

    @cached_property
    def rough_jacobian(self) -> np.ndarray:
        """Slopes that are good enough to steer a search, from a quarter of the calls."""
        steps = _ONE_SIDED_SHARE * self._steps
        return self._each(lambda k: self._change(steps[k]) / steps[k, k])

    @cached_property
    def jacobian(self) -> np.ndarray:
        """Slopes of fourth order."""
        return self._each(self._slope)

    def _each(self, slope: Callable[[int], np.ndarray]) -> np.ndarray:
        slopes = np.full((len(self.x), *self.value.shape), np.nan)
        for k in range(len(self.x)) if np.isfinite(self.value).all() else ():
            slopes[k] = slope(k)
        return slopes

    def _change(self, step: np.ndarray) -> np.ndarray:
        return self._function(self.x + step) - self.value

    def _slope(self, k: int) -> np.ndarray:
        for shortenings in range(_MOST_SHORTENINGS + 1):
            self._steps[k] /= 10 if shortenings else 1
            self._changes[k] = [self._change(j * self._steps[k]) for j in (1, -1, 2, -2)]
            up, down, far_up, far_down = self._changes[k]
            correction = (up - down) / 3 - (far_up - far_down) / 6
            allowed = _AGREEMENT * abs(up - down).max() + _NOISE * abs(self.value).max()
            if abs(correction).max() <= allowed:
                break
        return (up - down + correction) / (2 * self._steps[k, k])

    def hessian_of(self, weights: np.ndarray) -> np.ndarray:
        """The Hessian of the sum of the function's values times `weights`, after `jacobian`."""
        sizes = self._steps.diagonal()
        bends = np.tensordot(self._changes[:, :2].sum(1), weights, weights.ndim)
        hessian = np.diag(bends)
        for i, j in combinations(range(len(sizes)), 2) if np.isfinite(bends).all() else ():
            step = self._steps[i] + self._steps[j]
            both = ((self._change(step) + self._change(-step)) * weights).sum()
            hessian[i, j] = hessian[j, i] = (both - bends[i] - bends[j]) / 2
        return hessian / sizes / sizes[:, None]
