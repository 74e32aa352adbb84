"""Setting a network's learned scales and noise by the evidence (MacKay 1992).

Under Laplace's approximation the log evidence of the scales is the log joint density at the
weights' mode, less half the log determinant of the curvature. Each update replaces that
determinant by its tangent and maximises the sum with the weights held fixed. With flat
hyperpriors this is MacKay's fixed point: ``variance = sum(w^2) / gamma`` and
``noise^2 = sum(residual^2) / (rows - gamma)``, for gamma well-determined weights.
"""

import torch
from torch import Tensor

from ppl_mlp.inference.curvature import Curvature
from ppl_mlp.inference.quasi_newton import maximize
from ppl_mlp.target import NetworkProgram, Target

_MOST_ROWS = 3000
_LARGEST_LOG_CHANGE = 1.0


def update_scales(
    target: Target, program: NetworkProgram, position: Tensor, generator: torch.Generator
) -> Tensor:
    """`position` with the same weights and better scales."""
    rows = torch.randperm(target.rows, generator=generator)[:_MOST_ROWS]
    curvature = Curvature(target, position, rows)
    determined = (1 - curvature.prior_precision * curvature.variances()).to(position)
    tangent = torch.zeros_like(position)
    own = program.likelihood_coordinates
    if len(own):
        tangent[own] = -0.5 * curvature.slope_through_information()[own].to(position)
    weights = position[program.linear] * program.multipliers(position)

    def keeping_weights(scales: Tensor) -> tuple[Tensor, Tensor]:
        multipliers = program.multipliers(scales)
        return scales.index_copy(0, program.linear, weights / multipliers), multipliers

    def surrogate(scales: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            moved, multipliers = keeping_weights(scales.requires_grad_())
            value, gradient = target.value_and_grad(moved.detach()[None])
            occam = (tangent * scales).sum() - (determined * multipliers.log()).sum(
                dtype=value.dtype
            )
            (slope,) = torch.autograd.grad(occam + (moved * gradient[0]).sum(), scales)
        return value[0] + occam.detach(), slope

    best = maximize(surrogate, position, program.scale_coordinates, 15, _LARGEST_LOG_CHANGE)
    return keeping_weights(best)[0]
