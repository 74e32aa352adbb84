"""The Gauss-Newton curvature of a log posterior.

The true Hessian of a network is indefinite away from an exact mode. Its Gauss-Newton part,
``sum of J' F J over rows`` for the Jacobian J of the outputs and the likelihood's Fisher
information F, never is (Martens 2020). With the prior's curvature it is a valid precision.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import psutil
import torch
from torch import Tensor

from ppl_mlp._internal.batching import chunks
from ppl_mlp.density import Program, Target
from ppl_mlp.density.networks.weights import of_mlp
from ppl_mlp.density.program import JacobianFactor, dense
from ppl_mlp.inference import defaults
from ppl_mlp.inference.curvature.fisher import row_information
from ppl_mlp.inference.curvature.precisions import (
    Dense,
    Diagonal,
    Eigenbasis,
    Factored,
    Precision,
    as_matrices,
    jacobians,
)
from ppl_mlp.inference.traits import Traits
from ppl_mlp.rows import Rows

Structure = Literal["full", "kronecker", "diagonal", "last_layer"]

_PANEL = 128
"""The rows of the matrix updated at once. A heuristic: narrower panels skip more of the upper
triangle, and wider ones multiply more efficiently.
"""
_COST_OF_A_UNIT = 30
"""The rough cost of one entry of a unit's Jacobian, in multiplications. It is a heuristic that only
chooses between `_add_by_unit` and `_add_by_panel`, which give the same matrix.
"""


def check_structure(target: Target, structure: Structure) -> None:
    """Raise if the model lacks the layers for `structure`, or if it cannot fit in memory."""
    program = target.program
    if structure == "last_layer" or (structure == "kronecker" and program.network is None):
        remedy = 'For a function, use "full" or "diagonal".'
        if program.network:
            remedy = "For a Network, freeze the other layers with requires_grad_(False)."
        of_mlp(program.network, f'curvature="{structure}"', remedy)
    # This allows for three copies of each matrix, at 8 bytes an entry.
    needed = 3 * 8 * sum(side**2 for side in _sides(program, structure))
    if needed > (free := psutil.virtual_memory().available):
        advised = defaults.curvature(Traits.of(target))
        raise ValueError(
            f'curvature="{structure}" needs {needed / 1e9:,.1f} GB for this model, and '
            f'{free / 1e9:,.1f} GB is free. Use curvature="{advised}".'
        )


def _sides(program: Program, structure: Structure) -> list[int]:
    """Return the side of each square matrix that `structure` holds."""
    if structure == "diagonal":
        return []
    if structure == "full" or program.network is None:
        return [len(program.linear)]
    blocks, heads = program.network.blocks, program.network.resolved.layers.heads
    if structure == "last_layer":
        return [sum(block.units * block.fan_in for block in blocks if block.layer in heads)]
    return [side for shape in program.network.factor_shapes for side in shape]


def least_precision(program: Program, positions: Tensor) -> Tensor:
    """Return a lower bound on each coordinate's posterior precision: a network's prior's."""
    if program.network is None:
        return torch.full_like(positions, 1e-12)
    precisions = torch.stack([program.prior_precision(position) for position in positions])
    return torch.ones_like(positions).index_copy(1, program.linear, precisions)


class Part(NamedTuple):
    """The Jacobian and the Fisher information of one chunk of rows."""

    factors: list[JacobianFactor]
    fisher: Tensor
    """Each row's information, ``(rows, columns, columns)``."""
    outputs: Tensor
    """The rows' outputs, in which `fisher` is differentiable if that was asked for."""


def negative_hessian(target: Target, position: Tensor, rows: Tensor | None = None) -> Tensor:
    """Return the exact curvature of the log density, as estimated from the listed `rows`."""
    batch = target.data.take(rows).to(position)

    def log_density(at: Tensor) -> Tensor:
        log_prior, by_row = target.program.densities(at, batch)
        return log_prior + by_row.sum() * target.rows / batch.rows / target.temperature

    return -torch.autograd.functional.hessian(log_density, position).double()


class Curvature:
    """The Gauss-Newton curvature of `target`'s negative log density at `position`.

    Given the indices `rows`, the likelihood's part is estimated from those rows and scaled up.
    A model that predicts no targets has no such curvature, and gets its Hessian.
    """

    def __init__(
        self,
        target: Target,
        position: Tensor,
        rows: Tensor | None = None,
        *,
        differentiable: bool = False,
    ) -> None:
        self._program = program = target.program
        self._differentiable, self._only_part = differentiable, list[Part]()
        self._position = position.to(program.output_dtype)
        batch = target.data.take(rows)
        self._batch, self._weight = batch, target.rows / batch.rows / target.temperature
        self._hessian = None if program.predicts else negative_hessian(target, self._position, rows)
        self._root_weights = program.column_weights(program.weighted(position, batch)).sqrt()

    def precision(self, structure: Structure) -> Precision:
        if structure in ("full", "last_layer"):
            return self.dense(_sides(self._program, structure)[0])
        return self._kronecker() if structure == "kronecker" else self._diagonal()

    def dense(self, size: int, damping: float = 0.0) -> Dense:
        """Return the precision of the last `size` coordinates, plus `damping` on its diagonal."""
        if self._hessian is not None:
            return Dense(cholesky(self._hessian.clone(), damping))
        prior = self._program.prior_precision(self._position)
        matrix = (prior[-size:].diag() if prior.dim() == 1 else prior).double()
        for factors, fisher in self._terms():
            for rows, part in jacobians(factors, size):
                units = sum(deltas.shape[2] for deltas, _ in part)
                many_columns = (fisher.shape[1] - 1) * size > _COST_OF_A_UNIT * units
                (_add_by_unit if many_columns else _add_by_panel)(matrix, part, fisher[rows])
        return Dense(cholesky(matrix, damping))

    def _diagonal(self) -> Diagonal:
        if self._hessian is not None:
            return Diagonal(_finite(self._hessian).diagonal().abs())
        total = sum(
            torch.cat([(((fisher @ d) * d).sum(1).T @ s.square()).ravel() for d, s in factors])
            for factors, fisher in self._terms()
        )
        return Diagonal(total + self._prior_diagonal())

    def _kronecker(self) -> Factored:
        """Return the Kronecker-factored precision (K-FAC; Martens and Grosse 2015).

        Each weight block's inputs (`sources`) are treated as independent of the gradients in its
        pre-activations (`deltas`). The prior adds its diagonal in the factors' eigenbasis.
        """
        lefts: dict[int, Tensor] = {}
        rights: dict[int, Tensor] = {}
        for factors, fisher in self._terms():
            last = None
            for i, (deltas, sources) in enumerate(factors):
                if deltas is not last:  # Weight blocks into one layer share their deltas.
                    last, square = deltas, deltas.flatten(0, 1).T @ (fisher @ deltas).flatten(0, 1)
                lefts[i] = lefts.get(i, 0) + square.double()
                rights[i] = rights.get(i, 0) + (sources.T @ sources).double() / self._batch.rows
        blocks, shapes = [], [(len(lefts[i]), len(rights[i])) for i in lefts]
        for i, prior in enumerate(as_matrices(self._prior_diagonal(), shapes)):
            (a, left), (b, right) = (
                (part.to(prior).contiguous() for part in torch.linalg.eigh(_finite(m[i])))
                for m in (lefts, rights)
            )
            values = a.clamp(min=0).outer(b.clamp(min=0)) + left.T.square() @ prior @ right.square()
            blocks.append(Eigenbasis(values, left, right))
        return Factored(tuple(blocks))

    def parts(self) -> Iterator[Part]:
        """Yield the rows in chunks. If there is only one, it is computed only once."""
        # A chunk holds 2**23 numbers, or 64 MiB in float64: a heuristic bound on memory.
        slices = chunks(self._batch.rows, self._program.factor_width, budget=2**23)
        if len(slices) == 1 and not self._only_part:
            self._only_part = [self._part(slices[0])]
        return iter(self._only_part or map(self._part, slices))

    def _terms(self) -> Iterator[tuple[list[JacobianFactor], Tensor]]:
        return ((part.factors, part.fisher.detach()) for part in self.parts())

    def _part(self, rows: slice) -> Part:
        program, batch = self._program, self._batch.take(rows).to(self._position)
        factors = program.factors(self._position, batch.x)
        for deltas in {id(deltas): deltas for deltas, _ in factors}.values():  # Once each.
            deltas.mul_(self._root_weights[rows, :, None])
        outputs, columns = program.outputs(self._position[None], batch.x)[0], deltas.shape[1]
        with torch.enable_grad():
            outputs = outputs.detach().double().requires_grad_(self._differentiable)
            fisher = self._information(outputs, batch, columns)
            return Part(factors, self._weight * fisher.to(deltas), outputs)

    def _information(self, outputs: Tensor, batch: Rows, columns: int) -> Tensor:
        return row_information(self._program, outputs, batch, columns)

    def _prior_diagonal(self) -> Tensor:
        prior = self._program.prior_precision(self._position)
        return prior if prior.dim() == 1 else prior.diagonal().abs()


def _add_by_panel(matrix: Tensor, factors: Sequence[JacobianFactor], fisher: Tensor) -> None:
    """Add J' F J to the lower triangle, which is all that is read."""
    jacobian = dense(factors)
    left, right = jacobian.flatten(0, 1), (fisher @ jacobian).flatten(0, 1)
    for start in range(0, len(matrix), _PANEL):
        stop = start + _PANEL
        matrix[start:stop, :stop] += left[:, start:stop].T @ right[:, :stop]


def _add_by_unit(matrix: Tensor, factors: Sequence[JacobianFactor], fisher: Tensor) -> None:
    """Add J' F J one unit at a time, summing over outputs first so that many cost no more."""
    start = 0
    for block, (deltas, sources) in enumerate(factors):
        for unit in (fisher @ deltas).mT.split(1, dim=1):
            right = dense([JacobianFactor(unit @ d, s) for d, s in factors[: block + 1]])[:, 0]
            stop = start + sources.shape[1]
            matrix[start:stop, :stop] += sources.T @ right[:, :stop]
            start = stop


def _finite(matrix: Tensor) -> Tensor:
    if not matrix.isfinite().all():
        raise RuntimeError(
            "The curvature at the mode is not finite. Check that the model has a mode: a joint "
            "mode of weights and their scales often does not. A sampler or SVI needs none."
        )
    return matrix


def cholesky(matrix: Tensor, damping: float) -> Tensor:
    """Factorise the lower triangle of `matrix`, after adding `damping` to its diagonal in place."""
    matrix.diagonal().add_(damping)
    root, failed = torch.linalg.cholesky_ex(_finite(matrix))
    if failed:
        # A user's prior may curve the wrong way, and rounding can swamp a weak one.
        values, vectors = torch.linalg.eigh(matrix)
        values = values.abs().clamp(min=1e-12 * float(values.abs().max()))
        root = torch.linalg.cholesky((vectors * values) @ vectors.T)
    return root.contiguous()  # As a saved one is, so that both round alike.
