"""A fit's training rows, beside replicates of them from its leave-one-out predictions."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import scipy.special
import torch
from torch import Tensor

from ppl_mlp._internal import limits
from ppl_mlp._internal.batching import spaced
from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp.diagnostics.checks.censoring import censored_alike, filled_in
from ppl_mlp.diagnostics.checks.rows import CheckedRows
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows.frames import Floats, Mask
from ppl_mlp.rows.weighted import Indices

Kind = Literal["number", "class", "share"]

_REPLICATES, _DRAWS_IF_WIDE, _FEWEST_FOR_LOO = 200, 25, 20
_STABLE_SHARE = 0.5
"""Leave-one-out is stable if three rows in four keep this share of the effective sample size."""


@dataclass(frozen=True, eq=False)
class Column:
    """One target column, as observed and as replicated.

    Attributes:
        name: The column's name if there are several, and else None.
        kind: A "class" is coded 1 or 0. With two classes, 1 is the second; with more, it is the
            likeliest. A "share" is the observed probability of that class.
        values: ``(1 + replicates, rows)``, in the user's units. The observed values come first.
        left_out: Whether the replicates allow for the fit having seen each row.
        floored: Whether the fit's predictions take a negative replicate for a 0.
        position: Its place among the target columns.
    """

    name: str | None
    kind: Kind
    values: Floats
    rows: CheckedRows
    left_out: bool
    floored: bool = False
    position: int = 0
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    @property
    def observed(self) -> Floats:
        return self.values[0]

    def mean(self, values: Floats | Mask, rows: Mask | slice = slice(None)) -> Floats:
        """Take the weighted mean of `values` over the chosen `rows`, which are their last axis."""
        weight = self.rows.weight[rows]
        return values[..., rows] @ weight / weight.sum()

    @cached_property
    def without_copies(self) -> Indices:
        """Return the positions of the rows that differ from the one before."""
        is_copy = (np.diff(self.rows.inputs) == 0) & (np.diff(self.observed) == 0)
        return np.flatnonzero(np.append(True, ~is_copy))

    @cached_property
    def prediction(self) -> Floats:
        return self.values[1:].mean(0)

    @cached_property
    def sd(self) -> float:
        """Return the sd of the observed values."""
        return float(self.mean((self.observed - self.mean(self.observed)) ** 2)) ** 0.5

    @cached_property
    def step(self) -> float:
        """Return the spacing of the observed values if they lie on a grid, and else 0."""
        distinct = np.unique(self.observed)
        gaps = np.diff(distinct)
        if not len(gaps) or len(distinct) > 0.8 * len(self.observed):
            return 0.0
        return float(gaps.min()) if np.mean(gaps < 1.01 * gaps.min()) > 0.3 else 0.0

    def rounded(self, values: Floats) -> Floats:
        """Count `values` in steps of the observed values' grid, if they have one."""
        return np.round((values - self.observed.min()) / self.step) if self.step else values

    @cached_property
    def censored(self) -> tuple[Floats, Floats]:
        """Return all the `values` censored as the rows were, and the side of each."""
        return censored_alike(self.values, self.rows.censored, self.random)

    @cached_property
    def pit(self) -> Floats:
        """Return each value's probability integral transform, from its rank among its row's.

        Ties, and values that round to the same `step`, are ordered at random.
        """
        values = self.values
        if self.rows.censored.any():
            values = filled_in(values, self.rows.censored, self.random)
        else:
            values = self.rounded(values)
        count = len(values)
        turned = (np.arange(count) + self.random.integers(count, size=(values.shape[1], 1))) % count
        order = np.take_along_axis(values.T, turned, 1).argsort(1, kind="stable")
        ranks = np.empty(turned.shape)
        np.put_along_axis(ranks, np.take_along_axis(turned, order, 1), np.arange(count), 1)
        return (ranks.T + 0.5) / count

    @cached_property
    def residuals(self) -> Floats:
        """Return the quantile residuals, which are standard normal under the model."""
        return scipy.special.ndtri(self.pit)


def replicate(
    state: FitState, rows: CheckedRows, chains: Tensor | slice = slice(None)
) -> list[Column]:
    """Simulate each row again, from draws that are weighted as if the fit had not seen it."""
    most = _DRAWS_IF_WIDE if limits.is_wide(state.program.dim) else _REPLICATES
    draws = torch.arange(state.draws).reshape(state.approximation.shape)[chains].flatten()
    draws = draws[spaced(len(draws), most)]
    batch = rows.batch.to(torch.float64)
    components, repeats = state.components(rows.batch, draws), math.ceil(_REPLICATES / len(draws))
    with isolated(0), unvalidated():
        simulated = components.sample(torch.Size([repeats])).flatten(0, 1).double()
        log_ratios = -state.likelihood.log_likelihood(components, batch._replace(weight=None))
        if batch.weight is not None:  # Of a row that counts as several, one is left out.
            log_ratios *= batch.weight.clamp(max=state.encoding.rows.one_observation)
        if len(draws) < _FEWEST_FOR_LOO:
            log_ratios.zero_()
        chosen, shares = _resampled(log_ratios.repeat(repeats, 1))
    left_out = len(draws) >= _FEWEST_FOR_LOO and state.approximation.kind == "chains"
    left_out = left_out and float(shares.quantile(0.25)) > _STABLE_SHARE
    simulated = simulated.reshape(len(simulated), batch.rows, -1)[chosen, torch.arange(batch.rows)]
    values = torch.cat([batch.y.double().reshape(1, batch.rows, -1), simulated]).numpy()
    return _columns(state, values, rows, left_out)


def _resampled(log_ratios: Tensor) -> tuple[Tensor, Tensor]:
    """Resample each row's draws by truncated importance weights (Ionides 2008).

    Returns the indices as ``(replicates, rows)``, and each row's effective share of the draws.
    """
    count, rows = log_ratios.shape
    weights = log_ratios.T.nan_to_num(0.0).softmax(1).clamp(max=count**-0.5)
    weights /= weights.sum(1, keepdim=True)
    points = (torch.arange(_REPLICATES) + torch.rand(rows, 1).double()) / _REPLICATES
    chosen = torch.searchsorted(weights.cumsum(1), points).clamp(max=count - 1)
    shuffled = chosen.gather(1, torch.rand(chosen.shape).argsort(1))
    return shuffled.T, 1 / (count * weights.square().sum(1))


def _columns(state: FitState, values: Floats, rows: CheckedRows, left_out: bool) -> list[Column]:
    """Split ``(1 + replicates, rows, columns)`` by target, and decode each."""
    targets = state.encoding.targets
    if targets.is_soft and values.shape[2] > 1:
        shares = values[:, np.arange(values.shape[1]), values[1:].mean(0).argmax(1)]
        return [Column(None, "share", shares, rows, left_out)]  # Those of the likeliest class.
    found, span = [], (state.extent and state.extent.targets) or (-np.inf, np.inf)
    for i, (part, j) in enumerate(targets.by_column):
        present = ~np.isnan(values[0, :, i])
        own = values[:, present, i]
        kind: Kind = "class"
        if part.is_numeric:
            own, kind = own * part.scale[j] + part.loc[j], "number"
            # Single precision has blurred the observed values, and an exact 0 matters.
            near_zero = np.abs(own[0]) < 1e-6 * abs(part.loc[j])
            own[0, near_zero] = np.clip(0.0, *span)
        elif len(part.classes) > 2:
            # Half the replicates name the likeliest class, so that no replicate favours itself.
            counts = [(own[1::2] == k).sum(0) for k in range(len(part.classes))]
            own = (np.vstack([own[:1], own[2::2]]) == np.argmax(counts, axis=0)).astype(float)
        elif (own[0] != own[0].round()).any():
            kind = "share"
        name = str(targets.columns[i]) if len(targets.columns) > 1 else None
        floored = bool(np.broadcast_to(state.likelihood.of_column(i).floored, len(part.columns))[j])
        found.append(Column(name, kind, own, rows.take(present), left_out, floored, i))
    return found
