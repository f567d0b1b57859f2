"""The results of smoothing."""

from typing import Any

import equinox as eqx
import numpy as np

from invprob._model.arrays import Array, is_traced
from invprob._model.labels import States
from invprob._model.results import Result


class Smoothed(Result):
    """What `smooth` returns.

    Attributes:
        probabilities: `posterior`, always as an array.
        loglik: The log-probability of all the looks.
        times: The times of the looks.
        states: The labels of the states, if they have any.
    """

    probabilities: Array
    loglik: Array
    times: Array
    states: States = eqx.field(static=True)
    as_frame: bool = eqx.field(static=True)

    @property
    def posterior(self) -> Any:
        """The law of the state at each look, given all of them; a DataFrame if pandas came in."""
        framed = self.as_frame and self.probabilities.ndim == 2 and not is_traced(self)
        return self.to_frame() if framed else self.probabilities

    def headline(self) -> str:
        return f"Smoothed states; log-likelihood {np.array2string(np.asarray(self.loglik))}"

    def to_frame(self) -> Any:
        import pandas as pd

        *rows, n = self.probabilities.shape
        columns = pd.Index(self.states or range(n), tupleize_cols=False)
        values = np.array(self.probabilities).reshape(-1, n)
        return pd.DataFrame(values, index=_index(self.times, tuple(rows)), columns=columns)


class LikeliestPath(Result):
    """What `most_likely_path` returns.

    Attributes:
        path: The position of the state at each look; -1 under `jit` if there is no path.
        logprob: The log-probability of those states together with all the looks.
        times: The times of the looks.
        states: The labels of the states, if they have any.
    """

    path: Array
    logprob: Array
    times: Array
    states: States = eqx.field(static=True)

    @property
    def labels(self) -> np.ndarray:
        """The label of the state at each look."""
        if self.states is None:
            return np.asarray(self.path)
        return np.fromiter([*self.states, None], dtype=object)[np.asarray(self.path)]

    def headline(self) -> str:
        return f"Most likely path; log-probability {np.array2string(np.asarray(self.logprob))}"

    def to_frame(self) -> Any:
        import pandas as pd

        return pd.DataFrame({"state": self.labels.ravel()}, _index(self.times, self.path.shape))


def _index(times: Array, shape: tuple[int, ...]) -> Any:
    """A row for each look: its time, after its place in the batch if there is one."""
    import pandas as pd

    when = pd.Index(np.broadcast_to(times, shape).ravel(), name="time")
    places = np.indices(shape).reshape(len(shape), -1)[:-1]
    return pd.MultiIndex.from_arrays([*places, when]) if len(places) else when
