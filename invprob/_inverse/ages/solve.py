"""Both routes joined: the same answer from a plain call and a traced one, and its derivative."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from invprob._evolve.action import push
from invprob._inverse.ages.exact import exact_age
from invprob._inverse.ages.finding import Finding, Status, finding, least_loss
from invprob._inverse.ages.march import march
from invprob._inverse.ages.noisy import noisy_age
from invprob._inverse.implicit import fit_tangent, row_by_row
from invprob._inverse.ladder import pieces_of
from invprob._inverse.precision import DUST, has_grid
from invprob._inverse.problem import FIT_STATES, Problem, require_fit_size
from invprob._model.arrays import EPS, Array, is_traced, namespace
from invprob._model.errors import InputError
from invprob._model.generator import Generator, assemble
from invprob._model.host import solve_rows
from invprob._model.progress import progress


def find(problem: Problem, level: float, marched: Any = None) -> Finding:
    """The age of every row of a problem. `marched` is the fast route's result, if it is at hand."""
    problem = problem.with_rank(len(batch := problem.batch))
    if problem.noise is not None:
        require_fit_size(problem.process.n, "Without noise= the paper's root may still be found.")
    return (
        _traced(problem, level, batch)
        if is_traced(problem)
        else _find(problem, level, batch, marched)
    )


@jax.jit
def fast_route(problem: Problem) -> tuple[Array, ...]:
    """The age, origin, state and status; bad input comes out UNDECIDED."""
    G = problem.process
    assert isinstance(G, Generator)
    # NaN in any rate must spoil the row, also where the march would not meet it.
    spoiled = 0 * G.exit_rates.sum(-1, keepdims=True)
    return march(G.rates, G.loss, jnp.maximum(problem.data, 0.0) + spoiled)


def _find(problem: Problem, level: float, batch: tuple[int, ...], marched: Any = None) -> Finding:
    process, data = problem.process, problem.data
    xp = jnp if is_traced(problem) else np
    nan, none = xp.full(batch, np.nan), xp.full(batch, -1)
    tau, origin = nan, xp.full((*batch, process.n), np.nan)
    state, status, root = none, xp.full(batch, int(Status.UNDECIDED)), nan
    extra = xp.zeros((*batch, data.shape[-1]))
    if problem.noise is None and isinstance(process, Generator):
        if not has_grid(process) or process.n > FIT_STATES:
            root, *rest = map(xp.asarray, marched or fast_route(problem))
        if not has_grid(process):
            origin, state, status = rest
            tau = xp.where(status == Status.UNDECIDED, np.nan, root)
    found = Finding(
        tau,
        origin,
        state,
        status,
        tau,
        tau,
        xp.where(xp.isnan(tau), nan, 0.0),
        none,
        nan,
        extra,
        origin,
    )
    with progress("Searching for the age") as tick:
        slow = partial(slow_age, level=level, tick=tick if xp is np else lambda: None)
        return solve_rows(slow, status == Status.UNDECIDED, found, problem, root)


def slow_age(problem: Problem, root: Array, level: float, tick: Callable[[], None]) -> Finding:
    process, data = problem.process, problem.data
    require_valid(problem)
    if problem.noise is None and not data.max() > 0:
        raise InputError("p is zero in every state, which has no age; give a spectrum with mass.")
    with np.errstate(under="ignore"):
        if problem.noise is not None:
            return noisy_age(process, data, problem.noise, level, tick)
        if process.n <= FIT_STATES:
            return exact_age(process, data, tick)
    return _without_fit(problem, float(root))


def require_valid(problem: Problem, t: Array = 0.0) -> None:
    """Refuse a row that a traced check has turned to NaN."""
    sums = [G.rates.values.sum() + G.loss.sum() for G in pieces_of(problem.process)]
    noise = problem.noise
    if noise is not None:
        sums += [
            np.sum(part)
            for part in (noise.response, getattr(noise, "cov", None))
            if part is not None
        ]
    missing = np.isnan(problem.data)
    if np.isnan([*sums, t, getattr(problem.process, "end", 0.0)]).any() or (
        missing.all() if noise else missing.any()
    ):
        raise InputError("The input is not valid.")
    if np.nanmax(np.abs(problem.data)) > 1e280:
        raise InputError("p has entries above 1e280; give it in a larger unit.")


def _without_fit(problem: Problem, root: float) -> Finding:
    """The two answers that need no fit, or a refusal with what is known."""
    p = np.maximum(problem.data, 0.0)
    pieces, extra = pieces_of(problem.process), np.zeros(len(p))
    feed = pieces[-1].rates.left(p * (p > 1e3 * DUST * p.max())) * (p == 0)
    if feed.any() and not has_grid(problem.process):
        return finding(Status.ZERO, 0.0, p, extra, state=int(feed.argmax()))
    flows = [(G.rates.left(p), p * G.exit_rates) for G in pieces]
    if all((abs(into - out) <= 4096 * EPS * out + 1e-280 * out.max()).all() for into, out in flows):
        return finding(Status.UNBOUNDED, np.inf, np.full(len(p), np.nan), extra)
    known = "Rounding or the grid's error decides where the spectrum, run backward, turns negative"
    require_fit_size(len(p), f"{known}; the age is at least {np.nan_to_num(root):.6g}.")
    raise AssertionError


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _traced(problem: Problem, level: float, batch: tuple[int, ...]) -> Finding:
    return jax.tree.map(jnp.asarray, _find(problem, level, batch))


@_traced.defjvp
def _traced_jvp(level: float, batch: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    found = _traced(primals[0], level, batch)
    return found, _tangent(primals[0], tangents[0], found)


def _tangent(problem: Problem, change: Problem, found: Finding) -> Finding:
    tau, origin = age_tangent(problem, change, found)
    exact = problem.noise is None and not has_grid(problem.process)
    # The ends of an interval move in jumps, as states enter and leave the fit: they have no slope.
    unknown = jnp.nan * tau
    codes = np.zeros(tau.shape, jax.dtypes.float0)
    ends = tau if exact else unknown
    spread = 0 * tau if exact else unknown
    return Finding(
        tau,
        origin,
        codes,
        codes,
        ends * (found.lower > 0),
        ends,
        spread,
        codes,
        unknown,
        jnp.zeros_like(found.extra),
        origin,
    )


@jax.jit
def age_tangent(problem: Problem, change: Problem, found: Finding) -> tuple[Array, Array]:
    """The changes of the age and of the origin, given the `change` of a problem."""
    tau, origin = row_by_row(_row_tangent, found.tau.ndim, problem, change, found)
    if problem.noise is None:
        origin = jnp.where((found.status == Status.ZERO)[..., None], change.data, origin)
    spoiled = jnp.where(jnp.isnan(found.tau), jnp.nan, 1.0)
    return tau * spoiled, origin * spoiled[..., None]


def _row_tangent(problem: Problem, change: Problem, found: Finding) -> tuple[Array, Array]:
    G = problem.process
    if G.n <= FIT_STATES:
        exact = problem.noise is None and not has_grid(G)
        origin = found.origin
        if exact and isinstance(G, Generator):
            huge = jnp.isinf(origin).any()
            shift = jax.lax.stop_gradient(jnp.where(huge, least_loss(G, problem.data), 0.0))
            tamed = assemble(
                G.rates, G.loss - jnp.minimum(shift, jax.lax.stop_gradient(G.loss)), G.states
            )
            problem = eqx.tree_at(lambda problem: problem.process, problem, tamed)
            origin = jnp.where(huge, found.tamed, origin)
        return fit_tangent(problem, change, found.tau, origin, found.extra, exact=exact)
    if not isinstance(G, Generator):
        return 0 * change.data[0], 0 * change.data
    # Only the fast route reaches this size, so the root of the spectrum run backward will do.
    finite, live = found.status == Status.FINITE, 1.0 * (problem.data > 0)
    tau, origin = jnp.where(finite, found.tau, 0.0), jnp.where(finite, found.origin, 0.0)
    moved = jax.jvp(
        lambda G, p: push(among_live(G, live), p * live, tau, inverse=True),
        (G, problem.data),
        (change.process, change.data),
    )[1]
    inflow = G.rates.left(origin) - origin * G.exit_rates
    dtau = moved[found.state] * finite / jnp.where(finite, inflow[found.state], 1.0)
    return dtau, moved - inflow * dtau


def among_live(G: Generator, live: Array) -> Generator:
    """`G` without the rates out of states that stay empty, which could overflow going backward."""
    xp = namespace(live, G.loss)
    return assemble(G.rates.scale_rows(live), G.loss * xp.asarray(live), G.states)
