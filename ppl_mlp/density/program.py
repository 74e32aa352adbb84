"""A Pyro model as a function of one flat, unconstrained vector."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from pyro import poutine
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution

from ppl_mlp._internal.batching import chunks, over_draws
from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp._internal.requirements import Unmet
from ppl_mlp.density.execution import OBSERVED, Execution, Observing, lay_out
from ppl_mlp.density.functions.family import has_weights, site_weights
from ppl_mlp.density.networks.weights import Weights
from ppl_mlp.density.numerics import in_double
from ppl_mlp.likelihoods.observation import ObservationModel
from ppl_mlp.models.resolved import shifted
from ppl_mlp.rows import Rows

Model = Callable[..., Any]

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
    a program what it can do through these members, and never for its class.
    """

    likelihood: ObservationModel
    """This interprets the distribution of the targets."""
    network: Weights | None = None
    """This holds what only an `MLP` or a `Network` has. A user's function has None."""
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
    linear: Tensor
    """These are the coordinates that `factors` cover, and that a Laplace approximation varies."""
    prior_rows: Rows
    """The rows to run the prior on: all if it `needs_all_rows`, and else `example`."""

    predicts: bool = True
    """Whether it has targets, and so `outputs`. A model of any signature has only a density."""
    discrete: tuple[str, ...] = ()
    """These latent sites are summed out."""
    flat: tuple[str, ...] = ()
    """These sites have an improper prior, which leaves the model without an evidence."""
    row_size: int = 1
    """About this many observations make up one row, to size the work."""
    is_precise: bool = False
    """Whether `densities` are computed in double precision, whatever the position's."""

    is_weighted: bool = False
    """Whether the model scales or masks its targets. `check` sets it."""
    observed: str = OBSERVED
    """This is the name of the site that holds the targets."""

    def __init__(self, model: Model, x: Tensor, function: Model | None = None) -> None:
        """`function` is what runs in the `model`'s place, if anything."""
        self.model, self.function = model, function or model
        self.dtype = self.output_dtype = self.y_dtype = x.dtype
        x = x[torch.arange(TRACED_ROWS) % len(x)]
        self.example = x[:2].clone()
        self.prior_rows = Rows(self.example)
        trace = self._trace(x)
        self.sites = lay_out(trace.nodes, [self.observed])
        longer = lay_out(self._trace(torch.cat([x, x[:1]])).nodes, [self.observed])
        for name in (name for name, site in self.sites.items() if longer.get(name) != site):
            raise ValueError(
                f"Latent site {name!r} changes with the number of rows, so it cannot predict new "
                "ones. Sum it out, move it outside the plate of rows, or use "
                "fit(model, data={...})."
            )
        self.dim = max(site.span.stop for site in self.sites.values())
        self._describe(trace.nodes[self.observed]["fn"], rows=len(x))

    @abstractmethod
    def _describe(self, observed: Distribution, rows: int) -> None:
        """Set `row_shape`, `columns` and `linear` from the observed site of a trace."""

    @abstractmethod
    def check(self, data: Rows) -> None:
        """Refuse data that the model cannot have made, and a model that would mispredict them."""

    def checked_as(self, other: "Program") -> Self:
        """Take over what `check` found out about `other`, a program of the same model."""
        self.needs_all_rows, self.is_weighted = other.needs_all_rows, other.is_weighted
        return self

    def in_double(self) -> Self:
        """Return this program with its `densities` in double precision."""
        program = copy.copy(self)
        program.is_precise = True
        return program

    @property
    def unmet(self) -> Unmet:
        """Return the requirements that the model fails. A function is taken to meet them all."""
        return self.network.unmet if self.network else {}

    def on(self, data: Rows) -> Self:
        """Return this program with the prior that the model has when it is given `data`."""
        if not self.needs_all_rows or not data.rows or data is self.prior_rows:
            return self
        program = copy.copy(self)
        program.prior_rows = data
        return program

    def _note_weights(self, data: Rows) -> None:
        """A model may mask its targets only when it is given them, so this takes some rows."""
        batch = data.take(slice(2))
        execution = self.execute(self.example.new_zeros(self.dim), batch.x, batch.y)
        self.is_weighted = has_weights(execution.messages[self.observed])

    @abstractmethod
    def initial(self, chains: int, generator: torch.Generator, data: Rows | None = None) -> Tensor:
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

    def _trace(self, x: Tensor) -> Any:
        with isolated(0), unvalidated():
            trace: Any = poutine.trace(self.function).get_trace(x, None)
        for name, node in trace.nodes.items():
            if site_is_subsample(node) and len(node["value"]) != node["fn"].size:
                raise ValueError(
                    f"Plate {name!r} subsamples; remove its `subsample_size`, and "
                    "use SVI(batch_size=...) instead."
                )
        return poutine.util.prune_subsample_sites(trace)

    def execute(self, position: Tensor, x: Tensor, y: Tensor | None = None) -> Execution:
        with unvalidated(), Execution(self.sites, position, self.observed) as execution:
            self.function(x, y)
        return execution

    def run(self, batch: Rows) -> Any:
        """Run the Pyro model on `batch`, with its offsets, weights and censoring."""
        offset = {} if batch.offset is None else {"offset": batch.offset}
        with Observing(self.observed, batch, self.likelihood):
            return self.function(batch.x, batch.y, **offset)

    def densities(self, position: Tensor, batch: Rows) -> Densities:
        with unvalidated(), in_double(self.is_precise):
            with Execution(self.sites, position, self.observed) as execution:
                self.run(batch)
            by_row = execution.log_prob(self.observed).reshape(batch.rows, -1).sum(-1)
            return Densities(execution.log_prior(), by_row)

    def execute_prior(self, position: Tensor) -> Execution:
        """Run the model for the sake of its latent sites and factors alone."""
        rows = self.prior_rows.to(position)
        return self.execute(position, rows.x, rows.y)

    def over_prior(self, function: Callable[[Tensor], Any], draws: Tensor) -> Any:
        """Do as `over_draws` does, in bounded memory, for a function that runs `prior_rows`."""
        size = self.prior_rows.rows * self.width
        parts = [over_draws(function, draws[part]) for part in chunks(len(draws), size, 2**24)]
        if len(parts) > 1 and isinstance(parts[0], dict):
            return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def log_prior(self, position: Tensor) -> Tensor:
        with unvalidated():
            return self.execute_prior(position).log_prior()

    def site_log_priors(self, position: Tensor) -> dict[str, Tensor]:
        """Return the log density of each latent site's constrained value, and of each factor."""
        with unvalidated():
            execution = self.execute_prior(position)
            return {
                name: execution.log_prob(name).sum()
                for name, node in execution.messages.items()
                if name != self.observed and not node["infer"].get("_deterministic")
            }

    def named(self, positions: Tensor) -> dict[str, Tensor]:
        """Return each latent site's constrained values, as ``(draws, ...)``."""

        def values(position: Tensor) -> dict[str, Tensor]:
            messages = self.execute_prior(position).messages
            return {name: messages[name]["value"] for name in self.sites}

        return self.over_prior(values, positions)

    @property
    def site_dtype(self) -> torch.dtype:
        """Return the precision in which users get the sites' draws."""
        return self.dtype

    def derived(self, positions: Tensor) -> dict[str, Tensor]:
        """Return the sites that follow from the latent ones, and are not of any one row."""
        return {}

    def weighted(self, position: Tensor, batch: Rows) -> Rows:
        """Return `batch` with its weights times those that `poutine.scale` and masks give."""
        if not self.is_weighted:
            return batch
        site = self.execute(position.to(self.dtype), batch.x.to(self.dtype), batch.y).messages
        weight = site_weights(site[self.observed]).detach().to(batch.x)
        given = 1.0 if batch.weight is None else batch.weight[(..., *[None] * (weight.dim() - 1))]
        return batch._replace(weight=weight * given)

    def row_weights(self, x: Any, y: Any) -> Tensor:
        """Return the weights of encoded rows, in a model that `is_weighted`.

        A row in which it masks any target gets 0.
        """
        targets = torch.as_tensor(y).to(self.y_dtype).reshape(-1, *self.row_shape)
        batch = self.weighted(self.example.new_zeros(self.dim), Rows(torch.as_tensor(x), targets))
        by_target = batch.weight.reshape(batch.rows, -1).double()
        return by_target.mean(1) * by_target.all(1)

    def column_weights(self, batch: Rows) -> Tensor:
        """Return the weight of the target that each column of `factors` predicts, by row."""
        if batch.weight is None:
            return torch.ones(batch.rows, 1)
        return batch.weight.reshape(batch.rows, -1)[:, :1]

    def distribution_at(self, outputs: Tensor, batch: Rows) -> Distribution:
        """Build y's distribution under the offsets, trials and precisions of `batch`."""
        plain = self.distribution(shifted(outputs, batch.offset))
        return self.likelihood.for_rows(plain, batch, len(self.row_shape))

    def log_likelihoods(self, outputs: Tensor, batch: Rows) -> Tensor:
        """Return each row's log likelihood under each draw's `outputs`, as ``(draws, rows)``."""
        with unvalidated():
            return self.likelihood.log_likelihood(self.distribution_at(outputs, batch), batch)
