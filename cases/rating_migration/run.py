"""Rating migration: `python run.py [counts.csv]`, with one year's counts from rows to columns."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import invprob as ip
from invprob import fit

RATINGS = ["AAA", "AA", "A", "BBB", "BB", "B", "C", "D"]
ISSUERS = [230, 850, 1600, 1700, 1000, 950, 110]


def truth() -> ip.Generator:
    """An invented scale: moves of one or two notches, and defaults from the lower grades."""
    rates = np.zeros((8, 8))
    for notches, rate in {1: 0.08, 2: 0.006, -1: 0.045, -2: 0.003}.items():
        rates += rate * np.eye(8, k=notches)
    rates[:, 7] = [0, 0, 0, 0.002, 0.008, 0.05, 0.22, 0]
    rates[7] = 0
    return ip.Generator.from_rates(rates, states=RATINGS)


def simulated(seed: int = 0) -> pd.DataFrame:
    """One year's counts."""
    P = np.asarray(ip.transition(truth(), 1.0))[:7]
    counts = np.random.default_rng(seed).multinomial(ISSUERS, P)
    return pd.DataFrame(counts, RATINGS[:7], RATINGS)


def defaults(result: fit.CountsFit, years: float) -> pd.DataFrame:
    """The probability of default within the years, from each rating."""
    return result.transition(years).to_frame().xs(result.states[-1], level="to").iloc[:-1]


if __name__ == "__main__":
    given = sys.argv[1:]
    result = fit.counts(pd.read_csv(given[0], index_col=0) if given else simulated())
    print(result.headline(), result.generator.to_frame().round(4), sep="\n\n")
    print(f"\n{len(result.boundary)} rates are exactly zero.")
    for years in (0.25, 1, 5):
        print(f"\nDefault within {years} years (%):\n{(100 * defaults(result, years)).round(4)}")
    if not given:
        result.plot().figure.savefig(Path(__file__).parent / "counts.png", dpi=110)
