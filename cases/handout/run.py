"""The eight exercises of Pistone's handout on Markov chains. `--plot` redraws the figure."""

import itertools
import sys
from pathlib import Path
from typing import Any

import numpy as np

from invprob.chains import Autoregression, Chain, TwoState, metropolis, random_walk

WEATHER = Chain(
    [[0.5, 0.25, 0.25], [0.5, 0, 0.5], [0.25, 0.25, 0.5]], states=["rain", "nice", "snow"]
)
START = [0.2, 0.5, 0.3]
TWO = TwoState(alpha=0.3, beta=0.2)
# A square with a roof.
HOUSE = [[0, 1, 1, 0, 0], [1, 0, 1, 1, 0], [1, 1, 0, 0, 1], [0, 1, 0, 0, 1], [0, 0, 1, 1, 0]]


def all_paths(steps: int) -> tuple[list[list[str]], np.ndarray]:
    """Every path of the weather, and its probability with an axis for each day."""
    paths = [list(path) for path in itertools.product(WEATHER.states, repeat=steps + 1)]
    return paths, WEATHER.path_probability(paths, START).reshape((3,) * (steps + 1))


def markov_property() -> dict[str, Any]:
    law = all_paths(4)[1].reshape(9, 3, 9)
    apart = law.sum(2, keepdims=True) * law.sum(0, keepdims=True) / law.sum((0, 2), keepdims=True)
    return {"dependence of past and future, given day 2": abs(law - apart).max()}


def autoregression() -> dict[str, Any]:
    process = Autoregression(alpha=0.8)
    chain = process.discretise(15)
    return {
        "mean and deviation one step after 2": process.transition(2.0),
        "three steps after 2": process.transition(2.0, 3),
        "stationary variance": process.stationary()[1] ** 2,
        "that of a chain of 15 states": chain.stationary() @ np.square(chain.states),
    }


def law_of_paths() -> dict[str, Any]:
    law = all_paths(3)[1]
    last = law.sum((0, 1))
    return {
        "sum over the 81 paths": law.sum(),
        "last step out of rain": last[0] / last[0].sum(),
    }


def two_states() -> dict[str, Any]:
    return {
        "invariant law": TWO.stationary(),
        "eigenvalues": TWO.chain.eigenvalues(),
        "first row of P^2, in closed form": TWO.power(2)[0],
        "by multiplication": TWO.chain.power(2)[0],
        "limit with alpha = 0, from state 2": TwoState(0, 0.2).limit()[1],
        "period with alpha = beta = 1": TwoState(1, 1).chain.periods()[0],
    }


def first_visit() -> dict[str, Any]:
    start, steps = [0.25, 0.75], np.arange(4)
    return {
        "P(T = 0, 1, 2, 3), in closed form": TWO.first_visit_law(start, steps),
        "from the matrix": TWO.chain.hitting_time_law(1, start, steps),
        "mean": TWO.mean_first_visit(start),
    }


def martingales() -> dict[str, Any]:
    (paths, law), warmth = all_paths(3), {"rain": 10.0, "nice": 20.0, "snow": 0.0}
    return {
        "mean on each day": law.ravel() @ WEATHER.martingale(warmth, paths),
        "stopped at snow": law.ravel() @ WEATHER.martingale(warmth, paths, stop="snow"),
    }


def walk_on_a_graph() -> dict[str, Any]:
    walk = random_walk(HOUSE)
    return {
        "12 times the invariant law": 12 * walk.detailed_balance(),
        "reversible": walk.is_reversible(),
    }


def hastings_metropolis() -> dict[str, Any]:
    chain = metropolis([1, 2, 3, 4, 5], random_walk(HOUSE))
    visits = np.bincount(chain.simulate(200_000, 0, seed=0))
    return {
        "15 times the invariant law": 15 * chain.stationary(),
        "15 times the share of visits": 15 * visits / visits.sum(),
        "reversible": chain.is_reversible(),
    }


EXERCISES = [
    markov_property,
    autoregression,
    law_of_paths,
    two_states,
    first_visit,
    martingales,
    walk_on_a_graph,
    hastings_metropolis,
]


def draw() -> None:
    from matplotlib import pyplot

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
    WEATHER.plot(ax=left).set_title("The weather chain")
    WEATHER.plot("rain", 6, ax=right).set_title("The law after a day of rain")
    figure.savefig(Path(__file__).with_name("handout.png"), dpi=100)


if __name__ == "__main__":
    for number, exercise in enumerate(EXERCISES, start=1):
        print(f"Exercise {number}: {exercise.__name__.replace('_', ' ')}")
        for name, value in exercise().items():
            print(f"  {name}: {value if isinstance(value, int) else np.round(value, 4)}")
    if "--plot" in sys.argv:
        draw()
