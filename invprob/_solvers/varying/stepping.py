"""Carrying vectors across a stretch of time in adaptive steps, on NumPy or JAX.

A step is explicit (Dormand and Prince's, of order 8) or implicit (`collocation`), whichever costs
less on its panel. Steps are shares of a panel, so that derivatives with respect to the times follow
from those of the steps. A gradient goes back through the steps from a fixed number of checkpoints.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from invprob._model.arrays import EPS, Array, constant, namespace
from invprob._model.backend import fori_loop, while_loop
from invprob._model.layouts import Diagonals, Full, Layout
from invprob._solvers.expm.autodiff import Rule, Wanted, branch, visit_in_reverse
from invprob._solvers.varying.collocation import DENSE_STATES, change, implicit_step, radau
from invprob._solvers.varying.panels import set_at
from invprob._solvers.varying.program import Program
from invprob._solvers.varying.sources import Table

# An implicit step is checked against one of fewer stages, whose error is many times larger.
_STAGES, _CHECK_STAGES = 7, 6
# The estimated error of an implicit and of an explicit step, as a share of the mass.
_IMPLICIT_TOLERANCE, _EXPLICIT_TOLERANCE = 3e-11, 2e-12
# No age is found from the propagators of more states than this, so they need only what `forward`
# promises. Their explicit steps share this estimated error, which is ten times the true or more.
_MOST_PRECISE_STATES, _SHARED_TOLERANCE = 2000, 4e-9
# Large systems take up to this many implicit steps before a check. The errors of the first steps
# in a stiff transient are damped by the later ones, so the transient need not be followed.
_MOST_UNCHECKED = 12
# An explicit step is stable up to this many jumps of the fastest state.
_STABLE_JUMPS = 3.1
# Backward, a longer step would damp what should grow; and past the second figure all overflows.
_JUMPS_PER_STEP_BACK, _MOST_JUMPS_BACK = 1.5, 2000
# A stretch that needs more steps than this is given up.
_MOST_STEPS = 200_000
# No stretch may cost more nanoseconds than this, which is about ten minutes.
_MOST_WORK = 6e11
# A time may lie outside the panels by this share of them, which covers the tolerance of an age.
_OVERSHOOT = 1e-7


class Stretch(NamedTuple):
    """The rates on their panels, and the times between which to go."""

    layout: Layout
    source: Table | Program
    edges: Array
    fastest: Array
    early: Array
    late: Array


class Mode(NamedTuple):
    """What to compute.

    Attributes:
        pulls: Multiply by the propagator from the left, which goes from late to early.
        inverse: Undo the process, which also goes from late to early.
        depth: Keep each entry right relative to itself, down to 10**-depth of the whole.
        stiff: Whether all steps are implicit or all explicit, if that is known.
    """

    pulls: bool = False
    inverse: bool = False
    depth: int | None = None
    stiff: bool | None = None


class _Place(NamedTuple):
    """The panels done so far, the share done of the next one, and the step to try, as a time."""

    panels: Any
    share: Any
    step: Any


def _explicit_steps(jumps: Array) -> Array:
    """Roughly the steps across a panel: ten to follow its rates, and more to be stable."""
    return 10 + jumps / _STABLE_JUMPS


def costs(layout: Layout, vectors: int, jumps: Array, on_numpy: bool) -> tuple[Array, float]:
    """Roughly the nanoseconds for a panel of this many `jumps`, by explicit and implicit steps."""
    n, s = layout.n, _STAGES
    stage = (1e5 if on_numpy else 5e3) + vectors * (8 * layout.cost + 10 * n)
    explicit = 12 * _explicit_steps(jumps) * stage
    band = n / 4 if isinstance(layout, Full) else n**0.5
    if isinstance(layout, Diagonals):
        # The corners of a ring fold into a narrow band.
        band = max((min(abs(k), 2 * (n - abs(k))) for k in layout.offsets), default=1)
    return explicit, 40 * (2e5 + n * s * s * (20 + band * (0.3 * s * band + 4 * vectors)))


class _Walk:
    """The steps across one stretch."""

    def __init__(self, stretch: Stretch, mode: Mode, xp: Any) -> None:
        self.stretch, self.mode, self.xp = stretch, mode, xp
        self.edges, self.is_reversed = xp.asarray(stretch.edges), mode.pulls or mode.inverse
        edges, early, late = constant((self.edges, stretch.early, stretch.late))
        final = xp.maximum((edges < edges[-1]).sum() - 1, 0)
        self.first = xp.clip((edges <= early).sum() - 1, 0, final)
        self.last = xp.clip((edges < late).sum() - 1, self.first, final)
        slack = _OVERSHOOT * (edges[-1] - edges[0]) + 4 * EPS * (xp.abs(early) + xp.abs(late))
        self.is_valid = (edges[0] - slack <= early) & (early <= late) & (late <= edges[-1] + slack)
        lengths = xp.diff(xp.clip(edges, early, late))
        is_large = stretch.layout.n > DENSE_STATES and mode.depth is None and not mode.inverse
        self.most_unchecked = _MOST_UNCHECKED if is_large else 1
        self.jumps = constant(stretch.fastest) * lengths
        self.explicit_tolerance = _EXPLICIT_TOLERANCE
        if stretch.layout.n > _MOST_PRECISE_STATES and is_large:
            # Many stretches may follow one another, so the steps are counted on all the panels.
            widths = xp.diff(edges)
            steps = (_explicit_steps(constant(stretch.fastest) * widths) * (widths > 0)).sum()
            self.explicit_tolerance = xp.maximum(_SHARED_TOLERANCE / steps, _EXPLICIT_TOLERANCE)

    def panel(self, done: Any) -> tuple[Any, Array, Array]:
        """The next panel, the time at which it is entered, and the signed time spent in it."""
        k = self.last - done if self.is_reversed else self.first + done
        low = self.xp.where(k == self.first, self.stretch.early, self.edges[k])
        high = self.xp.where(k == self.last, self.stretch.late, self.edges[k + 1])
        return (k, high, low - high) if self.is_reversed else (k, low, high - low)

    def is_stiff(self, k: Any, vectors: int) -> Any:
        if self.mode.stiff is not None:
            return self.mode.stiff
        jumps = self.xp.asarray(self.jumps)[k]
        explicit, implicit = costs(self.stretch.layout, vectors, jumps, self.xp is np)
        return explicit > implicit

    def step(
        self, x: Array, place: _Place, part: Any, count: Any, check: bool
    ) -> tuple[Array, Array]:
        """`x` after `count` steps, each a `part` of the panel, and its share of the tolerance."""
        (k, entered, span), layout = self.panel(place.panels), self.stretch.layout
        pulls, h = self.mode.pulls, part * span * (-1 if self.mode.pulls else 1)

        source = self.stretch.source

        def where(points: Any) -> tuple[Any, Array, Array, Array]:
            times = entered + (place.share + part * points) * span
            return k, self.edges[k], self.edges[k + 1], times

        def one_implicit(j: Any, both: tuple[Array, Array]) -> tuple[Array, Array]:
            orders = (_STAGES, _CHECK_STAGES)[: 1 + check]
            points = j + np.concatenate([radau(stages)[0] for stages in orders])
            values, loss = source.sample(*where(points))
            found = implicit_step(layout, values[:_STAGES], loss[:_STAGES], h, both[0], pulls)
            if not check:
                return found, both[1]
            rest = constant((values[_STAGES:], loss[_STAGES:], h, both[1]))
            return found, implicit_step(layout, *rest, pulls)

        def if_due(j: Any, both: tuple[Array, Array]) -> Any:
            return branch(j < count, one_implicit, lambda _, same: same, j, both)

        def implicit() -> tuple[Array, Array]:
            most, both = self.most_unchecked, (x, x)
            found, other = fori_loop(0, most, if_due, both) if most > 1 else one_implicit(0, both)
            return found, self.size(found - other, x, found) / (count * _IMPLICIT_TOLERANCE)

        def explicit() -> tuple[Array, Array]:
            found, fifth, third = _explicit_step(
                layout, lambda points: source.sampler(*where(points)), h, x, pulls
            )
            high, low = (self.size(error, x, found) for error in (fifth, third))
            # Hairer's blend of the two estimates behaves like an error of order 8.
            blend = high * (high / self.xp.hypot(high + 1e-300, 0.1 * low))
            return found, blend / self.explicit_tolerance

        return branch(self.is_stiff(k, len(x)), implicit, explicit)

    def size(self, error: Array, before: Array, after: Array) -> Array:
        """The largest share that an `error` has of its vector, or of an entry within the depth."""
        error, before, after = (self.xp.abs(constant(array)) for array in (error, before, after))
        reduce = self.xp.max if self.mode.pulls else self.xp.sum
        whole = reduce(self.xp.maximum(before, after), -1, keepdims=True) + 1e-280
        if self.mode.depth is None:
            return (reduce(error, -1, keepdims=True) / whole).max()
        return (error / whole / (after / whole + 10.0**-self.mode.depth)).max()

    def attempt(self, x: Array, place: _Place) -> tuple[Array, _Place, Any, Any]:
        """Try a step. Returns `x` and the place afterwards, the steps tried, and if they held."""
        xp, (k, _, span) = self.xp, self.panel(place.panels)
        length, jumps = abs(constant(span)), xp.asarray(self.jumps)[k]
        most = xp.where(self.is_stiff(k, len(x)), np.inf, _STABLE_JUMPS)
        most = _JUMPS_PER_STEP_BACK if self.mode.inverse else most
        left = 1 - place.share
        # The rest of the panel is split evenly, so that no sliver remains.
        count = xp.ceil(left * xp.maximum(length / place.step, jumps / most))
        part = left / xp.maximum(count, 1.0)
        taken = xp.clip(count, 1.0, xp.where(self.is_stiff(k, len(x)), self.most_unchecked, 1.0))
        found, excess = self.step(x, place, part, taken, True)
        # No step helps where the input is not valid, so its NaN is passed on.
        holds = (excess <= 1) | ~xp.isfinite(constant(x)).all() | (part < 1e-200)
        growth = xp.clip(
            0.85 * (xp.where(excess >= 0, excess, np.inf) + 1e-30) ** -0.11, 1 / 11.5, 5.0
        )
        step = xp.where(holds & (count <= taken) & (excess < 0.1), place.step, 0.0)
        step = xp.maximum(xp.maximum(step, part * length * growth), 1e-300)
        # A check that covers several steps is costly to fail, so those grow only when they must.
        step = xp.where(holds & (taken > 1) & (excess > 0.01), part * length * 1.001, step)
        ends = holds & (count <= taken)
        share = xp.where(ends, 0.0, place.share + holds * taken * part)
        return (
            xp.where(holds, found, x),
            _Place(place.panels + ends, share, step),
            (part, taken),
            holds,
        )

    def start(self) -> _Place:
        return _Place(self.xp.zeros((), int), self.xp.zeros(()), self.xp.asarray(np.inf))

    def run(self, x: Array) -> tuple[Array, Array]:
        """`x` at the other end, or NaN if that cannot be reached; and the number of steps."""
        xp, layout = self.xp, self.stretch.layout
        is_valid = self.is_valid & (
            self.jumps.sum() < (_MOST_JUMPS_BACK if self.mode.inverse else np.inf)
        )
        explicit, implicit = costs(layout, len(x), self.jumps, xp is np)
        is_valid &= (xp.minimum(explicit, implicit) * (self.jumps > 0)).sum() < _MOST_WORK

        def goes_on(state: Any) -> Any:
            _, place, _, tries = state
            return is_valid & (place.panels <= self.last - self.first) & (tries < _MOST_STEPS)

        def advance(state: Any) -> Any:
            x, place, _, holds = self.attempt(*state[:2])
            return x, place, state[2] + holds, state[3] + 1

        x, place, steps, _ = while_loop(goes_on, advance, (x, self.start(), xp.zeros(()), 0))
        arrived = place.panels > self.last - self.first
        return x * xp.where(arrived, 1.0, np.nan), xp.where(arrived, steps, np.nan)


def _explicit_step(
    layout: Layout, sampler: Any, h: Array, x: Array, pulls: bool
) -> tuple[Array, ...]:
    """One step of DOP853, and its two estimates of the error."""
    from scipy.integrate import DOP853

    xp, rates = namespace(x, h), sampler(DOP853.C)

    def stage(j: Any, slopes: Any) -> Array:
        values, loss = rates(j)
        # Only the earlier slopes are filled, but a compiled loop cannot take a part of them.
        used = slice(j if xp is np else None)
        moved = x + h * xp.tensordot(xp.asarray(DOP853.A)[j, used], slopes[used], 1)
        return set_at(slopes, j, change(layout, values, loss, moved, pulls))

    slopes = fori_loop(0, len(DOP853.C), stage, xp.zeros((len(DOP853.C), *x.shape)))
    sums = h * xp.tensordot(np.array([DOP853.B, DOP853.E5[:-1], DOP853.E3[:-1]]), slopes, 1)
    return x + sums[0], sums[1], sums[2]


@dataclass(frozen=True)
class Crossing(Rule):
    """Vectors carried across a stretch. The note is the number of steps.

    The inputs are the vectors and then the stretch's float leaves; its other leaves are fixed.
    """

    mode: Mode
    structure: Any
    is_input: tuple[bool, ...]

    @staticmethod
    def of(stretch: Stretch, mode: Mode) -> tuple["Crossing", list[Array], list[Array]]:
        """The rule, its fixed arrays and its inputs after the first."""
        if mode.inverse or stretch.layout.n <= DENSE_STATES:
            # Steps back are short. Implicit ones are more precise, but too costly on many states.
            mode = mode._replace(stiff=stretch.layout.n <= _MOST_PRECISE_STATES)
        leaves, structure = jax.tree.flatten(stretch)
        is_input = tuple(leaf.dtype == np.float64 for leaf in leaves)
        fixed, inputs = (
            [leaf for leaf, flag in zip(leaves, is_input, strict=True) if flag == wanted]
            for wanted in (False, True)
        )
        return Crossing(mode, structure, is_input), fixed, inputs

    def _walk(self, fixed: Any, inputs: Any) -> _Walk:
        parts = iter(fixed), iter(inputs[1:])
        stretch = self.structure.unflatten([next(parts[flag]) for flag in self.is_input])
        return _Walk(stretch, self.mode, namespace(*inputs))

    def shape(self, fixed: Any, inputs: Any) -> tuple[int, ...]:
        return inputs[0].shape[-2:]

    def value(self, fixed: Any, inputs: Any) -> tuple[Array, Array]:
        return self._walk(fixed, inputs).run(inputs[0])

    def differentiable_value(self, fixed: Any, inputs: Any, note: Array) -> Array:
        return self.value(fixed, inputs)[0]

    def pullback(
        self, fixed: Any, inputs: Any, note: Array, cotangent: Array, wanted: Wanted
    ) -> Any:
        walk, shape = self._walk(fixed, inputs), inputs[0].shape
        moving = {i: x for i, x in enumerate(inputs) if i and wanted[i]}

        def unpacked(state: Array) -> tuple[Array, _Place]:
            panels, share, step = constant(state[-5:-2])
            return state[:-5].reshape(shape), _Place(panels.astype(int), share, step)

        def advance(state: Array) -> Array:
            """The state after the next step that holds, which ends with what that step took."""
            x, place, taken, _ = jax.lax.while_loop(
                lambda tried: ~tried[3],
                lambda tried: walk.attempt(*tried[:2]),
                (*unpacked(state), (0.0, 0.0), False),
            )
            return jnp.concatenate([x.ravel(), jnp.array([*place, *taken])])

        def visit(k: Array, state: Array, carry: Any) -> Any:
            # States are visited from the last, so each tells the step that the one before took.
            def back(carry: Any) -> Any:
                (x, place), (x_bar, sums, taken) = unpacked(state), carry

                def step(x: Array, moved: Any) -> Array:
                    own = self._walk(fixed, [moved.get(i, y) for i, y in enumerate(inputs)])
                    return own.step(x, place, taken[0], taken[1], False)[0]

                x_bar, added = jax.vjp(step, x, moving)[1](x_bar)
                return x_bar, jax.tree.map(jnp.add, sums, added), taken

            return *jax.lax.cond(k < steps, back, lambda same: same, carry)[:2], constant(
                state[-2:]
            )

        steps = jnp.where(note > 0, note, 0).astype(int)
        first = jnp.concatenate([inputs[0].ravel(), jnp.array([*walk.start(), 0.0, 0.0])])
        carry = cotangent, jax.tree.map(jnp.zeros_like, moving), jnp.zeros(2)
        x_bar, sums, _ = visit_in_reverse(advance, visit, first, steps + 1, carry)
        found = jax.tree.map(lambda bar: bar * jnp.where(note > 0, 1.0, np.nan), {0: x_bar, **sums})
        return [found.get(i) for i in range(len(inputs))]
