"""Running one method on one prepared problem."""

import numbers
import time
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ppl_mlp.analysis.diagnosis import diagnose
from ppl_mlp.fused.admission import admit
from ppl_mlp.inference.compatibility import refuse_unsuited
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.pyro_methods import PyroMethod
from ppl_mlp.inference.results import Approximation, Draws
from ppl_mlp.inference.sampler import Sampler
from ppl_mlp.posterior import Posterior
from ppl_mlp.problem import Problem
from ppl_mlp.progress import Progress
from ppl_mlp.record import Record
from ppl_mlp.settings import unknown
from ppl_mlp.target import Target
from ppl_mlp.until import Until, sample_until

Gradient = Literal["auto", "fused", "pyro"]


@dataclass(frozen=True)
class RunOptions:
    """Those of `fit`'s options that concern neither the model nor the data."""

    seed: int
    device: str
    gradient: Gradient
    progress: bool
    until: Until | None

    def __post_init__(self) -> None:
        if not isinstance(self.seed, numbers.Integral) or not 0 <= self.seed < 2**32:
            raise ValueError(
                f"Got seed={self.seed!r}; expected a whole number from 0 to 2**32 - 1."
            )
        if not isinstance(self.until, Until | None):
            raise ValueError(f"Got until={self.until!r}; expected Until(ess=..., seconds=...).")
        if str(self.device) != "cpu":
            raise ValueError(unknown("device", self.device, ["cpu"]))
        if self.gradient not in ("auto", "fused", "pyro"):
            raise ValueError(unknown("gradient", self.gradient, ["auto", "fused", "pyro"]))

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(int(self.seed))


def run(problem: Problem, method: Method, options: RunOptions, label: str) -> Posterior:
    """`fit`, after its checks and before its warnings."""
    refuse_unsuited(method, problem.program)
    progress = Progress(options.progress, label)
    target = _choose_path(problem.target(), method, options.gradient, progress)
    generator = options.generator()
    started = time.perf_counter() - target.compile_seconds

    def clock() -> float:
        return time.perf_counter() - target.compile_seconds - started

    def recorded(approximation: Approximation) -> Record:
        return Record(problem.program, problem.encoding, approximation, problem.x, problem.y)

    if options.until is not None and isinstance(method, Sampler):
        segments = method._stream(target, generator, progress)
        draws, diagnosis = sample_until(
            options.until, segments, lambda d: diagnose(recorded(d)), clock
        )
        record, seconds = recorded(draws), clock()
    else:
        result = method.run(target, generator=generator, progress=progress)
        record, seconds = recorded(_checked(result, target)), clock()
        diagnosis = diagnose(record)
    evaluations = target.gradient_evaluations
    return Posterior(
        problem.model, method, target.path, evaluations, seconds, problem.tuning, record, diagnosis
    )


def _choose_path(target: Target, method: Method, gradient: Gradient, progress: Progress) -> Target:
    if gradient == "fused" and isinstance(method, PyroMethod):
        raise ValueError(f'{type(method).__name__} runs on Pyro\'s gradient; use gradient="auto".')
    if gradient == "pyro" or isinstance(method, PyroMethod):
        return target
    return admit(target, required=gradient == "fused", progress=progress)


def _checked(result: Any, target: Target) -> Approximation:
    if isinstance(result, torch.Tensor):
        result = Draws(result)
    if not isinstance(result, Approximation):
        raise ValueError(
            f"The method returned {type(result).__name__}; expected Draws or a tensor."
        )
    if isinstance(result, Draws) and result.positions.shape[2:] != (target.dim,):
        raise ValueError(
            f"The method returned positions of shape {tuple(result.positions.shape)}; "
            f"expected (chains, draws, {target.dim})."
        )
    return result
