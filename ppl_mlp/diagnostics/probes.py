"""The quantities by which chains are compared.

Hidden units can be permuted and sign-flipped, so chains that agree perfectly may share no weight.
What they must agree on is the function: its values, its fit to the data, and its noise.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_mlp._internal.handlers import unvalidated
from ppl_mlp.density.consistency import trial_positions
from ppl_mlp.encoding.outliers import wild_cells
from ppl_mlp.likelihoods import moments
from ppl_mlp.prediction.neighbours import far_rows
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats

AT_DATA, AWAY, LOG_LIKELIHOOD, NOISE = "at the data", "away from it", "log likelihood", "noise"

_AT_DATA, _AWAY = 24, 12
"""Every draw is traced at 24 training rows, and at 12 rows in gaps or beyond the edges."""
_ROWS, _DRAWS = 200, 160
"""The fit to the data takes more rows and fewer draws. All these trade precision for time."""
_MEDIAN_CHI_SQUARED = 0.455
_COLLAPSED, _CLEAR_SIGNAL = 0.005, 2.0
"""A collapsed fit explains under 0.5% of the variance, and varies by under 2 epistemic sds."""


class Probes(NamedTuple):
    traces: dict[str, Tensor]
    """Maps each kind of quantity to ``(quantities, chains, draws)``."""
    fit: Tensor
    """The mean log likelihood of more rows, under a few draws: ``(chains, draws)``."""
    explained: float
    """The variance of the mean prediction over training rows, as a share of the targets'."""
    signal: float = math.inf
    """The sd of the mean prediction over training rows, in the median row's epistemic sds."""
    leverage: Tensor | None = None
    """Each chain's typical leverage, which is 1 if it interpolates. Only for noisy targets."""
    parameters: float = math.inf
    """The effective number of parameters for each output: the sum of all the rows' leverages."""
    has_predictors: bool = True
    """False if the model itself gives every row the same mean, whatever its parameters."""

    @property
    def finite(self) -> bool:
        return all(traces.isfinite().all() for traces in self.traces.values())

    @property
    def has_collapsed(self) -> bool:
        """Many rows can show a small effect clearly, as on a rare outcome. That is no collapse."""
        is_flat = self.explained < _COLLAPSED and not _CLEAR_SIGNAL < self.signal < math.inf
        return is_flat and self.has_predictors


def is_network(state: FitState) -> bool:
    return state.program.network is not None and state.program.network.depth > 0


def probe(state: FitState) -> Probes:
    batch, shape = _ordinary_rows(state), state.approximation.shape
    traces = {kind: t.T.unflatten(1, shape) for kind, t in _traces(state, batch).items()}
    draws = torch.arange(state.draws).reshape(shape)[:, :: math.ceil(state.draws / _DRAWS)]
    components, batch = state.components(batch, draws.flatten()), batch.to(torch.float64)
    with unvalidated():
        tasks = state.likelihood.parts(components)
        values = _functions(tasks)
        noises = [_noise(*task, v) for task, v in zip(tasks, values, strict=True)]
        fit = state.likelihood.log_likelihood(components, batch).mean(1).reshape(draws.shape)
    targets = batch.y.double().reshape(batch.rows, -1).chunk(len(values), dim=1)
    weight = torch.ones(batch.rows).double() if batch.weight is None else batch.weight
    signals = (
        _variance(v.mean(0), weight) / v.var(0, correction=0).median(0).values.sum() for v in values
    )
    leverage = None
    if NOISE in traces and [v.shape[2] for v in values] == [y.shape[1] for y in targets]:
        leverage = _leverage(torch.cat(values, 2).unflatten(0, draws.shape), torch.cat(targets, 1))
    explained = max(_explained(v, y, weight) for v, y in zip(values, targets, strict=True))
    ratios = torch.cat(values, 2).var(0, correction=0) / torch.cat(noises, 1)
    parameters = total_weight(state) * float((weight[:, None] * ratios).nanmean())
    signal, has_predictors = float(max(signals)) ** 0.5, _has_predictors(state, batch)
    return Probes(traces, fit, explained, signal, leverage, parameters, has_predictors)


def _has_predictors(state: FitState, batch: Rows) -> bool:
    """Try random positions, since the fitted ones may be flat by collapse."""
    program = state.program
    if program.network is not None:
        return True
    with torch.no_grad(), unvalidated():
        positions = trial_positions(program.on(state.data))
        outputs = program.outputs(positions, batch.x.to(positions)).double()
        means = state.likelihood.function(program.distribution(outputs))
    # Estimated means differ a little between rows whose outputs are equal.
    return all((values != values[:, :1]).any() for values in (outputs, means))


def total_weight(state: FitState) -> float:
    """Count the training rows, each as often as its weight says."""
    return state.data.rows if state.data.weight is None else float(state.data.weight.sum())


def _noise(likelihood: Any, distribution: Any, function: Tensor) -> Tensor:
    """Return the targets' variance around the `function`, as ``(rows, outputs)``; NaN if none."""
    if not likelihood.is_generative:
        return torch.full_like(function[0], torch.nan)
    if likelihood.has_noise(distribution):
        variance = moments.variance(distribution).reshape(function.shape).mean(0)
    else:
        variance = (function * (1 - function)).mean(0)
    return variance.where(variance.isfinite() & (variance > 0), torch.nan)


def _leverage(values: Tensor, y: Tensor) -> Tensor:
    """Estimate each chain's leverage from the function's ``(chains, draws, rows, outputs)``.

    At a row of leverage h, the function's variance is h times the noise's, and the squared residual
    is 1 - h times it.
    """
    variance = values.var(1, correction=0).flatten(1).median(1).values
    squares = (values.mean(1) - y).square().flatten(1).nanmedian(1).values
    return variance / (variance + squares / _MEDIAN_CHI_SQUARED)


def _ordinary_rows(state: FitState) -> Rows:
    """Choose training rows without a wild target, which would swamp every mean and variance."""
    batch = state.unmasked(_ROWS)
    if batch.weight is not None:
        batch = batch._replace(weight=batch.weight / batch.weight.mean())
    wild = wild_cells(batch.y.double().reshape(batch.rows, -1).numpy())
    return batch.take(torch.from_numpy(~wild.any(1)))


def _traces(state: FitState, batch: Rows) -> dict[str, Tensor]:
    """Return each kind of quantity as ``(draws, quantities)``."""
    likelihood, rows = state.likelihood, batch.take(slice(_AT_DATA))
    away = far_rows(state)
    away = away.take(torch.linspace(0, away.rows - 1, _AWAY).long())
    near, far = state.components(rows), state.components(Rows(away.x))
    tasks = likelihood.parts(near)
    with unvalidated():
        traces = {
            AT_DATA: _one_for_each_row(torch.cat(_functions(tasks), dim=2)),
            AWAY: _one_for_each_row(torch.cat(_functions(likelihood.parts(far)), dim=2)),
            LOG_LIKELIHOOD: likelihood.log_likelihood(near, rows.to(torch.float64)).mean(1, True),
        }
        if noisy := [part for each, part in tasks if each.has_noise(part)]:
            logs = [moments.variance(part).log().mean(1).reshape(state.draws, -1) for part in noisy]
            traces[NOISE] = torch.cat(logs, dim=1).nan_to_num(0, 0)
    return traces


def in_units(state: FitState, kind: str, index: int, trace: Floats) -> tuple[Floats, str, str]:
    """Put the trace at `index` of a `kind` in the user's units.

    Returns the values, what they are (such as "mean"), and the target or class that they are of.
    """
    if kind == LOG_LIKELIHOOD:
        shift = float(state.log_jacobian(state.data).sum()) / total_weight(state)
        return trace + shift, "mean log likelihood", "a row"
    outputs: list[tuple[str, str, float, float]] = []
    tasks = state.likelihood.parts(state.components(state.data.take(slice(1)), torch.tensor([0])))
    for (likelihood, distribution), own in zip(tasks, state.encoding.targets.parts, strict=True):
        if own.is_labels:  # Of two classes, the function may be the second's alone.
            labels = own.classes[-likelihood.function(distribution).numel() :]
            outputs += [("score" if own.is_pseudo else "probability", str(k), 0, 1) for k in labels]
        else:
            what = "mean" if likelihood.has_noise(distribution) else "probability"
            names = [name if isinstance(name, str) else f"target {name}" for name in own.columns]
            outputs += [(what, name, own.loc[i], own.scale[i]) for i, name in enumerate(names)]
    if kind == NOISE:  # The trace is of the log variance.
        _, name, _, scale = [each for each in outputs if each[0] == "mean"][index]
        return scale * np.exp(trace / 2), "noise sd", name
    what, name, loc, scale = outputs[index % len(outputs)]
    return loc + scale * trace, what, name


def _functions(tasks: list[tuple[Any, Any]]) -> list[Tensor]:
    """Return each task's means, class probabilities or scores, as ``(draws, rows, outputs)``."""
    return [each.function(part).reshape(*part.batch_shape[:2], -1) for each, part in tasks]


def _variance(values: Tensor, weight: Tensor) -> Tensor:
    """Sum the weighted variances of the columns of `values`."""
    shares = weight / weight.sum()
    return (shares @ (values - shares @ values).square()).sum()


def _explained(values: Tensor, y: Tensor, weight: Tensor) -> float:
    present = ~y.isnan().any(1)
    if present.sum() < 2:
        return 1.0
    if y.shape[1] < values.shape[2]:
        y = y.eq(torch.arange(values.shape[2])).double()
    return float(_variance(values.mean(0), weight) / _variance(y[present], weight[present]))


def _one_for_each_row(values: Tensor) -> Tensor:
    """From ``(draws, rows, outputs)``, keep output 0 of row 0, output 1 of row 1, and so on."""
    rows = torch.arange(values.shape[1])
    return values[:, rows, rows % values.shape[2]]
