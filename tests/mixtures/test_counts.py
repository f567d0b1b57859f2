import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import invprob as ip
from invprob import mixtures

# Thyrion's claims per policy (1961), and Corbet's butterflies per species (1943).
CLAIMS = np.array([7840, 1317, 239, 42, 14, 4, 4, 1])
SPECIES = [118, 74, 44, 24, 29, 22, 20, 19, 20, 15, 12, 14, 6, 12, 6, 9, 9, 6, 10, 10, 11, 5, 3, 3]


def room_left(fit, values, counts, rates, exposure=1.0):
    """The log-likelihood by SciPy, and Jensen's bound on what any of `rates` could add."""
    values, exposure = np.reshape(values, (-1, 1)), np.reshape(exposure, (-1, 1))
    fitted = stats.poisson.pmf(values, exposure * fit.support) @ fit.weights
    ratios = (counts / fitted) @ stats.poisson.pmf(values, exposure * rates) / np.sum(counts)
    return counts @ np.log(fitted), np.sum(counts) * np.log(ratios.max())


def test_thyrion():
    fit = mixtures.fit_poisson(range(8), CLAIMS)
    assert fit.loglik == pytest.approx(-5340.703464319517, abs=1e-6)
    assert fit.gap < 1e-6
    assert fit.support == pytest.approx([0, 0.2326, 0.3529, 2.5618], abs=5e-3)
    value, room = room_left(fit, range(8), CLAIMS, np.linspace(0, 7, 5001))
    assert value == pytest.approx(fit.loglik, abs=1e-8)
    assert room < 1e-3
    assert mixtures.fit_poisson(np.repeat(range(8), CLAIMS)).loglik == pytest.approx(fit.loglik)
    assert mixtures.poisson_pmf(range(8), fit) == pytest.approx(fit.fitted)
    assert CLAIMS @ fit.posterior / CLAIMS.sum() == pytest.approx(fit.weights)
    assert "4 rates" in repr(fit)


def test_corbet():
    fit = mixtures.fit_poisson(range(1, 25), SPECIES, truncated=(1, 24), rate_bounds=(0.001, 40))
    assert fit.loglik == pytest.approx(-1358.3917889240315, abs=1e-6)
    assert fit.support == pytest.approx([0.001, 1.1472, 4.4547, 8.8590, 18.6686], abs=5e-3)
    free = mixtures.fit_poisson(range(1, 25), SPECIES, truncated=(1, 24))
    assert fit.loglik < free.loglik < fit.loglik + 1e-4
    assert max(fit.gap, free.gap) < 1e-6


@pytest.mark.parametrize("value", [0, 1, 7, 10**6, 10**12])
def test_one_value_is_one_atom(value):
    fit = mixtures.fit_poisson([value], [1e-20], exposure=4)
    assert fit.support == pytest.approx([value / 4])
    if value < 1e9:
        assert fit.loglik * 1e20 == pytest.approx(stats.poisson.logpmf(value, value))


def test_atoms_are_exact_near_zero_and_between_close_bounds():
    assert mixtures.fit_poisson([0, 1], [3213, 1]).support == pytest.approx([1 / 3214])
    assert mixtures.fit_poisson([1, 2], rate_bounds=(1.49, 1.52)).support == pytest.approx([1.5])


def test_zero_truncation_in_closed_form():
    fit = mixtures.fit_poisson([2], [10], truncated=(1, None))
    assert fit.support == pytest.approx([2 + special.lambertw(-2 * np.exp(-2)).real])


def test_a_thousand_values_and_an_outlier():
    rng = np.random.default_rng(0)
    values, counts = np.unique(
        [*rng.poisson(rng.uniform(0, 1000, 20_000)), 10**6], return_counts=True
    )
    fit = mixtures.fit_poisson(values, counts)
    value, room = room_left(fit, values, counts, np.linspace(0, 33, 700) ** 2)
    assert value == pytest.approx(fit.loglik, abs=1e-6)
    assert fit.gap < 1e-5
    assert room < 1e-2
    assert (fit.support[-1], fit.weights[-1]) == pytest.approx((1e6, 1 / 20_001))


def test_each_count_may_have_its_own_exposure():
    rng = np.random.default_rng(1)
    exposure = 10 ** rng.uniform(-1, 2, 200)
    values = rng.poisson(exposure * rng.choice([0.5, 3], 200))
    fit = mixtures.fit_poisson(values, exposure=exposure)
    value, room = room_left(fit, values, np.ones(200), np.linspace(0, 6, 2000) ** 2, exposure)
    assert value == pytest.approx(fit.loglik)
    assert room < 1e-4


def test_a_gamma_rate_gives_negative_binomial_counts():
    for shape in (0.2, 1, 300):
        chances = mixtures.poisson_pmf(range(60), stats.gamma(shape, scale=3 / shape), exposure=2)
        assert chances == pytest.approx(stats.nbinom.pmf(range(60), shape, shape / (shape + 6)))


def test_bounds_on_the_law():
    fit = mixtures.fit_poisson(range(8), CLAIMS)
    # The chance of no claim is a mean over the law, and the data give it as a binomial share.
    none = fit.bounds(lambda rate: np.exp(-rate))
    share = stats.binomtest(7840, 9461).proportion_ci(method="wilson")
    assert (none.lower, none.upper) == pytest.approx(share, abs=3e-4)
    mean = fit.bounds(lambda rate: rate)
    assert mean.lower == pytest.approx(2028 / 9461 - 1.96 * np.sqrt(0.289 / 9461), abs=1e-3)
    assert mean.upper == np.inf
    cdf = fit.cdf([-1, 0, 5])
    assert cdf.lower[:2] == pytest.approx(0, abs=1e-6)
    assert cdf.upper[0] == 0
    assert fit.weights[0] < cdf.upper[1] < share.high
    assert cdf.lower[2] > 0.99


def test_derivatives_of_the_atoms():
    def mean_and_loglik(counts):
        fit = mixtures.fit_poisson([0, 1, 2, 9], counts)
        return jnp.array([fit.support @ fit.weights, fit.loglik])

    counts = np.array([30.0, 40, 20, 10])
    slope = jax.jit(jax.jacrev(mean_and_loglik))(counts)
    # The fitted law always has the sample's mean.
    assert np.asarray(slope[0]) == pytest.approx((np.array([0, 1, 2, 9]) - 1.7) / 100, rel=1e-4)
    fitted = mixtures.fit_poisson([0, 1, 2, 9], counts).fitted
    assert np.asarray(slope[1]) == pytest.approx(np.log(fitted), rel=1e-4)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([], {}, "at least one"),
        ([1.5], {}, "whole numbers"),
        ([-1], {}, "whole numbers"),
        ([np.nan], {}, "is nan"),
        ([1e300], {}, "whole numbers"),
        ([0, 1], {"truncated": (1, None)}, "from 1"),
        ([1], {"truncated": True}, "least, greatest"),
        ([1], {"exposure": 0}, "exposure is 0"),
        ([900], {"rate_bounds": (0, 1)}, "observation 900"),
        (np.arange(1e5) ** 2, {}, "limit"),
    ],
)
def test_bad_input_is_named(values, options, message):
    with pytest.raises(ip.InvprobError, match=message):
        mixtures.fit_poisson(values, **options)
