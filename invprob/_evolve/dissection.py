"""Nested dissection: an order of elimination that keeps a sparse matrix sparse.

Each connected part of the graph is cut in two along a breadth-first frontier, and so on down. All
the parts of one depth are cut together, so the work is a few graph searches for each depth.
"""

from typing import Any, NamedTuple

import numpy as np

# A part of this many states or fewer is not cut again.
_LEAF = 32


class Level(NamedTuple):
    """The fronts of one depth. A front is a cut, or an uncut part, with its part's border.

    `own` and `border` hold `front * n + state`, sorted.
    """

    own: np.ndarray
    border: np.ndarray
    parent: np.ndarray


def dissect(graph: Any, budget: float) -> list[Level] | None:
    """The levels of a symmetric CSR graph from the top, or None past `budget` stored numbers."""
    from scipy.sparse.csgraph import connected_components

    n, degree = graph.shape[0], np.diff(graph.indptr)
    rows, columns = np.repeat(np.arange(n), degree), graph.indices.astype(np.intp)
    # Edges from states that remain to those already cut, as the two ends.
    crossing = np.zeros((2, 0), dtype=np.intp)
    # Hubs would put every state within two steps of every other, so they are the first cut.
    active = degree <= max(64, 10 * degree.mean())
    hubs, front = np.flatnonzero(~active), np.zeros(n, dtype=np.int64)
    levels = [Level(hubs, hubs[:0], front[:1].copy())] if hubs.size else []
    stored = float(hubs.size) ** 2
    while active.any():
        states, inner = np.flatnonzero(active), active[rows] & active[columns]
        cut_off = np.flatnonzero(~inner)
        leaving = cut_off[active[rows[cut_off]]]
        crossing = np.hstack([crossing[:, active[crossing[0]]], (rows[leaving], columns[leaving])])
        degree = degree - np.bincount(rows[cut_off], minlength=n)
        rows, columns = rows[inner], columns[inner]
        links = np.concatenate([[0], np.cumsum(degree)], dtype=np.int32), columns.astype(np.int32)
        parts = connected_components(_rooted(links, states[:0]), connection="strong")[1][states]
        parts = (np.cumsum(np.bincount(parts) > 0) - 1)[parts]
        seeds = np.empty(parts.max() + 1, dtype=np.intp)
        seeds[parts] = states
        parent = front[seeds]
        front[states] = parts
        cut = _cuts(links, front, seeds)
        # Sorting is several times quicker than the hashing in np.unique.
        border = np.sort(front[crossing[0]] * n + crossing[1])
        border = border[np.diff(border, prepend=-1) > 0]
        levels.append(Level(np.sort(front[cut] * n + cut), border, parent))
        own_size, border_size = (np.bincount(k // n, minlength=len(seeds)) for k in levels[-1][:2])
        stored += float(own_size @ (own_size + 2.0 * border_size))
        if stored + border_size @ (1.0 * border_size) > budget:
            return None
        active[cut] = False
    return levels if stored <= budget else None


def _cuts(links: tuple[np.ndarray, np.ndarray], part: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """The states that separate the nearer half of each part from the rest; small parts whole."""
    from scipy.sparse.csgraph import breadth_first_order

    n = len(part)
    # The first search finds a far end of each part; frontiers from there are short.
    for _ in range(2):
        order, previous = breadth_first_order(_rooted(links, seeds), n)
        order = order[1:]
        last = np.zeros(len(seeds), dtype=np.intp)
        np.maximum.at(last, part[order], np.arange(len(order)))
        seeds = order[last]
    order = order[np.argsort(part[order].astype(np.min_scalar_type(len(seeds))), kind="stable")]
    sizes = np.bincount(part[order])
    size = np.repeat(sizes, sizes)
    near = np.zeros(n + 1, dtype=bool)
    near[order] = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes) < 0.48 * size
    return order[(size <= _LEAF) | (near[previous[order]] & ~near[order])]


def _rooted(links: tuple[np.ndarray, np.ndarray], seeds: np.ndarray) -> Any:
    """The graph with one more node, which points to the seeds."""
    from scipy import sparse

    starts, columns = links
    columns = np.concatenate([columns, seeds], dtype=np.int32)
    starts = np.concatenate([starts, [len(columns)]], dtype=np.int32)
    return sparse.csr_array((np.ones(len(columns)), columns, starts), shape=(len(starts) - 1,) * 2)
