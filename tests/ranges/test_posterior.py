"""Eq. 23 against brute-force integration and an independent Monte Carlo."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import invprob as ip
from cases.range_monte_carlo import run as monte_carlo
from invprob.ranges import RangeModel

WATER = RangeModel("proton", "water")
STACK = RangeModel("muon", [("iron", 2.0), ("polystyrene", 1.0)] * 5, unit="cm")
GRID = np.linspace(185, 215, 120_001)


def assert_matches(found, weights, grid=GRID, tolerance=0.01):
    weights = weights / weights.sum()
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    ends = np.interp([0.025, 0.5, 0.975], weights.cumsum() - weights / 2, grid)
    summaries = [found.mean, found.sd, found.lower, found.median, found.upper]
    assert summaries == pytest.approx([mean, sd, *ends], abs=tolerance * sd)
    density = weights / (grid[1] - grid[0])
    assert np.abs(found.density(grid[::50]) - density[::50]).mean() < 0.002 * density.max()
    return sd


@pytest.mark.parametrize(
    ("prior", "density"),
    [
        (None, 1.0),
        ((199.5, 230), GRID >= 199.5),
        (lambda energy: energy**-30, GRID**-30),
        (lambda energy: 1.0 if energy < 201 else 0.0, GRID < 201),
        (stats.norm(197, 0.3), stats.norm(197, 0.3).pdf(GRID)),
        (stats.Normal(mu=203, sigma=0.004), stats.norm(203, 0.004).pdf(GRID)),
        (
            lambda e: 0.01 + np.exp(-((e - 201) ** 2) / 0.005),
            0.01 + np.exp(-((GRID - 201) ** 2) / 0.005),
        ),
        (
            ([185, 199, 200.5, 215], [14, 6, 1.45]),
            np.select([GRID < 199, GRID < 200.5], [1, 4], 0.1),
        ),
    ],
)
def test_any_prior(prior, density):
    weights = np.exp(WATER.log_likelihood(26.0, GRID, resolution=0.1)) * density
    found = WATER.posterior(26.0, prior=prior, resolution=0.1)
    sd = assert_matches(found, weights)
    assert found.mode == pytest.approx(GRID[weights.argmax()], abs=0.03 * sd)


def test_a_prior_of_lines():
    lines = np.array([199.0, 202.0])
    weights = [1, 3] * np.exp(WATER.log_likelihood(26.0, lines))
    found = WATER.posterior(26.0, prior={199: 1, 202: 3})
    assert found.mean == pytest.approx(np.average(lines, weights=weights), abs=0.01)


def test_the_likelihood_has_the_stated_mean_and_width():
    model, depth = RangeModel("muon", "iron", unit="cm"), np.linspace(0, 100, 20_001)
    shares = np.exp(model.log_likelihood(depth, 900.0)) * 0.005
    assert shares.sum() == pytest.approx(1, abs=1e-5)
    assert shares @ depth == pytest.approx(model.range(900.0), rel=1e-5)
    assert shares @ (depth - shares @ depth) ** 2 == pytest.approx(
        model.straggling(900.0) ** 2, rel=1e-3
    )


def test_many_particles_are_each_as_if_alone():
    ranges = pd.Series(np.geomspace(0.01, 300, 1000), index=np.arange(1000) + 7)
    resolution = 0.01 * ranges.to_numpy()
    found = WATER.posterior(ranges, resolution=resolution)
    alone = WATER.posterior(ranges[900], resolution=resolution[893])
    assert found.upper[900] == pytest.approx(alone.upper, rel=1e-12)
    assert found.to_frame().index.equals(ranges.index)
    assert WATER.posterior(np.full((2, 3), 26.0)).density([199, 200]).shape == (2, 3, 2)


def test_a_beam_multiplies_the_likelihoods():
    ranges, resolution = np.array([25.7, 26.3, 25.9, 26.1, 26.0]), np.array([0, 0.3, 0.1, 0, 0.2])
    logs = WATER.log_likelihood(ranges[:, None], GRID, resolution=resolution[:, None]).sum(0)
    found = WATER.posterior(ranges, beam=True, resolution=resolution)
    # The mean range leaves out what the scatter tells through the skewness.
    assert found.mean == pytest.approx(np.average(GRID, weights=np.exp(logs)), abs=0.1 * found.sd)
    spread = np.sqrt(np.cov(GRID, aweights=np.exp(logs), ddof=0))
    assert found.sd == pytest.approx(spread, rel=0.01)


def test_shared_errors_do_not_average_out():
    ranges = np.random.default_rng(0).normal(25.96, 0.27, 100_000)
    assert WATER.posterior(ranges, beam=True).sd == pytest.approx(0.271 * 4.49 / 1e5**0.5, rel=0.02)
    # PSTAR's stopping power at 200 MeV is 4.492 MeV cm²/g.
    for options, expected in [
        ({"excitation_sigma": 3}, 0.58),
        ({"excitation_sigma": {"water": 3}}, 0.58),
        ({"offset_sigma": 0.1}, 0.4492),
        ({"scale_sigma": 0.01}, 0.2596 * 4.492),
    ]:
        assert WATER.posterior(ranges, beam=True, **options).sd == pytest.approx(expected, rel=0.02)


def test_a_beams_spread_widens_it():
    found = WATER.posterior([25.0, 26.0, 27.0, 26.0], beam=True, beam_spread=4.0)
    assert found.sd == pytest.approx(np.hypot(4.0, 0.271 * 4.492) / 2, rel=0.02)


def stop_shares(energy, start, end):
    depth = np.linspace(start, end, 401)
    return np.exp(STACK.log_likelihood((depth[1:] + depth[:-1]) / 2, energy[:, None])).mean(1) * (
        end - start
    )


def test_a_plate_integrates_the_likelihood():
    grid = np.linspace(60, 140, 4001)
    assert_matches(STACK.posterior(stopped_in=4), stop_shares(grid, 6, 8), grid)
    assert STACK.posterior(between=(6, 8)).mean == pytest.approx(STACK.posterior(stopped_in=4).mean)


def test_went_through_is_a_lower_bound():
    grid = np.linspace(150, 200, 2001)
    found = STACK.posterior(went_through=True, prior=(150, 200))
    assert_matches(found, stop_shares(grid, 15, 60), grid)
    mixed = STACK.posterior([15.0, 13.0], went_through=[True, False], prior=(150, 200))
    assert mixed.mean == pytest.approx([found.mean, STACK.posterior(13.0, prior=(150, 200)).mean])


def test_a_beam_that_partly_went_through():
    passed = np.exp(WATER.log_likelihood(np.linspace(26.2, 31, 481)[:, None], GRID[::20]))
    weights = np.exp(WATER.log_likelihood(26.0, GRID[::20])) * np.trapezoid(passed, axis=0) ** 2
    found = WATER.posterior([26.0, 26.2, 26.2], went_through=[False, True, True], beam=True)
    assert_matches(found, weights, GRID[::20])


def test_a_beam_in_plates():
    grid, counts = np.linspace(100, 125, 2001), [30, 60, 10]
    ends = [(6, 8), (8, 9), (9, 11)]
    logs = sum(
        n * np.log(stop_shares(grid, *e) + 1e-300) for n, e in zip(counts, ends, strict=True)
    )
    found = STACK.posterior(stopped_in=[4, 5, 6], counts=counts, beam=True)
    assert_matches(found, np.exp(logs - logs.max()), grid, tolerance=0.03)
    each = STACK.posterior(stopped_in=np.repeat([4, 5, 6], counts), beam=True, scale_sigma=0.02)
    denser = RangeModel("muon", [("iron", 2.04), ("polystyrene", 1.02)] * 5, unit="cm")
    shift = denser.posterior(stopped_in=[4, 5, 6], counts=counts, beam=True).mean - found.mean
    assert each.sd == pytest.approx(np.hypot(found.sd, shift), rel=0.03)


def test_models_and_results_can_be_pickled():
    WATER.range(100.0)
    beam = STACK.posterior(stopped_in=[4, 5], beam=True, scale_sigma=0.01)
    spectrum = STACK.unfold([0, 0, 50, 5, 60, 0, 0, 0, 0, 0])
    model, beam_copy, spectrum_copy = pickle.loads(pickle.dumps((WATER, beam, spectrum)))
    assert model.range(100.0) == WATER.range(100.0)
    assert beam_copy.density(110) == beam.density(110) > 0
    assert spectrum_copy.between(60, 90) == spectrum.between(60, 90)


@pytest.mark.parametrize("trial", monte_carlo.TRIALS)
def test_intervals_cover_simulated_particles(trial):
    assert monte_carlo.coverage(monte_carlo.TRIALS[trial], 5000) == pytest.approx([68, 95], abs=3)


def test_intervals_cover_simulated_beams():
    assert monte_carlo.beam_coverage(1000, size=5) == pytest.approx([68, 95], abs=3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: WATER.posterior([1.0, np.nan]), r"ranges\[1\] is NaN"),
        (lambda: WATER.posterior(-1.0), "not positive"),
        (lambda: WATER.posterior(np.inf), "finite"),
        (lambda: WATER.posterior([]), "no ranges"),
        (lambda: WATER.posterior(), "Give one of"),
        (lambda: WATER.posterior(26.0, resolution=1e9), "outside the model"),
        (lambda: WATER.posterior([26.0], beam=True, counts=[1e50]), "up to"),
        (lambda: WATER.posterior(1e90), "outside the model"),
        (lambda: WATER.posterior(1e-300), "outside the model"),
        (lambda: WATER.posterior(26.0, prior=(100, 120)), "out of reach"),
        (
            lambda: WATER.posterior([26.0, 26.1], prior=stats.norm(100, 1), beam=True),
            "out of reach",
        ),
        (lambda: WATER.posterior(26.0, prior=(120, 100)), "lowest, highest"),
        (lambda: WATER.posterior(26.0, prior=lambda energy: -energy), "not negative"),
        (lambda: WATER.posterior(26.0, prior="flat"), "prior must be"),
        (lambda: WATER.posterior(26.0, resolution=-1), "resolution"),
        (lambda: WATER.posterior(26.0, level=95), "level"),
        (lambda: WATER.posterior(26.0, counts=3), "beam=True"),
        (lambda: WATER.posterior([20.0, 26.0], beam=True), "scatter"),
        (lambda: WATER.posterior(26.0, excitation_sigma={"lead": 30}), "names 'lead'"),
        (lambda: WATER.posterior(stopped_in=0), "finite thickness"),
        (lambda: STACK.posterior(stopped_in=11), "from 0 to 9"),
        (lambda: STACK.posterior(stopped_in=[0, 8], counts=[50, 50], beam=True), "scatter"),
        (lambda: STACK.posterior(went_through=True), "rests on the prior"),
        (lambda: STACK.posterior(between=(3, 2)), "must rise"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ip.InvprobError, match=message):
        call()
