"""Choosing the fastest path that agrees with Pyro. The Pyro model is the definition."""

import warnings

import torch

from ppl_mlp._internal import limits
from ppl_mlp._internal.progress import Progress
from ppl_mlp.backends.fused import planner
from ppl_mlp.backends.fused.kernel import FusedKernel
from ppl_mlp.backends.fused.wide import WideTarget
from ppl_mlp.backends.native.runner import KernelRunner
from ppl_mlp.backends.native.target import NativeTarget
from ppl_mlp.density import Target
from ppl_mlp.density.recording import RecordingError, disagreement

_ROWS_CHECKED = 1500


def select_backend(target: Target, *, required: bool, progress: Progress) -> Target:
    """Return the fused or else the compiled twin of `target`, or `target` with a note of why not.

    With `required`, anything but the fused kernel is an error.
    """
    program, wide = target.program, limits.is_wide(target.dim)
    if planner.supports(program, target.data):
        runner = KernelRunner(FusedKernel(program, target.data), program.dtype, progress)
        fast: Target = (WideTarget if wide else NativeTarget)(target, runner)
    elif required:
        raise ValueError(
            "The fused kernel knows only MLP itself with the built-in priors and likelihoods, "
            "and censoring only of Gaussian or log-normal noise. "
            'Use gradient="auto" for this model.'
        )
    elif wide:  # Its time goes into products, which torch does well.
        return target
    else:
        try:
            fast = _compiled(target, progress)
        except Exception as error:  # Pyro's path needs none of this, and raises any real fault.
            cause = error if isinstance(error, RecordingError) else f"cannot be traced ({error!r})"
            target.notes += (
                f"The model runs on Pyro's gradient, which is slower, since it {cause}.",
            )
            progress.say(target.notes[-1])
            return target
    excess = _disagreement(target, fast)
    target.gradient_evaluations = fast.gradient_evaluations = 0
    if excess <= 1:
        return fast
    cause = (
        "A Pyro handler around the fit, such as poutine.scale, has this effect"
        if fast.path == "fused"
        else "Code outside torch, such as an autograd.Function's, has this effect"
    )
    message = (
        f"The {fast.path} kernel disagrees with Pyro ({excess:.2g} times the tolerance). {cause}, "
        "and so do data on an extreme scale."
    )
    if required:
        raise RuntimeError(message)
    warnings.warn(f"{message} Using Pyro's gradient, which is slower.", stacklevel=2)
    return target


def _compiled(target: Target, progress: Progress) -> Target:
    from ppl_mlp.backends.compiled.kernel import CompiledKernel  # An MLP need not wait for this.

    program = target.program
    if program.needs_all_rows:
        raise RecordingError("has a prior, a factor or a scale that depends on the rows")
    position = program.initial(1, torch.Generator().manual_seed(0))[0]
    runner = KernelRunner(
        CompiledKernel(program.densities, position, target.data), program.dtype, progress
    )
    return NativeTarget(target, runner)


def _disagreement(target: Target, fast: Target) -> float:
    generator = torch.Generator().manual_seed(1)
    position = target.program.initial(3, generator)
    # Much noise on a wide layer's many weights would saturate its units, and hide a fault.
    jitter = 0.01 if limits.is_wide(target.dim) else 0.2
    position += jitter * torch.randn(position.shape, generator=generator, dtype=position.dtype)
    rows = None
    if target.rows > _ROWS_CHECKED:
        rows = torch.randperm(target.rows, generator=generator)[:_ROWS_CHECKED]
    expected, found = (each.value_and_grad(position, rows=rows) for each in (target, fast))
    return disagreement(expected, found, min(target.rows, _ROWS_CHECKED))
