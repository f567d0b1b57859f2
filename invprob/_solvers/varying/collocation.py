"""One implicit step for a linear equation: collocation at Radau's points, solved directly.

With s points the step has order 2s - 1 and damps every stiff mode. The stages Y solve

    sum_j D_ij Y_j - h Y_i Q(t_i) = (sum_j D_ij) x,

where D differentiates the polynomial through them. The equation is linear, so one factorisation
does what Newton's method would. Numbered state by state, a band of rates gives a band of unknowns.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from invprob._model.arrays import Array, constant, namespace
from invprob._model.layouts import Full, Layout, scatter

# Up to this many states the system is solved dense, also inside a compiled program.
DENSE_STATES = 16
# Elimination loses rounding times the jumps in a step. Past this many, the stages are refined.
_JUMPS_TO_REFINE = 1e4
# Each refinement gains the digits that elimination kept, so three reach 1e13 jumps in a step.
_REFINEMENTS = 3
# A band of more unknowns than this is slower than a general sparse factorisation.
_WIDEST_BAND = 200

Solve = Callable[[Array], Array]


@cache
def radau(stages: int) -> tuple[np.ndarray, np.ndarray]:
    """Radau's points in (0, 1], and the matrix D."""
    series = np.polynomial.Legendre([0] * (stages - 1) + [-1, 1])
    roots = series.roots().real
    points = np.append((1 + roots - series(roots) / series.deriv()(roots))[:-1] / 2, 1.0)
    gaps = np.append(0.0, points)[:, None] - np.append(0.0, points) + np.eye(stages + 1)
    products = gaps.prod(1)
    slopes = products[:, None] / products / gaps - np.eye(stages + 1)
    return points, (slopes - np.diag(slopes.sum(1)))[1:, 1:]


def implicit_step(
    layout: Layout, values: Array, loss: Array, h: Array, x: Array, pulls: bool
) -> Array:
    """`x` (vectors, states) after a step `h`, given the rates at Radau's points on a first axis."""
    D = radau(len(loss))[1]
    values, loss = values * h, loss * h
    right = D.sum(1)[:, None] * x[:, None]
    if namespace(values, loss, x) is np:
        return _solved(layout, values, loss, right, pulls, False)[:, -1]
    known = constant((values, loss))

    def solve(turned: bool, _: Any, right: Array) -> Array:
        run = partial(_solved, pulls=pulls != turned, turned=turned)
        if layout.n <= DENSE_STATES:
            return run(layout, *known, right)
        return jax.pure_callback(
            lambda *arguments: run(*jax.tree.map(np.asarray, arguments)),
            jax.ShapeDtypeStruct(right.shape, right.dtype),
            layout,
            *known,
            right,
            vmap_method="sequential",
        )

    def left_side(Y: Array) -> Array:
        return D @ Y - jax.vmap(partial(change, layout, pulls=pulls), (0, 0, 1), 1)(values, loss, Y)

    stages = jax.lax.custom_linear_solve(
        left_side, right, partial(solve, False), partial(solve, True)
    )
    return stages[:, -1]


def change(layout: Layout, values: Array, loss: Array, x: Array, pulls: bool) -> Array:
    """x Q, or Q x if `pulls`."""
    leaving = -(layout.row_sums(values) + loss) * x
    return layout.multiply(layout.arrange(values, pulls), layout.with_halo(x), leaving, pulls)


def _solved(
    layout: Layout, values: Array, loss: Array, right: Array, pulls: bool, turned: bool
) -> Array:
    """The stages (vectors, stages, states) for rates that are already multiplied by the step."""
    D = radau(len(loss))[1].T if turned else radau(len(loss))[1]
    exits = layout.row_sums(values) + loss
    factor = _dense if layout.n <= DENSE_STATES else _sparse
    solve = factor(layout, D, values, exits, pulls)

    def refine(_: Any, Y: Array) -> Array:
        return Y + solve(right - D @ Y + _balanced_change(layout, values, loss, Y, pulls))

    stages, rounds = (
        solve(right),
        (exits.max() > _JUMPS_TO_REFINE ** np.arange(1, 1 + _REFINEMENTS)),
    )
    if isinstance(stages, np.ndarray):
        for _ in range(rounds.sum()):
            stages = refine(None, stages)
        return stages
    return jax.lax.fori_loop(0, rounds.sum(), refine, stages)


def _balanced_change(layout: Layout, values: Array, loss: Array, Y: Array, pulls: bool) -> Array:
    """`change` at each stage, such that the rounding of fast flows neither makes nor loses mass."""
    xp = namespace(values, Y)
    sources, targets = layout.ends(xp)
    rates = values[:, sources, targets] if isinstance(layout, Full) else values
    if pulls:
        return scatter(rates * (Y[..., targets] - Y[..., sources]), sources, layout.n) - loss * Y
    flows = rates * Y[..., sources]
    # The coarse parts are multiples of one power of two, so their sums are exact.
    unit = 2.0 ** xp.ceil(xp.log2(xp.abs(flows).max(-1, keepdims=True, initial=1e-280)) - 36)
    coarse = xp.round(flows / unit) * unit
    large, small = (
        scatter(part, targets, layout.n) - scatter(part, sources, layout.n)
        for part in (coarse, flows - coarse)
    )
    return large + small - loss * Y


def _dense(layout: Layout, D: np.ndarray, values: Array, exits: Array, pulls: bool) -> Solve:
    xp, n, size = namespace(values, exits), layout.n, exits.size
    Q = layout.to_dense(values) - exits[..., None] * np.eye(n)
    Q = Q if pulls else Q.swapaxes(-1, -2)
    same_stage = np.eye(len(D))[:, None, :, None]
    matrix = (D[:, None, :, None] * np.eye(n)[:, None] - same_stage * Q[:, :, None]).reshape(
        size, -1
    )
    if xp is np:
        solve = partial(np.linalg.solve, matrix)
    else:
        solve = partial(jax.scipy.linalg.lu_solve, jax.scipy.linalg.lu_factor(matrix))
    return lambda right: solve(right.reshape(-1, size).T).T.reshape(right.shape)


def _sparse(layout: Layout, D: np.ndarray, values: Array, exits: Array, pulls: bool) -> Solve:
    """A banded factorisation if the states can be ordered so, else a general one. On NumPy only."""
    from scipy import sparse

    n, s = layout.n, len(D)
    sources: Array
    targets: Array
    if isinstance(layout, Full):
        sources, targets = np.nonzero(values.any(0))
        if len(sources) > n**2 / 8:
            return _dense(layout, D, values, exits, pulls)
        rates = values[:, sources, targets]
    else:
        (sources, targets), rates = layout.ends(), values
    order: Any = slice(None)
    place, rows, columns = order, *(sources, targets)[:: 1 if pulls else -1]
    if np.abs(sources - targets).max(initial=0) > 2:
        links = sparse.csr_array((np.ones(len(sources)), (sources, targets)), (n, n))
        order = sparse.csgraph.reverse_cuthill_mckee(links)
        place = np.argsort(order)
        rows, columns = place[rows], place[columns]
    band, stage = s * int(np.abs(rows - columns).max(initial=1)), np.arange(s)
    diagonal = exits[:, order].T
    solve: Solve
    if band > _WIDEST_BAND:
        ends = tuple((s * index + stage[:, None]).ravel() for index in (rows, columns))
        matrix = sparse.kron(sparse.eye_array(n), D) + sparse.diags_array(diagonal.ravel())
        matrix = matrix - sparse.coo_array((rates.ravel(), ends), matrix.shape)
        solve = sparse.linalg.splu(matrix.tocsc(), "MMD_AT_PLUS_A", 0.01).solve
    else:
        solve = _banded(D, diagonal, rates, (rows, columns), band)

    def solve_stages(right: Array) -> Array:
        found = solve(right[..., order].swapaxes(1, 2).reshape(-1, n * s).T)
        return found.T.reshape(-1, n, s).swapaxes(1, 2)[..., place]

    return solve_stages


def _banded(
    D: np.ndarray, exits: Array, rates: Array, ends: tuple[Array, Array], band: int
) -> Solve:
    """LAPACK's factorisation, given `exits` (states, stages) and `rates` (stages, edges)."""
    from scipy.linalg import lapack

    (n, s), (rows, columns), height = exits.shape, ends, 3 * band + 1
    # LAPACK keeps entry (i, j) at [j, 2 * band + i - j].
    block = np.zeros((s, height))
    for j in range(s):
        block[j, 2 * band - j : 2 * band - j + s] = D[:, j]
    stored = np.tile(block, (n, 1, 1))
    stored[:, :, 2 * band] += exits
    stored[columns, :, 2 * band + s * (rows - columns)] = -rates.T
    factors, pivots, _ = lapack.dgbtrf(stored.reshape(n * s, -1).T, band, band, overwrite_ab=1)
    return lambda right: lapack.dgbtrs(factors, band, band, right, pivots)[0]
