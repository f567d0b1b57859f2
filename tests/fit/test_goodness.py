"""The goodness-of-fit test and the bootstrap."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.linalg import expm

import invprob as ip
from invprob import fit
from tests.fit.panels import COLUMNS, ILLNESS, RATES, illness, matrix, two_states

DECAY = {**COLUMNS, "transitions": [("a", "b")]}


def test_large_counts_give_pearsons_chi_square_test():
    rng, Q = np.random.default_rng(1), matrix(RATES)
    tables = {t: rng.multinomial([4000, 3000, 0], expm(Q * t)) for t in (1.0, 3.0)}
    result = fit.counts(tables)
    test, cells = result.goodness_of_fit(), result.expected().query("expected > 0")
    pearson = stats.chisquare(cells["observed"], cells["expected"], ddof=7)
    assert test.statistic == pytest.approx(pearson.statistic)
    assert test.expected_statistic == pytest.approx(4, abs=0.25)
    assert test.p_value == pytest.approx(pearson.pvalue, abs=0.03)
    assert test.headline() in result.summary()
    assert len(result.plot().figure.axes) == 2


def test_a_saturated_model_has_no_test():
    result = fit.panel(two_states(70, 30), **DECAY)
    assert np.isnan(result.goodness_of_fit().p_value) and "no test" in result.summary()


def test_exact_events_are_expected_as_their_summed_hazard():
    data = illness(exact_times=True)
    table = (
        fit.panel(data, **ILLNESS, exact_times=True, fixed=RATES).goodness_of_fit(by="sex").table
    )
    spent = (data.groupby("subject")["time"].shift(-1) - data["time"]).groupby(data["state"]).sum()
    for (source, target), rate in RATES.items():
        assert table.loc[(source, target), "expected"].sum() == pytest.approx(rate * spent[source])


def test_hidden_records_are_predicted_from_the_earlier_ones():
    rows = pd.DataFrame({"subject": 0, "time": [0, 1, 2], "state": [1, 2, 2]})
    fixed, errors = {(1, 2): 0.4, "1 seen as 2": 0.1}, np.array([[0.9, 0.1], [0, 1]])
    model = {"transitions": [(1, 2)], "misclassified": [(1, 2)], "initial": {1: 1.0}}
    table = fit.panel(rows, **COLUMNS, **model, fixed=fixed).goodness_of_fit().table
    P = expm([[-0.4, 0.4], [0, 0]])
    law = P[0] * errors[:, 1] / (P[0] @ errors[:, 1])
    np.testing.assert_allclose(table["expected"], [*P[0] @ errors, *law @ P @ errors])


def test_a_true_model_is_rejected_as_often_as_stated():
    tests = [fit.panel(illness(200, seed), **ILLNESS).goodness_of_fit() for seed in range(60)]
    assert stats.kstest([test.p_value for test in tests], "uniform").pvalue > 0.01


def test_a_wrong_model_is_rejected_and_a_large_panel_is_sampled():
    result = fit.panel(illness(1500, effect=0.15), **ILLNESS)
    assert "a sample of" in result.summary() and "fits badly" in result.summary()
    whole = result.goodness_of_fit(by="age", intervals=10_000)
    assert whole.table["observed"].sum() == pytest.approx(len(result.model.visits) - 1500)
    assert whole.table.loc[(1, 2), "residual"].is_monotonic_increasing


def test_the_bootstrap_resamples_whole_subjects():
    # Half the subjects never move and half always do, so their intervals are far from independent.
    subject, time = np.divmod(np.arange(100 * 5), 5)
    data = pd.DataFrame({"subject": subject, "time": time, "state": (subject < 50) * (time % 2)})
    model = {"transitions": "all", "shared": [[(0, 1), (1, 0)]], "exact_times": True}
    resampled = fit.panel(data, **COLUMNS, **model).bootstrap(400)
    # The rate is then the share of movers among the subjects.
    rate = resampled.rates().to_frame().iloc[0]
    assert rate["se"] == pytest.approx(0.05, rel=0.1)
    ends = stats.binom.interval(0.95, 100, 0.5)
    np.testing.assert_allclose(100 * rate[["lower", "upper"]], ends, atol=2)
    assert resampled.replicates.shape == (400, 2) and "400 bootstrap refits" in resampled.summary()
    with pytest.raises(ip.InputError, match="bootstrap needs 10"):
        fit.panel(two_states(3, 3), **DECAY).bootstrap()


def test_the_bootstrap_of_counts_keeps_a_zero_rate_uncertain():
    result = fit.counts([[90, 10, 0], [10, 70, 20], [0, 0, 0]])
    resampled = result.bootstrap(100)
    assert resampled.boundary == ("0 -> 2",) and np.isnan(resampled.to_frame()["se"]["0 -> 2"])
    assert resampled.transition(1).upper.loc[0, 2] > 0.025


def test_rates_that_end_at_zero_leave_half_a_degree_of_freedom():
    # The direct rate from 1 to 3 is free, but zero in truth. A refit absorbs only an excess.
    chain = matrix({(1, 2): 0.5, (2, 3): 0.5})
    test = fit.counts(1e6 * expm(chain), transitions=[(0, 1), (1, 2), (0, 2)]).goodness_of_fit()
    assert test.expected_statistic == pytest.approx(0.5, abs=0.08)


def test_a_thin_row_joins_its_neighbour():
    # Each third of the intervals has 60 from state a, and 6, 20 and 20 from state b.
    rows = [
        (f"{source} {start} {k}", start + step, state)
        for source, sizes in {"a": (60, 60, 60), "b": (6, 20, 20)}.items()
        for start, size in enumerate(sizes)
        for k in range(size)
        for step, state in enumerate((source, "ab"[k % 3 == 0]))
    ]
    data = pd.DataFrame(rows, columns=["subject", "time", "state"])
    result = fit.panel(data, **COLUMNS, transitions=[("a", "b"), ("b", "a")])
    observed = result.goodness_of_fit().table["observed"]
    totals = observed.groupby(level=[0, 2], sort=False).sum()
    assert sorted(totals["a"]) == [60, 60, 60] and sorted(totals["b"]) == [20, 26]
