"""Setting a network's learned scales and noise by the evidence (MacKay 1992).

Under Laplace's approximation the log evidence of the scales is the log joint density at the
weights' mode, less half the log determinant of the curvature. Each update replaces that
determinant by its tangent and maximises the sum with the weights held fixed. With flat
hyperpriors this is MacKay's fixed point: ``variance = sum(w^2) / gamma`` and
``noise^2 = sum(residual^2) / (rows - gamma)``, for gamma well-determined weights.
"""

import torch
from torch import Tensor

from ppl_mlp.batching import over_draws
from ppl_mlp.inference.curvature import Curvature
from ppl_mlp.inference.quasi_newton import maximize
from ppl_mlp.target import NetworkProgram, Target

_MOST_ROWS = 3000
_LARGEST_LOG_CHANGE = 1.0


def update_scales(
    target: Target, program: NetworkProgram, positions: Tensor, generator: torch.Generator
) -> Tensor:
    """`positions` with the same weights, all under better scales: those that suit the first."""
    position = positions[0]
    rows = torch.randperm(target.rows, generator=generator)[:_MOST_ROWS]
    curvature = Curvature(target, position, rows)
    determined = (1 - curvature.prior_precision * curvature.variances()).to(position)
    tangent = torch.zeros_like(position)
    own = program.likelihood_coordinates
    if len(own):
        tangent[own] = -0.5 * curvature.slope_through_information()[own].to(position)
    weights = positions[:, program.linear] * over_draws(program.multipliers, positions)

    def surrogate(scales: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            multipliers = program.multipliers(scales.requires_grad_())
            moved = scales.index_copy(0, program.linear, weights[0] / multipliers)
            value, gradient = target.value_and_grad(moved.detach()[None])
            occam = (tangent * scales).sum() - (determined * multipliers.log()).sum(
                dtype=value.dtype
            )
            (slope,) = torch.autograd.grad(occam + (moved * gradient[0]).sum(), scales)
        return value[0] + occam.detach(), slope

    best = maximize(surrogate, position, program.scale_coordinates, 15, _LARGEST_LOG_CHANGE)
    coordinates = weights / program.multipliers(best)
    return best.repeat(len(positions), 1).index_copy(1, program.linear, coordinates)
