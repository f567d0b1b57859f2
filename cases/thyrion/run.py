"""Thyrion's motor-insurance claims: the law of the drivers' rates, and what it identifies."""

from pathlib import Path

import numpy as np
from scipy import stats

from invprob import mixtures

HERE = Path(__file__).parent
# Policies with 0, 1, ..., 7 claims in a year (Thyrion 1961, as given by Simar 1976).
POLICIES = np.array([7840, 1317, 239, 42, 14, 4, 4, 1])
CLAIMS = np.arange(8)


def results() -> tuple[mixtures.Mixture, dict[str, np.ndarray]]:
    """The fit, and for each number of claims what it implies."""
    fit, total = mixtures.fit_poisson(CLAIMS, POLICIES), POLICIES.sum()
    return fit, {
        "policies": POLICIES,
        "one rate": total * stats.poisson.pmf(CLAIMS, CLAIMS @ POLICIES / total),
        "mixture": total * fit.fitted,
        "next year": fit.posterior @ fit.support,
    }


def draw(fit: mixtures.Mixture, table: dict[str, np.ndarray]) -> None:
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(8.4, 3.5), layout="constrained")
    for name in ("mixture", "one rate"):
        left.semilogy(CLAIMS, table[name], label=name)
    left.semilogy(CLAIMS, POLICIES, "ko", label="observed")
    left.set(xlabel="claims in a year", ylabel="policies", ylim=(0.1, 2e4))
    left.legend(frameon=False)
    fit.plot(ax=right, points=np.linspace(0, 3**0.5, 50) ** 2)
    for ax in (left, right):
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(HERE / "thyrion.png", dpi=100)


if __name__ == "__main__":
    fit, table = results()
    print(fit, "\n\nclaims", *(f"{name:>10}" for name in table))
    for k in CLAIMS:
        print(f"{k:6}", *(f"{column[k]:10.2f}" for column in table.values()))
    print(
        "\nThe share of drivers whose rate is at most 0, 0.5 and 1", fit.cdf([0, 0.5, 1]), sep="\n"
    )
    draw(fit, table)
