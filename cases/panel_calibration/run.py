"""The size of the test of fit, and the coverage of predictions: `python run.py [runs]`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import expm

import invprob as ip
from invprob import fit

RATES = {
    (1, 2): 0.15,
    (1, 4): 0.04,
    (2, 1): 0.2,
    (2, 3): 0.3,
    (2, 4): 0.06,
    (3, 2): 0.1,
    (3, 4): 0.3,
}
CAUSES = {(1, 2): 0.3, (2, 1): 0.15, (1, 3): 0.06, (1, 4): 0.03, (2, 3): 0.05, (2, 4): 0.3}
ILLNESS = {(1, 2): 0.3, (2, 1): 0.15, (1, 3): 0.06, (2, 3): 0.25}
GRADES = {(k, k + 1): 0.3 for k in range(1, 6)} | {(k + 1, k): 0.2 for k in range(1, 5)}
COLUMNS = {"subject": "subject", "time": "time", "state": "state"}
HORIZON, DISCOUNT, REWARDS = 10.0, 0.03, {1: 1.0, 2: 0.6, (1, 2): -0.5}


def panel(rng: Any, rates: Any, subjects: int = 300, **options: Any) -> tuple[Any, Any]:
    """Six visits at uneven times, and the arguments that fit them."""
    times = np.cumsum(rng.uniform(0.3, 2.5, (subjects, 6)) * (np.arange(6) > 0), axis=1)
    seed = int(rng.integers(2**62))
    data = fit.simulate(ip.Generator.from_rates(rates), 1, times, seed=seed, **options)
    return data, {**COLUMNS, "transitions": list(rates), **options}


def plain(rng: Any, rates: Any, subjects: int = 300, **options: Any) -> Any:
    data, model = panel(rng, rates, subjects, **options)
    return fit.panel(data, **model)


def censored(rng: Any) -> Any:
    data, model = panel(rng, ILLNESS)
    hidden = (data["state"] < 3) & (data["time"] > 0) & (rng.random(len(data)) < 0.3)
    return fit.panel(
        data.assign(state=data["state"].mask(hidden, 9)), **model, censored={9: [1, 2]}
    )


def misclassified(rng: Any) -> Any:
    data, model = panel(rng, ILLNESS, exact_entry=[3])
    wrong = (data["state"] < 3) & (rng.random(len(data)) < 0.08)
    data["state"] = data["state"].mask(wrong, 3 - data["state"])
    return fit.panel(data, **model, misclassified=[(1, 2), (2, 1)], initial={1: 1.0})


def measured(rng: Any) -> Any:
    data, model = panel(rng, ILLNESS, exact_entry=[3])
    data["state"] = np.where(data["state"] == 3, 999, rng.normal(3.0 * data["state"]))
    return fit.panel(data, **model, outcomes={1: "normal", 2: "normal", 3: 999}, initial={1: 1.0})


def counts(rng: Any) -> Any:
    Q = ip.Generator.from_rates(RATES, states=[1, 2, 3, 4]).matrix
    tables = {t: rng.multinomial([300, 150, 60, 0], expm(Q * t)) for t in (1.0, 3.0)}
    return fit.counts(tables, transitions=list(RATES), states=[1, 2, 3, 4])


def free_counts(rng: Any) -> Any:
    """One table with every rate free, so that only the rates that end at zero leave a misfit."""
    return fit.counts(
        rng.multinomial([300] * 5 + [0], expm(ip.Generator.from_rates(GRADES).matrix)),
        states=range(1, 7),
    )


STUDIES: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "visits only": (RATES, lambda rng: plain(rng, RATES)),
    "exact deaths": (RATES, lambda rng: plain(rng, RATES, exact_entry=[4])),
    "60 subjects": (ILLNESS, lambda rng: plain(rng, ILLNESS, 60, exact_entry=[3])),
    "two causes of death": (CAUSES, lambda rng: plain(rng, CAUSES, exact_entry=[3, 4])),
    "exact times": (RATES, lambda rng: plain(rng, RATES, exact_times=True)),
    "counts": (RATES, counts),
    "counts, all rates free": (GRADES, free_counts),
    "censored": (ILLNESS, censored),
    "misclassified": (ILLNESS, misclassified),
    "normal outcomes": (ILLNESS, measured),
}


def covered(result: Any, rates: Any) -> dict[str, float]:
    """The share of each kind of interval, from state 1, that holds the truth."""
    Q = ip.Generator.from_rates(rates, states=result.states)
    spent = ip.occupancy(Q, 1, HORIZON, discount=DISCOUNT)
    jumps = spent[:, None] * (Q.matrix - np.diag(np.diag(Q.matrix)))
    asked = {"t": HORIZON, "discount": DISCOUNT}
    found = {
        "occupancy": (result.occupancy(**asked), spent),
        "visits": (result.visits(**asked), jumps.sum(0)),
        "reward": (result.reward(REWARDS, **asked), spent[:2] @ [1, 0.6] - 0.5 * jumps[0, 1]),
    }
    return {
        name: np.mean((answer.lower.loc[1] <= truth) & (truth <= answer.upper.loc[1]))
        for name, (answer, truth) in found.items()
    }


def study(name: str, runs: int) -> pd.DataFrame:
    """For each simulated data set, the p-value and the coverage."""
    (rates, simulated_fit), rng = STUDIES[name], np.random.default_rng(0)
    fits = (simulated_fit(rng) for _ in range(runs))
    return pd.DataFrame([{"p": f.goodness_of_fit().p_value, **covered(f, rates)} for f in fits])


def bootstrap_study(runs: int) -> pd.Series:
    """The coverage of intervals from 99 refits, for 150 subjects with exact deaths."""
    rng, truth, found = np.random.default_rng(0), np.array(list(ILLNESS.values())), []
    for run in range(runs):
        result = plain(rng, ILLNESS, 150, exact_entry=[3]).bootstrap(99, seed=run)
        rates = result.rates()
        inside = np.mean((rates.lower <= truth) & (truth <= rates.upper))
        found.append({"rates": inside, **covered(result, ILLNESS)})
    return pd.DataFrame(found).mean()


def draw(results: dict[str, pd.DataFrame]) -> None:
    from matplotlib import pyplot

    figure, ax = pyplot.subplots(figsize=(6.4, 4.4), layout="constrained")
    ax.plot([0, 1], [0, 1], color="black", linewidth=1)
    for name, table in results.items():
        ax.ecdf(table["p"], label=name, linewidth=1)
    ax.set(xlabel="p-value of a true model", ylabel="Share of data sets at or below it")
    ax.legend(frameon=False)
    figure.savefig(Path(__file__).parent / "p_values.png", dpi=110)


if __name__ == "__main__":
    runs, results = int(sys.argv[1]) if sys.argv[1:] else 1000, {}
    for name in STUDIES:
        results[name] = table = study(name, runs)
        shares = table.assign(p=table["p"] <= 0.05).rename(columns={"p": "rejected"}).mean()
        print(name, (100 * shares).round(1).to_dict(), flush=True)
    draw(results)
    print("bootstrap", (100 * bootstrap_study(runs // 2)).round(1).to_dict())
