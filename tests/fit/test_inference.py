import numpy as np
import pytest
from scipy import optimize, stats

import invprob as ip
from invprob import fit
from invprob.fit import _optimise
from tests.fit.panels import COLUMNS, ILLNESS, RATES, illness, two_states

DATA = illness(effect=0.04)
DECAY = {**COLUMNS, "transitions": [("a", "b")]}
HALF_CHI2 = stats.chi2.ppf(0.95, 1) / 2


def test_intervals_cover_the_truth():
    truth, covered = np.array(list(RATES.values())), []
    P = ip.transition(ip.Generator.from_rates(RATES), 3.0)[0]
    for seed in range(200):
        result = fit.panel(illness(500, seed), **ILLNESS)
        table, later = result.to_frame(), result.transition(3.0).to_frame().loc[1]
        inside = [(t["lower"] < x) & (x < t["upper"]) for t, x in ((table, truth), (later, P))]
        covered.append(np.concatenate(inside))
    assert 0.93 <= np.mean(covered, 0)[:4].mean() <= 0.97
    assert 0.93 <= np.mean(covered, 0)[4:].mean() <= 0.97


def test_profile_of_one_rate_is_the_binomial_one():
    def fall(rate):
        return (
            stats.binom.logpmf(3, 20, 0.15)
            - stats.binom.logpmf(3, 20, -np.expm1(-rate))
            - HALF_CHI2
        )

    row = fit.panel(two_states(17, 3), **DECAY).profile().loc["a -> b"]
    assert row["lower"] == pytest.approx(optimize.brentq(fall, 1e-3, 0.16), rel=1e-3)
    assert row["upper"] == pytest.approx(optimize.brentq(fall, 0.17, 3), rel=1e-3)


def test_profile_maximises_over_the_other_parameters():
    result = fit.panel(DATA, **ILLNESS)
    for limit in result.profile((2, 1)).loc["2 -> 1", ["lower", "upper"]]:
        held = fit.panel(DATA, **ILLNESS, fixed={(2, 1): limit})
        assert result.loglik - held.loglik == pytest.approx(HALF_CHI2, abs=2e-3)
        assert held.lr_test(result).p_value == pytest.approx(0.05, abs=2e-4)


def test_a_rate_of_zero_and_a_rate_without_bound():
    never = fit.panel(two_states(50, 0), **DECAY)
    assert never.converged and never.boundary == ("a -> b",)
    assert never.generator.matrix[0, 1] == 0
    limits = never.profile().iloc[0]
    assert (limits["lower"], limits["upper"]) == (0, pytest.approx(HALF_CHI2 / 50, rel=1e-3))
    always = fit.panel(two_states(0, 50), **DECAY)
    assert always.converged and always.boundary == ("a -> b",)
    limits = always.profile().iloc[0]
    assert limits["lower"] == pytest.approx(-np.log(-np.expm1(-HALF_CHI2 / 50)), rel=1e-3)
    assert limits["upper"] == np.inf


def test_an_infinite_effect_is_named_and_the_rest_keep_their_errors():
    data = two_states(110, 30)
    result = fit.panel(data.assign(immune=data["subject"] < 40), **DECAY, covariates="immune")
    assert result.boundary == ("a -> b: immune",) and not result.unidentified
    assert "a -> b: immune" in result.notes[-1]
    assert result.to_frame().loc["a -> b", "se"] == pytest.approx(np.sqrt(0.3 / 70), rel=1e-3)


def test_collinear_covariates_are_named():
    data = DATA.assign(months=12 * DATA["age"], one=0.1)
    single = fit.panel(data, **ILLNESS, covariates={(1, 2): "age"})
    result = fit.panel(data, **ILLNESS, covariates={(1, 2): "age + months + one"})
    assert result.unidentified == ("1 -> 2: age", "1 -> 2: months", "1 -> 2: one")
    np.testing.assert_allclose(result.to_frame()["se"][:4], single.to_frame()["se"][:4], rtol=1e-3)
    at = {"age": 60, "months": 720}
    np.testing.assert_allclose(result.rates(at).se, single.rates({"age": 60}).se, rtol=1e-3)
    assert np.isnan(result.rates({"age": 60}).se.loc[1, 2])


def test_a_state_never_visited_is_named():
    result = fit.panel(DATA, **{**ILLNESS, "transitions": [*RATES, (4, 2), (2, 5)]})
    base = fit.panel(DATA, **ILLNESS)
    assert result.loglik == pytest.approx(base.loglik, abs=1e-6)
    assert np.isfinite(result.generator.matrix).all()
    assert (result.unidentified, result.boundary) == (("4 -> 2",), ("2 -> 5",))
    assert "State 4 is never visited." in result.summary()
    np.testing.assert_allclose(result.to_frame()["se"][:4], base.to_frame()["se"], rtol=1e-3)


def test_likelihood_ratios_need_nested_fits_of_the_same_rows():
    base = fit.panel(DATA, **ILLNESS)
    with pytest.raises(ip.InputError, match="different data"):
        base.lr_test(fit.panel(DATA.iloc[:-2], **ILLNESS, fixed={(2, 1): 0.2}))
    with pytest.raises(ip.InputError, match="special case"):
        base.lr_test(base)


def test_a_search_that_is_cut_short_says_so(monkeypatch):
    monkeypatch.setattr(_optimise, "MOST_STEPS", 1)
    steps = []
    with pytest.warns(UserWarning, match="did not converge"):
        result = fit.panel(DATA, **ILLNESS, progress=lambda *step: steps.append(step))
    assert not result.converged and "DID NOT CONVERGE" in result.summary()
    assert steps[0][1] <= result.loglik


def test_the_search_leaves_a_saddle_and_follows_a_bent_valley():
    def saddle(x, _):
        slope = np.array([x[0] - x[0] ** 3, -x[1]])
        value = x[0] ** 2 / 2 - x[0] ** 4 / 4 - x[1] ** 2 / 2
        return _optimise.Point(x, value, slope, np.diag([3 * x[0] ** 2 - 1, 1.0]))

    def valley(x, second):
        curvature = optimize.rosen_hess(x) if second else None
        return _optimise.Point(x, -optimize.rosen(x), -optimize.rosen_der(x), curvature)

    for function, start, best in (
        (saddle, [0.0, 0.0], [1, 0]),
        (valley, [-1.2, 1, -1.2], [1, 1, 1]),
    ):
        found = _optimise.maximise(function, np.array(start))
        assert found.converged
        np.testing.assert_allclose(abs(found.point.x), best, atol=1e-6)
