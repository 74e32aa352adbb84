"""Bayesian neural networks on your own data, and which inference method to trust."""

import lazy_loader

# The public names stand in __init__.pyi. They load on first use, since torch is slow to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
