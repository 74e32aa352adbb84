"""Noticing that single precision cannot hold a model's log density."""

import torch

from ppl_mlp._internal import limits
from ppl_mlp.density import Target
from ppl_mlp.inference.defaults import prefers_minibatches
from ppl_mlp.inference.optim.config import OptimizerConfig
from ppl_mlp.inference.optim.quasi_newton import lbfgs
from ppl_mlp.inference.traits import Traits

_STEPS, _NEIGHBOURS, _NEARBY = 40, 8, 1e-4
_HARMLESS = 0.004
"""Rounding may move the log density by so many nats, times the root of the dimension.

That is under half of the energy error at which MCLMC aims.
"""


def lost_precision(target: Target) -> float | None:
    """Return the log density's rounding error near a mode, if it is large enough to do harm.

    The fused kernel is written to keep its digits. A sum over very many rows loses some in any
    case, and the methods for those read only gradients.
    """
    program, generator = target.program, torch.Generator().manual_seed(0)
    if program.is_precise or target.x.dtype != torch.float32 or target.path == "fused":
        return None
    if limits.is_wide(target.dim) or prefers_minibatches(Traits.of(target)._replace(depth=0)):
        return None
    config = OptimizerConfig(target, program.linear, _STEPS, generator)
    with target.work.uncounted():
        (mode,) = lbfgs(config, target.initial(1, generator)).positions.float()
        noise = torch.randn(_NEIGHBOURS, target.dim, generator=generator)
        positions = mode + _NEARBY * (mode.abs() + 0.1) * noise
        single = target.value_and_grad(positions)[0]
    try:
        double = Target(program.in_double(), target.data).value_and_grad(positions)[0]
    except (RuntimeError, TypeError):  # Code outside torch may insist on single precision.
        return None
    error = float((single - double).std())
    return error if error > _HARMLESS * target.dim**0.5 else None
