"""The results of inference: stored draws, or a distribution that generates them on demand."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import torch
from torch import Tensor

from ppl_mlp.findings import Finding
from ppl_mlp.inference.curvature.precisions import Precision

Kind = Literal["chains", "independent", "points", "prior"]

Scheme = Literal["antithetic", "whitened", "streamed"]
"""A scheme says how noise is generated from a seed: in antithetic pairs all at once, the same and
then whitened, or one pair at a time.
"""

_MOST_HELD = 2**24
"""The most draws times coordinates held at once. A heuristic: it is 64 MiB in float32."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Approximation(ABC):
    """An approximate posterior over a target's flat, unconstrained positions."""

    kind: Kind = "chains"
    """The positions are Markov chains, independent draws, optimised points, or prior draws."""
    scales: str = "sampled"
    """One word that says how the learned scales and noise were treated."""
    kl_weight: float = 1.0
    """The weight of the ELBO's KL term. Anything but 1 gives a tempered posterior."""
    temperature: float = 1.0
    """The likelihood was raised to the reciprocal of this."""
    notes: tuple[str, ...] = ()
    """Remarks on the method, to be shown with the fit."""
    problems: tuple[str, ...] = ()
    """Reasons not to trust this fit."""
    findings: tuple[Finding, ...] = ()
    """What a built-in method found wrong with its own run."""
    history: Tensor | None = None
    """The objective at each optimisation step."""
    validation_history: Tensor | None = None
    """Each check's step and mean validation log likelihood, as ``(checks, 2)``."""
    chosen: Mapping[str, object] = field(default_factory=dict)
    """The method's options that its trial fits decided, by name."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The number of chains, and of draws in each."""

    @abstractmethod
    def take(self, draws: Tensor) -> Tensor:
        """Return the positions at the indices `draws`, as ``(len(draws), dim)``.

        The indices run through the chains in turn. Every call gives the same positions.
        """

    @abstractmethod
    def typical(self) -> Tensor:
        """Return a few representative positions, as ``(count, dim)``."""

    def evidence(self) -> tuple[float | None, float | None]:
        """Return the log evidence of the encoded targets, and its standard error, where known."""
        return None, None

    @property
    def tempering(self) -> str | None:
        """Say how the posterior is tempered, as in "temperature 3", if it is."""
        options = {"KL weight": self.kl_weight, "temperature": self.temperature}
        return ", ".join(f"{k} {value:g}" for k, value in options.items() if value != 1) or None

    @property
    def is_tempered(self) -> bool:
        return self.tempering is not None

    @property
    def streamed(self) -> bool:
        """Whether its positions are too many to hold, and are made a few at a time."""
        return False

    def sample(self) -> Tensor:
        """Return all the positions, as ``(chains, draws, dim)``."""
        return self.take(torch.arange(math.prod(self.shape))).unflatten(0, self.shape)

    def log_q(self) -> Tensor | None:
        """Return the approximation's own log density, ``(chains, draws)``, if it has one."""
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
    log_evidence: float | None = None
    log_evidence_se: float | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.positions.shape[0], self.positions.shape[1]

    def take(self, draws: Tensor) -> Tensor:
        return self.positions.flatten(0, 1)[draws]

    def sample(self) -> Tensor:
        return self.positions

    def typical(self) -> Tensor:
        return self.positions[0] if self.kind == "points" else self.positions[:, -1]

    def log_q(self) -> Tensor | None:
        return self.stats.get("log_q")

    def evidence(self) -> tuple[float | None, float | None]:
        return self.log_evidence, self.log_evidence_se


@dataclass(frozen=True, kw_only=True, eq=False)
class Seeded(Approximation):
    """An approximation that generates its `draws` on demand from `mean`, `seed` and `scheme`.

    A saved fit holds those three and not the draws, so what a scheme draws must never change.
    To draw otherwise, add a scheme.
    """

    kind: Kind = "independent"
    scheme: Scheme
    mean: Tensor
    draws: int
    seed: int

    @property
    def shape(self) -> tuple[int, int]:
        return 1, self.draws

    @property
    def streamed(self) -> bool:
        return self.scheme == "streamed"

    def typical(self) -> Tensor:
        return self.mean[None]

    def _noise(self, size: int, draws: Tensor) -> Tensor:
        """Draw standard normals in antithetic pairs.

        Their sample mean is exactly 0 and, if whitened, their covariance exactly the identity.
        """
        with torch.device("cpu"):  # So that a fit makes the same draws wherever it is.
            return self._noise_here(size, draws.cpu()).to(self.mean.device)

    def _noise_here(self, size: int, draws: Tensor) -> Tensor:
        pairs = self.draws // 2
        signs = torch.where(draws < 2 * pairs, 1 - 2 * (draws % 2), 0)[:, None]
        if self.streamed:
            used, places = (draws // 2).unique(return_inverse=True)
            noise = [self._normal(pair, size) for pair in used.tolist()]
            return torch.stack(noise)[places].mul_(signs)
        drawn = self._normal(0, pairs, size).double()
        if self.scheme == "whitened":
            root = torch.linalg.cholesky(2 * drawn.T @ drawn / self.draws, upper=True)
            drawn = torch.linalg.solve_triangular(root, drawn, upper=True, left=False)
        return torch.cat([drawn, drawn.new_zeros(1, size)])[draws // 2] * signs

    def _normal(self, offset: int, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator(offset), dtype=torch.float32)

    def _generator(self, offset: int = 0) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed + offset)

    def _log_q(self, size: int, log_determinant: float) -> Tensor | None:
        """Return each draw's Gaussian log density, given the covariance's log determinant."""
        if self.streamed or not math.isfinite(log_determinant):
            return None
        squares = self._noise(size, torch.arange(self.draws)).square().sum(-1)
        return -0.5 * (squares + log_determinant + size * math.log(2 * math.pi))[None]


@dataclass(frozen=True, kw_only=True, eq=False)
class MeanField(Seeded):
    """Independent Gaussians, one for each coordinate."""

    sd: Tensor

    def take(self, draws: Tensor) -> Tensor:
        return (self.mean + self.sd * self._noise(len(self.sd), draws)).to(self.mean)

    def log_q(self) -> Tensor | None:
        return self._log_q(len(self.sd), 2 * float(self.sd.double().log().sum()))


@dataclass(frozen=True, kw_only=True, eq=False)
class LowRank(Seeded):
    """A Gaussian whose covariance is ``diag(sd**2) + factors.T @ factors``."""

    sd: Tensor
    factors: Tensor

    def take(self, draws: Tensor) -> Tensor:
        noise = self._noise(len(self.sd) + len(self.factors), draws).to(self.mean)
        own, shared = noise.split([len(self.sd), len(self.factors)], dim=1)
        return torch.addmm(self.mean.addcmul(self.sd, own), shared, self.factors)


@dataclass(frozen=True, kw_only=True, eq=False)
class Linearized(Seeded):
    """A Gaussian over the coordinates `varying`, which predicts through the linearised model."""

    varying: Tensor
    precision: Precision
    log_evidence: float
    coupling: Tensor | None = None
    """If the last coordinates vary too, each row is a direction in which all move with them.

    `precision` is then that of the others, given those.
    """

    def take(self, draws: Tensor) -> Tensor:
        size = len(self.varying)
        noise = self._noise(size + self.coupled, draws)
        offsets = self.precision.offsets(noise[:, :size])
        found = self.mean.repeat(len(draws), 1).index_add_(1, self.varying, offsets.to(self.mean))
        return found if self.coupling is None else found + noise[:, size:].to(found) @ self.coupling

    @property
    def coupled(self) -> int:
        return 0 if self.coupling is None else len(self.coupling)

    def log_q(self) -> Tensor | None:
        log_determinant = -self.precision.log_determinant()
        if self.coupling is not None:
            log_determinant += 2 * float(self.coupling[:, -self.coupled :].slogdet()[1])
        return self._log_q(len(self.varying) + self.coupled, log_determinant)

    def evidence(self) -> tuple[float | None, float | None]:
        return self.log_evidence, None


@dataclass(frozen=True, kw_only=True, eq=False)
class DropoutMasks(Seeded):
    """Monte Carlo dropout, in which each draw drops units by zeroing their outgoing weights."""

    sources: Tensor
    """For each coordinate, this holds the index in `rates` of the weight's source unit."""
    rates: Tensor
    gaussian: bool = False
    """Whether units are multiplied by Gaussian noise of the same variance, in place of a mask."""

    def take(self, draws: Tensor) -> Tensor:
        shape = self.draws, len(self.rates)
        if self.gaussian:
            noise = self._noise(len(self.rates), draws).to(self.rates)
            return self.mean * (1 + noise * (self.rates / (1 - self.rates)).sqrt())[:, self.sources]
        chances = torch.rand(shape, generator=self._generator(), device="cpu", dtype=torch.float32)
        chances = chances.to(self.rates)[draws]
        return self.mean * ((chances >= self.rates) / (1 - self.rates))[:, self.sources]


def can_hold(draws: int, dim: int) -> bool:
    return draws * dim <= _MOST_HELD


def scheme_for(draws: int, dim: int, varying: int) -> Scheme:
    """Choose how to make `draws` of `dim` coordinates, of which `varying` are random."""
    if not can_hold(draws, dim):
        return "streamed"
    # Whitening needs at least `varying` pairs. Twice that is a heuristic margin for conditioning.
    return "whitened" if draws // 2 >= 2 * varying else "antithetic"
