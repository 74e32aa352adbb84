"""The log determinant of a network's curvature, and its derivatives in the scales and noise."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp.density import Target
from ppl_mlp.density.program import dense
from ppl_mlp.inference.curvature.gauss_newton import Curvature, Part, Structure, cholesky
from ppl_mlp.inference.curvature.precisions import Dense, Precision

_PROBES = 64
"""Under a dense precision of more weights than this, so many draws estimate a row's covariance."""
_FEW_OUTPUTS = 0.75
"""If rows times heads are under this share of the weights, `_by_row` has the smaller matrix."""


class Determinant(NamedTuple):
    log: float
    determined: Tensor
    """1 less each weight's posterior variance over its prior's. These sum to MacKay's gamma."""
    gradient: Tensor
    """The gradient of `log` in the likelihood's parameters, at a fixed Jacobian."""


def determinant(
    target: Target, position: Tensor, rows: Tensor, structure: Structure, generator: torch.Generator
) -> Determinant:
    """Measure the `Curvature` of a network at `position`, as estimated from `rows`."""
    network = target.program.network
    assert network
    own = len(network.likelihood_coordinates)
    curvature = Curvature(target, position, rows, differentiable=own > 0)
    prior = target.program.prior_precision(position.to(target.program.output_dtype))
    if structure == "full" and len(rows) * network.heads < _FEW_OUTPUTS * len(prior):
        log, determined, covariances = _by_row(parts := list(curvature.parts()), prior.double())
        by_part = zip(parts, covariances.split([len(part.fisher) for part in parts]), strict=True)
        return Determinant(log, determined, _gradient(by_part, own, prior)[0])
    precision = curvature.precision(structure)
    determined = 1 - prior * precision.variances()
    if not own:
        return Determinant(precision.log_determinant(), determined, prior[:0])
    if isinstance(precision, Dense) and precision.size > _PROBES:
        gradient, gamma = _gradient(_probed(curvature, precision, generator), own, prior)
        # The same draws estimate gamma, which is known. The ratio is exact for a constant noise.
        gradient *= determined.sum() / gamma.clamp(min=1e-30)
    else:
        pairs = ((part, precision.covariance(part.factors)) for part in curvature.parts())
        gradient = _gradient(pairs, own, prior)[0]
    return Determinant(precision.log_determinant(), determined, gradient)


def _by_row(parts: list[Part], prior: Tensor) -> tuple[float, Tensor, Tensor]:
    """Return `log`, `determined` and each row's covariance, from a matrix over pairs of rows.

    With ``G = F^(1/2) J prior^(-1/2)``, the determinants of ``I + G'G`` and ``I + GG'`` are equal.
    """
    fisher = torch.cat([part.fisher.detach() for part in parts]).double()
    values, vectors = torch.linalg.eigh(fisher.nan_to_num(0.0, 0.0, 0.0))
    roots = values.clamp(min=0).sqrt()[:, None] + 0 * fisher[:, :1]  # A NaN must reach `cholesky`.
    jacobian = torch.cat([dense(part.factors) for part in parts]).double()
    whitened = ((vectors * roots).mT @ jacobian).flatten(0, 1).mul_(prior.rsqrt())
    root = cholesky(whitened @ whitened.T, 1.0)
    inverse = torch.linalg.solve_triangular(root, torch.eye(len(root)).to(root), upper=False)
    by_row = inverse.T.unflatten(0, values.shape)
    leverages = torch.eye(values.shape[1]).to(root) - by_row @ by_row.mT
    back = vectors * torch.where(roots > 1e-6 * roots.amax(2, keepdim=True), 1 / roots, 0.0)
    log = 2 * root.diagonal().log().sum() + prior.log().sum()
    return float(log), (inverse @ whitened).square_().sum(0), back @ leverages @ back.mT


def _probed(
    curvature: Curvature, precision: Precision, generator: torch.Generator
) -> Iterable[tuple[Part, Tensor]]:
    offsets = precision.offsets(torch.randn(_PROBES, precision.size, generator=generator))
    for part in curvature.parts():
        shifts = precision.shifts(part.factors, offsets.to(part.fisher)).permute(1, 2, 0)
        yield part, shifts @ shifts.mT / _PROBES


def _gradient(
    pairs: Iterable[tuple[Part, Tensor]], own: int, like: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradient and the value of the sum of each row's ``trace(F covariance)``.

    The covariances are held fixed. The gradient is in the likelihood's `own` parameters, which are
    the last columns of the outputs.
    """
    gradient, total = like.new_zeros(own).double(), like.new_zeros(()).double()
    for part, covariance in pairs if own else ():
        with torch.enable_grad():
            trace = (part.fisher * covariance).sum()
            gradient += torch.autograd.grad(trace, part.outputs)[0][:, -own:].sum(0)
        total += trace.detach()
    return gradient, total
