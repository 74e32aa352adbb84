"""What the Markov chain samplers share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from ppl_mlp._internal import limits
from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import Count, CountOrZero, Positive, settings
from ppl_mlp.density import State, Target
from ppl_mlp.inference.method import BuiltIn
from ppl_mlp.inference.optim.starts import warm_starts
from ppl_mlp.inference.results import Approximation, Draws
from ppl_mlp.inference.traits import Traits


@settings
class Sampler(BuiltIn):
    """Chains that run as one batch in one process, and can go on for as long as they are asked."""

    chains: Count = 4
    warmup: CountOrZero = 500
    draws: Count = 500
    warm_start: CountOrZero = 1000
    temperature: Positive = 1.0

    _notes: ClassVar[tuple[str, ...]] = ()

    def _run(self, target: Target, generator: torch.Generator, progress: Progress) -> Approximation:
        return next(self.segments(target, generator, progress))

    def segments(
        self, target: Target, generator: torch.Generator, progress: Progress
    ) -> Iterator[Draws]:
        """Warm up at once, with resolved options. Return endless stretches of `draws` draws."""
        with target.tempered(self.temperature):
            stream = self._stream(target, generator, progress)

        def segment() -> Draws:
            with target.tempered(self.temperature):
                return replace(next(stream), temperature=self.temperature)

        return iter(segment, None)

    @abstractmethod
    def _stream(
        self, target: Target, generator: torch.Generator, progress: Progress
    ) -> Iterator[Draws]:
        """Warm up, then yield the next `draws` draws of every chain, without end."""

    def full_gradients(self, traits: Traits) -> int:
        """Estimate how many full-batch gradients one iteration takes."""
        return 0

    def _start(
        self,
        target: Target,
        generator: torch.Generator,
        progress: Progress,
        batch_size: int | None = None,
    ) -> State:
        remedy = "Ask for fewer `chains` or `draws`, or use SVI, Laplace or Dropout."
        limits.check_draws(self.chains * self.draws, target.dim, remedy)
        starts = warm_starts(
            target, self.chains, self.warm_start, generator, progress, batch_size=batch_size
        )
        state = target.state(starts)
        if not (state.log_density.isfinite().all() and state.gradient.isfinite().all()):
            raise RuntimeError(
                "The log density or its gradient is not finite where the chains start. Check that "
                "every target lies in the likelihood's support, and the scale of the data."
            )
        return state

    def _collect(
        self,
        advance: Callable[[int], tuple[State, dict[str, Tensor]]],
        progress: Progress,
        blocks: list[int] | None = None,
    ) -> Iterator[Draws]:
        """Collect the states and statistics that `advance` returns, `draws` at a time.

        It returns one iteration of each chain or, given the lengths of `blocks`, so many.
        """
        join = torch.cat if blocks else torch.stack
        while True:
            positions, records = [], []
            for length in progress(blocks or [1] * self.draws, "sampling"):
                state, stats = advance(length)
                positions.append(state.position)
                records.append({**stats, "lp": state.log_density})
            stats = {name: join([r[name] for r in records], dim=1) for name in records[0]}
            yield Draws(join(positions, dim=1), stats=stats, notes=self._notes)
