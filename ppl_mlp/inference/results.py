"""What methods return: draws, or a Gaussian that makes them on demand."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["chains", "independent", "points", "prior"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Approximation(ABC):
    """An approximate posterior over a target's flat, unconstrained positions."""

    kind: Kind = "chains"
    """Markov chains, independent draws from an approximation, optimised points, or the prior."""
    scales: str = "sampled"
    """How learned scales and noise were treated, in a word."""
    kl_weight: float = 1.0
    """Anything but 1 is a tempered posterior."""
    notes: tuple[str, ...] = ()
    """What a reader should know about the method."""
    problems: tuple[str, ...] = ()
    """Reasons not to trust this fit."""
    history: Tensor | None = None
    """The objective at each optimisation step."""
    validation_history: Tensor | None = None
    """Rows of a step and the validation rows' mean log likelihood after it."""

    @abstractmethod
    def sample(self) -> Tensor:
        """The positions, as ``(chains, draws, dim)``. Every call gives the same ones."""

    @abstractmethod
    def typical(self) -> Tensor:
        """A few positions that stand for the whole, as ``(count, dim)``."""

    def log_q(self) -> Tensor | None:
        """The approximation's own log density at each position, if it has one."""
        return None


@dataclass(frozen=True, eq=False)
class Draws(Approximation):
    """Stored `positions` of shape ``(chains, draws, dim)``.

    `stats` holds ``(chains, draws)`` tensors under ArviZ's names. The diagnosis reads
    ``diverging`` and ``reached_max_treedepth``, and takes ``log_q`` for the density of an
    approximation.
    """

    positions: Tensor
    _: KW_ONLY
    stats: Mapping[str, Tensor] = field(default_factory=dict)

    def sample(self) -> Tensor:
        return self.positions

    def typical(self) -> Tensor:
        return self.positions[0] if self.kind == "points" else self.positions[:, -1]

    def log_q(self) -> Tensor | None:
        return self.stats.get("log_q")


@dataclass(frozen=True, kw_only=True, eq=False)
class _Gaussian(Approximation):
    kind: Kind = "independent"
    mean: Tensor
    draws: int
    seed: int

    def typical(self) -> Tensor:
        return self.mean[None]

    def _noise(self, size: int) -> Tensor:
        """Standard normals in mirrored pairs, whitened if there are enough of them.

        Their sample mean is exactly 0 and, if whitened, their covariance exactly the identity.
        """
        generator = torch.Generator().manual_seed(self.seed)
        pairs = self.draws // 2
        noise = torch.randn(pairs, size, generator=generator).double()
        if pairs >= 2 * size:
            root = torch.linalg.cholesky(2 * noise.T @ noise / self.draws, upper=True)
            noise = torch.linalg.solve_triangular(root, noise, upper=True, left=False)
        mirrored = torch.stack([noise, -noise], dim=1).flatten(0, 1)
        return torch.cat([mirrored, noise.new_zeros(self.draws % 2, size)])

    def _log_q(self, size: int, log_determinant: Tensor) -> Tensor:
        """Given the log determinant of the covariance."""
        squares = self._noise(size).square().sum(-1)
        return -0.5 * (squares + log_determinant + size * math.log(2 * math.pi))[None]


@dataclass(frozen=True, kw_only=True, eq=False)
class MeanField(_Gaussian):
    """Independent Gaussians, one for each coordinate."""

    sd: Tensor

    def sample(self) -> Tensor:
        return (self.mean + self.sd * self._noise(len(self.sd)))[None].to(self.mean)

    def log_q(self) -> Tensor:
        return self._log_q(len(self.sd), 2 * self.sd.double().log().sum())


@dataclass(frozen=True, kw_only=True, eq=False)
class Linearized(_Gaussian):
    """A Gaussian over the coordinates `varying`, which predicts through the linearised model."""

    varying: Tensor
    roots: tuple[Tensor, ...]
    """The lower Cholesky factor of each diagonal block of the precision."""
    log_evidence: float

    def sample(self) -> Tensor:
        pieces = self._noise(len(self.varying)).split([len(root) for root in self.roots], dim=1)
        offsets = [
            torch.linalg.solve_triangular(root, piece, upper=False, left=False)
            for root, piece in zip(self.roots, pieces, strict=True)
        ]
        positions = self.mean.repeat(self.draws, 1)
        return positions.index_add_(1, self.varying, torch.cat(offsets, dim=1).to(positions))[None]

    def log_q(self) -> Tensor:
        diagonal = torch.cat([root.diagonal() for root in self.roots])
        return self._log_q(len(self.varying), -2 * diagonal.log().sum())
