import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

from cases.benchmarks.models import irregular, lattice, ring
from invprob._model.layouts import Diagonals, Edges
from invprob._model.storage import from_edges, from_scipy

pytestmark = pytest.mark.usefixtures("quick_compiles")

MODELS = {
    "lattice": (lambda: lattice(7, 9), Diagonals),
    "ring": (lambda: ring(50), Diagonals),
    "irregular": (lambda: irregular(300), Edges),
    "empty": (lambda: sparse.csr_array((5, 5)), Diagonals),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_layout_is_the_same_matrix(name):
    make, kind = MODELS[name]
    Q = make()
    R = Q.toarray() - np.diag(Q.diagonal())
    x = np.random.default_rng(0).normal(size=(2, len(R)))
    for form in ("csc", "coo", "lil", "csr"):
        storage, diagonal = from_scipy(Q.asformat(form))
        assert isinstance(storage.layout(), kind)
        np.testing.assert_array_equal(storage.to_dense(), R)
        np.testing.assert_array_equal(diagonal, Q.diagonal())
    np.testing.assert_array_equal(storage.to_scipy().toarray(), R)

    def products(storage):
        return storage.left(x), storage.right(x), storage.row_sums(), storage.to_dense()

    on_host = products(storage)
    assert all(type(result) is np.ndarray for result in on_host)
    for results in (on_host, jax.jit(products)(storage)):
        for result, expected in zip(results, (x @ R, x @ R.T, R.sum(1), R), strict=True):
            np.testing.assert_allclose(result, expected, atol=1e-13)


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize("n", [3, 400])
def test_repeated_edges_add_up_in_a_batch(n, xp):
    rng = np.random.default_rng(1)
    sources = np.tile(rng.integers(n, size=60), 2)
    targets = (sources + np.tile(rng.integers(1, n, size=60), 2)) % n
    rates = rng.random((2, 120))
    expected = np.zeros((2, n, n))
    np.add.at(expected, (slice(None), sources, targets), rates)
    np.testing.assert_allclose(
        from_edges(n, sources, targets, xp.asarray(rates)).to_dense(), expected
    )


def test_a_stray_entry_off_the_diagonals_is_kept():
    Q = lattice(100, 100).tolil()
    Q[1234, 4321] = 0.5
    assert from_scipy(Q)[0].to_scipy()[1234, 4321] == 0.5


def test_patterns_compare_by_content():
    first, again, other = (from_scipy(irregular(300, seed))[0] for seed in (0, 0, 1))
    assert jax.tree.structure(first) == jax.tree.structure(again) != jax.tree.structure(other)
