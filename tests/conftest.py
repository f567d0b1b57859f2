import contextlib
import os

import jax
import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

import invprob  # noqa: F401  (turns on float64 before any test makes an array)

# The tests run in one process for each core, whose BLAS threads would only wait on one another.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
threadpool_limits(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **__: _compilations.append(event) if "backend_compile" in event else None
)


@pytest.fixture
def compiles_nothing():
    """A context manager that fails the test if anything is compiled inside it."""

    @contextlib.contextmanager
    def watch():
        before = len(_compilations)
        yield
        assert len(_compilations) == before

    return watch
