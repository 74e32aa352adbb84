"""The program of an `MLP`, which knows its layers."""

import torch
from pyro import poutine
from torch import Tensor

from ppl_mlp._internal import limits
from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp.density.networks.program import WeightProgram, head_gradients
from ppl_mlp.density.networks.warm_start import copy_weights, linear_fit
from ppl_mlp.density.networks.weights import MLPWeights
from ppl_mlp.density.program import JacobianFactor
from ppl_mlp.likelihoods import NOISE_HEAD, role
from ppl_mlp.models.layers import EMBEDDING, INPUT, PERIODIC
from ppl_mlp.models.mlp import MLP
from ppl_mlp.rows import Rows

_ROWS_COMPARED = 500
"""A subclass's `__call__` is checked on this many rows, a heuristic cap on the check's time."""


class MLPProgram(WeightProgram):
    """Wraps an `MLP`, whose layers give cheap Jacobians."""

    network: MLPWeights

    def __init__(self, model: MLP, x: Tensor) -> None:
        super().__init__(model, x)
        self._layers, self._starts_linear = self.network.layers, model.init == "linear"
        # In single precision, a row's prediction would depend on its neighbours by rounding.
        self.output_dtype = self.dtype if limits.is_wide(self.dim) else torch.float64

    def check(self, data: Rows) -> None:
        super().check(data)
        if type(self.model).__call__ is not MLP.__call__:
            self._check_override(data.take(slice(_ROWS_COMPARED)))

    def _check_override(self, batch: Rows) -> None:
        """Predictions go through `layers`, so a subclass's `__call__` must agree with those."""
        generator = torch.Generator().manual_seed(0)
        positions = torch.randn(3, self.dim, generator=generator, dtype=self.dtype)
        plain = poutine.trace(self._resolved)
        with isolated(0), unvalidated():
            sites = plain.get_trace(self.example).stochastic_nodes
        agrees = set(self.sites) <= set(sites)
        for position, stretch in zip(positions, (1.0, -3.0, 30.0), strict=True):
            rows = batch._replace(x=stretch * batch.x)
            agrees = agrees and torch.allclose(
                self.densities(position, rows).log_likelihood,
                self.log_likelihoods(self.outputs(position[None], rows.x), rows)[0],
                rtol=1e-3,
                atol=1e-3,
                equal_nan=True,
            )
        if not agrees:
            raise ValueError(
                f"{type(self.model).__name__} overrides MLP.__call__ with another model, but an "
                "MLP predicts through its own layers. Fit it as a Pyro function instead: resolve "
                "it, and pass `lambda x, y=None: model(x, y)`."
            )

    def named(self, positions: Tensor) -> dict[str, Tensor]:
        return self._layers.constrained(super().named(positions))

    def initial(self, chains: int, generator: torch.Generator, data: Rows | None = None) -> Tensor:
        """Draw weights at the scale of Glorot and Bengio (2010), small biases, and scales of 1."""
        origin = torch.zeros(self.dim, dtype=self.dtype)
        sd = origin.clone()
        for block in self._layers.blocks:
            glorot = (2 / (block.fan_in + block.units)) ** 0.5
            # Biases, skip connections and a noise head start nearly switched off.
            main = block.name == f"{block.layer}_weight" and role(block.layer) != NOISE_HEAD
            share = 1.0 if main and block.layer != EMBEDDING else 0.1
            sd[self.network.span(block)] = share * glorot
        sd[self.linear] /= self.network.multipliers(origin)
        positions = sd * torch.randn(chains, self.dim, generator=generator, dtype=self.dtype)
        if self._starts_linear and data is not None:
            return copy_weights(self.network, positions, linear_fit(self.network, data))
        return positions

    def factors(self, position: Tensor, x: Tensor) -> list[JacobianFactor]:
        """Return the Jacobian of the heads, as one `JacobianFactor` for each weight block."""
        with torch.enable_grad():
            run = self._layers.forward(self.network.weights(position.detach().requires_grad_()), x)
            deltas = head_gradients(run.outputs, run.preactivations)
        sources = {"": x.new_ones(len(x), 1), **run.activations}
        multipliers = self.network.block_multipliers(position)
        for name, (_, levels) in self._layers.lookups.items():
            sources[name] = (sources[name][:, None] == torch.arange(levels)).to(x)
        if PERIODIC in sources:  # Each input has its own features, so nothing factors out.
            features = sources[PERIODIC].flatten(1) * multipliers[name := f"{EMBEDDING}_weight"]
            frequencies = self._layers.embedding.frequencies
            deltas[EMBEDDING] = (
                deltas[EMBEDDING].repeat_interleave(frequencies, 2) * features[:, None]
            )
            sources[PERIODIC], multipliers[name] = sources[""], x.new_ones(1, 1)
        # A multiplier varies with the source at most, so the first unit's stands for all.
        return [
            JacobianFactor(
                deltas[block.layer],
                sources[block.source or ""].detach() * multipliers[block.name][0],
            )
            for block in self._layers.blocks
        ]

    @property
    def width(self) -> int:
        embedded = self._layers.units[INPUT] if self._layers.embedding.inputs else 0
        return sum(self._layers.units.values()) + 2 * embedded

    @property
    def factor_width(self) -> int:
        levels = sum(count for _, count in self._layers.lookups.values())
        features = len(self._layers.embedding.inputs) * self._layers.embedding.frequencies
        return (self.network.heads + 2) * (self.width + features) + 2 * levels
