"""Integrating dx/dt = F(t, x): by SciPy on the host, and by diffrax where JAX traces the call.

diffrax takes seconds to compile for each new F, in which time LSODA solves hundreds of small
problems, stiff or not. Both integrate over the elapsed time, forward or backward from a moment.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from invprob._model.arrays import EPS, Array, constant, is_traced, namespace
from invprob._model.errors import AccuracyError, InputError
from invprob._model.landmarks import landmarks
from invprob._model.moving_steps import SAMPLES, confirmed, guarded, has_threshold

# The relative tolerance of each step. It is near the least that rounding lets the solvers meet.
TOLERANCE = 1e-13
# This many steps take about ten seconds on the host.
MOST_STEPS = 300_000
# After this many steps in a row that are too short to move the time, the integrator is stuck.
_MOST_STALLED_STEPS = 100
# If F depends on the time, no step is longer than this share of the whole, so that pulses show.
_LONGEST_STEP = 1 / 256
# LSODA's stiff method factorises a dense Jacobian, so larger systems get an explicit method.
_MOST_STIFF_STATES = 3000
# A traced solve that needs more explicit steps than this is repeated with an implicit method.
_MOST_EXPLICIT_STEPS = 20_000
# A landmark that repeats is looked at this many times, in one stretch or one traced solve.
_MOST_REPEATS = 2048
# With up to this many traced inputs, the derivatives are integrated along with the solution.
_MOST_SENSITIVITIES = 128
_ROUND_IT_OFF = (
    "Round the step off with jax.nn.sigmoid, or use fit.snapshots, which takes differences."
)


class VectorField:
    """The user's F, for `x.size` amounts. Calls take and give NumPy arrays.

    F is traced anew for each problem, because the numbers that it closes over may have changed.
    For only a few calls, `eager` saves compiling it.
    """

    def __init__(
        self, F: Callable[[Any, Any], Any], t: float, x: np.ndarray, eager: bool = False
    ) -> None:
        self._F, self._sample, self.n = F, (np.float64(t), x), x.size
        self._programs: dict[int, Any] = {}
        self.uses_jax = not eager and self._gives_jax_arrays() and self.jaxpr is not None
        # Whether F closes over values that are under a JAX transformation.
        self.is_traced = self.uses_jax and is_traced(self.traceable().consts)
        shape = self.traceable().out_avals[0].shape if self.uses_jax else self(t, x).shape
        if shape != x.shape:
            raise InputError(
                f"F gives the shape {shape} for {self.n} amounts.",
                "Let it return one rate of change for each.",
            )

    def _gives_jax_arrays(self) -> bool:
        leaves: list[Any] = []
        t, x = self._sample
        try:
            # Inside a trace, no operation of jax.numpy is compiled.
            with np.errstate(all="ignore"):
                jax.make_jaxpr(lambda: leaves.extend(jax.tree.leaves(self._F(t, x.copy()))))()
        except (AttributeError, TypeError):
            return True
        return any(isinstance(leaf, jax.Array) for leaf in leaves)

    @cached_property
    def jaxpr(self) -> Any:
        """F as JAX traces it, or None if it cannot."""
        try:
            return jax.make_jaxpr(lambda t, x: jnp.asarray(self._F(t, x), float))(*self._sample)
        except (TypeError, ValueError):
            return None

    def traceable(self) -> Any:
        """The `jaxpr`, or a refusal."""
        if self.jaxpr is None:
            raise _untraceable()
        return self.jaxpr

    @cached_property
    def depends_on_time(self) -> bool:
        """Whether F does anything with its first argument."""
        try:
            if self.uses_jax:
                jax.eval_shape(lambda x: self._F(object(), x), self._sample[1])
            else:
                self._evaluate(object(), self._sample[1])
        except (TypeError, AttributeError, ValueError):
            return True
        return False

    @cached_property
    def _landmarks(self) -> np.ndarray:
        t, x = self._sample

        def call(time: float) -> None:
            if self.uses_jax:
                jax.eval_shape(lambda x: self._F(time, x), x)
            else:
                self._F(time, x.copy())

        return landmarks(call, float(t)) if self.depends_on_time else np.zeros((0, 2))

    def marks(self, first: Any, direction: int) -> Any:
        """The times that F's formula singles out; those that repeat, from `first` on."""
        times, periods = self._landmarks.T
        xp, once = namespace(first), periods == 0
        times, periods, single = times[~once], periods[~once], times[once]
        turns = xp.round((first - times) / periods) + direction * np.arange(_MOST_REPEATS)[:, None]
        return xp.append(single, times + turns * periods)

    def _evaluate(self, t: Any, x: np.ndarray) -> np.ndarray:
        if self.uses_jax:
            return self.with_tangents(t, x[None])[0]
        try:
            return np.asarray(self._F(t, x.copy()), dtype=float)
        except jax.errors.JAXTypeError:
            raise _untraceable() from None

    def __call__(self, t: float, x: np.ndarray) -> np.ndarray:
        value = self._evaluate(np.float64(t), x)
        # A step may overshoot zero, where roots and logarithms have no value.
        return value if np.isfinite(value.sum()) else self._evaluate(np.float64(t), abs(x))

    def with_tangents(self, t: float, rows: np.ndarray) -> np.ndarray:
        """F at the first row, followed by its derivative along each of the other rows."""
        if self.uses_jax:
            if len(rows) not in self._programs:
                self._programs[len(rows)] = self._compiled(rows)
            return np.asarray(self._programs[len(rows)](np.float64(t), rows))
        x, result = rows[0], np.zeros(rows.shape)
        # Central differences keep ten digits if no amount moves by more than 1e-5 of its size.
        sizes = abs(x) + (1e-3 * abs(x).max() or 1.0)
        result[0], lengths = self(t, x), 1e5 * abs(rows / sizes).max(1)
        for k in np.flatnonzero(lengths[1:]) + 1:
            step = rows[k] / lengths[k]
            result[k] = (self(t, x + step) - self(t, x - step)) * (lengths[k] / 2)
        return result

    def _compiled(self, rows: np.ndarray) -> Any:
        def stacked(t: Array, rows: Array) -> Array:
            function = jaxpr_as_fun(self.known)
            if len(rows) == 1:
                return function(t, rows[0])[0][None]
            value, linear = jax.linearize(lambda x: function(t, x)[0], rows[0])
            return jnp.vstack([value, jax.vmap(linear)(rows[1:])])

        # A program that is compiled ahead of time gives numbers even inside a caller's trace.
        return jax.jit(stacked).lower(np.float64(0.0), rows).compile()

    @cached_property
    def known(self) -> Any:
        """The `jaxpr` without the derivatives of what it closes over."""
        return ClosedJaxpr(self.jaxpr.jaxpr, constant(self.jaxpr.consts))


def _untraceable() -> InputError:
    return InputError(
        "JAX cannot trace F.", "Under jit, vmap or grad, write it with jax.numpy and jnp.where."
    )


class Clock(NamedTuple):
    """The time after some has elapsed is `origin + direction * elapsed`."""

    origin: Any
    direction: int
    breaks: Any = ()

    def __call__(self, elapsed: Any) -> Any:
        return self.origin + self.direction * elapsed


class Step(NamedTuple):
    """One step of the integrator. `within()` gives its interpolant, until the next is taken."""

    begin: float
    end: float
    rows: np.ndarray
    within: Callable[[], Callable[[Any], np.ndarray]]


class IntegrationError(AccuracyError):
    """The integrator stopped after the time `elapsed`."""

    def __init__(self, elapsed: float, out_of_steps: bool) -> None:
        if out_of_steps:
            cause = f"The flow took too many steps, and got no further than {elapsed:.6g}."
        else:
            cause = f"The flow blows up, or F has no finite value, after a time of {elapsed:.9g}."
        super().__init__(cause, "Use a shorter time, or check F.")
        self.elapsed, self.out_of_steps = elapsed, out_of_steps


def steps(
    field: VectorField,
    clock: Clock,
    rows: np.ndarray,
    stops: Sequence[float],
    rtol: Any,
    atol: Any,
    most: int = MOST_STEPS,
) -> Iterator[Step]:
    """Integrate the first of the `rows`, and the others as its tangents, up to the last stop.

    The integrator starts afresh at each of the `stops`, breaks and landmarks. The tolerances
    broadcast against the rows.
    """
    shape, y, taken, stalled, hopped = rows.shape, rows.ravel(), 0, 0, -np.inf
    rtol, atol = (np.broadcast_to(tolerance, shape).ravel() for tolerance in (rtol, atol))
    for begin, end, whole in _stretches(field, clock, stops):
        longest = _LONGEST_STEP * whole if field.depends_on_time else np.inf
        solver = _solver(field, clock, y.reshape(shape), begin, end, rtol, atol, longest)
        while solver.status == "running":
            before, taken = solver.t, taken + 1
            if taken > most:
                raise IntegrationError(before, True)
            solver.step()
            stalled = stalled + 1 if solver.t == before else 0
            is_stuck = solver.status == "failed" or stalled > _MOST_STALLED_STEPS
            hop = 4 * EPS * (abs(clock.origin) + before)
            if not np.isfinite(solver.y.sum()) or (is_stuck and before - hopped < 1e4 * hop):
                raise IntegrationError(before, False)
            if is_stuck and before + 8 * hop >= end:
                yield Step(before, end, y.reshape(shape), partial(_constant_path, y))
                break
            if is_stuck:
                # No step can cross a jump of F accurately, if rounding blurs when the jump is.
                hopped, stalled = before + hop, 0
                solver = _solver(field, clock, y.reshape(shape), hopped, end, rtol, atol, longest)
            elif not stalled:
                yield Step(before, solver.t, (y := solver.y).reshape(shape), solver.dense_output)


def _constant_path(y: np.ndarray) -> Callable[[Any], np.ndarray]:
    return lambda times: np.multiply.outer(y, np.ones_like(times))


def _stretches(
    field: VectorField, clock: Clock, stops: Sequence[float]
) -> Iterator[tuple[float, float, float]]:
    """The elapsed times between which F is smooth, each pair with the stop that follows it."""
    for begin, stop in pairwise([0.0, *stops]):
        times = np.append(clock.breaks, field.marks(clock(begin), clock.direction))
        for end in np.sort(clock.direction * (times - clock.origin)).tolist():
            # Times that differ only by rounding count as one.
            if min(end - begin, stop - end) > 16 * EPS * (abs(clock.origin) + end):
                yield begin, end, stop
                begin = end
        if stop > begin:
            yield begin, stop, stop


def _solver(
    field: VectorField,
    clock: Clock,
    rows: np.ndarray,
    begin: float,
    end: float,
    rtol: np.ndarray,
    atol: np.ndarray,
    longest: float,
) -> Any:
    from scipy.integrate import DOP853, LSODA

    (count, n), sign = rows.shape, clock.direction
    # F is read just inside the stretch, so that a jump at either end does not count.
    early, late = np.nextafter(sorted((clock(begin), clock(end))), [np.inf, -np.inf]).tolist()

    def slope(elapsed: float, y: np.ndarray) -> np.ndarray:
        t = min(max(clock(elapsed), early), late)
        return sign * (
            field(t, y) if count == 1 else field.with_tangents(t, y.reshape(-1, n)).ravel()
        )

    def banded_jacobian(elapsed: float, y: np.ndarray) -> np.ndarray:
        """Every row has the same Jacobian. Their coupling need not be known to Newton's method."""
        t = min(max(clock(elapsed), early), late)
        columns, (j, i) = (
            field.with_tangents(t, np.vstack([y[:n], np.eye(n)]))[1:],
            np.indices((n, n)),
        )
        band = np.zeros((2 * n - 1, n))
        band[n - 1 + i - j, j] = sign * columns
        return np.tile(band, count)

    options = {"rtol": rtol, "atol": atol, "max_step": longest}
    if n * count**0.5 > _MOST_STIFF_STATES:
        return DOP853(slope, begin, rows.ravel(), end, **options)
    if count > 1:
        options |= {"jac": banded_jacobian, "lband": n - 1, "uband": n - 1}
    return LSODA(slope, begin, rows.ravel(), end, **options)


def quietly(function: Callable[..., Any]) -> Any:
    """Silence the warnings of trial steps and of LSODA, whose failures are raised instead."""

    def call(*arguments: Any, **options: Any) -> Any:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "lsoda", UserWarning)
            return function(*arguments, **options)

    return call


@quietly
def solve(
    field: VectorField, clock: Clock, rows: np.ndarray, times: np.ndarray, rtol: Any, atol: Any
) -> np.ndarray:
    """The `rows` of `steps` after each of the elapsed `times`, which may come in any order."""
    order, result = np.argsort(times), np.tile(rows.ravel(), (len(times), 1))
    ordered = times[order]
    done = ordered.searchsorted(0.0, "right")
    for step in steps(field, clock, rows, [times.max(initial=0.0)], rtol, atol):
        if step.end >= ordered[done]:
            before, done = done, ordered.searchsorted(step.end, "right")
            result[order[before:done]] = step.within()(ordered[before:done]).T
    return result.reshape(len(times), *rows.shape)


def absolute_tolerance(x: Array, rtol: float) -> Any:
    """A tolerance at which even the smallest amount, such as the seed of an epidemic, is followed.

    Amounts below 1e-12 of the largest may be rounding residue, which no integrator can follow.
    """
    xp = namespace(x)
    largest = xp.where(x.max() > 0, x.max(), 1.0)
    return 1e-3 * rtol * xp.maximum(xp.where(x > 0, x, largest).min(), 1e-12 * largest)


def solve_traced(field: VectorField, clock: Clock, x: Array, times: Array) -> Array:
    """x after each of the elapsed `times`, for JAX to trace; NaN if the solver fails."""
    result = _solve_traced(field, clock, x, times)
    if not (field.is_traced and field.depends_on_time):
        return result
    # Every amount is given some mass, so that no term of F vanishes where it is probed.
    moments, amounts = constant((clock(times.max() * np.linspace(0, 1, SAMPLES)), x + x.mean()))
    F, weights = jaxpr_as_fun(field.traceable()), np.random.default_rng(0).random(x.size)
    return guarded(
        result,
        lambda: jax.lax.map(lambda t: F(t, amounts)[0] @ weights, moments),
        "F",
        _ROUND_IT_OFF,
    )


def _solve_traced(field: VectorField, clock: Clock, x: Array, times: Array) -> Array:
    import diffrax

    closed = field.traceable()
    marks = field.marks(constant(clock.origin), clock.direction)
    clock = clock._replace(breaks=namespace(marks).append(np.array(clock.breaks), marks))
    leaves = [clock.origin, x, times, *closed.consts]
    moving = [k for k, v in enumerate(leaves) if is_traced(v) and v.dtype == np.float64]

    def run(values: list[Any], adjoint: Any) -> Array:
        origin, x, times, *consts = values
        function = jaxpr_as_fun(ClosedJaxpr(closed.jaxpr, consts))
        moved = clock._replace(origin=origin)
        return _diffeqsolve(function, moved, x, times, field.depends_on_time, adjoint)

    # JAX cannot reverse a loop of unknown length, but it can reverse a product with a Jacobian.
    @jax.custom_jvp
    def solution(values: list[Any]) -> Array:
        return run(values, diffrax.ForwardMode())

    def solution_jvp(primals: Any, tangents: Any) -> Any:
        (values,), (changes,) = primals, tangents
        varied = [k for k, change in enumerate(changes) if isinstance(change, jax.Array)]

        def of(*parts: Array) -> tuple[Array, Array]:
            given = dict(zip(varied, parts, strict=True))
            value = run([given.get(k, v) for k, v in enumerate(values)], diffrax.ForwardMode())
            return value, value

        slopes, value = jax.jacfwd(of, range(len(varied)), has_aux=True)(
            *(values[k] for k in varied)
        )
        pairs = zip(slopes, (changes[k] for k in varied), strict=True)
        return value, sum(jnp.tensordot(slope, change, change.ndim) for slope, change in pairs)

    solution.defjvp(solution_jvp, symbolic_zeros=True)
    inputs: list[Array] = [jnp.asarray(leaf) for leaf in leaves]
    if sum(leaves[k].size for k in moving) > _MOST_SENSITIVITIES:
        result = run(leaves, diffrax.RecursiveCheckpointAdjoint(checkpoints=64))
    else:
        result = solution(inputs)
    if not has_threshold(closed.jaxpr, 1):
        return result
    refusal = (
        "F jumps at a threshold of the amounts, which automatic differentiation cannot see.",
        _ROUND_IT_OFF,
    )
    return confirmed(result, partial(run, adjoint=diffrax.ForwardMode()), inputs, refusal)


def _diffeqsolve(
    function: Any, clock: Clock, x: Array, times: Array, depends_on_time: bool, adjoint: Any
) -> Array:
    import diffrax

    # The solver's own time runs from 0 to 1. NaN input must not keep it busy.
    valid, order = jnp.isfinite(times), jnp.argsort(jnp.nan_to_num(times))
    times = jnp.where(valid, times, 0.0)
    span = jnp.maximum(constant(times.max()), 1e-100)
    usable = jnp.isfinite(function(clock.origin * 1.0, x)[0] + x).all() | depends_on_time
    term = diffrax.ODETerm(lambda s, y, _: clock.direction * span * function(clock(span * s), y)[0])
    jumps = jnp.sort(clock.direction * (clock.breaks - constant(clock.origin)) / span)

    def attempt(solver: Any, rtol: float, most: int, end: Any) -> tuple[Array, Array]:
        controller = diffrax.PIDController(
            rtol,
            absolute_tolerance(jnp.asarray(constant(x)), rtol),
            dtmin=1e-14,
            dtmax=_LONGEST_STEP if depends_on_time else None,
        )
        clipped = diffrax.ClipStepSizeController(controller, jump_ts=jumps) if len(jumps) else None
        found = diffrax.diffeqsolve(
            term,
            solver,
            0.0,
            end,
            1e-4,
            x,
            saveat=diffrax.SaveAt(ts=end * times[order] / span),
            stepsize_controller=clipped or controller,
            adjoint=adjoint,
            max_steps=most,
            throw=False,
        )
        return found.ys, found.result

    ys, result = attempt(diffrax.Dopri8(), TOLERANCE, _MOST_EXPLICIT_STEPS, 1.0 * usable)
    is_stiff = constant(result == diffrax.RESULTS.max_steps_reached)
    if x.size <= _MOST_STIFF_STATES and (is_traced(is_stiff) or is_stiff):
        # A solve of no length takes no step, even under vmap, where a branch would be run.
        again = attempt(diffrax.Kvaerno5(), 100 * TOLERANCE, MOST_STEPS, 1.0 * is_stiff)
        ys, result = (
            jnp.where(is_stiff, again[0], ys),
            diffrax.RESULTS.where(is_stiff, again[1], result),
        )
    ok = valid & usable & (result == diffrax.RESULTS.successful)
    return ys[jnp.argsort(order)] * jnp.where(ok, 1.0, jnp.nan)[:, None]
