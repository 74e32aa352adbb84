"""Public data sets for benchmarks."""

from ppl_mlp.data.mnist import load_fashion_mnist, load_mnist
from ppl_mlp.data.uci import UCI_NAMES, load_uci

__all__ = ["UCI_NAMES", "load_fashion_mnist", "load_mnist", "load_uci"]
