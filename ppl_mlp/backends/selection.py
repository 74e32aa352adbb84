"""Choosing the fastest path that agrees with Pyro. The Pyro model is the definition."""

from typing import cast

import torch

from ppl_mlp._internal import limits
from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.warning import warn
from ppl_mlp.backends.agreement import mismatch
from ppl_mlp.backends.compiled.kernel import CompiledKernel
from ppl_mlp.backends.fused import handwritten, planner
from ppl_mlp.backends.fused.generated import GeneratedStep
from ppl_mlp.backends.fused.kernel import FusedKernel
from ppl_mlp.backends.fused.wide import WideTarget
from ppl_mlp.backends.native.runner import Compiler, KernelRunner
from ppl_mlp.backends.native.target import NativeTarget
from ppl_mlp.density import MLPProgram, Target
from ppl_mlp.density.recording import RecordingError

_CAUSES = {
    "fused": "A Pyro handler around the fit, such as poutine.scale, has this effect",
    "compiled": "Code outside torch, such as an autograd.Function's, has this effect",
}
_MOST_UNROLLED = 5000
"""With more observations and parameters, torch's vectors beat a tape that lists every scalar."""


def select_backend(target: Target, *, required: bool, progress: Progress) -> Target:
    """Return the fused or else the compiled twin of `target`, or `target` with a note of why not.

    A model that no fast path supports gets only the note. A fault in a fast path also warns. With
    `required`, anything but the fused kernel is an error.
    """
    fused = planner.supports(target.program)
    if required and not fused:
        raise ValueError(
            "The fused kernel knows only MLP itself, with the built-in priors and activations. "
            'Use gradient="auto" for this model.'
        )
    if limits.is_wide(target.dim) and not fused:  # Its time goes into products, as torch's does.
        return target
    path = "fused" if fused else "compiled"
    try:
        fast = (_fused if fused else _compiled)(target, progress)
        if (found := mismatch(target, fast)) is None:
            return fast
        fault = (
            f"The {path} kernel disagrees with Pyro in {found.where} ({found.excess:.2g} times the "
            f"tolerance). {_CAUSES[path]}, and so do data on an extreme scale."
        )
    except RecordingError as reason:
        if required:
            raise ValueError(
                f"The fused kernel cannot take this likelihood, since it {reason}. "
                'Use gradient="auto".'
            ) from reason
        target.notes += (f"The model runs on Pyro's gradient, which is slower, since it {reason}.",)
        progress.say(target.notes[-1])
        return target
    except Exception as error:
        if required:
            raise
        # If the fault is the model's own, Pyro raises it here.
        with target.work.uncounted():
            target.value_and_grad(target.initial(1, torch.Generator().manual_seed(0)))
        fault = f"The {path} kernel failed with {error!r}."
    if required:
        raise RuntimeError(fault)
    target.notes += (f"{fault} Using Pyro's gradient, which is slower.",)
    warn(target.notes[-1])
    return target


def _fused(target: Target, progress: Progress) -> Target:
    if limits.is_wide(target.dim):
        return WideTarget(target, Compiler(progress))
    program, data = cast(MLPProgram, target.program), target.data
    step = handwritten.HandWrittenStep if handwritten.covers(program, data) else GeneratedStep
    kernel = FusedKernel(program, data, step(program, data))
    return NativeTarget(target, KernelRunner(kernel, program.dtype, progress))


def _compiled(target: Target, progress: Progress) -> Target:
    program = target.program
    if program.needs_all_rows:
        raise RecordingError("has a prior, a factor or a scale that depends on the rows")
    if program.row_size > 1 and program.row_size + program.dim > _MOST_UNROLLED:
        raise RecordingError("is large, and has no independent rows to vectorise over")
    position = program.initial(1, torch.Generator().manual_seed(0))[0]
    runner = KernelRunner(
        CompiledKernel(program.densities, position, target.data), program.dtype, progress
    )
    return NativeTarget(target, runner)
