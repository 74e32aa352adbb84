"""What the Markov chain samplers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch

from ppl_mlp.inference import adam
from ppl_mlp.inference.results import Approximation, Draws
from ppl_mlp.progress import Progress
from ppl_mlp.settings import Count, CountOrZero, settings
from ppl_mlp.target import State, Target


@settings
class Sampler(ABC):
    """Chains that run as one batch in one process, and can go on for as long as they are asked."""

    chains: Count = 4
    warmup: CountOrZero = 500
    draws: Count = 500
    warm_start: CountOrZero = 1000

    def run(
        self, target: Target, *, generator: torch.Generator, progress: Progress
    ) -> Approximation:
        return next(self._stream(target, generator, progress))

    @abstractmethod
    def _stream(
        self, target: Target, generator: torch.Generator, progress: Progress
    ) -> Iterator[Draws]:
        """Warm up, then yield the next `draws` draws of every chain, without end."""

    def _start(self, target: Target, generator: torch.Generator, progress: Progress) -> State:
        starts = adam.warm_starts(target, self.chains, self.warm_start, generator, progress)
        state = target.state(starts)
        if not (state.log_density.isfinite().all() and state.gradient.isfinite().all()):
            raise RuntimeError(
                "The log density or its gradient is not finite where the chains start. Check that "
                "every target lies in the likelihood's support, and the scale of the data."
            )
        return state
