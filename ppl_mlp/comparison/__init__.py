"""Several methods on the same model and rows: running them, scoring them, and the verdict."""

from ppl_mlp.comparison.benchmarking import Benchmark, benchmark
from ppl_mlp.comparison.result import Comparison
from ppl_mlp.comparison.running import compare

__all__ = ["Benchmark", "Comparison", "benchmark", "compare"]
