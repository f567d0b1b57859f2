import numpy as np
import pandas as pd

from cases.disease_progression import run as disease
from cases.drift_diffusion import run as diffusion
from cases.rating_migration import run as ratings
from invprob import transition


def errors(result, truth):
    table = result.to_frame()
    return ((table["estimate"] - pd.Series(truth)).abs() / table["se"]).dropna()


def test_disease_progression_finds_its_rates_and_the_effect_of_age():
    plain, aged = disease.fits(disease.simulated())
    truth = {f"{a} -> {b}": rate for (a, b), rate in disease.RATES.items()}
    assert errors(aged, truth | {"1 -> 4: age": disease.RATIO_PER_YEAR_OF_AGE}).max() < 3
    assert aged.lr_test(plain).p_value < 1e-3


def test_rating_migration_brackets_the_true_default_probabilities():
    result = ratings.fit.counts(ratings.simulated())
    table, truth = ratings.defaults(result, 5), np.asarray(transition(ratings.truth(), 5))[:7, 7]
    assert result.converged and "AAA -> D" in result.boundary
    assert ((table["lower"] < truth) & (truth < table["upper"])).sum() >= 6


def test_drift_and_diffusivity_are_found_from_their_names():
    result = diffusion.result()
    assert result.converged and errors(result, diffusion.TRUTH).max() < 3
    assert len(result.plot().lines) == 6
