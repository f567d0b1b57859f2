import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import invprob as ip
from cases.benchmarks.models import line
from tests.chains import exact

from_rates = ip.Generator.from_rates


@pytest.mark.parametrize("dense", [False, True])
def test_climbing_against_a_drift(dense):
    rates = exact.birth_death(40, 0.1, 0.9)
    result = ip.absorption(from_rates(rates.toarray() if dense else rates), into=39)
    assert_allclose(result.mean, exact.hitting_times(rates.toarray(), 39), rtol=1e-13)
    assert (result.probability == 1).all()


def test_erlang_time_with_loss_as_the_last_step():
    G = from_rates({(0, 1): 2.0, (1, 2): 2.0}, loss={2: 2.0})
    result, law = ip.absorption(G, [5.0, 0, 0]), stats.gamma(3, scale=0.5)
    t = np.array([1e-8, 0.7, 100.0])
    assert_allclose([result.mean, result.lost, result.probability], [1.5, 5, 1])
    assert_allclose(result.density(t), law.pdf(t), rtol=1e-10)
    assert_allclose(result.cdf(t), law.cdf(t), rtol=1e-10)
    assert_allclose(result.survival(t), law.sf(t), rtol=1e-10)
    assert_allclose(ip.absorption(G).cdf(0.7), stats.gamma([3, 2, 1], scale=0.5).cdf(0.7))


def test_competing_ends_and_a_trap():
    G = from_rates(
        {("a", "end"): 1, ("a", "x"): 2, ("x", "y"): 1, ("y", "x"): 1, ("b", "end"): 4},
        loss={"a": 1},
    )
    result = ip.absorption(G)
    assert_allclose(result.mean, [np.inf, 0, np.inf, np.inf, 0.25])
    assert_allclose(result.probability, [0.5, 1, 0, 0, 1])
    assert result.to_frame().loc["a"].tolist() == [np.inf, 0.5, 0.25, 0.25]
    assert ip.absorption(G, "b").mean == 0.25
    assert ip.absorption(G, {"a": 1e-9, "b": 1}).mean == np.inf
    framed = ip.absorption(from_rates({("a", "b"): 2}).to_frame())
    assert (framed.mean["a"], framed.ends.loc["a", "b"]) == (0.5, 1)
    assert "ends in end" in repr(ip.absorption(G, "a"))


def test_refusals():
    with pytest.raises(ip.ImpossibleError, match="into="):
        ip.absorption([[-1, 1], [1, -1]], 0)
    with pytest.raises(ip.InputError, match="empty"):
        ip.absorption([[-1, 1], [0, 0]], [0, 0])
    with pytest.raises(ip.AccuracyError, match="float64"):
        ip.absorption(from_rates(exact.birth_death(500, 0.1, 0.9)), into=499)


def test_batch():
    rate = np.array([1.0, 2.0, 4.0])
    result = ip.absorption(from_rates({(0, 1): rate, (0, 2): 1.0}), np.eye(3)[:2, None])
    assert_allclose(result.mean, [1 / (rate + 1), 0 * rate])
    assert_allclose(result.ends[0, :, 1], rate / (rate + 1))


def test_sparse_walk_and_its_gradient():
    n = 1000
    sources, targets = exact.birth_death(n, 1.0, 1.0).nonzero()

    def ruin(rate, start):
        G = ip.Generator.from_edges(sources, targets, rate * np.ones(len(sources)), states=n)
        result = ip.absorption(G, start, into=[0, n - 1])
        return result.mean, result.ends[-1]

    mean = 300 * 699 / 4
    assert_allclose(ruin(2.0, 300), [mean, 300 / 999], rtol=1e-12)
    (value, _), slope = jax.jit(jax.value_and_grad(ruin, has_aux=True))(2.0, 300)
    assert_allclose([value, slope], [mean, -mean / 2], rtol=1e-9)


def test_second_derivatives():
    def ours(x):
        result = ip.absorption(jnp.array([[-x[0] - x[1], x[0], x[1]], [0, 0, 0], [0, 0, 0]]), 0)
        return jnp.stack([result.mean, result.ends[1]])

    def truth(x):
        total = x[0] + x[1]
        return jnp.stack([1 / total, x[0] / total])

    x = jnp.array([0.5, 2.0])
    assert_allclose(jax.jit(jax.hessian(ours))(x), jax.jit(jax.hessian(truth))(x), atol=1e-11)


@pytest.mark.parametrize("n", [129, 130, 1000])
def test_a_long_line_keeps_every_digit_of_its_rarest_state(n):
    random = np.random.default_rng(n)
    up, down = random.uniform(0.5, 1, n - 1), random.uniform(1, 1.5, n - 1)
    scale = 10 ** random.uniform(-8, 8, n - 1)
    Q = line(up * scale, down * scale)
    weights = np.append(1.0, np.cumprod(up / down))
    assert_allclose(ip.stationary(Q), weights / weights.sum(), rtol=1e-12)
    # The mean time from k + 1 down to k is the weight above k over the flow between them.
    steps = weights[::-1].cumsum()[::-1][1:] / (weights[:-1] * up * scale)
    stopped = line(np.append(0.0, (up * scale)[1:]), down * scale)
    assert_allclose(ip.absorption(stopped, into=0).mean, np.append(0.0, steps.cumsum()), rtol=1e-12)


def test_a_long_batch_of_tiny_stationary_laws():
    rates = 10 ** np.random.default_rng(0).uniform(-20, 0, (300, 3, 3))
    rates[7, :, 0] = 0.0
    # The tree theorem: each state's weight is that of the three trees that lead into it.
    trees = [
        rates[:, j, i] * (rates[:, k, i] + rates[:, k, j]) + rates[:, j, k] * rates[:, k, i]
        for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1))
    ]
    expected = np.transpose(trees / np.sum(trees, axis=0))
    assert_allclose(ip.stationary(from_rates(rates)), expected, rtol=1e-13)
