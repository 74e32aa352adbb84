"""Functions that a network did not produce, and that its training rows cannot rule out.

A true function is seldom a network. So a model discrepancy (Kennedy and O'Hagan 2001) is added to
a draw's heads: a sum of random regression-tree leaves, with Gaussian heights. The heights are
drawn given the draw's residuals, so the sum takes up any structure that the fit has missed.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import pad

from ppl_mlp._internal.batching import chunks
from ppl_mlp.diagnostics.probes import is_network
from ppl_mlp.inference.results import Draws, Linearized
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows

_LEAVES, _DEPTH = 256, 4
"""A leaf is bounded by one to four splits."""
_SIZES = torch.logspace(-3, 0, 61, dtype=torch.float64)
"""The discrepancy's sd is one of these, in sds of the noise."""
_RULED_OUT = 8.0
"""A size is ruled out if its log likelihood is this far below the best: four standard errors.

It was set on the tuning problems of `benchmarks/verdicts.py`, to match the real coverage there.
"""
_MOST_LOSS, _HALVINGS = 3.0, 12
"""Heights are halved while they cost over 3 `sqrt(rows)` in log likelihood, or four of its sds."""


class Leaves(NamedTuple):
    """Random boxes among the inputs. The first three fields are ``(leaves, splits)``."""

    inputs: Tensor
    edges: Tensor
    sides: Tensor
    """1 keeps the rows above an edge and -1 the others. 0 is no split."""
    shares: Tensor
    """The share of the training rows in each leaf."""

    @classmethod
    def draw(cls, x: Tensor) -> Self:
        shape = _LEAVES, _DEPTH
        inputs, used = torch.randint(x.shape[1], shape), torch.randint(_DEPTH, (_LEAVES, 1))
        sides = (2 * torch.randint(2, shape) - 1) * (torch.arange(_DEPTH) <= used)
        leaves = cls(inputs, x[torch.randint(len(x), shape), inputs], sides, torch.zeros(_LEAVES))
        counts = sum(leaves.holding(x[part]).sum(0) for part in chunks(len(x), inputs.numel()))
        return leaves._replace(shares=torch.as_tensor(counts).double() / len(x))

    def holding(self, x: Tensor) -> Tensor:
        above = x.to(self.edges)[:, self.inputs] > self.edges
        return ((above == (self.sides > 0)) | (self.sides == 0)).all(2)

    def __call__(self, x: Tensor) -> Tensor:
        """Return centred indicators, scaled so that standard normal heights give a unit sd."""
        variance = (self.shares * (1 - self.shares)).sum().clamp(min=1e-12)
        return (self.holding(x).double() - self.shares) / variance.sqrt()


@dataclass(frozen=True, eq=False, kw_only=True)
class Perturbed(FitState):
    """One draw of a network, with `heights` of shape ``(leaves, heads)`` added to its heads."""

    leaves: Leaves
    heights: Tensor

    def components(
        self, batch: Rows, draws: Tensor | None = None, *, linearize: bool = True
    ) -> Distribution:
        return self.program.distribution_at(self.outputs(batch), batch)

    def outputs(self, batch: Rows) -> Tensor:
        with torch.no_grad():
            own = self.program.outputs(self.positions, batch.x.to(self.program.output_dtype))
        parts = chunks(batch.rows, self.leaves.inputs.numel())
        added = torch.cat([self.leaves(batch.x[part]) @ self.heights for part in parts])
        return own.double() + pad(added, (0, own.shape[2] - added.shape[1]))


def can_perturb(state: FitState) -> bool:
    """Only a network stands for an unknown function, and only its rows can bound a discrepancy."""
    is_linearized = isinstance(state.approximation, Linearized)
    return is_network(state) and state.data.rows > 1 and not is_linearized


def perturbed(state: FitState, draw: Tensor) -> FitState:
    """Return the one `draw` plus a random discrepancy, from torch's global generator."""
    program, data, leaves = state.program, state.data, Leaves.draw(state.data.x)
    one = Draws(next(state.some_positions(draw))[None])
    heads = program.network.heads if program.network else 0
    flat = torch.zeros(_LEAVES, heads, dtype=torch.float64)
    plain = Perturbed(program, state.encoding, one, data, leaves=leaves, heights=flat)
    parts = [data.take(part) for part in chunks(data.rows, program.width + _LEAVES * _DEPTH)]
    fit, scores = _fit_and_scores(plain, parts)
    heights = _heights(leaves, parts, scores[:, :heads])
    # Where the likelihood is far from Gaussian, as for well separated classes, these overshoot.
    for _ in range(_HALVINGS):
        found = replace(plain, heights=heights)
        if _fit_and_scores(found, parts)[0] > fit - _MOST_LOSS * (heads * data.rows) ** 0.5:
            return found
        heights = heights / 2
    return plain


def _fit_and_scores(state: Perturbed, parts: list[Rows]) -> tuple[float, Tensor]:
    """Return the log likelihood of all the rows, and its gradient by each row's outputs."""
    fit, scores = 0.0, []
    for batch in parts:
        outputs = state.outputs(batch).requires_grad_()
        with torch.enable_grad():
            total = state.program.log_likelihoods(outputs, batch.to(torch.float64)).sum()
        fit += float(total.detach())
        scores.append(torch.autograd.grad(total, outputs)[0][0])
    return fit, torch.cat(scores).nan_to_num(0, 0, 0)


def _heights(leaves: Leaves, parts: list[Rows], scores: Tensor) -> Tensor:
    """Draw from a ridge regression of the `scores`, under the widest prior that they allow.

    To second order, a score over its sd is a residual in sds of the noise, and that sd is the
    inverse of the noise's on the scale of the head.
    """
    sd = scores.square().mean(0).sqrt()
    unit = torch.where(sd > 0, 1 / sd, 0.0)
    gram, moments = scores.new_zeros(_LEAVES, _LEAVES), scores.new_zeros(_LEAVES, len(sd))
    for batch, own in zip(parts, scores.split([part.rows for part in parts]), strict=True):
        features = leaves(batch.x)
        gram += features.T @ features
        moments += features.T @ (own * unit)
    values, vectors = torch.linalg.eigh(gram)
    values, moments = values.clamp(min=0)[:, None], vectors.T @ moments
    priors = _SIZES.square()[:, None, None]
    variances = priors / (1 + priors * values)
    evidence = (variances * moments.square() + (variances / priors).log()).sum(1) / 2
    allowed = evidence >= evidence.amax(0) - _RULED_OUT
    variance = variances[(allowed * _SIZES[:, None]).argmax(0), :, 0].T
    return vectors @ (variance * moments + variance.sqrt() * torch.randn_like(moments)) * unit
