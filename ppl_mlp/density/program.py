"""A Pyro model as a function of one flat, unconstrained vector."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from pyro import poutine
from pyro.distributions import MaskedDistribution
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, biject_to

from ppl_mlp._internal.batching import chunks, over_draws
from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp.data.batch import Batch
from ppl_mlp.density.execution import OBSERVED, Execution, lay_out
from ppl_mlp.density.family import has_weights, site_weights
from ppl_mlp.density.observing import Observing
from ppl_mlp.models.layers import Layers
from ppl_mlp.models.observation import ObservationModel
from ppl_mlp.models.requirements import Unmet
from ppl_mlp.models.resolved import shifted

if TYPE_CHECKING:
    from ppl_mlp.density.network_program import NetworkProgram

Model = Callable[..., Any]

_WIDE = 50_000
"""Beyond this many coordinates, a program is `wide`.

It is a heuristic for the size at which full-batch samplers become too costly.
"""
# An odd number of rows, so that no other axis of a user's model is mistaken for theirs.
TRACED_ROWS = 37


class Densities(NamedTuple):
    log_prior: Tensor
    """This is the density of the unconstrained position, so it includes the Jacobians."""
    log_likelihood: Tensor
    """This has one value for each row."""


class JacobianFactor(NamedTuple):
    """Holds the outputs' Jacobian with respect to one block of coordinates, in factored form.

    ``J[row, column, unit, i] = deltas[row, column, unit] * sources[row, i]``.
    """

    deltas: Tensor
    """These are the outputs' gradients by the pre-activations: ``(rows, columns, units)``."""
    sources: Tensor
    """These are the block's inputs, times any prior scales: ``(rows, fan_in)``."""


def dense(factors: Sequence[JacobianFactor]) -> Tensor:
    """Expand the factors into the full Jacobian, as ``(rows, columns, coordinates)``."""
    blocks = [
        (deltas[..., None] * sources[:, None, None]).flatten(2) for deltas, sources in factors
    ]
    return torch.cat(blocks, dim=-1)


class Program(ABC):
    """Wraps a model without data. One trace, on the first rows of `x`, fixes its sites' order.

    A `position` is a ``(dim,)`` tensor and `positions` is ``(draws, dim)``. Inference methods ask
    a program what it can do through these members, and never for its class. The defaults are
    those of a model about which nothing more is known.
    """

    likelihood: ObservationModel
    """This interprets the distribution of the targets."""
    layers: Layers | None = None
    """These are the network's layers, if they are known. Some methods need them."""
    holds_scales: bool = False
    """Whether its weights are known from its scales, so that optimisers can hold the latter."""
    needs_all_rows: bool = False
    """Whether its density is other than a fixed prior plus a term for each row. `check` sets it."""
    notes: tuple[str, ...] = ()
    """These say how the model was interpreted, where the user may not expect it."""
    output_dtype: torch.dtype
    """Predictions are made in this precision."""
    row_shape: tuple[int, ...]
    """This is the shape of one row's target."""
    columns: int
    """About this many numbers describe one row's distribution."""
    wide: bool
    """This is True if there are so many coordinates that methods must save time and memory."""

    _is_weighted: bool = False
    observed: str = OBSERVED
    """This is the name of the site that holds the targets."""

    def __init__(self, model: Model, x: Tensor, function: Model | None = None) -> None:
        """`function` is what runs in the `model`'s place, if anything."""
        self.model, self.function = model, function or model
        self.dtype = self.output_dtype = self.y_dtype = x.dtype
        x = x[torch.arange(TRACED_ROWS) % len(x)]
        self.example = x[:2].clone()
        trace = self._trace(x)
        self.sites = lay_out(trace, self._trace(torch.cat([x, x[:1]])), self.observed)
        self.dim = max(site.span.stop for site in self.sites.values())
        self.wide = self.dim > _WIDE
        self._describe(trace.nodes[self.observed]["fn"], rows=len(x))

    @abstractmethod
    def _describe(self, observed: Distribution, rows: int) -> None:
        """Set `row_shape` and `columns` from the observed site of a trace."""

    @abstractmethod
    def check(self, data: Batch) -> None:
        """Refuse data that the model cannot have made, and a model that would mispredict them."""

    def _note_weights(self, data: Batch) -> None:
        """A model may mask its targets only when it is given them, so this takes some rows."""
        batch = data.take(slice(2))
        site = self.execute(self.example.new_zeros(self.dim), batch.x, batch.y).messages[
            self.observed
        ]
        self._is_weighted = has_weights(site)

    @abstractmethod
    def initial(self, chains: int, generator: torch.Generator, data: Batch | None = None) -> Tensor:
        """Draw independent starting points, as ``(chains, dim)``."""

    @abstractmethod
    def outputs(self, positions: Tensor, x: Tensor) -> Tensor:
        """Return the unconstrained parameters of y's distribution: ``(draws, rows, columns)``."""

    @abstractmethod
    def distribution(self, outputs: Tensor) -> Distribution:
        """Build the distribution of y that `outputs` stand for, with no `Independent` around it."""

    @abstractmethod
    def factors(self, position: Tensor, x: Tensor) -> list[JacobianFactor]:
        """Return the Jacobian of the leading columns of `outputs` by the `linear` coordinates."""

    @abstractmethod
    def prior_precision(self, position: Tensor) -> Tensor:
        """Return the prior's curvature in the `linear` coordinates: a matrix, or its diagonal."""

    @property
    @abstractmethod
    def width(self) -> int:
        """Estimate the number of floats that one draw needs for one row, to size chunks."""

    @property
    @abstractmethod
    def factor_width(self) -> int:
        """Estimate the number of floats in one row of `factors`."""

    def _trace(self, x: Tensor, seed: int = 0) -> Any:
        with isolated(seed), unvalidated():
            trace: Any = poutine.trace(self.function).get_trace(x, None)
        for name, node in trace.nodes.items():
            if site_is_subsample(node) and len(node["value"]) != node["fn"].size:
                raise ValueError(f"Plate {name!r} subsamples; use SVI(batch_size=...) instead.")
        return poutine.util.prune_subsample_sites(trace)

    def execute(self, position: Tensor, x: Tensor, y: Tensor | None = None) -> Execution:
        with unvalidated(), Execution(self.sites, position, self.observed) as execution:
            self.function(x, y)
        return execution

    def run(self, batch: Batch) -> Any:
        """Run the Pyro model on `batch`, with its offsets, weights and censoring."""
        offset = {} if batch.offset is None else {"offset": batch.offset}
        with Observing(self.observed, batch, self.likelihood):
            return self.function(batch.x, batch.y, **offset)

    def densities(self, position: Tensor, batch: Batch) -> Densities:
        with unvalidated():
            with Execution(self.sites, position, self.observed) as execution:
                self.run(batch)
            by_row = execution.log_prob(self.observed).reshape(batch.rows, -1).sum(-1)
            return Densities(execution.log_prior(), by_row)

    def log_prior(self, position: Tensor) -> Tensor:
        with unvalidated():
            return self.execute(position, self.example.to(position)).log_prior()

    def named(self, positions: Tensor) -> dict[str, Tensor]:
        """Return each latent site's constrained values, as ``(draws, ...)``."""

        def values(position: Tensor) -> dict[str, Tensor]:
            messages = self.execute(position, self.example.to(position)).messages
            return {name: messages[name]["value"] for name in self.sites}

        return over_draws(values, positions)

    def flatten(self, trace: Any) -> Tensor:
        """Return the unconstrained position of the values in a Pyro `trace` of the model."""
        nodes = (trace.nodes[name] for name in self.sites)
        return torch.cat([biject_to(n["fn"].support).inv(n["value"]).reshape(-1) for n in nodes])

    def prior_draw(self, seed: int) -> Tensor:
        return self.flatten(self._trace(self.example, seed)).detach().to(self.dtype)

    def prior_draws(self, count: int, seed: int) -> Tensor:
        """Return `count` independent draws from the latent sites' own distributions."""

        def draw(_: Tensor) -> Tensor:
            trace = poutine.trace(self.function).get_trace(self.example, None)
            return self.flatten(trace).detach().to(self.dtype)

        with isolated(seed), unvalidated():
            try:
                return torch.vmap(draw, randomness="different")(torch.arange(count))
            except RuntimeError:  # vmap refuses some samplers. A real fault recurs in the loop.
                return torch.stack([draw(each) for each in torch.arange(count)])

    def log_prior_ratio(self, position: Tensor) -> Tensor:
        """Return the log prior over the density of `prior_draws`. It is 0 for a plain prior."""
        with unvalidated():
            execution = self.execute(position, self.example.to(position))
            drawn = execution.log_jacobian().double()
            for msg in map(execution.messages.__getitem__, self.sites):
                drawn = drawn + _unmasked(msg["fn"]).log_prob(msg["value"]).double().sum()
            return execution.log_prior() - drawn

    @property
    def linear(self) -> Tensor:
        """Return the coordinates that `factors` cover, which a Laplace approximation varies."""
        return torch.arange(self.dim)

    def lasso_rates(self) -> Tensor:
        """Return each coordinate's L1 penalty: its log prior's slope at a kink at 0, or else 0."""
        return torch.zeros(self.dim, dtype=self.dtype)

    def weighted(self, position: Tensor, batch: Batch) -> Batch:
        """Return `batch` with its weights times those that `poutine.scale` and masks give."""
        if not self._is_weighted:
            return batch
        site = self.execute(position.to(self.dtype), batch.x.to(self.dtype), batch.y).messages
        weight = site_weights(site[self.observed]).detach().to(batch.x)
        given = 1.0 if batch.weight is None else batch.weight[(..., *[None] * (weight.dim() - 1))]
        return batch._replace(weight=weight * given)

    def column_weights(self, batch: Batch) -> Tensor:
        """Return the weight of the target that each column of `factors` predicts, by row."""
        return (
            torch.ones(batch.rows, 1)
            if batch.weight is None
            else batch.weight.reshape(batch.rows, -1)[:, :1]
        )

    def deterministic(self, positions: Tensor, x: Tensor) -> dict[str, Tensor]:
        """Return the value of each `pyro.deterministic` site on rows `x`, as ``(draws, ...)``."""

        def values(position: Tensor) -> dict[str, Tensor]:
            messages = self.execute(position, x.to(position)).messages.items()
            return {n: m["value"] for n, m in messages if m["infer"].get("_deterministic")}

        if not values(positions[0]):
            return {}
        parts = [
            over_draws(values, positions[p]) for p in chunks(len(positions), len(x) * self.width)
        ]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def log_likelihoods(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Return each row's log likelihood under each draw's `outputs`, as ``(draws, rows)``."""
        with unvalidated():
            return self.likelihood.log_likelihood(
                self.distribution(shifted(outputs, batch.offset)), batch
            )

    @property
    def scale_coordinates(self) -> Tensor:
        """Return the coordinates that are not `linear`, which optimisers set by the evidence."""
        return torch.arange(0)

    @property
    def likelihood_coordinates(self) -> Tensor:
        """Return the `scale_coordinates` that belong to the likelihood, such as the noise."""
        return torch.arange(0)

    @property
    def depth(self) -> int:
        """Return the number of hidden layers that the model is known to have."""
        return len(self.layers.hidden) if self.layers else 0

    def with_scales(
        self, positions: Tensor, data: Batch, log_scale: float, log_noise: float
    ) -> Tensor:
        """Return the same weights with the `scale_coordinates` set to starting values."""
        return positions

    @property
    def learns_prior(self) -> bool:
        """Return whether the prior of a network's weights has learned scales."""
        return False

    def least_precision(self, positions: Tensor) -> Tensor:
        """Return a lower bound on each coordinate's posterior precision."""
        return torch.full_like(positions, 1e-12)

    def extrapolated(self, x: Tensor, centre: Tensor, factor: float) -> Tensor:
        """Move rows outwards from `centre` by `factor`, as far as the model is known to allow.

        A user's function may take only certain values, such as group indices, so its rows stay.
        """
        return x

    def unmet(self) -> Unmet:
        """Return the requirements of inference methods that the model does not meet."""
        return {}

    def network(self, needed_for: str, remedy: str) -> "NetworkProgram":
        """Return this program as one with layers, or refuse what they were `needed_for`."""
        raise ValueError(f"{needed_for} needs the layers of an MLP. {remedy}")


def _unmasked(distribution: Any) -> Any:
    while isinstance(distribution, MaskedDistribution | torch.distributions.Independent):
        distribution = distribution.base_dist
    return distribution
