"""Rates that change, on more states than a dense propagator or a table of the rates could hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import invprob as ip


def counter(n, rate):
    """Counts that rise by one at the same `rate` in every state, so that their law is Poisson."""
    k = np.arange(n - 1)
    return ip.Generator.from_edges(k, k + 1, rate * np.ones(n - 1), states=n)


def driven(n, scale=1.0, mean=1.0, **options):
    return ip.Varying(lambda t: counter(n, 5 * scale * (mean + jnp.sin(3 * t))), **options)


def arrived(p, mean):
    """`p` after a Poisson number of steps. The last state keeps all that reaches it."""
    moved = np.convolve(p, stats.poisson.pmf(np.arange(300), mean))
    return np.append(moved[: len(p) - 1], moved[len(p) - 1 :].sum())


def origin_with_a_gap(n):
    return np.random.default_rng(0).uniform(1, 2, n) * (np.arange(n) != 7)


def test_errors_do_not_build_up_over_many_periods():
    p, t = 1.0 * (np.arange(60_000) == 0), 12.0
    expected = arrived(p, 5 * (t + (1 - np.cos(3 * t)) / 3))
    assert abs(ip.forward(driven(len(p)), p, t) - expected).sum() < 1e-9


def test_a_rate_that_turns_negative_is_refused():
    with pytest.raises(ip.InputError, match="not negative"):
        ip.forward(driven(60_000, mean=0.9), 1.0 * (np.arange(60_000) == 0), 2.0)


def test_a_gradients_memory_does_not_grow_with_the_steps():
    def working_memory(t):
        last = jax.grad(lambda scale: ip.forward(driven(3, scale), [1, 0, 0], t)[-1])
        return jax.jit(last).lower(1.0).compile().memory_analysis().temp_size_in_bytes

    assert working_memory(300.0) == working_memory(3.0)


@pytest.mark.parametrize(
    ("process", "jumps"),
    [
        (lambda n: ip.Schedule([(counter(n, 5.0), 0.1), (counter(n, 3.0), 0.3)]), 1.4),
        (lambda n: ip.Schedule([(counter(n, 5.0), 0.05), (counter(n, 3.0), 0.3)]), 1.4),
        (lambda n: ip.Varying(lambda t: counter(n, 2 + 5 * t), start=-0.2, end=0.4), 1.2),
        (lambda n: ip.Varying(lambda t: counter(n, 2 + 5 * t), start=0.3, end=0.4), 1.2),
        (lambda n: ip.Varying(lambda t: counter(n, t**-0.5), end=0.4), 2 * 0.4**0.5),
    ],
    ids=["schedule", "before a schedule", "after the start", "before the start", "singular"],
)
def test_a_well_posed_age(process, jumps):
    origin = origin_with_a_gap(3000)
    found = ip.age(process(len(origin)), arrived(origin, jumps))
    assert (found.state, found.tau) == (7, pytest.approx(0.4, abs=1e-9))
    np.testing.assert_allclose(found.origin, origin, atol=1e-6)


def test_a_rounded_spectrum_has_an_interval():
    today = [float(f"{x:.6g}") for x in arrived(origin_with_a_gap(3000), 1.4)]
    found = ip.age(ip.Schedule([(counter(3000, 5.0), 0.1), (counter(3000, 3.0), 0.3)]), today)
    assert 0.3999 < found.lower < 0.4 < found.upper < 0.4001


def test_the_gradient_of_a_large_age():
    today = arrived(origin_with_a_gap(3000), 1.4)

    def age(early, late):
        pieces = [(counter(3000, early), 1.0), (counter(3000, late), 0.3)]
        return ip.age(ip.Schedule(pieces), today).tau

    # The age is 0.3 + (1.4 - 0.3 late) / early.
    np.testing.assert_allclose(jax.grad(age, (0, 1))(5.0, 3.0), [-0.5 / 25, -0.3 / 5], rtol=1e-7)
