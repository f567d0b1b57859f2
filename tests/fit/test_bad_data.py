import numpy as np
import pandas as pd
import pytest

import invprob as ip
from invprob import fit
from tests.fit.panels import ILLNESS, illness

DATA = illness(effect=0.04)
FORWARD = {**ILLNESS, "transitions": [(1, 2), (2, 3)]}


def rows(times, states, **columns):
    index = 10 + np.arange(len(times))
    return pd.DataFrame({"subject": "ann", "time": times, "state": states, **columns}, index)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (rows([0, 1, 2], [1, 2, 1]), {}, "row 12: the move from state 2 in row 11 to state 1"),
        (rows([2, 1, 0], [1, 2, 1]), {}, "row 10: the move"),
        (rows([0, 1, 1], [1, 1, 2]), {}, "row 12: two states at one time"),
        (rows([0, 1, 2], [1, 3, 2]), {}, "row 12: a visit after entering the absorbing state 3"),
        (rows([0, 1, 2], [1, 3, 3]), {}, "row 12: a visit after"),
        (rows([0, 1, 2], [1, 3, 2]), {"exact_entry": ()}, "row 12: .* a visit after"),
        (rows([0, 1], [1, 3]), {"exact_times": True}, "row 11: .* one transition only"),
        (rows([0, 1], [1, 4]), {}, "row 11: state is 4"),
        (rows([0, np.inf], [1, 2]), {}, "row 11: time is inf"),
        (rows(["2020-01-01", "03/04/2020"], [1, 2]), {}, "row 11: time is '03/04/2020'"),
        (rows([0, 1], [1, 2], w=[1, -1]), {"weights": "w"}, "row 11: w is -1"),
        (rows([0, 1], [1, 2], w=[1, 2]), {"weights": "w"}, "row 11: .* must not change"),
        (rows([0, 1], [1, 2], x=[0, 1]), {"covariates": "log(x)"}, r"row 10: .*log\(x\) is -inf"),
        (rows([0, 1], [1, 2]), {"fixed": {(1, 2): 0}}, "row 11: .* impossible"),
    ],
)
def test_bad_rows_are_named(data, options, message):
    with pytest.raises(ip.InvprobError, match=f"Subject 'ann', {message}"):
        fit.panel(data, **{**FORWARD, **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "when"}, "no column 'when'"),
        ({"covariates": "height"}, "no column 'height'"),
        ({"covariates": "age +"}, "cannot be read"),
        ({"covariates": "sex ~ age"}, "right-hand side only"),
        ({"covariates": {(3, 1): "age"}}, r"names \(3, 1\)"),
        ({"transitions": [1, 2]}, "list of pairs"),
        ({"transitions": [(1, 1)]}, "is implied"),
        ({"transitions": []}, "no transitions"),
        ({"exact_entry": [2]}, "has a transition out"),
        ({"exact_entry": [9]}, "not a state"),
        ({"censored": {2: [1, 2]}}, "which is a state"),
        ({"misclassified": [(2, 3)]}, "without error"),
        ({"outcomes": {1: "normal"}}, "lacks 2, 3"),
        ({"fixed": {"1 -> 9": 1}}, "not a parameter"),
        ({"fixed": {"1 -> 2": -1}}, "between 0 and inf"),
        ({"shared": ["1 -> 2", "2 -> 1"]}, "list of lists"),
        ({"change_points": [np.nan]}, "finite numbers"),
        ({"change_points": ["2020-01-01"]}, "times are numbers"),
        ({"level": 95}, "between 0 and 1"),
        ({"transitions": [(k, k + 1) for k in range(100)], "exact_entry": ()}, "at most 60"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(ip.InvprobError, match=message):
        fit.panel(DATA, **{**ILLNESS, **options})


@pytest.mark.parametrize("data", [DATA.iloc[:0], DATA.iloc[:1], DATA.assign(state=np.nan)])
def test_nothing_to_fit(data):
    with pytest.raises(ip.InputError, match="No subject has two usable visits"):
        fit.panel(data, **ILLNESS)


def test_dropped_rows_are_counted():
    last = ~DATA["subject"].duplicated(keep="last")
    spoilt = pd.concat([DATA.assign(age=DATA["age"].mask(last)), DATA.iloc[:1]], ignore_index=True)
    holes = DATA.index[(DATA["time"] > 0) & ~last][[3, 50, 90]]
    for hole, column in zip(holes, ["time", "state", "age"], strict=True):
        spoilt.loc[hole, column] = np.nan
    spoilt.loc[len(spoilt)] = [999, 0.0, 1, 50.0, 0]
    result = fit.panel(spoilt, **ILLNESS, covariates="age")
    assert result.dropped == {"missing values": 3, "repeated rows": 1, "subjects seen only once": 1}
    assert "Rows dropped for missing values: 3." in result.summary()
    assert result.loglik == pytest.approx(
        fit.panel(DATA.drop(holes), **ILLNESS, covariates="age").loglik
    )
