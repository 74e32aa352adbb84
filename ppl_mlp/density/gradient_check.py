"""Checking, by finite differences, that autograd gives the gradient of a model's log density.

It does not where the model detaches a value, leaves torch, or defines a backward pass of its own.
"""

import torch
from torch import Tensor

from ppl_mlp._internal.batching import spaced
from ppl_mlp.density.consistency import trial_positions
from ppl_mlp.density.program import Program
from ppl_mlp.rows import Rows

_ROWS = 64
_STEPS = (1e-6, 1e-4, 1e-2)
"""A short step passes few kinks, and a long one outweighs the rounding of code outside torch."""
_EXACT, _HARMLESS = 1e-6, 0.02
"""Errors relative to the gradient's size: within the first no site is wrong, and within the second
one site's gradient may be an approximation, as of a special function."""


def check_gradient(program: Program, data: Rows) -> None:
    """Refuse a model whose gradient is not its density's, and name the site."""
    if not program.needs_all_rows:
        data = data.take(spaced(data.rows, _ROWS))
    precise, position = program.in_double(), trial_positions(program)[1].double()

    def density(at: Tensor) -> Tensor:
        log_prior, by_row = precise.densities(at, data)
        return log_prior + by_row.sum()

    try:
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(density(position.requires_grad_()), position)
    except (RuntimeError, TypeError):  # Code outside torch may insist on single precision.
        return
    noise = torch.randn(program.dim, generator=torch.Generator().manual_seed(0)).to(gradient)

    @torch.no_grad()
    def is_wrong(span: slice, tolerance: float) -> bool:
        direction = torch.zeros_like(noise)
        direction[span] = noise[span] / noise[span].norm()
        size = gradient[span].square().mean().sqrt()
        for step in _STEPS:
            ends = [density(position + side * step * direction) for side in (1, -1)]
            rounding = 1e-14 * ends[0].abs() / step
            error = (ends[0] - ends[1]) / (2 * step) - gradient @ direction
            if not error.abs() > tolerance * size + rounding:  # NaN is reported by the fit itself.
                return False
        return True

    if not is_wrong(slice(None), _EXACT):
        return
    for name in (name for name, site in program.sites.items() if is_wrong(site.span, _HARMLESS)):
        raise ValueError(
            f"The gradient by {name!r} is not that of the model's log density, so no method would "
            "find its posterior. Look for detach(), .item(), .data, NumPy, torch.no_grad(), an "
            "embedding's `padding_idx` outside a Network, or a backward pass of your own."
        )
