"""Running one method on one prepared problem."""

import numbers
import time
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import unknown
from ppl_mlp.adapters.base import Problem
from ppl_mlp.backends.cuda import placement
from ppl_mlp.backends.selection import select_backend
from ppl_mlp.density import Target
from ppl_mlp.density.gradient_check import check_gradient
from ppl_mlp.diagnostics.diagnosis import Diagnosis
from ppl_mlp.fitting.checking import Checker
from ppl_mlp.fitting.precision import lost_precision
from ppl_mlp.fitting.until import Until, sample_until
from ppl_mlp.inference.curvature.sandwich import with_sandwich
from ppl_mlp.inference.mcmc.runtime_estimate import warn_if_long
from ppl_mlp.inference.mcmc.sampler import Sampler
from ppl_mlp.inference.method import BuiltIn, Method, refuse_unsuited
from ppl_mlp.inference.pyro_methods import PyroMethod
from ppl_mlp.inference.results import Approximation, Draws
from ppl_mlp.inference.traits import Traits
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction.state import FitState
from ppl_mlp.storage.schema import holds_code

Gradient = Literal["auto", "fused", "pyro"]


@dataclass(frozen=True)
class RunOptions:
    """The options of `fit` that concern neither the model nor the data."""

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
        if self.gradient == "fused" and str(self.device) != "cpu":
            raise ValueError('The fused kernel runs on the CPU; use gradient="auto" on a GPU.')
        if self.gradient not in ("auto", "fused", "pyro"):
            raise ValueError(unknown("gradient", self.gradient, ["auto", "fused", "pyro"]))

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(int(self.seed))


class _Run(NamedTuple):
    state: FitState
    target: Target
    method: Method
    """The method with each ``"auto"`` option replaced by the value that ran."""
    seconds: float
    diagnosis: Diagnosis | None
    """Sampling to a goal diagnoses as it goes. Any other run leaves this None."""


def run(problem: Problem, method: Method, options: RunOptions, label: str) -> Posterior:
    """Do what `fit` does after its checks and before its warnings."""
    state, target, resolved, seconds, diagnosis = _run(problem, method, options, label)
    return Posterior(
        model=problem.model,
        method=method,
        resolved_method=resolved,
        gradient_path=target.path,
        gradient_evaluations=target.gradient_evaluations,
        seconds=seconds,
        tuning=problem.tuning,
        log_evidence=state.log_evidence(),
        account=problem.account,
        _state=state,
        _diagnosis=diagnosis or problem.adapter.diagnose(state, resolved),
        _checker=checker(problem, options),
        _passes=target.work.rows / target.rows,
    )


def checker(problem: Problem, options: RunOptions) -> Checker:
    return Checker(problem, options, _infer)


def _infer(problem: Problem, method: Method, options: RunOptions, label: str) -> FitState:
    return _run(problem, method, options, label).state


def _run(problem: Problem, method: Method, options: RunOptions, label: str) -> _Run:
    refuse_unsuited(method, problem.program)
    plain = problem.target()
    if holds_code(problem.program.model) and not plain.resumed:
        check_gradient(plain.program, plain.data)
    progress, device = Progress(options.progress, label), placement.find_device(options.device)
    if device == placement.CPU:
        target = _choose_path(plain, method, options.gradient, progress)
    else:
        target = placement.target_on(device, plain)
    if isinstance(method, BuiltIn):
        method = method.resolved(Traits.of(plain))
    generator = placement.generator_on(device, int(options.seed))
    if isinstance(method, Sampler):
        with placement.working_on(device):
            warn_if_long(method, target)
    started = time.perf_counter() - target.compile_seconds

    def clock() -> float:
        return time.perf_counter() - target.compile_seconds - started

    def state_of(found: Approximation) -> FitState:
        return problem.state(replace(found, notes=(*target.notes, *found.notes)), target.path)

    def diagnosed(found: Draws) -> Diagnosis:
        return problem.adapter.diagnose(state_of(found), method)

    found: Approximation
    if options.until is not None and isinstance(method, Sampler):
        with placement.working_on(device):
            segments = method.segments(target, generator, progress)
        on_cpu = placement.results_on_cpu(segments, device)
        found, diagnosis = sample_until(options.until, on_cpu, diagnosed, clock)
    else:
        with placement.working_on(device):
            found = _checked(method.run(target, generator=generator, progress=progress), target)
        found, diagnosis = placement.moved(found, placement.CPU), None
    as_run = method.replaced(found.chosen) if isinstance(method, BuiltIn) else method
    if problem.encoding.rows.weight_type == "sampling":
        found = with_sandwich(found, target if device == placement.CPU else plain)
    return _Run(state_of(found), target, as_run, clock(), diagnosis)


def _choose_path(target: Target, method: Method, gradient: Gradient, progress: Progress) -> Target:
    if gradient == "fused" and isinstance(method, PyroMethod):
        raise ValueError(f'{type(method).__name__} runs on Pyro\'s gradient; use gradient="auto".')
    if isinstance(method, PyroMethod):
        return target
    if gradient != "pyro":
        target = select_backend(target, required=gradient == "fused", progress=progress)
    if (error := lost_precision(target)) is None:
        return target
    precise = Target(target.program.in_double(), target.data, target.holdout, target.start)
    precise.notes += (
        f"The log density is computed in double precision, since single loses {error:.2g} nats.",
    )
    progress.say(precise.notes[-1])
    return _choose_path(precise, method, gradient, progress)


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
