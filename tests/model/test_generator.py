import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import invprob as ip
from invprob._model.arrays import checked

Q = np.array([[-3.0, 1, 2], [0, -4, 4], [5, 0, -5]])


def test_every_way_to_give_a_generator():
    frame = pd.DataFrame(Q, index=list("abc"), columns=list("abc"))
    table = {("a", "b"): 1, ("a", "c"): 2, ("b", "c"): 4, ("c", "a"): 5}
    for G in (
        *map(
            ip.Generator,
            (Q.tolist(), jax.numpy.asarray(Q), sparse.coo_matrix(Q), frame[list("cab")]),
        ),
        ip.Generator(frame.iloc[::-1], states=list("abc")),
        ip.Generator.from_columns(Q.T),
        ip.Generator.from_rates(table),
        ip.Generator.from_rates(Q + np.eye(3)),
        ip.Generator.from_edges([0, 0, 1, 2, 2], [1, 2, 2, 0, 0], [1, 2, 4, 2, 3], states=3),
    ):
        np.testing.assert_array_equal(G.matrix, Q)


def test_a_small_leak_survives_beside_fast_rates():
    G = ip.Generator.from_rates({("a", "b"): 1e10, ("b", "a"): 1e10}, loss={"b": 2e-10})
    np.testing.assert_allclose(ip.forward(G, [1, 0], 1e10).sum(), np.exp(-1), rtol=1e-10)


def test_later_changes_to_the_input_do_not_reach_a_generator():
    matrix = Q.copy()
    G = ip.Generator(matrix)
    matrix[:] = 0
    np.testing.assert_array_equal(G.matrix, Q)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (Q.T, "Generator.from_columns"),
        (Q - np.eye(3), "lossy=True"),
        (Q / 10 + np.eye(3), "chains.Chain"),
        (Q * [1, np.nan, 1], "from state 0 to state 1 is nan"),
        (np.diag([np.inf, 0]), "finite"),
        ([[-1e308, 1e308, 1e308], [0, 0, 0], [0, 0, 0]], "finite"),
        (Q[:2], "square"),
        (np.zeros((0, 0)), "at least one state"),
        ([[0, 0], [0]], "rectangular"),
        (Q + 0j, "real"),
        ({(0, 1): 1}, "from_rates"),
        (pd.DataFrame(Q, index=list("abc"), columns=list("abd")), "same states"),
    ],
)
def test_bad_matrices_name_the_cause(matrix, message):
    with pytest.raises(ip.InputError, match=message):
        ip.Generator(matrix)


def test_labels_are_never_read_as_positions():
    G = ip.Generator(Q, states=[2, 1, 0])
    assert ip.forward(G, pd.Series({0: 1.0, 1: 0.0, 2: 0.0}), 0.0).tolist() == [0, 0, 1]
    with pytest.raises(ip.InputError, match="no entry for 2"):
        ip.forward(G, pd.Series({0: 1.0, 1: 0.0}), 1.0)
    with pytest.raises(ip.InputError, match="twice"):
        ip.Generator(Q, states=[1, 1, 2])


def test_likelihoods_match_scipy():
    mean, data = np.array([1.0, 2, 3]), np.array([2, np.nan, 0])
    cov = np.array([[2, 1, 0.5], [1, 2, 0], [0.5, 0, 1]])
    expected = [
        (ip.Gaussian(sigma=0.3, relative=0.2), stats.norm.logpdf([2, 0], [1, 3], [0.5, 0.3]).sum()),
        (ip.Gaussian(cov=cov), stats.multivariate_normal.logpdf([2, 0], [1, 3], cov[::2, ::2])),
        (ip.Poisson(background=0.5), stats.poisson.logpmf([2, 0], [1.5, 3.5]).sum()),
    ]
    for noise, value in expected:
        np.testing.assert_allclose(noise.loglik(mean, data), value, rtol=1e-12)


def test_a_failed_check_under_jit_is_nan_even_for_a_mask():
    one_hot = jax.jit(lambda k: checked(1.0 * (jax.numpy.arange(3) == k), k < 3, str))
    assert np.isnan(one_hot(5)).all() and one_hot(1).tolist() == [0, 1, 0]
