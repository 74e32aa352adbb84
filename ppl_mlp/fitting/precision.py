"""Noticing that single precision cannot hold a model's log density."""

import torch

from ppl_mlp._internal import limits
from ppl_mlp.density import Target
from ppl_mlp.inference.defaults import prefers_minibatches
from ppl_mlp.inference.results import Approximation
from ppl_mlp.inference.traits import Traits

_NEIGHBOURS, _NEARBY = 8, 1e-4
_HARMLESS = 0.004
"""Rounding may move the log density by so many nats, times the root of the dimension.

That is under half of the energy error at which MCLMC aims.
"""


def lost_precision(target: Target, found: Approximation) -> float | None:
    """Return the log density's rounding error where a method ended, if it is large enough to harm.

    The fused kernel is written to keep its digits. A sum over very many rows loses some in any
    case, and the methods for those read only gradients.
    """
    program = target.program
    if program.is_precise or target.x.dtype != torch.float32 or target.path == "fused":
        return None
    is_long = prefers_minibatches(Traits.of(target)._replace(depth=0))
    if is_long or limits.is_wide(target.dim) or found.kind == "prior":
        return None
    ends = found.typical().float()
    with torch.no_grad():
        best = ends[target.value_and_grad(ends)[0].nan_to_num(-torch.inf).argmax()]
    noise = torch.randn(_NEIGHBOURS, target.dim, generator=torch.Generator().manual_seed(0))
    positions = best + _NEARBY * (best.abs() + 0.1) * noise
    single = target.value_and_grad(positions)[0]
    try:
        double = Target(program.in_double(), target.data).value_and_grad(positions)[0]
    except (RuntimeError, TypeError):  # Code outside torch may insist on single precision.
        return None
    finally:
        target.gradient_evaluations -= len(ends) + _NEIGHBOURS
    error = float((single - double).std())
    return error if error > _HARMLESS * target.dim**0.5 else None
