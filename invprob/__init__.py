"""Inverse probability for Markov processes. Importing this package turns on JAX's float64."""

import gc

import lazy_loader

# Importing JAX makes many objects and no garbage; collecting meanwhile costs a tenth of a second.
_collecting = gc.isenabled()
gc.disable()
try:
    import jax
finally:
    if _collecting:
        gc.enable()

jax.config.update("jax_enable_x64", True)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
