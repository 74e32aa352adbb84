"""Quantiles of an equally weighted mixture, by inverting its distribution function."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special
import torch
from scipy.optimize import elementwise
from torch import Tensor, distributions
from torch.distributions import Distribution

from ppl_mlp.data.checks import Floats

Cdf = Callable[..., Floats]
"""Takes values and the parameters of their distributions."""


def mixture_quantile(components: Distribution, level: float) -> Tensor:
    """Over the first batch dimension. Each element is solved on its own."""
    shape = (components.batch_shape + components.event_shape)[1:]
    cdf, tensors = _cdf(components)
    parameters = [
        np.ascontiguousarray(tensor.expand(-1, *shape).flatten(1).T.numpy()) for tensor in tensors
    ]
    discrete = bool(components.support and components.support.is_discrete)

    def excess(value: Floats, index: Any) -> Floats:
        at = np.floor(value) if discrete else value
        return cdf(at[:, None], *(p[index.astype(int)] for p in parameters)).mean(1) - level

    index = np.arange(shape.numel())
    if not len(index):
        return torch.empty(shape, dtype=torch.float64)
    guess, spread = _guess(components, level)
    bracket = elementwise.bracket_root(
        excess, guess - spread, guess + spread, args=(index,)
    ).bracket
    tolerances = {"xrtol": 1e-10, "fatol": 1e-8 * min(level, 1 - level)}
    root = elementwise.find_root(excess, bracket, args=(index,), tolerances=tolerances).x
    return torch.from_numpy(np.round(root) if discrete else root).reshape(shape)


def _guess(components: Distribution, level: float) -> tuple[Floats, Floats]:
    """The quantile of a Gaussian with the mixture's moments, and how far off that may be."""
    means = components.mean.nan_to_num(0.0, 0.0, 0.0).flatten(1)
    variance = components.variance.nan_to_num(1.0, 1.0).flatten(1).mean(0)
    sd = (variance + (means - means.mean(0)).square().mean(0)).sqrt().numpy()
    return means.mean(0).numpy() + scipy.special.ndtri(level) * sd, 0.25 * sd + 1e-12


def _cdf(components: Distribution) -> tuple[Cdf, list[Tensor]]:
    match components:
        case distributions.Normal() | distributions.MultivariateNormal():
            return _normal, [components.mean, components.stddev]
        case distributions.StudentT(df=df, loc=loc, scale=scale):
            only = float(df.max())
            if only == df.min() and only in range(2, 31, 2):
                return functools.partial(_even_student_t, int(only)), [loc, scale]
            return _student_t, [df, loc, scale]
        case distributions.Poisson(rate=rate):
            return _poisson, [rate]
        case distributions.NegativeBinomial(total_count=count, logits=logits):
            return _negative_binomial, [count, logits]
    family, names = type(components), list(components.arg_constraints)
    if family.cdf is Distribution.cdf:
        raise ValueError(
            f"{family.__name__} has no distribution function, so it has no exact quantiles. "
            "Take them from prediction.sample(n) instead."
        )

    def cdf(value: Floats, *parameters: Floats) -> Floats:
        given: Any = dict(zip(names, map(torch.from_numpy, parameters), strict=True))
        # These give NaN outside their support, which for torch's families means below it.
        return family(**given).cdf(torch.from_numpy(value)).nan_to_num(0.0).numpy()

    return cdf, [getattr(components, name) for name in names]


def _normal(value: Floats, loc: Floats, scale: Floats) -> Floats:
    return torch.special.ndtr(torch.from_numpy((value - loc) / scale)).numpy()


def _student_t(value: Floats, df: Floats, loc: Floats, scale: Floats) -> Floats:
    return scipy.special.stdtr(df, (value - loc) / scale)


def _even_student_t(df: int, value: Floats, loc: Floats, scale: Floats) -> Floats:
    """For even `df` it is a finite series, many times faster than SciPy's general function."""
    z = (value - loc) / scale
    cos_squared = df / (df + z * z)
    series: Any = 1.0
    for k in range(df // 2 - 1, 0, -1):
        series = 1 + (2 * k - 1) / (2 * k) * cos_squared * series
    return 0.5 + 0.5 * z * np.sqrt(cos_squared / df) * series


def _poisson(value: Floats, rate: Floats) -> Floats:
    return np.where(value < 0, 0.0, scipy.special.pdtr(value.clip(min=0), rate))


def _negative_binomial(value: Floats, count: Floats, logits: Floats) -> Floats:
    below = scipy.special.betainc(count, value.clip(min=0) + 1, scipy.special.expit(-logits))
    return np.where(value < 0, 0.0, below)
