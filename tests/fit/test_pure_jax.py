import jax
import numpy as np
import numpyro
import optax
import pytest
from numpyro import distributions, infer

from invprob import fit
from tests.fit.panels import ILLNESS, RATES, illness, loglik, matrix

DATA = illness(effect=0.04)


@pytest.fixture(scope="module")
def result():
    return fit.panel(DATA, **ILLNESS)


def test_the_likelihood_is_right_at_any_rates(result):
    thetas = np.log([[0.3, 0.05, 0.2, 0.3], [1e-9, 1e-9, 1e-9, 1e-9], [4e4, 0.05, 9e4, 0.3]])
    rates = [matrix(dict(zip(RATES, np.exp(theta), strict=True))) for theta in thetas]
    expected = [loglik(DATA, lambda *_, Q=Q: Q) for Q in rates]
    np.testing.assert_allclose(jax.vmap(result.model.loglik)(thetas), expected, rtol=1e-9)


def test_optax_finds_the_same_maximum(result):
    model, solver = result.model, optax.adam(optax.cosine_decay_schedule(0.1, 400))

    def step(carry, _):
        theta, state = carry
        change, state = solver.update(-jax.grad(model.loglik)(theta), state)
        return (theta + change, state), None

    (theta, _), _ = jax.lax.scan(step, (model.start, solver.init(model.start)), length=400)
    np.testing.assert_allclose(theta, result.theta, atol=1e-3)


def test_numpyro_samples_a_posterior_like_the_normal_approximation(result):
    def posterior():
        theta = numpyro.sample("theta", distributions.Normal(result.model.start, 5.0))
        numpyro.factor("panel", result.model.loglik(theta))

    sampler = infer.MCMC(infer.NUTS(posterior), num_warmup=100, num_samples=300, progress_bar=False)
    sampler.run(jax.random.key(0))
    draws, se = sampler.get_samples()["theta"], np.diag(result.covariance) ** 0.5
    assert (abs(np.median(draws, axis=0) - result.theta) < 0.5 * se).all()
    np.testing.assert_allclose(np.std(draws, axis=0), se, rtol=0.35)
