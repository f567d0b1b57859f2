import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import invprob as ip

STATES = ["$a^$", "_b", "c", "d"]
Q = ip.Generator([[-12, 1, 7, 4], [0, -8, 6, 2], [0, 0, -4, 4], [0, 0, 0, 0]], states=STATES)
P = np.array([0.1, 0.1, 0.2, 0.6])


@pytest.fixture(autouse=True)
def _without_a_window():
    matplotlib.use("agg")
    yield
    pyplot.close("all")


def test_the_trace_runs_from_the_origin_to_today_with_literal_labels():
    ax = ip.age(Q, P).plot()
    ends = np.array([line.get_ydata()[[0, -1]] for line in ax.lines[:4]])
    np.testing.assert_allclose(ends[:, 0], [0.3732031375, 0.2074500705, 0, 0.4193467921], atol=1e-9)
    np.testing.assert_allclose(ends[:, 1], P)
    assert len(ax.get_legend().texts) == 4
    ax.figure.canvas.draw()  # "$a^$" is no valid formula


def test_the_misfit_crosses_what_is_allowed_at_the_upper_bound():
    age = ip.age(Q, P, noise=ip.Gaussian(relative=0.02))
    misfit, allowed = age.plot(kind="misfit").lines[:2]
    passing = misfit.get_xdata()[misfit.get_ydata() <= allowed.get_ydata()]
    assert passing.max() == pytest.approx(float(age.upper), rel=0.03)


def test_the_band_shows_the_intervals():
    result = ip.recover(Q, P, 0.05, noise=ip.Gaussian(relative=0.02))
    ends = np.array(result.plot().collections[0].get_segments())[:, :, 1]
    np.testing.assert_allclose(ends.T, [result.lower, result.upper])


def test_predictions_bounds_and_refinements_show_their_intervals():
    counts = pd.DataFrame([[80, 20], [10, 90]], STATES[:2], STATES[:2])
    moves = ip.fit.counts(counts).transition(1.0)
    bounds = ip.mixtures.fit_poisson([0, 1, 2], [50, 30, 12]).cdf([0.5, 1.0])
    signed = ip.kernels.Refinement(
        np.array([-2.0, 1.0]), np.array([0.5, 0.1]), np.array([-2.2, 1.0]), 2.0
    )
    for result, expected in [
        (moves, moves.to_frame()[["lower", "upper"]]),
        (bounds, np.transpose([bounds.lower, bounds.upper])),
        (signed, [[-2.5, -1.5], [0.9, 1.1]]),
    ]:
        ax = result.plot()
        np.testing.assert_allclose(np.array(ax.collections[0].get_segments())[:, :, 1], expected)
        assert ax.get_ylim()[0] <= np.min(np.asarray(expected))
        ax.figure.canvas.draw()


def test_what_has_no_picture_is_refused():
    with pytest.raises(ip.InputError, match="no plot"):
        ip.plots.draw(Q)
