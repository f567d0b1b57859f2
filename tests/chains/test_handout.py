import numpy as np
from numpy.testing import assert_allclose

from cases.handout import run

WANTED = [
    [0],
    [[1.6, 1], [1.024, np.sqrt(1 + 0.8**2 + 0.8**4)], 1 / 0.36, 1 / 0.36],
    [1, [0.5, 0.25, 0.25]],
    [[0.4, 0.6], [1, 0.5], [0.55, 0.45], [0.55, 0.45], [1, 0], 2],
    [[0.25, 0.15, 0.12, 0.096], [0.25, 0.15, 0.12, 0.096], 3.75],
    [[12] * 4, [12] * 4],
    [[2, 3, 3, 2, 2], True],
    [[1, 2, 3, 4, 5], [1, 2, 3, 4, 5], True],
]


def test_the_exercises_have_the_answers_worked_out_on_paper():
    for exercise, wanted in zip(run.EXERCISES, WANTED, strict=True):
        for (name, value), want in zip(exercise().items(), wanted, strict=True):
            assert_allclose(value, want, rtol=0.05 if "visits" in name else 1e-12, atol=1e-15)
