"""Structure that a fit has left in its residuals.

Chains that share one wrong mode agree perfectly, but rows that are close in the inputs then err
in the same direction. So each row's residual is predicted, leaving it out, by the mean of its
nearest neighbours', along each input and in all of them together. The covariance of residual and
prediction is Moran's I: the share of the residual variance that is not noise. A faint ripple
hides from a few neighbours, so each input's periodogram is tested too (Fisher 1929).
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.special
import torch
from torch import Tensor

from ppl_mlp._internal.batching import spaced
from ppl_mlp._internal.handlers import unvalidated
from ppl_mlp.density.networks.weights import MLPWeights
from ppl_mlp.diagnostics.probes import is_network
from ppl_mlp.findings import Finding
from ppl_mlp.likelihoods import moments
from ppl_mlp.models.mlp import MLP
from ppl_mlp.models.roles import SIGNS
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats
from ppl_mlp.rows.weighted import merged, row_codes

_MOST_ROWS, _FEWEST_ROWS, _DRAWS, _MOST_INPUTS = 2000, 16, 48, 64
"""These cap the cost, which is then a few percent of a default fit's."""
_ALONG, _TOGETHER = (2, 8, 32), (2, 8)
"""The numbers of neighbours, from the finest structure that the rows can show to a broad one."""
_BINS, _FREQUENCIES, _OVERSAMPLING = 512, 64, 4
"""The periodogram bins an input's range, and looks for up to 64 cycles across it."""
_SUSPECT_P, _CERTAIN_P, _LEAST_SHARE = 0.02, 0.001, 0.1
_AGAINST = 3.5
"""The residuals go against a constraint from so many standard errors."""
_GOOD_RATIO, _USABLE_RATIO = 1.25, 1.8
"""With errors of 1.25 and 1.8 epistemic sds, a 90% band covers about 80% and 60% of rows."""

Residuals = tuple[Rows, Floats, Floats]
"""Some distinct rows, their weighted residuals, and each column's typical epistemic variance."""


class Structure(NamedTuple):
    """What one test finds in one column of residuals."""

    p: float
    """The p-value, with Bonferroni's correction for all the tests."""
    share: float
    """The share of the residual variance that is structure."""
    ratio: float
    """The sd of that part, over the fit's epistemic sd."""
    along: int | None
    """The encoded input along which it lies, or None for all together."""


def check_residuals(state: FitState, residuals: Residuals) -> Iterator[Finding]:
    """Find structure that the fit calls noise, and that its bands are too narrow to cover."""
    found = [
        each
        for each in residual_structure(*residuals)
        if each.p < _SUSPECT_P and each.share > _LEAST_SHARE and each.ratio > _GOOD_RATIO
    ]
    if not found:
        return
    # A single point has no band to measure the structure by.
    grave = [s for s in found if s.p < _CERTAIN_P and s.ratio > _USABLE_RATIO and state.draws > 1]
    p, share, _, along = min(grave or found, key=lambda each: (each.along is None, each.p))
    network, inputs = state.program.network, state.encoding.inputs
    if is_network(state) and state.approximation.kind != "chains":
        code = "underfitted"
    elif isinstance(network, MLPWeights):
        code = "missed_pattern" if network.depth else "nonlinear"
    else:
        code = "missing_term"
    name = None if along is None else inputs.source_of(along)
    is_indicator = along is not None and inputs.indicators[along : along + 1].any()
    yield Finding.fault(
        code, grave=grave, input=name, is_indicator=is_indicator, share=min(share, 1), p=p
    )


def check_monotone(state: FitState, found: Residuals) -> Iterator[Finding]:
    """Find a monotone input along which the residuals slope the other way, by a sandwich test."""
    model = state.program.model
    roles = model._inputs.roles if isinstance(model, MLP) and model.monotone else ()
    if not roles or found[1].shape[1] != 1:
        return
    x, residuals = found[0].x.double().numpy(), found[1][:, 0]
    if len(x) < 2 * x.shape[1] + _FEWEST_ROWS:
        return
    solver = np.linalg.pinv(x - x.mean(0))
    scores = solver @ residuals / (np.sqrt(np.square(solver) @ np.square(residuals)) + 1e-300)
    for place, role in enumerate(roles):
        if role in SIGNS and (z := -SIGNS[role] * scores[place]) > _AGAINST:
            column = state.encoding.inputs.names[place]
            trend = "falls" if role == "rising" else "rises"
            yield Finding.fault("against_monotone", column=column, trend=trend, z=float(z))


def distinct_residuals(state: FitState) -> Residuals | None:
    batch = state.unmasked(_MOST_ROWS)
    # A row that appears twice would predict itself.
    codes = row_codes(batch.x.numpy(), batch.y.numpy())
    first, weight = merged(codes, None if batch.weight is None else batch.weight.numpy())
    # Rows that tie in an input are neighbours in this order, which must not follow their targets.
    order = np.random.RandomState(0).permutation(len(first))
    batch = batch.take(torch.from_numpy(first[order]))
    shares = (weight[order] / weight.mean())[:, None]
    if batch.rows < _FEWEST_ROWS:
        return None
    draws = spaced(state.draws, _DRAWS)
    tasks = state.likelihood.parts(state.components(batch, draws))
    targets = batch.y.double().reshape(batch.rows, -1).chunk(len(tasks), dim=1)
    with unvalidated():
        columns = [
            _residuals(*task, y, batch.censored) for task, y in zip(tasks, targets, strict=True)
        ]
    residuals, epistemic = (torch.cat(each, dim=-1).numpy() for each in zip(*columns, strict=True))
    # Only weighted residuals average 0 at each input, as in a table of counts.
    return batch, shares * (residuals - (shares * residuals).mean(0)), epistemic


def residual_structure(batch: Rows, residuals: Floats, epistemic: Floats) -> list[Structure]:
    """Test every target column along every input, and in all of them together."""
    variance = np.square(residuals).mean(0) + 1e-300
    x, inputs = batch.x.float(), _varied(batch.x)
    tests = [(along, *_moran(residuals, near)) for along, near in _neighbourhoods(x, inputs)]
    tests += [(along, *_periodogram(residuals, x[:, along].numpy())) for along in inputs]
    count = len(tests) * residuals.shape[1]
    return [
        Structure(min(1.0, count * p), part / whole, (max(part, 0) / (own + 1e-12)) ** 0.5, along)
        for along, ps, parts in tests
        for p, part, whole, own in zip(ps, parts, variance, epistemic, strict=True)
    ]


def _varied(x: Tensor) -> list[int]:
    """Return the inputs that take more than two values, or an even choice of them."""
    varied = ((x > x.amin(0)) & (x < x.amax(0))).any(0).nonzero()[:, 0].tolist()
    return varied[:: math.ceil(len(varied) / _MOST_INPUTS) or 1]


def _residuals(
    likelihood: Any, distribution: Any, y: Tensor, censored: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return centred Pearson residuals, and each column's typical epistemic variance in that unit.

    Outliers are damped, and a missing target's residual is 0.
    """
    if not likelihood.is_generative:
        return y[:, :0], y[0, :0]
    likelihood, distribution, y = likelihood.symmetric(distribution, y)
    function = likelihood.function(distribution).reshape(*distribution.batch_shape[:2], -1)
    mean, present = function.mean(0), ~y.isnan().any(1, keepdim=True)
    if not likelihood.has_noise(distribution):
        y = y if y.shape[1] == mean.shape[1] else y.eq(torch.arange(mean.shape[1])).double()
        noise = mean * (1 - mean) + 0.01  # The floor keeps a surprise from outweighing the rest.
    else:
        noise = moments.variance(distribution).reshape(function.shape).nan_to_num(1.0, 1.0).mean(0)
    z = (y - mean) / noise.sqrt()
    if censored is not None:  # Such a row has the mean of a Gaussian tail as its residual.
        side = censored[:, None].to(z)
        tail = side * (2 / math.pi) ** 0.5 / torch.special.erfcx(side * z / 2**0.5)
        z = z.where(side == 0, tail)
    if likelihood.measure(distribution) == "density":
        z = z * 9 / (6 + z * z)  # The score of a Student-t with 8 degrees of freedom.
    z = z.where(present, torch.nan)
    epistemic = function.var(0, correction=0) / noise
    # Most rows have nothing to do with any one of many classes, so its median would be near 0.
    many_classes = y.shape[1] > 2 and not likelihood.has_noise(distribution)
    typical = epistemic.mean(0) if many_classes else epistemic.quantile(0.5, dim=0)
    return (z - z.nanmean(0)).nan_to_num(0, 0, 0), typical


def _neighbourhoods(x: Tensor, inputs: list[int]) -> Iterator[tuple[int | None, Any]]:
    """Yield an input or None, and the indices of each row's neighbours as ``(rows, count)``."""
    rows, sd = len(x), x.std(0)
    for column in inputs:
        order = x[:, column].numpy().argsort(kind="stable")
        rank = order.argsort()
        for half in (count // 2 for count in _ALONG if 4 * count <= rows):
            offsets = np.r_[-half:0, 1 : half + 1]
            yield column, order[(rank[:, None] + offsets) % rows]
    if x.shape[1] > 1:
        scaled = (x - x.mean(0)) / sd.clamp(min=float(sd.max()) / 4 + 1e-30)
        distances = torch.cdist(scaled, scaled).fill_diagonal_(torch.inf)
        nearest = distances.topk(max(_TOGETHER), largest=False).indices.numpy()
        yield from ((None, nearest[:, :count]) for count in _TOGETHER)


def _moran(residuals: Floats, neighbours: Any) -> tuple[Floats, Floats]:
    """Return each column's p-value, and its mean product of neighbouring residuals.

    The error is for independent signs, whatever the sizes. Most pairs are counted from both ends.
    """
    products = residuals[:, None] * residuals[neighbours]
    error = np.sqrt(2 * np.square(products).sum((0, 1))) / neighbours.size
    covariance = products.mean((0, 1))
    return scipy.special.ndtr(-covariance / (error + 1e-300)), covariance


def _periodogram(residuals: Floats, x: Any) -> tuple[Floats, Floats]:
    """Return each column's p-value for its best sinusoid in `x`, and the variance it explains."""
    rows, length = len(x), _OVERSAMPLING * _BINS
    bins = ((x - x.min()) / np.ptp(x) * (_BINS - 1)).round().astype(int)
    sums = np.zeros((length, 2, residuals.shape[1]))
    np.add.at(sums, bins, np.stack([residuals, np.square(residuals)], axis=1))
    first, second = np.fft.rfft(sums, axis=0).swapaxes(0, 1)
    count = min(_FREQUENCIES, rows // 2)
    k = np.arange(1, _OVERSAMPLING * count)
    # Tied inputs make the sine and the cosine unequal in variance; this takes the larger.
    power = (np.abs(first[k]) ** 2 / (second[0].real + np.abs(second[2 * k]) + 1e-300)).max(0)
    share = (2 * power / rows).clip(max=1)
    # By Rice's formula, a continuous search finds about this many independent peaks.
    peaks = count * np.sqrt(1 + power)
    return peaks * (1 - share) ** (rows / 2 - 2), share * np.square(residuals).mean(0)
