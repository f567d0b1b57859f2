import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import invprob as ip
from invprob import mixtures

# Two components seen through a noisy channel: the first share w shows as 0.2 + 0.7 w.
CHANNEL = np.array([[0.9, 0.2], [0.1, 0.8]])


def test_weights_in_closed_form():
    fit = mixtures.fit_weights(CHANNEL, [41, 59])
    assert fit.weights == pytest.approx([0.3, 0.7])
    assert fit.loglik == pytest.approx(41 * np.log(0.41) + 59 * np.log(0.59))
    assert 0 <= fit.gap < 1e-9
    assert mixtures.fit_weights(CHANNEL, [99, 1]).weights.tolist() == [1, 0]
    assert "2 of 2 components" in repr(fit)


def test_one_component_duplicates_and_any_scale():
    table = np.random.default_rng(0).random((200, 5)) ** 3
    fit = mixtures.fit_weights(table)
    one = mixtures.fit_weights(table[:, :1])
    assert (one.weights[0], one.loglik) == pytest.approx((1, np.log(table[:, 0]).sum()))
    twice = mixtures.fit_weights(np.hstack([table, table, 0 * table]))
    assert twice.weights.reshape(3, 5).sum(0) == pytest.approx(fit.weights)
    for scale in (1e-20, 1e-300, 1e300):
        scaled = mixtures.fit_weights(table * scale)
        assert scaled.weights == pytest.approx(fit.weights)
        assert scaled.loglik == pytest.approx(fit.loglik + 200 * np.log(scale))
    assert mixtures.fit_weights(table, np.full(200, 1e-20)).weights == pytest.approx(fit.weights)
    logged = mixtures.fit_weights(np.log(table) - 5000, log=True)
    assert logged.loglik == pytest.approx(fit.loglik - 1e6, abs=1e-6)


def test_a_thousand_bins_beat_expectation_maximisation():
    x = np.linspace(0, 1, 1000)
    table = stats.norm.pdf(x[:, None], x, 0.02)
    counts = np.random.default_rng(1).poisson(table[:, [300, 330, 700]].sum(1) + 0.1)
    fit, weights = mixtures.fit_weights(table, counts), np.full(1000, 1e-3)
    for _ in range(200):
        weights *= (counts / (table @ weights)) @ table / counts.sum()
    assert fit.loglik > counts @ np.log(table @ weights)
    assert fit.gap < 1e-6


def test_pandas_is_aligned_by_label():
    table = pd.DataFrame(CHANNEL, index=["heads", "tails"], columns=["a", "b"])
    fit = mixtures.fit_weights(table, pd.Series({"tails": 59, "heads": 41}))
    assert fit.weights["a"] == pytest.approx(0.3)


def test_derivatives_hold_empty_components_empty():
    table = np.column_stack([CHANNEL, [0.1, 0.1]])

    def share(heads):
        return mixtures.fit_weights(table, jnp.array([heads, 59.0])).weights[0]

    def everything(heads):
        return share(heads), jax.grad(share)(heads), jax.hessian(share)(heads)

    value, slope, bend = jax.jit(jax.vmap(everything))(jnp.array([41.0, 1e4, -1.0]))
    assert (value[0], slope[0], bend[0]) == pytest.approx((0.3, 59e-4 / 0.7, -118e-6 / 0.7))
    assert (value[1], slope[1]) == pytest.approx((1, 0))
    assert np.isnan(value[2])
    slope = jax.jit(jax.grad(lambda L: mixtures.fit_weights(L, [41, 59]).loglik))(table)
    assert np.asarray(slope) == pytest.approx(100 * np.array([[0.3, 0.7, 0]] * 2))


def test_bounds_are_the_likelihood_ratio_interval():
    def drop(q):
        return 41 * np.log(0.41 / q) + 59 * np.log(0.59 / (1 - q)) - stats.chi2.ppf(0.95, 1) / 2

    ends = [(optimize.brentq(drop, 0.41, far) - 0.2) / 0.7 for far in (0.01, 0.99)]
    bounds = mixtures.weight_bounds(CHANNEL, [1, 0], [41, 59])
    assert (bounds.lower, bounds.upper) == pytest.approx(ends, abs=1e-5)


def test_bounds_show_what_is_not_identified():
    table = np.column_stack([CHANNEL, CHANNEL.mean(1), [0, 0]])
    bounds = mixtures.weight_bounds(table, np.eye(4), [41e6, 59e6])
    assert bounds.lower == pytest.approx([0, 0.4, 0, 0], abs=1e-3)
    assert bounds.upper == pytest.approx([0.3, 0.7, 0.6, 0], abs=1e-3)
    unseen = mixtures.weight_bounds(table, [0, 0, 0, 1], [41, 59]).upper
    assert unseen == pytest.approx(-np.expm1(-stats.chi2.ppf(0.95, 1) / 200), rel=1e-5)


@pytest.mark.parametrize(
    ("table", "counts", "message"),
    [
        ([[1, np.nan]], None, r"likelihoods\[0, 1\] is nan"),
        ([[1, -1]], None, "log=True"),
        ([[1, np.inf]], None, "finite"),
        ([[1, 1], [0, 0]], None, "Observation 1 is impossible"),
        ([1, 2], None, "a row for each observation"),
        (np.ones((0, 3)), None, "a row for each observation"),
        (CHANNEL, [1], "give 2 numbers"),
        (CHANNEL, [0, 0], "sum to 0"),
        (CHANNEL, [1, -1], r"frequencies\[1\]"),
        (np.broadcast_to(1.0, (5000, 5000)), None, "at most"),
    ],
)
def test_bad_input_is_named(table, counts, message):
    with pytest.raises(ip.InvprobError, match=message):
        mixtures.fit_weights(table, counts)
