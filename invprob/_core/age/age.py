"""The age of a spectrum: the public call, and the choice between the Taylor search and a fit."""

from collections.abc import Callable
from functools import partial
from math import sqrt
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from invprob._core.age.derivative import finding_tangent, rate_sensitivity, rate_sources
from invprob._core.age.elapsed import elapsed_time
from invprob._core.age.exact import exact_age, rough_errors
from invprob._core.age.experiment import Experiment
from invprob._core.age.finding import Finding, Precision, Status, finding
from invprob._core.age.knowledge import NOTHING, Knowledge, as_knowledge
from invprob._core.age.noisy import noisy_age
from invprob._core.age.result import Age
from invprob._core.age.rounded import rounded_age
from invprob._core.age.stepped import stepped_age
from invprob._core.age.taylor import Root, taylor_search
from invprob._core.precision import (
    FEWEST_ROUNDED_DIGITS,
    Rounding,
    are_counts,
    computed_residue,
    exact_noise,
    has_grid,
    rate_rounding,
    relative_residue,
    rounding_of,
)
from invprob._core.problem import (
    FIT_STATES,
    Problem,
    as_problem,
    require_fit_size,
    require_known_past,
    too_large,
)
from invprob._model.arguments import align_rows, as_level
from invprob._model.arrays import EPS, Array, ArrayLike, is_traced, namespace
from invprob._model.backend import solve_rows
from invprob._model.errors import InputError
from invprob._model.flow import Flow
from invprob._model.generator import Generator
from invprob._model.labels import States
from invprob._model.limits import require_room
from invprob._model.noise import Gaussian, Noise, Poisson
from invprob._model.process import Process, latest_piece, pieces_of
from invprob._model.progress import progress
from invprob._model.public import public
from invprob._model.results import like_input, per_row
from invprob._model.rounding import RESIDUE
from invprob._solvers.readings import allowed_misfit

# From this many states on, seeking the root by steps costs less than fitting the origin.
_COSTLY_FIT_STATES = 200


@public
def age(
    Q: Any,
    p: Any,
    *,
    noise: Any = None,
    origin: Any = "any",
    empty: Any = (),
    level: float = 0.95,
    rate_sigma: Any = None,
    exact: bool = False,
) -> Age:
    """The longest time for which the process can have run to give the spectrum `p`.

    That is the largest τ at which some nonnegative origin, run forward for τ, gives `p` to within
    its precision. Where the problem is well posed it is Ramakrishnan's τ_p. With `origin` or
    `empty`, the answer is the time that passed since such an origin. `tau` and `origin` are
    differentiable, with the origin's empty states held empty.

    Args:
        Q: A generator, anything that `Generator` takes, a process whose rates vary, or a `Flow`.
        p: Probabilities, counts or amounts, states last; leading axes are a batch. A dict may
            leave out the empty states. With `noise`, a missing label or NaN means "not measured".
        noise: `Gaussian` or `Poisson` for measured data. Without it `p` is as precise as its digits
            show, on a grid if `Q` comes from `kernels`.
        origin: "any"; "point" if all started in one state, or at one place of a grid; or the
            spectrum at the start, up to its total.
        empty: The states that held nothing at the start.
        level: The confidence of the interval.
        rate_sigma: Relative standard deviations of the rates, which widen the interval. One number,
            or one for each state, covers all the rates out of a state together, as a half-life
            does. A matrix or `{(source, target): value}` covers single rates.
        exact: Take `p` as it stands, however few digits it has.
    """
    if isinstance(Q, Flow):
        from invprob._core.flow.age import flow_age

        return flow_age(Q, p, noise, origin, empty, level, rate_sigma, exact)
    rows, (p,) = align_rows({"p": p}, {})
    problem, level = as_problem(Q, p, noise), as_level(level)
    knowledge = as_knowledge(origin, empty, exact, problem)
    require_room((*problem.batch, problem.process.n), "Ask for fewer spectra in each call.")
    found, parts, sources = find_age(problem, level, knowledge), None, None
    if rate_sigma is not None:
        found, parts, sources = _with_rate_errors(problem, knowledge, found, rate_sigma, level)
    is_single = not (problem.batch or is_traced(found))
    return Age(
        tau=per_row(found.tau, rows),
        origin=like_input(found.origin, problem.states, p, Q),
        state_code=found.state,
        status_code=found.status,
        lower=per_row(found.lower, rows),
        upper=per_row(found.upper, rows),
        sigma=per_row(found.sigma, rows),
        grid_sigma=per_row(found.grid_sigma, rows),
        outlier_code=found.outlier,
        tau_without_outlier=per_row(found.tau_without_outlier, rows),
        precision_code=found.precision,
        source_values=found.source if knowledge.is_point else None,
        sigma_parts=parts,
        question=(problem, found.extra, knowledge.spectrum) if is_single else None,
        grid=problem.process.grid,
        states=problem.states,
        channels=problem.channels,
        sources=sources,
        level=level,
        known_origin="point"
        if knowledge.is_point
        else "any"
        if knowledge.spectrum is None
        else "spectrum",
        known_empty=knowledge.empty,
    )


def find_age(problem: Problem, level: float, knowledge: Knowledge = NOTHING) -> Finding:
    """The age of every row of a problem, whether plain or traced."""
    problem = problem.with_rank(len(batch := problem.batch))
    find = _differentiable_find if is_traced(problem) else _find
    return find(problem, level, batch, knowledge)


def _find(problem: Problem, level: float, batch: tuple[int, ...], knowledge: Knowledge) -> Finding:
    """Try the Taylor search on all rows, and fit an origin to those that it leaves undecided."""
    G, rounding = problem.process, _rounding(problem, knowledge)
    if problem.is_exact and isinstance(G, Generator) and not knowledge.has_origin:
        errors = rounding.errors if is_traced(problem) else _with_rates(G, problem.data, rounding)
        root = taylor_search(G.rates, G.loss, problem.data, errors)
    else:
        nothing, status = np.full(batch, np.nan), np.full(batch, int(Status.UNDECIDED))
        root = Root(nothing, np.full((*batch, G.n), np.nan), np.full(batch, -1), status, nothing)
    xp = jnp if is_traced(problem, root) else np
    tau, origin, state, status, shift = map(xp.asarray, root)
    tau = xp.where(undecided := status == int(Status.UNDECIDED), np.nan, tau)
    shift = shift * (rounding.digits >= FEWEST_ROUNDED_DIGITS)
    kind = xp.where(rounding.is_single, int(Precision.FLOAT32), int(Precision.DIGITS))
    axes = 1 if G.grid is None else len(G.grid.shape)
    found = Finding(
        tau=tau,
        origin=origin,
        state=state,
        status=status,
        lower=tau - shift,
        upper=tau + shift,
        # The shift is a bound, which counts as two standard deviations.
        sigma=xp.where(undecided, np.nan, shift / 2),
        grid_sigma=xp.zeros(batch),
        outlier=xp.full(batch, -1),
        tau_without_outlier=xp.full(batch, np.nan),
        precision=xp.where(shift > 0, kind, int(Precision.EXACT)),
        extra=xp.zeros((*batch, problem.data.shape[-1])),
        rescaled_origin=origin,
        source=xp.full((*batch, (1 + axes) * knowledge.is_point, 4), np.nan),
    )
    with progress("Searching for the age") as tick:
        tick = tick if xp is np else lambda: None
        fit = partial(fitted_age, level=level, tick=tick, knowledge=knowledge)
        return solve_rows(fit, undecided, found, problem, root.tau)


def _rounding(problem: Problem, knowledge: Knowledge) -> Rounding:
    """The rounding that the numbers show, unless their errors were stated or they are exact."""
    if problem.noise is None and not knowledge.is_exact:
        return rounding_of(problem.data)
    shape = problem.data.shape
    return Rounding(np.zeros(shape), np.zeros(shape[:-1], int), np.zeros(shape[:-1], bool))


def _with_rates(process: Process, p: Array, rounding: Rounding) -> Array:
    """The errors of `p`. Whoever rounded it may have rounded the rates, which shifts it too."""
    is_rounded = np.asarray(rounding.digits >= FEWEST_ROUNDED_DIGITS)
    if not is_rounded.any():
        return rounding.errors
    return rounding.errors + rate_rounding(process) * is_rounded[..., None] * np.abs(p)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _differentiable_find(*arguments: Any) -> Finding:
    return jax.tree.map(jnp.asarray, _find(*arguments))


@_differentiable_find.defjvp
def _find_jvp(
    level: float, batch: tuple[int, ...], knowledge: Knowledge, primals: Any, tangents: Any
) -> Any:
    found = _differentiable_find(primals[0], level, batch, knowledge)
    return found, finding_tangent(primals[0], tangents[0], found, knowledge)


def fitted_age(
    problem: Problem,
    root: ArrayLike,
    level: float,
    tick: Callable[[], None],
    knowledge: Knowledge = NOTHING,
) -> Finding:
    """The age of one row, from fits of its origin. `root` is where the Taylor search ended."""
    process, data, noise = problem.process, np.asarray(problem.data), problem.noise
    problem.require_valid()
    if noise is None and not data.max() > 0:
        raise InputError("p is zero in every state, which has no age; give a spectrum with mass.")
    if noise is None and knowledge is NOTHING and process.n > FIT_STATES:
        # `backward` asks only to word a refusal, which is not worth a long fit.
        if (obvious := _without_fit(process, np.maximum(data, 0.0))) is not None:
            return obvious
        raise too_large(process.n, f"The age is at least {np.nan_to_num(root):.6g}.")
    with np.errstate(under="ignore"):
        if noise is not None:
            found = _measured_age(process, data, noise, knowledge, level, tick)
        elif not knowledge.is_exact and are_counts(process, data):
            noise = Poisson(background=np.zeros(len(data)))
            found = _measured_age(process, data, noise, knowledge, level, tick)
            extra = np.hypot(found.extra, np.sqrt(data + 1))
            found = found.updated(precision=Precision.COUNTS, extra=extra)
        else:
            rounding = _rounding(problem, knowledge)
            found = _computed_age(process, data, rounding, knowledge, level, tick)
    require_known_past(process, found.tau)
    return found


def _measured_age(
    process: Process,
    data: np.ndarray,
    noise: Noise,
    knowledge: Knowledge,
    level: float,
    tick: Callable[[], None],
) -> Finding:
    """The age of one set of readings with known errors."""
    if knowledge.has_origin:
        residue = relative_residue(data, noise, process)
        # Tiny readings count as real, unless the origin fits only if they are residue.
        errors = [0 * residue, residue] if residue.any() and not has_grid(process) else [residue]
        found = elapsed_time(Experiment(process, data, noise, tick), knowledge, errors, level)
    else:
        found = noisy_age(process, data, noise, level, tick)
    return found.updated(precision=Precision.STATED)


def _computed_age(
    process: Process,
    p: np.ndarray,
    rounding: Rounding,
    knowledge: Knowledge,
    level: float,
    tick: Callable[[], None],
) -> Finding:
    """The age of one spectrum whose errors were not stated."""
    is_rounded = bool(rounding.digits >= FEWEST_ROUNDED_DIGITS)
    kind = Precision.FLOAT32 if rounding.is_single else Precision.DIGITS
    own = np.asarray(rounding.errors) * is_rounded
    if knowledge.has_origin:
        # These errors are tried in turn, the finest first, until the origin fits.
        residue = np.hypot(own, computed_residue(p, process))
        loose = np.hypot(rounding.errors, rate_rounding(process) * is_rounded * p)
        errors = [own, residue, np.hypot(residue, rough_errors(process, p))]
        errors += [np.hypot(errors[-1], loose)] * bool((loose > own).any())
        if has_grid(process):
            # Only a point or a known spectrum is quick to test for an exact image on the grid.
            is_sparse = knowledge.is_point or knowledge.spectrum is not None
            errors = [residue] * (is_sparse and not is_rounded) + [np.hypot(residue, loose)]
        experiment = Experiment(process, p, exact_noise(len(p)), tick)
        found = elapsed_time(experiment, knowledge, errors, level)
        is_rounded = bool(rounding.errors.any() and (found.extra >= rounding.errors).all())
    elif (stepped := _by_steps(process, p, rounding._replace(errors=own))) is not None:
        found = stepped
    elif process.n <= FIT_STATES:
        if rounding.errors.any():
            return rounded_age(process, p, rounding, level, tick)
        return exact_age(process, p, tick)
    elif (obvious := _without_fit(process, np.maximum(p, 0.0))) is not None and not is_rounded:
        return obvious
    else:
        # Solvers of this size are right only relative to the total, so all of it is residue.
        sigma = np.hypot(own, computed_residue(p))
        found = noisy_age(process, p, Gaussian(sigma=sigma), level, tick)
        found = found.updated(extra=np.hypot(found.extra, sigma))
    return found.updated(precision=kind if is_rounded else Precision.EXACT)


def _by_steps(process: Process, p: np.ndarray, rounding: Rounding) -> Finding | None:
    """A well-posed age that the Taylor search could not seek, where a fit would be costly."""
    if isinstance(process, Generator) or process.n < _COSTLY_FIT_STATES:
        return None
    return stepped_age(process, p, np.asarray(_with_rates(process, p, rounding)))


def _without_fit(process: Process, p: np.ndarray) -> Finding | None:
    """An age of zero or infinity, which needs no fit."""
    extra, clear_of_residue = np.zeros(len(p)), p > 1e3 * RESIDUE * p.max()
    inflow = latest_piece(process).rates.left(p * clear_of_residue) * (p == 0)
    if inflow.any() and not has_grid(process):
        return finding(Status.ZERO, 0.0, p, extra, state=int(inflow.argmax()))
    if all(_is_stationary(G, p) for G in pieces_of(process)):
        return finding(Status.UNBOUNDED, np.inf, np.full(len(p), np.nan), extra)
    return None


def _is_stationary(G: Generator, p: np.ndarray) -> bool:
    """Whether the flows into and out of each state agree, up to rounding and underflow."""
    inflow, outflow = G.rates.left(p), p * G.exit_rates
    return bool((abs(inflow - outflow) <= 4096 * EPS * outflow + 1e-280 * outflow.max()).all())


def _with_rate_errors(
    problem: Problem, knowledge: Knowledge, found: Finding, rate_sigma: Any, level: float
) -> tuple[Finding, Array, States]:
    """The finding with a wider interval, the parts of its `sigma`, and the names of the rates."""
    require_fit_size(problem.process.n, "Leave out rate_sigma for the age alone.")
    places, sizes, sources = rate_sources(rate_sigma, problem)
    parts: Array = np.zeros((*found.tau.shape, 0))
    if sources:
        parts = abs(rate_sensitivity(problem, found, places, knowledge.spectrum)) * sizes
    xp = namespace(parts, found.tau)
    spread = xp.sqrt((parts**2).sum(-1))
    half_width, finite = sqrt(allowed_misfit(1, level)) * spread, xp.isfinite(found.tau)
    tau = xp.where(finite, found.tau, 0.0)
    lower = xp.maximum(tau - xp.hypot(tau - found.lower, half_width), 0.0)
    widened = found._replace(
        lower=xp.where(finite, lower, found.lower),
        upper=xp.where(finite, tau + xp.hypot(found.upper - tau, half_width), found.upper),
        sigma=xp.hypot(found.sigma, spread),
    )
    return widened, xp.concatenate([found.sigma[..., None], parts], -1), sources
