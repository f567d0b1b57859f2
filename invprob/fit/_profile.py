"""Profile-likelihood intervals."""

import numpy as np

from invprob.fit._model import Model
from invprob.fit._optimise import LONGEST_STEP, Point, maximise
from invprob.fit._uncertainty import Spread, differentiated

# A limit that lies further than this from the estimate (a factor of 1e13) is no limit.
FARTHEST = 30.0


def limits(model: Model, best: Point, table: Spread, k: int, z: float) -> tuple[float, float]:
    """Where the likelihood, maximised over the rest, has fallen by z² / 2 as quantity k moves.

    The limits are on the scale of the quantity's link; infinite where it never falls so far, and
    NaN where a search failed.
    """
    x = model.revived(best.x)
    lower, upper = (
        side * np.inf
        if table.runaway[k] == side
        else _Side(model, best, x, k, table.se[k]).limit(side, z)
        for side in (-1, 1)
    )
    return lower, upper


class _Side:
    """The profile of one quantity. A stiff spring holds it, so it need not be a parameter."""

    def __init__(self, model: Model, best: Point, x: np.ndarray, k: int, se: float) -> None:
        self.model, self.top, self.k = model, best.value, k
        self.centre, slope = self._quantity(x)
        self.size = float(np.linalg.norm(slope)) or 1.0
        self.se = min(se, self.size) if se > 0 else self.size
        self.solved = {0.0: (x, 0.0)}

    def limit(self, side: int, z: float) -> float:
        from scipy.optimize import brentq

        # A mean's limit may lie any number of scales away; a logarithm's may not.
        logged = self.model.quantities[self.k].link != "identity"
        inner, outer = 0.0, side * z * self.se
        while (depth := self._depth(outer)) < z:
            if abs(outer) > FARTHEST * self.size * (1 if logged else 1e4):
                return side * np.inf
            more = abs(outer) * np.clip(1.05 * z / max(depth, 1e-9) - 1, 0.05, 2.0)
            inner, outer = (
                outer,
                outer + side * min(more, LONGEST_STEP * self.size if logged else more),
            )
        if np.isnan(depth):
            return np.nan
        root = brentq(lambda at: min(self._depth(at), 1e3) - z, inner, outer, xtol=2e-4 * self.se)
        return float(self.centre + root)

    def _depth(self, offset: float) -> float:
        """The root of twice the fall in log-likelihood, at `offset` from the estimate."""
        if offset not in self.solved:
            stiffness = 1e5 / (self.se**2 * self.model.unit)

            def held(x: np.ndarray, second: bool) -> Point:
                point, (value, slope) = self.model.point(x, second), self._quantity(x)
                pull = stiffness * (value - self.centre - offset)
                spring = stiffness * np.outer(slope, slope)
                return Point(
                    x,
                    point.value - pull**2 / (2 * stiffness),
                    point.gradient - pull * slope,
                    None if point.information is None else point.information + spring,
                )

            nearest = min(self.solved, key=lambda other: abs(other - offset))
            point = maximise(held, self.solved[nearest][0]).point
            fall = 2 * (self.top - point.value) * self.model.unit
            self.solved[offset] = point.x, np.sqrt(np.maximum(fall, 0.0))
        return self.solved[offset][1]

    def _quantity(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        values, slopes = differentiated(self.model.reported, x, self.model.scale)
        return values[self.k], slopes[self.k]
