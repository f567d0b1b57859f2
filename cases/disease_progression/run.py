"""Disease progression after a heart transplant: `python run.py [cav.csv]`."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import invprob as ip
from invprob import fit

# Yearly rates among no, mild and severe disease, and death: msm's fit to its cav data, rounded.
RATES = {
    (1, 2): 0.128,
    (1, 4): 0.042,
    (2, 1): 0.225,
    (2, 3): 0.343,
    (2, 4): 0.040,
    (3, 2): 0.131,
    (3, 4): 0.306,
}
RATIO_PER_YEAR_OF_AGE = 1.05
MODEL = {
    "subject": "PTNUM",
    "time": "years",
    "state": "state",
    "transitions": list(RATES),
    "exact_entry": [4],
}


def simulated(subjects: int = 622, seed: int = 0) -> pd.DataFrame:
    """Yearly visits, in the columns of cav. Age at the transplant raises the rate 1 -> 4."""
    rng = np.random.default_rng(seed)
    age = rng.normal(48, 11, subjects).round()
    rates = {**RATES, (1, 4): RATES[1, 4] * RATIO_PER_YEAR_OF_AGE ** (age - 48)}
    times = np.arange(9) + rng.uniform(-0.2, 0.2, (subjects, 9)) * (np.arange(9) > 0)
    Q = ip.Generator.from_rates(rates, states=[1, 2, 3, 4])
    data = fit.simulate(Q, 1, times, exact_entry=[4], seed=seed)
    data["age"] = age[data["subject"]]
    return data.rename(columns={"subject": "PTNUM", "time": "years"})


def fits(data: pd.DataFrame) -> tuple[fit.PanelFit, fit.PanelFit]:
    """The model without covariates, and with age on the rate of dying while free of disease."""
    return fit.panel(data, **MODEL), fit.panel(data, **MODEL, covariates={(1, 4): "age"})


if __name__ == "__main__":
    given = sys.argv[1:]
    plain, aged = fits(pd.read_csv(given[0]) if given else simulated())
    print(aged.summary(), aged.lr_test(plain), aged.sojourn(), sep="\n\n")
    for age in (30, 60):
        print(f"\nAt age {age}:", aged.time_to_absorption({"age": age}))
    if not given:
        aged.plot().figure.savefig(Path(__file__).parent / "prevalence.png", dpi=110)
