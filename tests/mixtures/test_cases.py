import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import invprob as ip
from cases.fermi import run as fermi
from cases.thyrion import run as thyrion
from invprob import kernels, mixtures


def test_fermi_acceleration_gives_a_power_law():
    check = kernels.refine(fermi.index, fermi.EDGES)
    assert check.extrapolated == pytest.approx(1 + 1 / 0.6, abs=1e-3)
    assert check.error == pytest.approx(1 + 1 / 0.6 - check.value, rel=0.02)


def test_the_mean_time_to_escape_is_recovered():
    sample_mean = fermi.escaped().mean() / fermi.GAIN
    assert fermi.mean_time() == pytest.approx(sample_mean, rel=1e-3)
    mean = fermi.any_law().bounds(lambda t: t)
    assert 2.95 < mean.lower < 3 < mean.upper < 3.05


def test_thyrions_premiums_follow_robbins_formula():
    _, table = thyrion.results()
    fitted = table["mixture"]
    assert table["next year"][:-1] == pytest.approx(np.arange(1, 8) * fitted[1:] / fitted[:-1])
    assert fitted[:2] == pytest.approx(thyrion.POLICIES[:2], abs=0.1)


def test_every_result_draws():
    matplotlib.use("agg")
    Q, law = [[-1.0, 1.0], [0.0, 0.0]], mixtures.Exponential(1)
    results = {
        "rate": mixtures.fit_poisson([0, 3], [5, 5]),
        "component": mixtures.fit_weights([[1, 0], [0, 1]]),
        "duration": mixtures.duration_posterior(Q, [1, 0], law, 1),
        "state": mixtures.injected(Q, [20, 80], law, noise=ip.Poisson()),
    }
    assert [result.plot().get_xlabel() for result in results.values()] == list(results)
    assert all(len(result.to_frame()) for result in results.values())
    pyplot.close("all")
