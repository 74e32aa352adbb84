"""What only a network has: weights, which can be told from their scales and from the noise."""

import warnings
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_mlp._internal.batching import over_draws
from ppl_mlp._internal.handlers import unvalidated
from ppl_mlp._internal.requirements import Unmet
from ppl_mlp.density.execution import Execution, Site
from ppl_mlp.encoding.outliers import without_wild
from ppl_mlp.likelihoods import NOISE, NOISE_HEAD, role
from ppl_mlp.models.layers import LINEAR, Layers, WeightBlock
from ppl_mlp.models.priors import scale_site
from ppl_mlp.models.resolved import ResolvedMLP, shifted
from ppl_mlp.rows import Rows
from ppl_mlp.rows.weighted import nanstd

Named = dict[str, Tensor]

_LOG_SHAPE = 2.0
"""A likelihood's log parameters other than the noise start at their prior's `loc`, or else here."""


class Weights:
    """Locates a network's weights, prior scales and likelihood parameters in a position.

    A weight is its coordinate times a multiplier, which depends on the prior's scales alone.

    Attributes:
        heads: The number of output units.
        coordinates: The indices of the weights' coordinates, block by block.
        prior_coordinates: The indices of the prior's learned scales.
        likelihood_coordinates: The indices of the likelihood's parameters, which come last.
        learns_prior: Whether the prior has learned scales. If not, every multiplier is 1.
        factor_shapes: The units and the sources of each block's `JacobianFactor`.
        reuse: How often a row uses the average weight: more than once under a convolution.
        is_pretrained: Whether the starting weights are a trained module's.
    """

    def __init__(self, resolved: ResolvedMLP, sites: dict[str, Site]) -> None:
        self.resolved, self._sites = resolved, sites
        self.blocks: tuple[WeightBlock, ...] = resolved.layers.blocks
        self.heads: int = sum(resolved.layers.heads.values())
        self._own_sizes = {site: sites[site].shape[0] for site in resolved.likelihood.priors()}
        indices = torch.arange(max(site.span.stop for site in sites.values()))
        self.coordinates = torch.cat([indices[self.span(block)] for block in self.blocks])
        others = indices.index_fill(0, self.coordinates, -1).ge(0).nonzero()[:, 0]
        learned = len(others) - sum(self._own_sizes.values())
        self.prior_coordinates, self.likelihood_coordinates = others[:learned], others[learned:]
        self.learns_prior = learned > 0
        self.factor_shapes = [(block.units, block.fan_in) for block in self.blocks]
        self.reuse, self.is_pretrained = 1.0, False

    @property
    def depth(self) -> int:
        """Return the number of hidden layers, taking each matrix of a module for one layer."""
        return max(0, sum(block.source is not None for block in self.blocks) - 1)

    @property
    def coefficients(self) -> Tensor:
        """Return the indices of the linear terms and of the likelihood's parameters."""
        spans = [self.span(block) for block in self.blocks if block.source == LINEAR]
        terms = [torch.arange(span.start, span.stop) for span in spans]
        return torch.cat([*terms, self.likelihood_coordinates])

    @cached_property
    def unmet(self) -> Unmet:
        """Return the requirements of inference methods that the priors and likelihood fail."""
        each = [prior.unmet for prior in self.resolved.priors]
        each += [task.likelihood.unmet for task in self.resolved.tasks]
        return {need: why for unmet in each for need, why in unmet.items()}

    def site(self, block: WeightBlock) -> str:
        """Name the site that holds the coordinates of `block`."""
        return self.resolved.prior_of(block).site(block)

    def span(self, block: WeightBlock) -> slice:
        """Return the slice of a position that holds the coordinates of `block`."""
        return self._sites[self.site(block)].span

    def weights(self, position: Tensor) -> Named:
        """Return the weights of each block, with the prior's scales applied."""
        with unvalidated(), Execution(self._sites, position):
            return self.resolved.sample_parameters(position)[0]

    def by_block(self, positions: Tensor) -> Named:
        """Return views of the weights' coordinates, each in its weight block's shape."""
        sizes = [site.span.stop - site.start for site in self._sites.values()]
        pieces = dict(zip(self._sites, positions.split(sizes, dim=-1), strict=True))
        return {b.name: pieces[self.site(b)].unflatten(-1, b.shape) for b in self.blocks}

    def block_multipliers(self, position: Tensor) -> Named:
        """Return each weight divided by its coordinate, by weight block."""
        return self.weights(position.index_fill(0, self.coordinates, 1.0))

    def multipliers(self, position: Tensor) -> Tensor:
        """Return `block_multipliers` as one vector, in the order of `coordinates`."""
        return torch.cat([block.reshape(-1) for block in self.block_multipliers(position).values()])

    def rescaled(self, positions: Tensor, scales: Tensor) -> Tensor:
        """Express the weights of `positions` under the scales and noise that `scales` holds."""
        weights = positions[:, self.coordinates] * over_draws(self.multipliers, positions)
        coordinates = weights / self.multipliers(scales)
        return scales.repeat(len(positions), 1).index_copy(1, self.coordinates, coordinates)

    def with_scales(
        self, positions: Tensor, data: Rows, log_scale: float, log_noise: float
    ) -> Tensor:
        """Keep the weights, and set the prior's scales and the noise (relative to `y`'s sd)."""
        scales = torch.zeros_like(positions[0])
        for block in self.blocks:
            if site := self._sites.get(scale_site(block.name)):
                # A noise head that starts free would fit the quirks of a few rows.
                scales[site.span] = log_scale - (1.5 if role(block.layer) == NOISE_HEAD else 0)
        y = data.y.reshape(data.rows, -1)
        offset = 0 if data.offset is None else data.offset[:, None]
        for likelihood, columns, prefix in self.resolved.tasks:
            for name, prior in likelihood.priors().items():
                scales[self._sites[prefix + name].span] = (
                    log_noise + _log_sd(likelihood.response(y[:, columns]) - offset, data.weight)
                    if name == NOISE
                    else getattr(prior, "loc", _LOG_SHAPE)
                )
        return self.rescaled(positions, scales)

    def extrapolated(self, x: Tensor, centre: Tensor, factor: float) -> Tensor:
        """Move rows outwards from `centre` by `factor`."""
        return centre + factor * (x - centre)

    def distribution(self, outputs: Tensor) -> Distribution:
        """Build y's distribution from the heads and the logs of the likelihood's parameters."""
        return self.given(*outputs.split([self.heads, len(self.likelihood_coordinates)], dim=-1))

    def given(self, heads: Tensor, logs: Tensor) -> Distribution:
        each = logs.exp().split(list(self._own_sizes.values()), dim=-1) if self._own_sizes else ()
        parameters = dict(zip(self._own_sizes, each, strict=True))
        with unvalidated():
            return self.resolved.likelihood.given(heads, parameters)

    def log_likelihood(self, heads: Tensor, position: Tensor, batch: Rows) -> Tensor:
        """Sum the log likelihood over the rows, given their `heads`.

        The likelihood's parameters are read from the end of `position`.
        """
        own = position[..., None, position.shape[-1] - len(self.likelihood_coordinates) :]
        outputs = torch.cat([heads, own.expand(*heads.shape[:-1], -1)], dim=-1)
        with unvalidated():
            distribution = self.distribution(shifted(outputs[None], batch.offset))
            distribution = self.resolved.likelihood.for_rows(
                distribution, batch, int(self.resolved.outputs > 1)
            )
            by_row = self.resolved.likelihood.log_likelihood(distribution, batch)
        return by_row.sum(dtype=torch.float64)


class MLPWeights(Weights):
    """An `MLP`'s layers are known too, which lets a method act on single units."""

    @property
    def layers(self) -> Layers:
        return self.resolved.layers

    @property
    def depth(self) -> int:
        return len(self.layers.hidden)

    @cached_property
    def unmet(self) -> Unmet:
        found = dict(super().unmet)
        if self.layers.signs:
            found["a smooth mode"] = "monotone puts kinks in the weights. Use a sampler, or SVI."
        return found

    def extrapolated(self, x: Tensor, centre: Tensor, factor: float) -> Tensor:
        """The index of a category's level stays as it is, and so does a linear input."""
        return x + self.layers.dense(super().extrapolated(x, centre, factor) - x)

    def scaled(self, coordinates: Tensor, position: Tensor) -> Named:
        """Split `coordinates` into weight blocks, and apply the multipliers of `position`."""
        blocks = self.by_block(coordinates)
        if not self.learns_prior:
            return blocks
        return {name: blocks[name] * m for name, m in self.block_multipliers(position).items()}


def of_mlp(network: Weights | None, needed_for: str, remedy: str) -> MLPWeights:
    """Return `network` if it is an `MLP`'s, or else refuse what its layers were `needed_for`."""
    if not isinstance(network, MLPWeights):
        raise ValueError(f"{needed_for} needs the layers of an MLP. {remedy}")
    return network


def _log_sd(y: Tensor, weight: Tensor | None) -> Tensor:
    """Return the log of each column's sd, apart from its missing and wild cells."""
    counts = None if weight is None else weight.double().numpy(force=True)
    # NumPy's sums do not depend on the number of threads, as torch's do.
    ordinary = without_wild(y.double().numpy(force=True), counts)
    with warnings.catch_warnings(action="ignore"):  # A task may have no target among these rows.
        variance = y.new_tensor(nanstd(ordinary, counts) ** 2)
    return variance.nan_to_num(1.0).clamp(min=1e-12).log() / 2
