import jax
import pytest


@pytest.fixture(scope="module")
def quick_compiles():
    """For programs that run for an instant, which LLVM need not polish. XLA's passes stay on."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
