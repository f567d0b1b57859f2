import numpy as np
from scipy import stats

from cases.gene_expression import run


def test_the_master_equation_has_the_exact_moments_and_a_poisson_mrna_count():
    found = run.solve()
    assert found["spectra"].shape == (4, 100_000)
    expected = np.array([run.exact_moments(t) for t in run.TIMES]).T
    np.testing.assert_allclose([found["mean"], found["variance"]], expected, rtol=1e-9)
    mrna = found["spectra"].reshape(-1, *run.SHAPE).sum(1)
    poisson = stats.poisson.pmf(np.arange(50), -10 * np.expm1(-run.TIMES[:, None]))
    assert abs(mrna - poisson).sum(1).max() < 1e-10
