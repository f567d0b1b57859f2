"""Ages on a grid: of continuous spectra, and of exact images of the process on the grid."""

import numpy as np
import pytest
from scipy.stats import norm

import invprob as ip

EDGES = np.linspace(0, 20, 201)


@pytest.mark.parametrize(
    ("drift", "diffusivity", "cells", "t"),
    [(1, 0, [40], 3.0), (0, 1, [80, 100], 2.0), (0, 1, range(70, 110), 0.01)],
)
def test_an_exact_image_keeps_its_exact_age(drift, diffusivity, cells, t):
    G = ip.kernels.diffusion(EDGES, drift, diffusivity)
    p = ip.forward(G, np.eye(200)[cells].sum(0), t)
    np.testing.assert_allclose(ip.age(G, p).tau, t, rtol=1e-6)


def test_pure_drift_is_bounded_by_the_time_of_transit():
    found = ip.age(ip.kernels.diffusion(EDGES, 1, 0), np.diff(norm.cdf(EDGES, 10, 1)))
    assert found.status == "finite" and found.lower < 7 < found.upper < 13


def test_counts_of_a_gaussian():
    counts = np.random.default_rng(0).poisson(1e5 * np.diff(norm.cdf(EDGES, 10, 1)))
    found = ip.age(ip.kernels.diffusion(EDGES, 0, 1), counts, noise=ip.Poisson())
    np.testing.assert_allclose(found.tau, 0.5, rtol=0.03)
