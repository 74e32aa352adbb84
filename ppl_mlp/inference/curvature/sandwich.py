"""Giving a fit under sampling weights the spread of a sandwich estimate.

A weighted likelihood has the curvature H, which grows with the weights, while its score has the
variance J, which grows with their squares. The estimate's covariance is ``H^-1 J H^-1``, where the
posterior has ``H^-1``. So the posterior is stretched around its centre (Williams and Savitsky
2021). The prior's precision adds to both matrices, which leaves alone what the rows say nothing of.
"""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from ppl_mlp._internal.batching import chunks, over_draws
from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp.density import Program, Target
from ppl_mlp.density.networks.weights import MLPWeights
from ppl_mlp.inference.curvature.fisher import row_information, row_scores
from ppl_mlp.inference.curvature.gauss_newton import Curvature, cholesky
from ppl_mlp.inference.curvature.precisions import Dense
from ppl_mlp.inference.results import Approximation, Draws, Linearized
from ppl_mlp.likelihoods import NOISE_HEAD, role
from ppl_mlp.models.layers import WeightBlock
from ppl_mlp.rows import Rows

_MOST_COORDINATES = 400
"""Each draw factorises a matrix of this side at most. It is a heuristic cap on time."""
_KISH_ALONE = (
    "The sampling weights count only through Kish's effective sample size, so the bands are too "
    "narrow if rows of large weight are also noisier. For a sandwich estimate, use Laplace with "
    'curvature="full", or an MLP with a sampler.'
)


def with_sandwich(found: Approximation, target: Target) -> Approximation:
    """Adjust `found` for sampling weights, or else warn that its kind cannot be adjusted."""
    network = target.program.network
    if found.kind == "prior" or found.shape == (1, 1):
        return found
    if target.program.likelihood.is_generative:
        with target.tempered(found.temperature):
            if isinstance(found, Linearized) and isinstance(found.precision, Dense):
                return replace(found, precision=_precision(found.precision, target, found.mean))
            is_sampled = isinstance(network, MLPWeights) and found.kind != "points"
            if is_sampled and isinstance(found, Draws) and (last := _LastLayer(target)).blocks:
                positions = last.stretched(found.positions)
                return replace(found, positions=positions, log_evidence=None, log_evidence_se=None)
    warn(_KISH_ALONE, DataWarning)
    return replace(found, notes=(*found.notes, _KISH_ALONE))


class _ScoreVariance(Curvature):
    """J at a mode, in place of the curvature."""

    def __init__(self, target: Target, mode: Tensor, precision: Dense) -> None:
        super().__init__(target, mode)
        self._precision = precision

    def _information(self, outputs: Tensor, batch: Rows, columns: int) -> Tensor:
        fisher = super()._information(outputs, batch, columns)
        spread = self._precision.covariance(self._program.factors(self._position, batch.x))
        return _score_variance(self._program, outputs, batch, fisher, spread.to(fisher))


def _score_variance(
    program: Program, outputs: Tensor, batch: Rows, fisher: Tensor, spread: Tensor
) -> Tensor:
    """Return what takes the place of each row's `fisher` in J, before one factor of its weight.

    Residuals at a mode are too small by their leverage, so the outputs' `spread` is added back.
    """
    scores = row_scores(program, outputs, batch, fisher.shape[1])
    variance = scores[:, :, None] * scores[:, None] + fisher @ spread @ fisher
    return variance if batch.weight is None else batch.weight[:, None, None] * variance


def _precision(plain: Dense, target: Target, mode: Tensor) -> Dense:
    root = _ScoreVariance(target, mode, plain).dense(plain.size).root
    half = torch.linalg.solve_triangular(root, plain.root @ plain.root.T, upper=False)
    return Dense(cholesky(half.T @ half, 0.0))


def _last_blocks(network: MLPWeights) -> list[WeightBlock]:
    """Choose the blocks that feed the heads, from the smallest, as far as there is room."""
    chosen, room = [], _MOST_COORDINATES
    for block in sorted(network.blocks, key=lambda each: each.units * each.fan_in):
        is_last = block.layer in network.layers.heads and role(block.layer) != NOISE_HEAD
        if is_last and (room := room - block.units * block.fan_in) >= 0:
            chosen.append(block)
    has_matrix = any(block.source and not block.is_lookup for block in chosen)
    return chosen if has_matrix else []


class _LastLayer:
    """Stretches each draw's last layer, given the rest of that draw.

    A network's draws share no centre. But given its hidden layers and scales, each is a generalised
    linear model, whose centre Newton's method finds. Without hidden layers that is every weight.
    """

    def __init__(self, target: Target) -> None:
        self._target, self._network = target, cast(MLPWeights, target.program.network)
        self.blocks, indices = _last_blocks(self._network), torch.arange(target.dim)
        own = torch.cat([indices[:0], *(indices[self._network.span(b)] for b in self.blocks)])
        # A weight of fixed sign is folded at 0, and far from Gaussian, so it stays as it is.
        is_free = torch.ones(target.dim, dtype=torch.bool)
        for block in self.blocks:
            if signs := self._network.layers.signs.get(block.name):
                is_free[self._network.span(block)] = torch.tensor(signs).isnan().flatten()
        self._is_free = is_free[own]
        self._own = own[self._is_free]

    def stretched(self, positions: Tensor) -> Tensor:
        flat, size = positions.flatten(0, 1).clone(), len(self._own)
        floats = size * max(size, self._network.heads * self._target.rows)
        for part in chunks(len(flat), floats, budget=2**22):
            flat[part, self._own] = self._stretched(flat[part].double()).to(flat)
        return flat.reshape(positions.shape)

    def _stretched(self, positions: Tensor) -> Tensor:
        """Measure H and J near the centre: a stretch that varied by draw would shift the mean."""
        root = torch.linalg.cholesky(self._matrix(positions))
        centre = self._newton_step(positions, root)
        root = torch.linalg.cholesky(self._matrix(centre))
        variance = self._matrix(centre, torch.cholesky_inverse(root))
        centre = self._newton_step(centre, root)[:, self._own]
        identity = torch.eye(len(self._own)).to(root)
        inverse = torch.linalg.solve_triangular(root, identity, upper=False)
        # In these coordinates the posterior is standard normal, and the eigenvalues are the design
        # effects of Rao and Scott.
        effects, axes = torch.linalg.eigh(inverse @ variance @ inverse.mT)
        whitened = axes.mT @ root.mT @ (positions[:, self._own] - centre)[..., None]
        stretched = effects.clamp(min=0).sqrt()[..., None] * whitened
        return centre + (inverse.mT @ axes @ stretched)[..., 0]

    def _newton_step(self, positions: Tensor, root: Tensor) -> Tensor:
        gradient = self._target.value_and_grad(positions.to(self._target.x))[1].double()
        step = torch.cholesky_solve(gradient[:, self._own, None], root)[..., 0]
        return positions.index_add(1, self._own, step)

    def _matrix(self, positions: Tensor, covariance: Tensor | None = None) -> Tensor:
        """Return H as ``(draws, size, size)``, or else J, given the `covariance` that H implies."""
        target, network, draws = self._target, self._network, len(positions)
        program, heads = target.program, network.heads
        prior = over_draws(program.prior_precision, positions)
        prior = torch.zeros_like(positions).index_copy(1, network.coordinates, prior)
        total = prior[:, self._own].diag_embed()
        for rows in chunks(target.rows, draws * heads * len(self._own), budget=2**22):
            batch = target.data.take(rows).to(positions)
            jacobian = self._jacobian(positions, batch.x)
            outputs = program.outputs(positions, batch.x).flatten(0, 1)
            copies = batch._replace(x=batch.x[:, :0]).take(torch.arange(batch.rows).repeat(draws))
            by_row = row_information(program, outputs, copies, heads)
            if covariance is not None:
                left = (jacobian.flatten(1, 2) @ covariance).reshape(jacobian.shape)
                spread = (left[:, :, :, None] * jacobian[:, :, None]).sum(-1).flatten(0, 1)
                by_row = _score_variance(program, outputs, copies, by_row, spread)
            by_row = by_row * program.column_weights(copies)[..., None] / target.temperature
            right = (by_row.unflatten(0, (draws, -1))[..., None] * jacobian[:, :, None]).sum(3)
            total = total + jacobian.flatten(1, 2).mT @ right.flatten(1, 2)
        return total

    def _jacobian(self, positions: Tensor, x: Tensor) -> Tensor:
        """Return the heads' derivatives, as ``(draws, rows, heads, size)``."""
        network, layers, pieces = self._network, self._network.layers, []
        sources = layers.forward(over_draws(network.weights, positions), x).activations
        multipliers, names = over_draws(network.block_multipliers, positions), list(layers.heads)
        for block in self.blocks:
            source = sources[block.source] if block.source else x.new_ones(len(x), 1)
            if block.is_lookup:
                source = (source[:, None] == torch.arange(block.fan_in)).to(x)
            gains = multipliers[block.name].reshape(-1, block.units, block.fan_in)
            before = sum(layers.heads[name] for name in names[: names.index(block.layer)])
            units = torch.eye(network.heads)[:, before : before + block.units]
            by_head = (units.to(x)[..., None] * gains[:, None]).flatten(2)
            pieces.append(by_head[:, None] * source.tile(block.units)[..., None, :])
        jacobian = torch.cat(pieces, dim=-1)
        return jacobian if self._is_free.all() else jacobian[..., self._is_free]
