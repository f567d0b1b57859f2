"""The user's rate density, evaluated safely on and beyond the grid."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from invprob._model.arrays import Array, checked, concrete, is_traced, namespace
from invprob.kernels._grid import at_points, call, frozen

# Up to this many parameters are differentiated one at a time.
MOST_FORWARD = 32


@dataclass
class Rate:
    """R(x | x0), which is zero past `reach` and where, beyond the grid, its formula fails."""

    function: Callable[..., Any]
    edges: np.ndarray
    reach: float

    def __call__(self, x: Array, x0: Array) -> Array:
        """The checked values, with their derivatives."""
        x, x0 = self._apart(x, x0)
        values = self._raw(x, x0)
        xp = namespace(values, x)
        valid = (values >= 0) & (values < np.inf)
        keep = valid if self.reach == np.inf else valid & (abs(x - x0) <= self.reach)
        result = self._forward_mode(x, x0) if is_traced(values) else values
        if xp is np and keep.all():
            return values
        excused = (x < self.edges[0]) | (x > self.edges[-1]) | (abs(x - x0) > self.reach)
        return checked(
            xp.where(keep, result, 0.0),
            valid | excused,
            lambda at: (
                f"rate({float(x[at]):.6g}, {float(x0[at]):.6g}) is {concrete(values)[at]:g}; it "
                "must be finite and not negative. Use `where` to make it zero where no jump lands."
            ),
        )

    def probe(self, x: Array, x0: Array) -> Array:
        """The values alone, unchecked."""
        x, x0 = self._apart(x, x0)
        values = frozen(self._raw(x, x0))
        keep = (values >= 0) & (values < np.inf) & (abs(x - x0) <= self.reach)
        return namespace(values, x).where(keep, values, 0.0)

    def _apart(self, x: Array, x0: Array) -> tuple[Array, Array]:
        """Both at full shape. A jump of no length counts for nothing, and may be singular."""
        xp = namespace(x, x0)
        x = xp.where(x == x0, self.edges[0], x)
        return x, xp.broadcast_to(x0, x.shape)

    def _raw(self, x: Array, x0: Array) -> Array:
        values = at_points(call(self.function, "rate", x, x0), "rate", x.shape)
        return namespace(values).broadcast_to(values, x.shape)

    def _forward_mode(self, x: Array, x0: Array) -> Array:
        """The values, differentiated forward in the parameters that the function closes over.

        Reverse mode turns to NaN where an untaken branch of a `where` is not finite, as one of
        `where(z > 0, z**-1.5, 0)` always is.
        """
        points = (x, x0) if is_traced(x) else ()
        function, closed = jax.closure_convert(lambda at: self._raw(*(at or (x, x0))), points)
        parameters, unravel = ravel_pytree(closed)
        if not 0 < parameters.size <= MOST_FORWARD:
            return function(points, *closed)

        def plain(at: Any, theta: Array) -> Array:
            return function(at, *unravel(theta))

        def derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
            values, slopes = wrapped(*primals), jax.jacfwd(plain, 1)(*primals)
            return values, jnp.where(jnp.isfinite(values)[..., None], slopes, 0.0) @ tangents[1]

        wrapped = jax.custom_jvp(plain)
        wrapped.defjvp(derivative)
        return wrapped(points, parameters)
