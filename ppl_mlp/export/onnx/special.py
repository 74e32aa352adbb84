"""What stands in for the functions that ONNX lacks, or that onnxruntime lacks for doubles."""

import math
from collections.abc import Callable
from typing import Any

import scipy.special
import torch
from torch import Tensor
from torch.distributions import Gamma, StudentT

from ppl_mlp.likelihoods import cdfs, tails

aten = torch.ops.aten


def _below(distribution: torch.distributions.Distribution, value: Tensor) -> Tensor:
    return tails.log_tail(distribution, value, value.new_tensor(-1)).exp()


def _gamma(shape: Tensor, x: Tensor) -> Tensor:
    return _below(Gamma(shape, torch.ones_like(shape), validate_args=False), x)


def _beta(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    logit = (x.log() - (1 - x).log()).clamp(-700, 700)
    return tails.beta_tail(a, b, logit, x.new_tensor(-1)).exp()


def _negative_binomial(count: Tensor, logits: Tensor, value: Tensor) -> Tensor:
    return _below(torch.distributions.NegativeBinomial(count, logits=logits), value)


def _ndtri(p: Tensor) -> Tensor:
    """Formula 26.2.22 of Abramowitz and Stegun. It only guides the search for a quantile."""
    t = (-2 * p.minimum(1 - p).log()).sqrt()
    return (p - 0.5).sign() * (t - (2.30753 + 0.27061 * t) / (1 + t * (0.99229 + 0.04481 * t)))


_FOR_SCIPY: dict[Any, Callable[..., Tensor]] = {
    scipy.special.stdtr: lambda df, z: _below(StudentT(df, validate_args=False), z),
    scipy.special.pdtr: lambda count, rate: 1 - _gamma(count.floor() + 1, rate),
    scipy.special.betainc: _beta,
}

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    cdfs.by_scipy: lambda function, *arguments: _FOR_SCIPY[function](*arguments),
    cdfs.negative_binomial: _negative_binomial,
    torch.special.gammainc: _gamma,
    torch.special.ndtri: _ndtri,
}
"""Stand-ins for Python functions. The CDFs come from the quadrature that censoring uses."""


def _erfc(x: Tensor) -> Tensor:
    """Formula 7.1.26 of Abramowitz and Stegun, whose error is at most 1.5e-7."""
    t = 1 / (1 + 0.3275911 * x.abs())
    inner = 1.421413741 + t * (1.061405429 * t - 1.453152027)
    tail = t * (0.254829592 + t * (t * inner - 0.284496736)) * (-x * x).exp()
    return 1 + x.sign() * (tail - 1)


def _lgamma(x: Tensor) -> Tensor:
    """Stirling's series at ``x + 6``, for positive `x`."""
    z = x + 6
    w, product = 1 / (z * z), x * (x + 5)
    series = (1 / 12 - w * (1 / 360 - w / 1260)) / z + math.log(2 * math.pi) / 2
    return (z - 0.5) * z.log() - z + series - (product * (product + 4) * (product + 6)).log()


def _log1p(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 1e-5, x - x * x / 2, (1 + x).log())


def _expm1(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 1e-5, x + x * x / 2, x.exp() - 1)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return x.clamp(min=0) + _log1p((-(beta * x).abs()).exp()) / beta


def _solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True) -> Tensor:
    """Multiply by the inverse, since `a` is a constant."""
    inverse = torch.linalg.inv(a.double()).to(a)
    return inverse @ b if left else b @ inverse


def _bmm(a: Tensor, b: Tensor) -> Any:
    """Thousands of inner products are several times quicker as one sum."""
    return (a * b.mT).sum(-1, keepdim=True) if b.shape[-1] == 1 else NotImplemented


def _where(condition: Tensor, a: Tensor, b: Tensor) -> Any:
    return (condition & a) | (~condition & b) if a.dtype == torch.bool else NotImplemented


OPERATORS: dict[Any, Callable[..., Any]] = {
    aten.bmm.default: _bmm,
    aten.where.self: _where,
    aten.squeeze.dim: lambda x, dim: (
        x.view(x.shape) if x.dim() and x.shape[dim] > 1 else NotImplemented
    ),
    aten.erfc.default: _erfc,
    aten.erf.default: lambda x: 1 - _erfc(x),
    aten.special_entr.default: lambda p: -p * p.clamp(min=1e-300).log(),
    aten.lgamma.default: _lgamma,
    aten.log1p.default: _log1p,
    aten.expm1.default: _expm1,
    aten.hypot.default: lambda a, b: (a * a + b * b).sqrt(),
    aten.softplus.default: _softplus,
    aten.log_sigmoid_forward.default: lambda x: (-_softplus(-x), x),
    aten.linalg_solve_triangular.default: _solve_triangular,
}
"""Stand-ins for ATen operators."""
