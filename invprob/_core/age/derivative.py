"""How the age and the origin change with the problem, and with rates that are uncertain."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from invprob._core.age.finding import Finding, Status
from invprob._core.age.knowledge import Knowledge
from invprob._core.implicit import fit_tangent, row_by_row
from invprob._core.precision import least_loss
from invprob._core.problem import FIT_STATES, Problem, require_fit_size
from invprob._model.arguments import aligned, as_number
from invprob._model.arrays import Array, is_pandas, is_scipy_sparse, is_traced, real_array
from invprob._model.backend import compiled
from invprob._model.errors import InputError
from invprob._model.generator import Generator, assemble
from invprob._model.labels import States, label, positions
from invprob._model.matrices import split_matrix
from invprob._model.noise import Gaussian
from invprob._model.process import Process, generator_at, start_of
from invprob._model.storage import Dense
from invprob._solvers.expm.action import push


def finding_tangent(
    problem: Problem, change: Problem, found: Finding, knowledge: Knowledge
) -> Finding:
    """The change of every field of a finding."""
    if knowledge.spectrum is None and (knowledge.has_origin or not problem.is_exact):
        require_fit_size(
            problem.process.n, "The age itself, without derivatives, has no such limit."
        )
    tau, origin = age_tangent(problem, change, found, knowledge.spectrum)
    # The ends of an interval move in jumps, as states enter and leave the fit: they have no slope.
    unknown, code = jnp.nan * tau, np.zeros(tau.shape, jax.dtypes.float0)
    is_sharp = problem.is_exact & (found.lower == found.upper)
    end = tau * jnp.where(is_sharp, 1.0, jnp.nan)
    return Finding(
        tau=tau,
        origin=origin,
        state=code,
        status=code,
        lower=end,
        upper=end,
        sigma=0 * end,
        grid_sigma=jnp.zeros_like(tau),
        outlier=code,
        tau_without_outlier=unknown,
        precision=code,
        extra=jnp.zeros_like(found.extra),
        rescaled_origin=origin,
        source=unknown[..., None, None] * jnp.ones(found.source.shape),
    )


@compiled
def age_tangent(
    problem: Problem, change: Problem, found: Finding, spectrum: Array | None
) -> tuple[Array, Array]:
    """The changes of the age and of the origin, given the `change` of a problem.

    `spectrum` is the origin up to its total, if that was known.
    """
    row: Any = _of_fit if problem.process.n <= FIT_STATES else _of_root
    if spectrum is not None:
        row = _of_known_spectrum
    tau, origin = row_by_row(row, found.tau.ndim, problem, change, found)
    if problem.noise is None and spectrum is None:
        origin = jnp.where((found.status == Status.ZERO)[..., None], change.data, origin)
    spoiled = jnp.where(jnp.isnan(found.tau), jnp.nan, 1.0)
    return tau * spoiled, origin * spoiled[..., None]


def _of_fit(problem: Problem, change: Problem, found: Finding) -> tuple[Array, Array]:
    G, origin = problem.process, found.origin
    if problem.is_exact and isinstance(G, Generator):
        overflows = jnp.isinf(origin).any()
        shared = jnp.minimum(jnp.where(overflows, least_loss(G, problem.data), 0.0), G.loss)
        rescaled = assemble(G.rates, G.loss - jax.lax.stop_gradient(shared), G.states)
        problem = eqx.tree_at(lambda problem: problem.process, problem, rescaled)
        origin = jnp.where(overflows, found.rescaled_origin, origin)
    return fit_tangent(problem, change, found.tau, origin, found.extra)


def _of_known_spectrum(problem: Problem, change: Problem, found: Finding) -> tuple[Array, Array]:
    """Differentiate the equations that the best time and total of a known origin solve."""
    is_known = (found.tau > 0) & (found.tau < jnp.inf)
    tau, origin = jnp.where(is_known, found.tau, 1.0), jnp.where(is_known, found.origin, 1.0)

    def equations(problem: Problem, factors: Array) -> Array:
        noise, process = problem.noise or Gaussian(sigma=0.0), problem.process

        def signal(factors: Array) -> Array:
            t = tau * factors[0]
            return noise.expected(push(process, origin * factors[1], t, start_of(process, t)))

        gap, deviations, used = noise.linearised(signal(factors), problem.data, found.extra)
        slopes = jnp.where(used[:, None], jax.jacfwd(signal)(factors), 0.0)
        if isinstance(noise, Gaussian) and noise.cov is not None:
            return jnp.linalg.solve(noise.covariance(problem.data, deviations), gap) @ slopes
        deviations = jnp.where(used, deviations, 1.0)
        return (gap / deviations) @ (slopes / deviations[:, None])

    ones = jnp.ones(2)
    pushed = jax.jvp(lambda problem: equations(problem, ones), (problem,), (change,))[1]
    curvature = jnp.where(is_known, jax.jacfwd(equations, 1)(problem, ones), jnp.eye(2))
    step = -jnp.linalg.solve(curvature, pushed) * is_known
    return step[0] * tau, step[1] * origin


def _of_root(problem: Problem, change: Problem, found: Finding) -> tuple[Array, Array]:
    """Differentiate the zero that a search found. A fit this large has no derivative."""
    finite, live = found.status == Status.FINITE, 1.0 * (problem.data > 0)
    tau, origin = jnp.where(finite, found.tau, 0.0), jnp.where(finite, found.origin, 0.0)

    def earlier(process: Process, p: Array) -> Array:
        if isinstance(process, Generator):
            process = with_exits_only_from(process, live)
        return push(process, p * live, tau, inverse=True)

    moved = jax.jvp(earlier, (problem.process, problem.data), (change.process, change.data))[1]
    # If the rates jump at the origin, those after the jump count.
    G = generator_at(problem.process, jnp.asarray(start_of(problem.process, tau * (1 - 1e-9))))
    inflow = G.rates.left(origin) - origin * G.exit_rates
    dtau = moved[found.state] * finite / jnp.where(finite, inflow[found.state], 1.0)
    dtau *= jnp.where(found.extra.any() & finite, jnp.nan, 1.0)
    return dtau, moved - inflow * dtau


def with_exits_only_from(G: Generator, live: Array) -> Generator:
    """`G` without the rates out of states where `live` is 0, which could overflow backward."""
    return assemble(G.rates.scale_rows(live), G.loss * live, G.states)


def rate_sources(rate_sigma: Any, problem: Problem) -> tuple[np.ndarray, np.ndarray, States]:
    """Where the uncertain rates are, their relative standard deviations, and their names.

    A place is (source, target); the target n stands for all the rates out of the source.
    """
    n, states = problem.process.n, problem.states
    if not isinstance(problem.process, Generator) or problem.process.batch:
        raise InputError("rate_sigma needs one generator; use jax.vmap for a batch of them.")
    if any(
        map(is_traced, rate_sigma.values() if isinstance(rate_sigma, Mapping) else [rate_sigma])
    ):
        raise InputError("rate_sigma is traced.", "Give it as plain numbers.")
    table = np.zeros((n, n + 1))
    if isinstance(rate_sigma, Mapping):
        for key, value in rate_sigma.items():
            pair = isinstance(key, tuple) and len(key) == 2 and key not in (states or ())
            ends = [*positions(key if pair else [key], states, n, "rate_sigma"), n]
            table[ends[0], ends[1]] = as_number(value, f"rate_sigma[{key!r}]")
    elif is_scipy_sparse(rate_sigma) or (rank := real_array(rate_sigma, "rate_sigma").ndim) > 1:
        labels = states if is_pandas(rate_sigma) else None
        storage, _, _ = split_matrix(rate_sigma, labels, "rate_sigma")
        if storage.n != n or storage.batch:
            raise InputError(
                f"rate_sigma must be {n} by {n}, like Q, or have one entry for each state."
            )
        table[:, :n] = storage.to_dense()
    elif rank == 0:
        table[:, n] = real_array(rate_sigma, "rate_sigma")
    else:
        table[:, n] = aligned(rate_sigma, states, n, "rate_sigma", missing=0.0)[0]
    if not ((table >= 0) & (table < np.inf)).all():
        raise InputError("rate_sigma must be finite and not negative: 0.01 means 1% of the rate.")
    places = np.argwhere(table)
    names = tuple(
        label(states, i) if j == n else (label(states, i), label(states, j)) for i, j in places
    )
    return places, table[tuple(places.T)], names


@compiled
def rate_sensitivity(
    problem: Problem, found: Finding, places: Array, spectrum: Array | None
) -> Array:
    """d tau / d log(rate) at each of `places`, on the last axis."""
    G = problem.process
    assert isinstance(G, Generator)
    n, rank = G.n, found.tau.ndim

    def changed(logs: Array) -> Problem:
        factors = jnp.exp(jnp.zeros((n, n + 1)).at[places[:, 0], places[:, 1]].set(logs))
        rates = Dense(G.rates.to_dense() * factors[:, :n] * factors[:, n:])
        process = assemble(rates, G.loss * factors[:, n], G.states, G.grid_error)
        return Problem(
            process, problem.data, problem.noise, problem.states, problem.channels
        ).with_rank(rank)

    def moved(logs: Array) -> Array:
        unchanged, change = jax.jvp(changed, (jnp.zeros(len(places)),), (logs,))
        return age_tangent(unchanged, change, found, spectrum)[0]

    rows_fewer = found.tau.size <= len(places)
    return (jax.jacrev if rows_fewer else jax.jacfwd)(moved)(jnp.zeros(len(places)))
