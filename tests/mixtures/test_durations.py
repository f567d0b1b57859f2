import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import invprob as ip
from invprob import mixtures

# Births at rate 2, so the state after a time t is Poisson with mean 2 t.
N = 60
BIRTHS = ip.Generator.from_rates(2 * np.eye(N, k=1))
START = np.eye(N)[0]
DECAY = [[-3.0, 3.0], [0.0, 0.0]]


@pytest.mark.parametrize("shape", [0.3, 4.0, 1e4])
def test_a_gamma_duration_gives_negative_binomial_births(shape):
    p = mixtures.emergent(BIRTHS, START, stats.gamma(shape, scale=2 / shape))
    exact = stats.nbinom.pmf(range(N - 1), shape, shape / (shape + 4))
    assert abs(p[:-1] - exact).sum() < 1e-8


def test_an_exponential_duration_is_right_far_into_the_tail():
    for law in (mixtures.Exponential(0.005), stats.expon(scale=0.005)):
        p = mixtures.emergent(BIRTHS, START, law)
        assert p[:-1] == pytest.approx(stats.geom.pmf(range(1, N), 1 / 1.01), rel=1e-11, abs=0)


@pytest.mark.parametrize(
    ("law", "survival"),
    [
        (0.5, np.exp(-1.5)),
        (mixtures.Discrete([0, 1], [0.25, 0.75]), 0.25 + 0.75 * np.exp(-3)),
        (stats.uniform(0, 2), -np.expm1(-6) / 6),
        (stats.triang(0.5, 0, 2), (np.expm1(-3) / 3) ** 2),
        (stats.levy(scale=0.1), np.exp(-np.sqrt(0.6))),
        (stats.expon(1, 2), np.exp(-3) / 7),
    ],
)
def test_survival_is_the_laplace_transform_of_the_law(law, survival):
    p = mixtures.emergent(DECAY, [[1, 0], [4, 1]], law)
    assert np.asarray(p)[:, 0] == pytest.approx([survival, 4 * survival], abs=1e-8)


def test_labels_and_gradients():
    Q = pd.DataFrame(DECAY, index=["a", "b"], columns=["a", "b"])
    p = mixtures.emergent(Q, pd.Series({"b": 0, "a": 1}), mixtures.Exponential(1))
    assert p["a"] == pytest.approx(0.25)
    slope = jax.jit(
        jax.grad(lambda T: mixtures.emergent(DECAY, [1, 0], mixtures.Exponential(T))[0])
    )
    assert slope(1.0) == pytest.approx(-3 / 16)

    def survival(rate):
        G = ip.Generator.from_rates({(0, 1): rate})
        return mixtures.emergent(G, [1, 0], stats.gamma(2))[0]

    assert jax.jit(jax.grad(survival))(3.0) == pytest.approx(-2 / 4**3)


@pytest.mark.parametrize("law", [mixtures.Exponential(1.0), stats.gamma(3, scale=0.3)])
def test_the_injected_spectrum_is_recovered(law):
    start = np.zeros(N)
    start[[2, 20]] = 6e4, 4e4
    a, scale = (1, 1.0) if isinstance(law, mixtures.Exponential) else (3, 0.3)
    births = stats.nbinom.pmf(range(N), a, 1 / (1 + 2 * scale))
    exact = np.convolve(start, births)[:N]
    exact[-1] += 1e5 - exact.sum()
    assert mixtures.injected(BIRTHS, exact, law).estimate == pytest.approx(start, abs=0.1)
    counts = np.random.default_rng(0).poisson(exact)
    found = mixtures.injected(BIRTHS, counts, law, noise=ip.Poisson(), sums=[range(10)])
    assert (found.lower <= start).all()
    assert (start <= found.upper).all()
    assert 5.8e4 < found.sum_lower[0] < 6e4 < found.sum_upper[0] < 6.2e4
    with pytest.raises(ip.ImpossibleError, match="may be too long"):
        mixtures.injected(BIRTHS, exact, mixtures.Exponential(5))


def test_the_duration_of_births_is_thyrions_mixture():
    counts = dict(enumerate([7840, 1317, 239, 42, 14, 4, 4, 1]))
    fit = mixtures.fit_duration(BIRTHS, {0: 5}, counts)
    assert fit.loglik == pytest.approx(-5340.703464319517, abs=1e-6)
    assert fit.gap < 1e-6
    assert fit.support[-1] == pytest.approx(2.5618 / 2, abs=1e-3)


def test_two_durations_are_recovered_from_their_spectrum():
    law = mixtures.Discrete([1.0, 9.0], [0.7, 0.3])
    counts = 1e4 * np.asarray(mixtures.emergent(BIRTHS, START, law))
    fit = mixtures.fit_duration(BIRTHS, START, counts, longest=20)
    assert fit.weights[fit.support < 4].sum() == pytest.approx(0.7, abs=1e-4)
    mean = fit.bounds(lambda t: t)
    assert mean.estimate == pytest.approx(3.4, rel=1e-4)
    assert 3.3 < mean.lower < 3.4 < mean.upper < 3.5


def test_durations_are_found_on_every_time_scale():
    G = ip.Generator.from_rates({(0, 1): 1e9, (1, 2): 1e-12})
    counts = np.array([5, 30, 65])
    fit = mixtures.fit_duration(G, {0: 1}, counts)
    assert fit.loglik == pytest.approx(counts @ np.log(counts / 100), abs=1e-8)


def test_lost_particles_tell_the_duration():
    def fit(rate):
        return mixtures.fit_duration(ip.Generator([[-rate]], lossy=True), [1], [30], lost=70)

    survival = fit(2.0).bounds(lambda t: np.exp(-2 * t))
    assert survival.estimate == pytest.approx(0.3)
    assert 0.2 < survival.lower < survival.upper < 0.4


def test_a_duration_has_a_gradient():
    def duration(rate):
        G = ip.Generator.from_rates(rate * np.eye(12, k=1))
        return mixtures.fit_duration(G, {0: 1}, {3: 10}).support[0]

    assert jax.value_and_grad(duration)(2.0) == pytest.approx((1.5, -0.75), rel=1e-5)


@pytest.mark.parametrize(("seen", "mean"), [(0, 1.0), (7, 1.0), (50, 1e4), (40, 0.1)])
def test_the_posterior_of_a_duration_is_conjugate(seen, mean):
    found = mixtures.duration_posterior(BIRTHS, START, mixtures.Exponential(mean), seen)
    exact = stats.gamma(seen + 1, scale=1 / (2 + 1 / mean))
    assert found.mean == pytest.approx(exact.mean())
    assert (found.lower, found.upper) == pytest.approx(exact.interval(0.95), rel=1e-5)
    assert found.evidence == pytest.approx(
        stats.geom.pmf(seen + 1, 1 / (1 + 2 * mean)), rel=1e-6, abs=0
    )


def test_a_discrete_prior_and_a_likelihood():
    prior = mixtures.Discrete([1, 0], [0.5, 0.5])
    found = mixtures.duration_posterior(DECAY, [1, 0], prior, likelihood=[1, 0])
    assert found.weights[0] == pytest.approx(1 / (1 + np.exp(-3)))
    assert (found.median, found.upper) == (0, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mixtures.emergent(DECAY, [1, 0], stats.norm(1, 1)), "negative values"),
        (lambda: mixtures.emergent(DECAY, [1, 0], [1, 2]), "must be mixtures.Exponential"),
        (lambda: mixtures.emergent(DECAY, [1, 0], stats.poisson(2)), "continuous"),
        (lambda: mixtures.emergent(DECAY, [1, 0], -1), "value -1"),
        (lambda: mixtures.Exponential(np.nan), "positive"),
        (lambda: mixtures.Discrete([1, 2], [1, 1]), "sum to 2"),
        (lambda: mixtures.fit_duration(DECAY, [0, 1], [1, 1]), "observation 0"),
        (lambda: mixtures.fit_duration(DECAY, [0, 0], [1, 1]), "empty"),
        (lambda: mixtures.duration_posterior(DECAY, [0, 1], stats.expon(), 0), "No duration"),
        (lambda: mixtures.duration_posterior(DECAY, [0, 1], stats.expon()), "what was seen"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ip.InvprobError, match=message):
        call()
