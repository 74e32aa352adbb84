"""A warning, before sampling, that a run will take long."""

import time

from ppl_mlp._internal.warning import warn
from ppl_mlp.density import Target
from ppl_mlp.inference.mcmc.sampler import Sampler
from ppl_mlp.inference.traits import Traits

LONG_SECONDS = 600
"""A longer estimate triggers the warning. A heuristic for how long a user expects to wait."""
_WORTH_TIMING = 1e11
"""The rows times weights times gradients from which a run is timed. Less takes under a minute on
the fused path.
"""


def warn_if_long(sampler: Sampler, target: Target) -> None:
    steps = (sampler.warmup + sampler.draws) * sampler.full_gradients(Traits.of(target))
    if steps * sampler.chains * target.rows * target.dim < _WORTH_TIMING:
        return
    positions, times = target.x.new_zeros(sampler.chains, target.dim), []
    with target.work.uncounted():
        for _ in range(2):
            started = time.perf_counter()
            target.value_and_grad(positions)[0].sum().item()
            times.append(time.perf_counter() - started)
    if (seconds := steps * min(times)) > LONG_SECONDS:
        length = f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"
        warn(
            f"{type(sampler).__name__} reads all {target.rows:,} rows in every step, and may take "
            f'about {length}. The methods "sghmc", "svi", "laplace", "dropout" and "map" take '
            "minibatches.",
        )
