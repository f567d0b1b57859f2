"""Flows against closed forms, and against an epidemic that was solved at 20 digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import integrate

import invprob as ip

FIRST = np.array([0.99, 0.01, 0.0])
AT_20 = np.array([0.2688461876414328, 0.20972760427161946, 0.5214262080869477])
SIZES = np.arange(1, 61)
CLUSTERS = 0.5 ** (SIZES - 1) / 1.5 ** (SIZES + 1)


def epidemic(xp=np, contact=0.5, **options):
    def F(t, p):
        infected, recovered = contact * p[0] * p[1], 0.2 * p[1]
        return xp.array([-infected, infected - recovered, recovered])

    return ip.Flow(F, **options)


COAGULATION = ip.Flow(lambda t, n: np.append(0.0, np.convolve(n, n)[:59]) - 2 * n * n.sum())
LOGISTIC = ip.Flow(lambda t, p: p * (1 - p))


def pairing(rate):
    """A -> B at a rate proportional to A squared: from (1, 0), A is 1 / (1 + rate t)."""
    return ip.Flow(lambda t, p: rate * p[0] ** 2 * jnp.array([-1.0, 1.0]))


@pytest.mark.parametrize("xp", [np, jnp])
def test_an_epidemic_runs_both_ways_and_has_its_age(xp):
    flow = epidemic(xp)
    np.testing.assert_allclose(ip.forward(flow, FIRST, [20, 0]), [AT_20, FIRST], atol=1e-11)
    np.testing.assert_allclose(ip.backward(flow, AT_20, 20), FIRST, atol=1e-10)
    age = ip.age(flow, AT_20)
    assert (age.status, age.state) == ("finite", 2) and age.tau == pytest.approx(20, rel=1e-9)
    with pytest.raises(ip.ImpossibleError, match="age of 20"):
        ip.backward(flow, AT_20, 20.001)
    assert ip.backward(flow, AT_20, 21, signed=True)[2] < 0


def test_plain_calls_on_numpy_compile_nothing_and_keep_labels(compiles_nothing):
    flow = epidemic(states="SIR")
    with compiles_nothing():
        today = ip.forward(flow, pd.Series({"R": 0.0, "I": 0.01, "S": 0.99}), 20)
        assert ip.age(flow, today[::-1]).state == "R"
        np.testing.assert_allclose(ip.recover(flow, today, 20).estimate, FIRST, atol=1e-8)
    assert list(today.index) == list("SIR")


def test_a_flow_sees_a_number_that_changed_since_its_last_call():
    rates = {"decay": 1.0}
    flow = ip.Flow(lambda t, p: -rates["decay"] * jnp.abs(p))
    for rates["decay"] in (1.0, 2.0):
        assert ip.forward(flow, [1.0], 1.0)[0] == pytest.approx(np.exp(-rates["decay"]), rel=1e-10)


def test_rounding_in_the_tail_does_not_decide_the_age_of_coagulation():
    computed = ip.forward(COAGULATION, 1.0 * (SIZES == 1), 0.5)
    np.testing.assert_allclose(computed, CLUSTERS, atol=1e-12)
    for p in (CLUSTERS, computed, CLUSTERS + 1e-13 * np.random.default_rng(0).random(60)):
        assert ip.age(COAGULATION, p).tau == pytest.approx(0.5, rel=1e-8)
    single = ip.age(COAGULATION, CLUSTERS.astype(np.float32))
    assert 0.4999 < single.lower <= 0.5 <= single.upper < 0.5001


@pytest.mark.parametrize(
    ("flow", "p", "status", "tau"),
    [
        (LOGISTIC, [0.5], "unbounded", np.inf),
        (LOGISTIC, [1.0], "unbounded", np.inf),
        (LOGISTIC, [2.0], "blows up", np.log(2)),
        (epidemic(), [0.5, 0.1, 0.4], "unbounded", np.inf),
        (epidemic(), FIRST, "zero", 0.0),
        (ip.Flow(lambda t, p: [-1e-13 * p[0], 1e-13 * p[0]]), [1, 3e-13], "finite", 3.0),
    ],
)
def test_the_status_says_how_the_backward_solution_ends(flow, p, status, tau):
    age = ip.age(flow, p)
    assert age.status == status and age.tau == pytest.approx(tau, rel=1e-8)
    assert repr(age)


@pytest.mark.parametrize("power", [0.5, 1.0, 2.0])
def test_a_rate_that_is_a_power_of_the_time_dates_from_its_start(power):
    flow = ip.Flow(lambda t, p: t**power * p[0] * np.array([-1, 1]))
    left = np.exp(-(1.5 ** (power + 1)) / (power + 1))
    np.testing.assert_allclose(ip.forward(flow, [1, 0], 1.5), [left, 1 - left], rtol=1e-10)
    assert ip.age(flow.until(1.5), [left, 1 - left]).tau == pytest.approx(1.5, rel=1e-7)
    with pytest.raises(ip.InputError, match="no end"):
        ip.age(flow, [left, 1 - left])


def test_a_stiff_flow_a_tiny_seed_and_a_declared_pulse():
    def robertson(t, y):
        slow, fast = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return [-slow, slow - fast, fast]

    peer = integrate.solve_ivp(robertson, (0, 40), [1, 0, 0], "Radau", rtol=1e-10, atol=1e-14)
    np.testing.assert_allclose(ip.forward(ip.Flow(robertson), [1, 0, 0], 40), peer.y[:, -1], 1e-8)
    assert ip.forward(LOGISTIC, [1e-30], np.log(1e30))[0] == pytest.approx(0.5, rel=1e-9)
    pulse = ip.Flow(lambda t, p: -1e6 * p * (3 < t < 3.000001), start=2, breaks=[3, 3.000001])
    assert ip.forward(pulse, [1.0], 5.0)[0] == pytest.approx(np.exp(-1), rel=1e-8)


@pytest.mark.parametrize(
    "inflow",
    [
        lambda t: 500.0 * (abs(t - 3.3) < 1e-3),
        lambda t: jnp.exp(-(((t - 3.3) / 1e-4) ** 2)) / (1e-4 * np.pi**0.5),
        lambda t: 200.0 * ((t - 0.5) % 2 < 1e-3),
    ],
)
def test_a_short_pulse_is_found_from_its_formula(inflow):
    flow = ip.Flow(lambda t, p: 0 * p + inflow(t), end=10)
    assert ip.forward(flow, [1.0], 10)[0] == pytest.approx(2, rel=1e-9)
    assert ip.backward(flow, [2.0], 10)[0] == pytest.approx(1, rel=1e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ip.forward(ip.Flow(lambda t, p: p * p), [1.0], 2), "blows up"),
        (lambda: ip.backward(LOGISTIC, [2.0], 1), "blows up at t = 0.693"),
        (lambda: ip.forward(ip.Flow(lambda t, p: 0 * p - 1), [1.0], 2), "below zero"),
        (lambda: ip.forward(ip.Flow(lambda t, p: p.sum()), [1.0, 2.0], 2), "one rate of change"),
        (lambda: ip.forward(epidemic(), [1.0], 2), "Give every amount"),
        (lambda: ip.recover(epidemic(), AT_20, 22), "No nonnegative spectrum"),
        (lambda: ip.age(epidemic(), AT_20, empty=[2]), "does not take empty="),
        (lambda: ip.stationary(epidemic()), "linear process"),
        (lambda: jax.jit(lambda p: ip.forward(epidemic(), p, 1.0))(FIRST), "jax.numpy"),
        (lambda: jax.jit(lambda p: ip.age(epidemic(jnp), p).tau)(AT_20), "under jit or vmap"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(ip.InvprobError, match=message):
        call()


def test_measured_data_give_the_propagated_errors():
    # Run backward, A is 1 / (1 / A - t), and B empties when that reaches A + B.
    flow, (a, b), sigma = ip.Flow(lambda t, p: [-(p[0] ** 2), p[0] ** 2]), (0.4, 0.6), 1e-4
    noise = ip.Gaussian(sigma=sigma)
    age, error = ip.age(flow, [a, b], noise=noise), sigma * np.hypot(1 - 1 / a**2, 1)
    assert age.tau == pytest.approx(1.5) and age.sigma == pytest.approx(error, rel=1e-4)
    np.testing.assert_allclose([1.5 - age.lower, age.upper - 1.5], 1.96 * error, rtol=0.02)
    past = ip.recover(flow, [a, b], 1.0, noise=noise)
    np.testing.assert_allclose(past.estimate, [2 / 3, 1 / 3], rtol=1e-6)
    assert past.upper[0] - 2 / 3 == pytest.approx(1.96 * sigma * (2 / 3 / a) ** 2, rel=1e-2)


def test_gradients_match_closed_forms():
    def answers(rate):
        return ip.age(pairing(rate), np.array([0.4, 0.6])).tau

    assert jax.grad(answers)(2.0) == pytest.approx(-1.5 / 4, rel=1e-8)

    def left(rate, t):
        return ip.forward(pairing(rate), np.array([1.0, 0.0]), t)[0]

    np.testing.assert_allclose(jax.grad(left, (0, 1))(2.0, 3.0), [-3 / 49, -2 / 49], rtol=1e-8)


def test_a_derivative_in_the_time_of_a_jump_is_refused():
    def left(switch):
        flow = ip.Flow(lambda t, p: -p * jnp.where(t > switch, 1.0, 0.0))
        return ip.forward(flow, [1.0], 2.0)[0]

    with pytest.raises(ip.InputError, match="moves a step"):
        jax.grad(left)(0.7)


def test_a_gradient_across_a_threshold_of_the_amounts_is_right_or_refused():
    def left(level, jump):
        """Decay at rate 1 down to `level`. Below it, the loss is `jump` times the level."""

        def F(t, p):
            return -jnp.where(p > level, p, jump * level)

        return ip.forward(ip.Flow(F), [1.0], 1.0)[0]

    # Without a jump the amount is level (1 - 1 - log(level)), whose slope is -log(level) - 1.
    slope = jax.jit(jax.grad(left))
    assert slope(0.5, 1.0) == pytest.approx(np.log(2) - 1, rel=1e-6)
    assert np.isnan(slope(0.5, 0.3))
