"""The program of an `MLP`, which knows its layers."""

from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_mlp.batching import chunks, over_draws
from ppl_mlp.handlers import unvalidated
from ppl_mlp.models.layers import Link, Product
from ppl_mlp.models.likelihoods import NOISE, NOISE_HEAD, role
from ppl_mlp.models.mlp import MLP
from ppl_mlp.models.priors import Laplace, scale_site
from ppl_mlp.target.program import Execution, Factor, Program

Named = dict[str, Tensor]

_LOG_SHAPE = 2.0
"""Where degrees of freedom and concentrations start."""


class NetworkProgram(Program):
    """Its outputs are the network's heads, then the logs of the likelihood's own parameters.

    Its `linear` coordinates are the weights'. The rest are scales, which MAP and Laplace set
    by the evidence.
    """

    def __init__(self, model: MLP, x: Tensor) -> None:
        self.network = model._network(x.shape[1])
        self.layers = self.network.layers
        self.heads = sum(self.layers.heads.values())
        self.starts_linear = model.init == "linear"
        super().__init__(model, x)
        # In single precision, a row's prediction would depend on its neighbours by rounding.
        self.output_dtype = self.dtype if self.wide else torch.float64

    def _describe(self, observed: Distribution, rows: int) -> None:
        outputs = self.network.outputs
        self.row_shape, self.columns = (outputs,) * (outputs > 1), 2 * self.heads

    def check(self, x: Tensor, y: Tensor) -> None:
        """The encoding of its targets has done that."""

    def span(self, link: Link) -> slice:
        """The coordinates of the weights of `link`."""
        return self.sites[self.network.prior_of(link).site(link)].span

    @cached_property
    def linear(self) -> Tensor:
        return torch.cat([torch.arange(self.dim)[self.span(link)] for link in self.layers.links])

    @cached_property
    def scale_coordinates(self) -> Tensor:
        """All but the weights': those of the prior's scales and of the likelihood's parameters."""
        return torch.ones(self.dim).index_fill(0, self.linear, 0.0).nonzero()[:, 0]

    @cached_property
    def likelihood_coordinates(self) -> Tensor:
        """These come last."""
        return torch.arange(self.dim - sum(self._own_sizes.values()), self.dim)

    @property
    def learns_prior(self) -> bool:
        """If not, every weight is its own coordinate."""
        return len(self.scale_coordinates) > len(self.likelihood_coordinates)

    @cached_property
    def _own_sizes(self) -> dict[str, int]:
        return {site: self.sites[site].shape[0] for site in self.network.likelihood.priors()}

    def lasso_rates(self) -> Tensor:
        rates = super().lasso_rates()
        for link in self.layers.links:
            if isinstance(prior := self.network.prior_of(link), Laplace):
                rates[self.span(link)] = 1 / prior.scale_of(link)
        return rates

    def prior_precision(self, position: Tensor) -> Tensor:
        """Of each of the `linear` coordinates, which are independent a priori."""
        return torch.cat(
            [
                self.network.prior_of(link).precision(link, position[self.span(link)])
                for link in self.layers.links
            ]
        )

    def log_prior_of_hidden(self, position: Tensor) -> float:
        """Of the weights into the hidden layers."""
        links = (link for link in self.layers.links if link.layer not in self.layers.heads)
        with unvalidated():
            execution = self.execute(position, self.example.to(position))
            sites = (self.network.prior_of(link).site(link) for link in links)
            return sum(float(execution.log_prob(site).double().sum()) for site in sites)

    def observed(self, y: Tensor) -> Tensor:
        tasks = self.network.tasks
        if len(tasks) == 1:
            return super().observed(y)
        units = torch.tensor([sum(task.likelihood.heads(1).values()) for task in tasks])
        return (~y.isnan()).repeat_interleave(units, dim=1).float()

    def weights(self, position: Tensor) -> Named:
        """The weights themselves, scales applied, by link."""
        with unvalidated(), Execution(self.sites, position):
            return self.network.sample_parameters(position)[0]

    def by_link(self, positions: Tensor) -> Named:
        """Views of the weights' coordinates, in their links' shapes."""
        sizes = [site.span.stop - site.start for site in self.sites.values()]
        pieces = dict(zip(self.sites, positions.split(sizes, dim=-1), strict=True))
        return {
            link.name: pieces[self.network.prior_of(link).site(link)].unflatten(-1, link.shape)
            for link in self.layers.links
        }

    def link_multipliers(self, position: Tensor) -> Named:
        """Each weight divided by its coordinate."""
        return self.weights(position.index_fill(0, self.linear, 1.0))

    def multipliers(self, position: Tensor) -> Tensor:
        """The same, in the order of `linear`."""
        return torch.cat([block.reshape(-1) for block in self.link_multipliers(position).values()])

    def rescaled(self, positions: Tensor, scales: Tensor) -> Tensor:
        """The weights of `positions`, under the scales and noise of the position `scales`."""
        weights = positions[:, self.linear] * over_draws(self.multipliers, positions)
        coordinates = weights / self.multipliers(scales)
        return scales.repeat(len(positions), 1).index_copy(1, self.linear, coordinates)

    def with_scales(
        self, positions: Tensor, y: Tensor, log_scale: float, log_noise: float
    ) -> Tensor:
        """The same weights, with the prior's scales and the noise (relative to `y`'s sd) set."""
        scales = torch.zeros_like(positions[0])
        for link in self.layers.links:
            if site := self.sites.get(scale_site(link.name)):
                # A noise head that starts free would fit the quirks of a few rows.
                scales[site.span] = log_scale - 1.5 * (role(link.layer) == NOISE_HEAD)
        y = y.reshape(len(y), -1)
        log_sd = (y - y.nanmean(0)).square().nanmean(0).nan_to_num(1.0).clamp(min=1e-12).log() / 2
        for likelihood, columns, prefix in self.network.tasks:
            for name in likelihood.priors():
                start = log_noise + log_sd[columns] if name == NOISE else _LOG_SHAPE
                scales[self.sites[prefix + name].span] = start
        return self.rescaled(positions, scales)

    def named(self, positions: Tensor) -> Named:
        return super().named(positions) | over_draws(self.weights, positions)

    def initial(self, chains: int, generator: torch.Generator) -> Tensor:
        """Weights at the scale of Glorot and Bengio (2010), small biases, and scales of 1."""
        origin = torch.zeros(self.dim, dtype=self.dtype)
        sd = origin.clone()
        for link in self.layers.links:
            glorot = (2 / (link.fan_in + link.units)) ** 0.5
            # Biases, shortcuts and a noise head start nearly switched off.
            main = link.name == f"{link.layer}_weight" and role(link.layer) != NOISE_HEAD
            sd[self.span(link)] = glorot if main else 0.1 * glorot
        sd[self.linear] /= self.multipliers(origin)
        return sd * torch.randn(chains, self.dim, generator=generator, dtype=self.dtype)

    def outputs(self, positions: Tensor, x: Tensor) -> Tensor:
        weights, own = over_draws(self.weights, positions), self.network.likelihood.priors()
        heads = torch.cat(
            [
                self.layers.forward({name: w[part] for name, w in weights.items()}, x).outputs
                for part in chunks(len(positions), len(x) * self.width, budget=2**19)
            ]
        )
        logs = [positions[:, None, self.sites[site].span].expand(-1, len(x), -1) for site in own]
        return torch.cat([heads, *logs], dim=-1)

    def distribution(self, outputs: Tensor) -> Distribution:
        likelihood = self.network.likelihood
        heads, *logs = outputs.split([self.heads, *self._own_sizes.values()], dim=-1)
        parameters = {site: log.exp() for site, log in zip(self._own_sizes, logs, strict=True)}
        with unvalidated():
            return likelihood.distribution(heads, parameters)

    def log_likelihood(self, heads: Tensor, position: Tensor, y: Tensor) -> Tensor:
        """Of all the rows, from their `heads`. The likelihood's parameters end `position`."""
        own = position[..., None, position.shape[-1] - len(self.likelihood_coordinates) :]
        outputs = torch.cat([heads, own.expand(*heads.shape[:-1], -1)], dim=-1)
        with unvalidated():
            return self.distribution(outputs).log_prob(y).sum(dtype=torch.float64)

    def noisy_log_likelihood(
        self, weights: Named, product: Product, position: Tensor, x: Tensor, y: Tensor
    ) -> Tensor:
        """Of all the rows, through a `product` that adds its own noise to each row."""
        return self.log_likelihood(self.layers.forward(weights, x, product).outputs, position, y)

    def scaled(self, coordinates: Tensor, position: Tensor) -> Named:
        """`coordinates` by link, times the multipliers of `position`."""
        blocks = self.by_link(coordinates)
        if not self.learns_prior:
            return blocks
        return {name: blocks[name] * m for name, m in self.link_multipliers(position).items()}

    def factors(self, position: Tensor, x: Tensor) -> list[Factor]:
        """One for each link."""
        with torch.enable_grad():
            run = self.layers.forward(self.weights(position.detach().requires_grad_()), x)
            # Rows are independent, so one backward pass per head unit serves every row.
            passes = [
                torch.autograd.grad(
                    unit.sum(), list(run.sums.values()), retain_graph=True, materialize_grads=True
                )
                for unit in run.outputs.unbind(-1)
            ]
        deltas = {
            layer: torch.stack([found[i] for found in passes], dim=1)
            for i, layer in enumerate(run.sums)
        }
        sources = {"": x.new_ones(len(x), 1), **run.activations}
        multipliers = self.link_multipliers(position)
        # A multiplier varies with the source at most, so the first unit's stands for all.
        return [
            Factor(
                deltas[link.layer], sources[link.source or ""].detach() * multipliers[link.name][0]
            )
            for link in self.layers.links
        ]

    @property
    def width(self) -> int:
        return sum(self.layers.units.values())

    @property
    def factor_width(self) -> int:
        return (self.heads + 2) * self.width
