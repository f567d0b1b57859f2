"""Which method takes a set of vectors through one generator, and the derivatives of each.

The series is the rule. Where it would take too many steps, squaring serves a small or dense
generator and the host's Krylov solver a large sparse one. Shapes are as in `series`.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from invprob._evolve import checkpoints, dense, series, squaring, stiff
from invprob._evolve.derivatives import Rule, Wanted
from invprob._evolve.series import Series
from invprob._model.arrays import Array, namespace
from invprob._model.layouts import Full, Layout, padded

# Up to this size a sparse generator is as accurate as a dense one, entry by entry.
ENTRYWISE_STATES = 1024
# Rounding adds up step by step; these counts keep it below 1e-10 of each entry, and of the mass.
MOST_ENTRYWISE_STEPS, MOST_STEPS = 3e5, 1.5e6
# The series may take this long, in nominal nanoseconds, to be right in each entry when asked.
_PATIENCE = 3e10
# Running backward past this λt magnifies rounding beyond the range of float64.
MOST_INVERSE_JUMPS = 2000.0


def squares(layout: Layout) -> bool:
    """Whether the stiff route is squaring."""
    return isinstance(layout, Full) or layout.n <= ENTRYWISE_STATES


def series_cost(layout: Layout, mean: Array, vectors: int, times: int, entrywise: bool) -> Array:
    """Roughly the nanoseconds that the series takes for λt = `mean`; infinite past the limits."""
    xp = namespace(mean)
    steps = series.step_count(1.01 * mean, entrywise)
    # Vectors share the reading of a dense matrix.
    product = layout.cost * (1 + (vectors - 1) * (0.25 if isinstance(layout, Full) else 1.0))
    window = xp.minimum(steps, 150 + 60 * xp.sqrt(mean))
    cost = steps * (100 + product) + window * times * (10 + 0.03 * vectors * layout.n)
    most = MOST_ENTRYWISE_STEPS if squares(layout) else MOST_STEPS
    return xp.where((steps <= most) & (cost <= stiff.MOST_WORK), cost, np.inf)


def is_stiff(layout: Layout, mean: Array, vectors: int, times: int, entrywise: bool) -> Array:
    """Whether the stiff route is worth taking, or at least asking."""
    xp, n = namespace(mean), layout.n
    cost = series_cost(layout, mean, vectors, times, entrywise)
    if not squares(layout):
        return cost > (_PATIENCE if entrywise else 3e6 + 1500.0 * n * vectors)
    products = 10 + xp.log2(n + xp.minimum(mean, 1e30))
    return cost > products * (1000 + n**2 * (3 + 0.025 * (n + vectors * times)))


def _choose(flag: Array, known: bool | None, if_true: Any, if_false: Any) -> Any:
    if known is None:
        return jax.lax.cond(flag, if_true, if_false)
    return if_true() if known else if_false()


@dataclass(frozen=True)
class Action(Rule):
    """The inputs are the stored rates, the loss, `x` and `t`; the layout is fixed.

    `stiff` is the route where that is known, so that the other need not be compiled. The note is
    the series' number of terms, infinite if that is too many, or 0 for the stiff route.
    """

    pulls: bool
    entrywise: bool
    stiff: bool | None

    def shape(self, layout: Any, inputs: Any) -> tuple[int, ...]:
        return inputs[2].shape[-2], inputs[3].shape[-1], layout.n

    def value(self, layout: Any, inputs: Any) -> tuple[Array, Array]:
        values, loss, x, t = inputs
        fastest = (layout.row_sums(values) + loss).max()
        # A time that is not valid must not hold up the others.
        valid = jnp.where(t >= 0, t, 0.0)
        mean, sizes = fastest * valid.max(), (len(x), t.shape[1], self.entrywise)

        def by_series(horizon: Array = np.inf) -> tuple[Array, Array]:
            clipped = jnp.minimum(valid, horizon)
            fits = series_cost(layout, fastest * clipped.max(), *sizes) < np.inf
            run = Series(layout, values, loss, jnp.where(fits, clipped, 0.0), self.pulls)
            result, steps = run.total(jnp.where(fits, x, jnp.nan), self.entrywise)
            return result, jnp.where(fits & (valid.max() <= horizon), steps, np.inf)

        def by_squaring() -> tuple[Array, Array]:
            return squaring.total(layout.to_dense(values), loss, x, valid, self.pulls), 0.0

        flag = is_stiff(layout, mean, *sizes)
        if squares(layout):
            result, note = _choose(flag, self.stiff, by_squaring, by_series)
        elif self.stiff is False:
            result, note = by_series()
        else:
            cost = series_cost(layout, mean, *sizes)
            solved, horizon = jax.lax.cond(
                flag,
                lambda: stiff.traced_attempt(
                    *stiff.Network.of(layout, values, loss), x, valid, cost, self.pulls
                ),
                lambda: (jnp.full(self.shape(layout, inputs), jnp.nan), np.inf),
            )
            result, note = jax.lax.cond(
                jnp.isnan(solved.ravel()[0]), lambda: by_series(horizon), lambda: (solved, 0.0)
            )
        return jnp.where(t[..., None] >= 0, result, jnp.nan), note

    def again(self, layout: Any, inputs: Any, note: Array) -> Array:
        values, loss, x, t = inputs

        def by_series() -> Array:
            steps, spoiled = _usable(note)
            run = Series(layout, values, loss, t, self.pulls)
            return run.total(x, self.entrywise, steps)[0] * spoiled

        def by_stiff_route() -> Array:
            if squares(layout):
                return squaring.one_by_one(layout.to_dense(values), loss, x, t, self.pulls, False)
            return stiff.one_by_one(layout, values, loss, x, t, self.pulls)

        return _choose(note == 0, self._known(layout), by_stiff_route, by_series)

    def pullback(
        self, layout: Any, inputs: Any, note: Array, cotangent: Array, wanted: Wanted
    ) -> Any:
        values, loss, x, t = inputs
        rates, times = wanted[0] or wanted[1], wanted[3]

        def by_series() -> Any:
            steps, spoiled = _usable(note)
            run = Series(layout, values, loss, t, self.pulls)
            return kept(run.pullback(x, cotangent * spoiled, steps, rates, times))

        def by_stiff_route() -> Any:
            if not squares(layout):
                return kept(stiff.pullback(layout, *inputs, cotangent, self.pulls, rates or times))
            matrix, to_values = jax.vjp(layout.to_dense, values)
            matrix_bar, *others = squaring.pullback(matrix, loss, x, t, cotangent, self.pulls)
            return kept((*to_values(matrix_bar), *others))

        def kept(parts: Any) -> Any:
            return [part if want else None for part, want in zip(parts, wanted, strict=True)]

        return _choose(note == 0, self._known(layout), by_stiff_route, by_series)

    def _known(self, layout: Layout) -> bool | None:
        """The route that was taken; the host may have declined."""
        return None if self.stiff and not squares(layout) else self.stiff


def _usable(steps: Array) -> tuple[Array, Array]:
    """The terms to take, and a factor that is NaN if there would be too many."""
    return jnp.where(steps < np.inf, steps, 0.0), jnp.where(steps < np.inf, 1.0, jnp.nan)


@dataclass(frozen=True)
class Inverse(Rule):
    """x expm(-Q t) by Taylor's polynomial, in steps so short that little cancels within one.

    The inputs are as for `Action`, with one time for each vector. The note is the step count.
    """

    def shape(self, layout: Any, inputs: Any) -> tuple[int, ...]:
        return inputs[2].shape[-2], 1, layout.n

    def value(self, layout: Any, inputs: Any) -> tuple[Array, Array]:
        values, loss, _, t = inputs
        jumps = (layout.row_sums(values) + loss).max() * jnp.where(t >= 0, t, 0.0)
        steps = jnp.floor(jnp.where(jumps <= MOST_INVERSE_JUMPS, jumps, 0.0).max() / 1.5) + 1
        return self.again(layout, inputs, steps), steps

    def again(self, layout: Any, inputs: Any, note: Array) -> Array:
        values, loss, x, t = inputs
        parts = _inverse_parts(layout, values, loss, t, note)
        x = jax.lax.fori_loop(0, note.astype(int), lambda _, x: _step_back(layout, parts, x), x)
        return x[:, None]

    def pullback(
        self, layout: Any, inputs: Any, note: Array, cotangent: Array, wanted: Wanted
    ) -> Any:
        values, loss, x, t = inputs
        parts, to_inputs = jax.vjp(lambda *a: _inverse_parts(layout, *a, note), values, loss, t)

        def visit(_: Array, x: Array, carry: Any) -> Any:
            parts_bar, x_bar = jax.vjp(lambda *a: _step_back(layout, *a), parts, x)[1](carry[1])
            return jax.tree.map(jnp.add, carry[0], parts_bar), x_bar

        parts_bar, x_bar = checkpoints.backward(
            lambda x: _step_back(layout, parts, x),
            visit,
            x,
            note.astype(int),
            (jax.tree.map(jnp.zeros_like, parts), cotangent[:, 0]),
        )
        values_bar, loss_bar, t_bar = to_inputs(parts_bar)
        return values_bar, loss_bar, x_bar, t_bar


def _inverse_parts(layout: Layout, values: Array, loss: Array, t: Array, steps: Array) -> Any:
    exits = layout.row_sums(values) + loss
    fits = exits.max() * t <= MOST_INVERSE_JUMPS
    return exits, layout.arrange(values, False), t / steps * jnp.where(fits, 1.0, jnp.nan)


def _step_back(layout: Layout, parts: Any, x: Array) -> Array:
    """With λh up to 1.5, 26 terms leave out 3^27 / 27!, which is below rounding."""
    exits, rates, h = parts

    def horner(total: Array, k: Array) -> tuple[Array, None]:
        wide = padded(total, layout.halo, layout.halo)
        return x - h / k * layout.multiply(rates, wide, -exits * total, False), None

    return jax.lax.scan(horner, x, jnp.arange(26.0, 0.0, -1.0))[0]


@dataclass(frozen=True)
class Propagator(Rule):
    """The inputs are dense rates, the loss and one time."""

    inverse: bool

    def shape(self, fixed: Any, inputs: Any) -> tuple[int, ...]:
        return inputs[0].shape[-2:]

    def value(self, fixed: Any, inputs: Any) -> tuple[Array, Array]:
        return dense.power(*inputs, self.inverse, settle=True), jnp.zeros_like(inputs[2])

    def again(self, fixed: Any, inputs: Any, note: Array) -> Array:
        return dense.power(*inputs, self.inverse, settle=False)

    def pullback(
        self, fixed: Any, inputs: Any, note: Array, cotangent: Array, wanted: Wanted
    ) -> Any:
        return dense.power_pullback(*inputs, cotangent, self.inverse)

    def width(self, inputs: Any) -> int:
        n = inputs[0].shape[-1]
        if jax.default_backend() != "cpu":
            return math.ceil(2**24 / n**2)
        return 64 if n <= dense.TINY_STATES else 1
