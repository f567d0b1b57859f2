"""Long records, against a forward algorithm that runs through them in one piece."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import invprob as ip
from cases.ion_channel import run as channel
from invprob import fit
from invprob.fit._block_sum import BlockSum
from invprob.fit._families import FAMILIES
from invprob.fit._trace import TraceSum


def by_one_pass(values, Q, means, sds):
    """The log-likelihood from a stationary start, and the last filtered law."""
    P, law = linalg.expm(Q / channel.SAMPLES_PER_SECOND), linalg.null_space(Q.T)[:, 0]
    law, total = law / law.sum(), 0.0
    for densities in stats.norm.pdf(values[:, None], means, sds):
        law = law @ P * densities
        total, law = total + np.log(law.sum()), law / law.sum()
    return total, law


def test_an_ion_channel_is_fitted_exactly_and_drawn_readably():
    data = channel.recorded(60_000)
    result = fit.panel(data, **channel.MODEL)
    table = result.to_frame()
    means, sds = ([table["estimate"][f"{x} {s}"] for s in channel.STATES] for x in ("mean", "sd"))
    expected, last = by_one_pass(data["pA"].to_numpy(), result.generator.matrix, means, sds)
    assert result.converged and result.loglik == pytest.approx(expected, abs=1e-6)
    np.testing.assert_allclose(result.smooth().iloc[-1], last, atol=1e-9)
    truth = pd.Series({f"{a} -> {b}": rate for (a, b), rate in channel.RATES.items()})
    assert ((table["estimate"] - truth).abs() / table["se"]).max() < 3
    assert "stationary" in " ".join(result.notes)
    assert 100 < len(result.plot().lines[0].get_xdata()) < 4000
    assert len(result.plot(times=(0, 6)).collections) == 1


def test_windows_overlap_more_where_the_filter_forgets_slowly():
    data = channel.recorded(3000)
    means, sds = [0.0, 0.0, 0.3], [1.0, 1.0, 1.0]
    slow = {pair: rate / 20 for pair, rate in channel.RATES.items()}
    fixed = {f"mean {s}": mean for s, mean in zip(channel.STATES, means, strict=True)}
    fixed |= slow | {f"sd {s}": 1.0 for s in channel.STATES}
    result = fit.panel(data, **channel.MODEL, fixed=fixed)
    Q = ip.Generator.from_rates(slow).matrix
    expected = by_one_pass(data["pA"].to_numpy(), Q, means, sds)[0]
    assert result.loglik == pytest.approx(expected, abs=1e-7)


def test_a_stationary_start_needs_a_stationary_law():
    model = channel.MODEL | {"transitions": list(channel.RATES)[:3]}
    with pytest.raises(ip.InputError, match="every state to every other"):
        fit.PanelModel(channel.recorded(100), **model)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_knows_its_derivatives(name):
    family, y, trials = FAMILIES[name], np.array([1.0, 2.0, 7.0]), np.array([3.0, 2.0, 9.0])
    point, steps = np.array([0.4, -0.3]), 1e-6 * np.eye(2)

    def slopes(function):
        at = [
            [np.array(function(y, *(point + k * step), trials)) for k in (1, -1)] for step in steps
        ]
        return np.array([(ahead - behind) / 2e-6 for ahead, behind in at])

    np.testing.assert_allclose(family.scores(y, *point, trials), slopes(family.log_density), 1e-6)
    second = slopes(family.scores)
    for found, at in zip(
        family.curvatures(y, *point, trials), [(0, 0), (0, 1), (1, 1)], strict=True
    ):
        np.testing.assert_allclose(found, second[at], rtol=1e-6)


def test_the_derivatives_of_traces_are_those_of_automatic_differentiation():
    """Records of unequal length and weight, with gaps, known states and a drifting level."""
    rng = np.random.default_rng(0)
    data = channel.recorded(5600).assign(drift=rng.normal(size=5600))
    data["cell"] = np.searchsorted([2500, 5400, 5500], data.index, "right")
    data["weight"] = 1.0 + data["cell"]
    data["known"] = data["truth"].where((rng.random(5600) < 0.01) | (data.index == 2500))
    data.loc[rng.choice(5600, 50), "pA"] = np.nan
    options = {"known": "known", "weights": "weight", "outcome_covariates": {"open": "drift"}}
    options |= {"subject": "cell", "initial": None, "shared": [["sd closed", "sd half"]]}
    model = fit.PanelModel(data, **(channel.MODEL | options))
    assert isinstance(model._sum, TraceSum) and model._sequences.repeated.any()
    theta = model.start + 0.1 * rng.normal(size=len(model.start))
    expected = BlockSum.derivatives(model._sum, theta, True)
    for found, wanted in zip(model.derivatives(theta, True), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-8, atol=1e-7)


def test_a_sample_far_from_every_state_that_is_possible():
    """The first sample fits only a state in which the record cannot start."""
    values = np.append(100.0, np.zeros(2999))
    levels = {"mean low": 0.0, "mean high": 100.0, "sd low": 1.0, "sd high": 1.0}
    result = fit.panel(
        {"t": np.arange(3000.0), "y": values},
        time="t",
        state="y",
        transitions=[("low", "high"), ("high", "low")],
        outcomes=dict.fromkeys(["low", "high"], "normal"),
        initial={"low": 1.0},
        fixed=levels | {("low", "high"): 0.1, ("high", "low"): 0.1},
    )
    expected = stats.norm.logpdf(values).sum() + 2999 * np.log((1 + np.exp(-0.2)) / 2)
    assert result.loglik == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("rows", [[1000], [1000, 1001, 2500]])
def test_a_spike_is_refused_until_it_is_left_empty(rows):
    rng = np.random.default_rng(0)
    values = rng.normal(np.arange(5000) // 100 % 2, 0.1)
    model = {"time": "t", "state": "y", "transitions": [(0, 1), (1, 0)]}
    model["outcomes"] = {0: "normal", 1: "normal"}
    values[rows] = -9999
    with pytest.raises(ip.InputError, match=rf"1000.*-9999.*the {len(rows)} such"):
        fit.panel({"t": np.arange(5000.0), "y": values}, **model)
    values[rows] = np.nan
    found = fit.panel({"t": np.arange(5000.0), "y": values}, **model).to_frame()["estimate"]
    np.testing.assert_allclose(found[["mean 0", "mean 1", "sd 0"]], [0, 1, 0.1], atol=0.01)
