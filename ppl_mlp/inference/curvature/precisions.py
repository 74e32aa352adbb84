"""The precision matrix of a Gaussian over weights: in full, as a diagonal, or in factors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp._internal.batching import chunks
from ppl_mlp.density.program import JacobianFactor, dense


class Precision(ABC):
    """A Gaussian's precision matrix over the last `size` of a program's `linear` coordinates."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def log_determinant(self) -> float: ...

    @abstractmethod
    def variances(self) -> Tensor:
        """Return the diagonal of the covariance, as ``(size,)``."""

    @abstractmethod
    def offsets(self, noise: Tensor) -> Tensor:
        """Map standard normals ``(draws, size)`` to draws of the zero-mean Gaussian."""

    def solve(self, vector: Tensor) -> Tensor:
        """Return the covariance times `vector`. `offsets` multiplies by a square root of it."""
        zeros = vector.new_zeros(1, self.size)
        offsets, transposed = torch.func.vjp(self.offsets, zeros)[:2]
        return self.offsets(transposed(vector[None].to(offsets))[0])[0]

    def shifts(self, factors: Sequence[JacobianFactor], offsets: Tensor) -> Tensor:
        """Return the Jacobian times each of `offsets`, as ``(draws, rows, columns)``."""
        rows, columns = factors[0].deltas.shape[:2]
        shifts = factors[0].deltas.new_zeros(rows, columns, len(offsets))
        for (deltas, sources), matrices in zip(factors, _by_factor(offsets, factors), strict=True):
            for draws in chunks(len(offsets), rows * deltas.shape[2], budget=2**24):
                sums = sources @ matrices[draws].flatten(0, 1).T
                shifts[..., draws] += deltas @ sums.unflatten(1, (-1, deltas.shape[2])).mT
        return shifts.permute(2, 0, 1)

    @abstractmethod
    def covariance(self, factors: Sequence[JacobianFactor]) -> Tensor:
        """Return the covariance of each row's linearised outputs, ``(rows, columns, columns)``."""


def as_matrices(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Cut the last axis of `flat` into weight blocks of the `shapes` ``(units, fan_in)``."""
    pieces = flat.split([units * fan_in for units, fan_in in shapes], dim=-1)
    return [piece.unflatten(-1, shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _by_factor(flat: Tensor, factors: Sequence[JacobianFactor]) -> list[Tensor]:
    return as_matrices(flat, [(deltas.shape[2], sources.shape[1]) for deltas, sources in factors])


def _covariance(deltas: Tensor, sources: Tensor, variances: Tensor) -> Tensor:
    """Return the outputs' covariance from one block of independent weights."""
    return (deltas * (sources.square() @ variances.T.to(sources))[:, None]) @ deltas.mT


def trailing(factors: Sequence[JacobianFactor], size: int) -> Sequence[JacobianFactor]:
    """Return the Jacobian factors that cover the last `size` coordinates."""
    sizes = torch.tensor([deltas.shape[2] * sources.shape[1] for deltas, sources in factors])
    return factors[int((sizes.sum() - sizes.cumsum(0) >= size).sum()) :]


def jacobians(
    factors: Sequence[JacobianFactor], size: int
) -> list[tuple[slice, Sequence[JacobianFactor]]]:
    """Split the `trailing` factors into chunks of rows whose `dense` Jacobian fits in memory."""
    rows, columns = factors[0].deltas.shape[:2]
    kept, parts = trailing(factors, size), chunks(rows, columns * size, budget=2**23)
    return [(p, [JacobianFactor(deltas[p], sources[p]) for deltas, sources in kept]) for p in parts]


@dataclass(frozen=True, eq=False)
class Dense(Precision):
    root: Tensor
    """The lower Cholesky factor of the precision, as ``(size, size)``."""

    @property
    def size(self) -> int:
        return len(self.root)

    def log_determinant(self) -> float:
        return 2 * float(self.root.diagonal().log().sum())

    def variances(self) -> Tensor:
        return torch.cholesky_inverse(self.root).diagonal()

    def solve(self, vector: Tensor) -> Tensor:
        return torch.cholesky_solve(vector.to(self.root)[:, None], self.root)[:, 0]

    def offsets(self, noise: Tensor) -> Tensor:
        root = self.root
        return torch.linalg.solve_triangular(root, noise.to(root), upper=False, left=False)

    def shifts(self, factors: Sequence[JacobianFactor], offsets: Tensor) -> Tensor:
        parts = jacobians(factors, self.size)
        return torch.cat([torch.einsum("sd,rkd->srk", offsets, dense(p)) for _, p in parts], dim=1)

    def covariance(self, factors: Sequence[JacobianFactor]) -> Tensor:
        found, root = [], self.root.to(factors[0].deltas).T
        for _, part in jacobians(factors, self.size):
            jacobian = dense(part)
            whitened = torch.linalg.solve_triangular(
                root, jacobian.flatten(0, 1), upper=True, left=False
            ).reshape(jacobian.shape)
            found.append(whitened @ whitened.mT)
        return torch.cat(found)


@dataclass(frozen=True, eq=False)
class Diagonal(Precision):
    values: Tensor

    @property
    def size(self) -> int:
        return len(self.values)

    def log_determinant(self) -> float:
        return float(self.values.log().sum(dtype=torch.float64))

    def variances(self) -> Tensor:
        return 1 / self.values

    def offsets(self, noise: Tensor) -> Tensor:
        return noise.to(self.values) * self.values.rsqrt()

    def covariance(self, factors: Sequence[JacobianFactor]) -> Tensor:
        pairs = zip(factors, _by_factor(self.variances(), factors), strict=True)
        return torch.stack([_covariance(*factor, variances) for factor, variances in pairs]).sum(0)


class Eigenbasis(NamedTuple):
    """The eigendecomposition of one weight block's precision.

    The eigenvectors are the columns of ``kron(left, right)``.
    """

    values: Tensor
    """The eigenvalues, as ``(units, fan_in)``."""
    left: Tensor
    right: Tensor
    """`left` and `right` are square, of sides `units` and `fan_in`."""

    def rotated(self, matrices: Tensor, power: int = 1) -> Tensor:
        """Rotate ``(..., units, fan_in)`` from the eigenbasis to the weights' basis.

        Use ``power=2`` to rotate variances.
        """
        return self.left**power @ matrices @ self.right.T**power


@dataclass(frozen=True, eq=False)
class Factored(Precision):
    """A Kronecker-factored precision, under which the weight blocks are independent."""

    blocks: tuple[Eigenbasis, ...]

    @property
    def size(self) -> int:
        return sum(block.values.numel() for block in self.blocks)

    def log_determinant(self) -> float:
        return sum(float(block.values.log().sum(dtype=torch.float64)) for block in self.blocks)

    def variances(self) -> Tensor:
        return torch.cat([block.rotated(1 / block.values, 2).ravel() for block in self.blocks])

    def offsets(self, noise: Tensor) -> Tensor:
        shapes = [block.values.shape for block in self.blocks]
        pieces = zip(self.blocks, as_matrices(noise.to(self.blocks[0].values), shapes), strict=True)
        return torch.cat([b.rotated(z * b.values.rsqrt()).flatten(1) for b, z in pieces], dim=1)

    def covariance(self, factors: Sequence[JacobianFactor]) -> Tensor:
        terms = [
            _covariance(deltas @ left.to(deltas), sources @ right.to(sources), 1 / values)
            for (deltas, sources), (values, left, right) in zip(factors, self.blocks, strict=True)
        ]
        return torch.stack(terms).sum(0)
