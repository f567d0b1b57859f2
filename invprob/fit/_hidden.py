"""Hidden states along whole records: smoothing, the likeliest path, and the check on windows."""

import numpy as np

from invprob._solvers.hmm import forward_backward
from invprob._solvers.hmm.transition_operators import Matrices
from invprob.fit._block_sum import BlockSum
from invprob.fit._blocks import Sequences
from invprob.fit._likelihood import hidden_markov_model
from invprob.fit._panel_data import Visits
from invprob.fit._steps import position_in_run

# A filter whose states are told apart by their outcomes forgets its start within this many visits.
FIRST_OVERLAP = 64
# Two filters agree if each state's probabilities differ by this share, which bounds the error of
# a window's log-likelihood. A state as unlikely as the floor could hardly regain the lead.
_AGREEMENT, _FLOOR = 1e-8, 1e-30


def windows_agree(total: BlockSum, sequences: Sequences, theta: np.ndarray) -> bool:
    """Whether each window's filter has met that of the one before by the end of the overlap."""
    if not sequences.repeated.any():
        return True
    slots, repeated = sequences.slots, sequences.repeated
    joins = repeated & ~np.roll(repeated, -1, axis=0)
    # Each entry at a join is also counted once, in the window before.
    is_join = np.zeros(len(sequences.visit) + 1, dtype=bool)
    is_join[slots[joins]] = True
    wanted = joins | (is_join[slots] & ~repeated)
    laws = total.filtered(theta, wanted)
    entries, is_own = slots.T[wanted.T], joins.T[wanted.T]
    own = laws[is_own]
    order = np.argsort(entries[~is_own])
    earlier = laws[~is_own][order[entries[~is_own].searchsorted(entries[is_own], sorter=order)]]
    return not (abs(own - earlier) > _AGREEMENT * np.maximum(own, earlier) + _FLOOR).any()


def decoded(
    total: BlockSum, sequences: Sequences, visits: Visits, theta: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each visit, the posterior of the true state, and the state on the likeliest path."""
    parts = zip(*total.each(hidden_markov_model, theta), strict=True)
    initial, emissions, steps = (sequences.by_entry(list(part)) for part in parts)
    # The states between the steps of an interval are summed out, not chosen by the likeliest path.
    place, seen = position_in_run(sequences.visit), np.diff(sequences.visit, append=-1) != 0
    for nth in range(1, place.max() + 1):
        later = np.flatnonzero(place == nth)
        steps[later] = steps[later - 1] @ steps[later]
    slots, first = forward_backward.pack(np.diff(np.flatnonzero(visits.first), append=len(visits)))
    entry = np.flatnonzero(seen)[slots]
    hmm = initial[entry], emissions[entry], steps[entry[1:]], Matrices()
    in_logs = total.static_options.family is not None
    found = []
    for method in (forward_backward.smooth, forward_backward.viterbi):
        values = np.asarray(method(*hmm, first=first, in_logs=in_logs)[0])
        found.append(values[slots >= 0][np.argsort(slots[slots >= 0], kind="stable")])
    return found[0], found[1]
