"""Lone samples far from all the others, for which a long record's likelihood has no maximum.

A state can close in on one such value, and gains without limit as its spread shrinks.
"""

import numpy as np

from invprob.fit._families import Family
from invprob.fit._panel_data import PanelTable, Visits

# The bulk of a record leaves out this share of its samples on each side.
_TAIL = 1e-3
# A spike lies this many widths of the bulk outside it, which is thirty standard deviations or more.
_WIDTHS = 5
# More distinct values than this may be a rare state, and can give it a spread.
_MOST_SPIKES = 3


def refuse_spikes(table: PanelTable, visits: Visits, family: Family) -> None:
    """Refuse a record with a few values far from all the others, and name the first."""
    seen = np.flatnonzero(~np.isnan(visits.value))
    values = family.linear(visits.value[seen], visits.trials[seen])
    low, high = np.quantile(values, [_TAIL, 1 - _TAIL])
    is_far = abs(values - (low + high) / 2) > (_WIDTHS + 0.5) * (high - low)
    if high > low and len(np.unique(values[is_far])) <= _MOST_SPIKES:
        table.demand(
            ~is_far,
            visits.row[seen],
            table.columns.state,
            f"this lies so far from the rest that a state would shrink onto it. Leave the "
            f"{is_far.sum():,} such value(s) empty if they are artefacts, or give a value that "
            "marks a state as that state's code in outcomes",
        )
