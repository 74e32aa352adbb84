"""The program of a network whose weights are known from their scales and its likelihood."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_mlp._internal.batching import chunks, over_draws
from ppl_mlp._internal.handlers import unvalidated
from ppl_mlp.data.batch import Batch
from ppl_mlp.data.outliers import without_wild
from ppl_mlp.density.execution import Execution
from ppl_mlp.density.program import Program
from ppl_mlp.models.layers import WeightBlock
from ppl_mlp.models.likelihoods import NOISE, NOISE_HEAD, Likelihood, role
from ppl_mlp.models.priors import scale_site
from ppl_mlp.models.requirements import Unmet
from ppl_mlp.models.resolved import NeuralModel

Named = dict[str, Tensor]


_LOG_SHAPE = 2.0
"""A likelihood's other log parameters start at their prior's `loc`, or else here."""


class WeightProgram(Program):
    """Wraps a network. Its outputs are the heads, then the logs of the likelihood's parameters.

    Its `linear` coordinates are the weights'. The rest are scales, which MAP and Laplace set
    by the evidence.
    """

    likelihood: Likelihood
    holds_scales = True

    def __init__(self, model: NeuralModel, x: Tensor) -> None:
        self.resolved = model._network(x.shape[1])
        self.architecture, self.likelihood = self.resolved.layers, self.resolved.likelihood
        self.heads = sum(self.architecture.heads.values())
        super().__init__(model, x)

    def check(self, data: Batch) -> None:
        example = self.distribution(self.outputs(self.example.new_zeros(1, self.dim), self.example))
        self.likelihood.check_support(example, data.y)
        self._note_weights(data)

    def _describe(self, observed: Distribution, rows: int) -> None:
        outputs = self.resolved.outputs
        self.row_shape = (outputs,) * (outputs > 1)
        self.columns = max(2 * self.heads, self.heads + len(self._own_sizes))

        shape = tuple(observed.batch_shape + observed.event_shape)
        if shape != (rows, *self.row_shape):
            raise ValueError(
                f"{type(self.likelihood).__name__} gives values of shape {shape} for {rows} rows; "
                f"expected {(rows, *self.row_shape)}. For one output, squeeze the last dimension."
            )

    def unmet(self) -> Unmet:
        parts: list[Any] = [*self.resolved.priors, *(t.likelihood for t in self.resolved.tasks)]
        return {need: why for part in parts for need, why in part.unmet.items()}

    def extrapolated(self, x: Tensor, centre: Tensor, factor: float) -> Tensor:
        return centre + factor * (x - centre)

    def least_precision(self, positions: Tensor) -> Tensor:
        precisions = torch.stack([self.prior_precision(position) for position in positions])
        return torch.ones_like(positions).index_copy(1, self.linear, precisions)

    def span(self, block: WeightBlock) -> slice:
        """Return the slice of a position that holds the coordinates of `block`."""
        return self.sites[self.resolved.prior_of(block).site(block)].span

    @cached_property
    def linear(self) -> Tensor:
        return torch.cat(
            [torch.arange(self.dim)[self.span(block)] for block in self.architecture.blocks]
        )

    @cached_property
    def scale_coordinates(self) -> Tensor:
        """Return the indices of the prior's scales and of the likelihood's parameters."""
        return torch.ones(self.dim).index_fill(0, self.linear, 0.0).nonzero()[:, 0]

    @cached_property
    def likelihood_coordinates(self) -> Tensor:
        """Return the indices of the likelihood's parameters, which come last in a position."""
        return torch.arange(self.dim - sum(self._own_sizes.values()), self.dim)

    @property
    def learns_prior(self) -> bool:
        """Return whether the prior has learned scales. If not, weights equal their coordinates."""
        return len(self.scale_coordinates) > len(self.likelihood_coordinates)

    @cached_property
    def _own_sizes(self) -> dict[str, int]:
        return {site: self.sites[site].shape[0] for site in self.resolved.likelihood.priors()}

    def lasso_rates(self) -> Tensor:
        rates = super().lasso_rates()
        for block in self.architecture.blocks:
            rates[self.span(block)] = self.resolved.prior_of(block).lasso_rate(block)
        return rates

    def prior_precision(self, position: Tensor) -> Tensor:
        """Return the prior precision of each `linear` coordinate; they are independent a priori."""
        return self._enclosing_scale * torch.cat(
            [
                self.resolved.prior_of(block).precision(block, position[self.span(block)])
                for block in self.architecture.blocks
            ]
        )

    def column_weights(self, batch: Batch) -> Tensor:
        tasks, weights = self.resolved.tasks, super().column_weights(batch)
        if len(tasks) == 1:
            return weights
        units = torch.tensor([sum(task.likelihood.heads(1).values()) for task in tasks])
        return weights * (~batch.y.isnan()).repeat_interleave(units, dim=1)

    @cached_property
    def _enclosing_scale(self) -> Any:
        """Return the factor by which a `poutine.scale` around the fit multiplies the prior."""
        execution = self.execute(self.example.new_zeros(self.dim), self.example)
        return execution.messages[next(iter(self.sites))]["scale"]

    def weights(self, position: Tensor) -> Named:
        """Return the weights of each block, with the prior's scales applied."""
        with unvalidated(), Execution(self.sites, position):
            return self.resolved.sample_parameters(position)[0]

    def by_block(self, positions: Tensor) -> Named:
        """Return views of the weights' coordinates, each in its weight block's shape."""
        sizes = [site.span.stop - site.start for site in self.sites.values()]
        pieces = dict(zip(self.sites, positions.split(sizes, dim=-1), strict=True))
        return {
            block.name: pieces[self.resolved.prior_of(block).site(block)].unflatten(-1, block.shape)
            for block in self.architecture.blocks
        }

    def block_multipliers(self, position: Tensor) -> Named:
        """Return each weight divided by its coordinate, by weight block."""
        return self.weights(position.index_fill(0, self.linear, 1.0))

    def multipliers(self, position: Tensor) -> Tensor:
        """Return `block_multipliers` as one vector, in the order of `linear`."""
        return torch.cat([block.reshape(-1) for block in self.block_multipliers(position).values()])

    def rescaled(self, positions: Tensor, scales: Tensor) -> Tensor:
        """Express the weights of `positions` under the scales and noise that `scales` has."""
        weights = positions[:, self.linear] * over_draws(self.multipliers, positions)
        coordinates = weights / self.multipliers(scales)
        return scales.repeat(len(positions), 1).index_copy(1, self.linear, coordinates)

    def with_scales(
        self, positions: Tensor, data: Batch, log_scale: float, log_noise: float
    ) -> Tensor:
        """Keep the weights, and set the prior's scales and the noise (relative to `y`'s sd)."""
        scales = torch.zeros_like(positions[0])
        for block in self.architecture.blocks:
            if site := self.sites.get(scale_site(block.name)):
                # A noise head that starts free would fit the quirks of a few rows.
                scales[site.span] = log_scale - 1.5 * (role(block.layer) == NOISE_HEAD)
        y = data.y.reshape(data.rows, -1)
        for likelihood, columns, prefix in self.resolved.tasks:
            for name, prior in likelihood.priors().items():
                start: Any = getattr(prior, "loc", _LOG_SHAPE)
                if name == NOISE:
                    response = likelihood.response(y[:, columns])
                    start = log_noise + _log_sd(
                        response if data.offset is None else response - data.offset[:, None]
                    )
                scales[self.sites[prefix + name].span] = start
        return self.rescaled(positions, scales)

    def named(self, positions: Tensor) -> Named:
        return super().named(positions) | over_draws(self.weights, positions)

    def outputs(self, positions: Tensor, x: Tensor, products: Any = None) -> Tensor:
        """`products` gives the `Product` for a slice of the draws, if it is not the plain one."""
        weights, own = over_draws(self.weights, positions), self.resolved.likelihood.priors()
        heads = torch.cat(
            [
                self.architecture.forward(
                    {name: w[part] for name, w in weights.items()},
                    x,
                    *[products(part)] if products else (),
                ).outputs
                for part in chunks(len(positions), len(x) * self.width, budget=2**19)
            ]
        )
        logs = [positions[:, None, self.sites[site].span].expand(-1, len(x), -1) for site in own]
        return torch.cat([heads, *logs], dim=-1)

    def distribution(self, outputs: Tensor) -> Distribution:
        heads, *logs = outputs.split([self.heads, *self._own_sizes.values()], dim=-1)
        parameters = {site: log.exp() for site, log in zip(self._own_sizes, logs, strict=True)}
        with unvalidated():
            return self.likelihood.given(heads, parameters)

    def log_likelihood(self, heads: Tensor, position: Tensor, batch: Batch) -> Tensor:
        """Sum the log likelihood over the rows, given their `heads`.

        The likelihood's parameters are read from the end of `position`.
        """
        own = position[..., None, position.shape[-1] - len(self.likelihood_coordinates) :]
        outputs = torch.cat([heads, own.expand(*heads.shape[:-1], -1)], dim=-1)
        return self.log_likelihoods(outputs[None], batch).sum(dtype=torch.float64)


def _log_sd(y: Tensor) -> Tensor:
    """Return the log of each column's sd, apart from its missing and wild cells."""
    y = torch.from_numpy(without_wild(y.double().numpy(force=True))).to(y)
    return (y - y.nanmean(0)).square().nanmean(0).nan_to_num(1.0).clamp(min=1e-12).log() / 2
