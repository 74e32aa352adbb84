"""The program of an `MLP`, which knows its layers."""

from typing import Self

import torch
from pyro import poutine
from torch import Tensor

from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp.data.batch import Batch
from ppl_mlp.density.program import JacobianFactor
from ppl_mlp.density.warm_start import copy_weights, linear_fit
from ppl_mlp.density.weight_program import Named, WeightProgram
from ppl_mlp.models.layers import EMBEDDING, PERIODIC, Layers, Product
from ppl_mlp.models.likelihoods import NOISE_HEAD, role
from ppl_mlp.models.mlp import MLP

_ROWS_COMPARED = 500
"""A subclass's `__call__` is checked on this many rows, a heuristic cap on the check's time."""


class NetworkProgram(WeightProgram):
    """Wraps an `MLP`, whose layers give cheap Jacobians and let methods act on single units."""

    layers: Layers

    def __init__(self, model: MLP, x: Tensor) -> None:
        super().__init__(model, x)
        self.layers, self.starts_linear = self.architecture, model.init == "linear"
        # In single precision, a row's prediction would depend on its neighbours by rounding.
        self.output_dtype = self.dtype if self.wide else torch.float64

    def check(self, data: Batch) -> None:
        super().check(data)
        if type(self.model).__call__ is not MLP.__call__:
            self._check_override(data.take(slice(_ROWS_COMPARED)))

    def _check_override(self, batch: Batch) -> None:
        """Predictions go through `layers`, so a subclass's `__call__` must agree with those."""
        generator = torch.Generator().manual_seed(0)
        positions = torch.randn(3, self.dim, generator=generator, dtype=self.dtype)
        plain = poutine.trace(self.resolved)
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

    def extrapolated(self, x: Tensor, centre: Tensor, factor: float) -> Tensor:
        return x + self.layers.dense(super().extrapolated(x, centre, factor) - x)

    def network(self, needed_for: str, remedy: str) -> Self:
        return self

    def log_prior_of_hidden(self, position: Tensor) -> float:
        """Return the log prior density of the coordinates of the weights into hidden layers."""
        blocks = (block for block in self.layers.blocks if block.layer not in self.layers.heads)
        with unvalidated():
            execution = self.execute(position, self.example.to(position))
            sites = (self.resolved.prior_of(block).site(block) for block in blocks)
            return sum(float(execution.log_prob(site).double().sum()) for site in sites)

    def initial(self, chains: int, generator: torch.Generator, data: Batch | None = None) -> Tensor:
        """Draw weights at the scale of Glorot and Bengio (2010), small biases, and scales of 1."""
        origin = torch.zeros(self.dim, dtype=self.dtype)
        sd = origin.clone()
        for block in self.layers.blocks:
            glorot = (2 / (block.fan_in + block.units)) ** 0.5
            # Biases, skip connections and a noise head start nearly switched off.
            main = block.name == f"{block.layer}_weight" and role(block.layer) != NOISE_HEAD
            sd[self.span(block)] = glorot if main and block.layer != EMBEDDING else 0.1 * glorot
        sd[self.linear] /= self.multipliers(origin)
        positions = sd * torch.randn(chains, self.dim, generator=generator, dtype=self.dtype)
        if self.starts_linear and data is not None:
            return copy_weights(self, positions, linear_fit(self, data))
        return positions

    def noisy_log_likelihood(
        self, weights: Named, product: Product, position: Tensor, batch: Batch
    ) -> Tensor:
        """Sum the rows' log likelihood, through a `product` that adds its own noise to each row."""
        return self.log_likelihood(
            self.layers.forward(weights, batch.x, product).outputs, position, batch
        )

    def scaled(self, coordinates: Tensor, position: Tensor) -> Named:
        """Split `coordinates` into weight blocks, and apply the multipliers of `position`."""
        blocks = self.by_block(coordinates)
        if not self.learns_prior:
            return blocks
        return {name: blocks[name] * m for name, m in self.block_multipliers(position).items()}

    def factors(self, position: Tensor, x: Tensor) -> list[JacobianFactor]:
        """Return the Jacobian of the heads, as one `JacobianFactor` for each weight block."""
        with torch.enable_grad():
            run = self.layers.forward(self.weights(position.detach().requires_grad_()), x)
            # Rows are independent, so one backward pass per head unit serves every row.
            passes = [
                torch.autograd.grad(
                    unit.sum(),
                    list(run.preactivations.values()),
                    retain_graph=True,
                    materialize_grads=True,
                )
                for unit in run.outputs.unbind(-1)
            ]
        deltas = {
            layer: torch.stack([found[i] for found in passes], dim=1)
            for i, layer in enumerate(run.preactivations)
        }
        sources = {"": x.new_ones(len(x), 1), **run.activations}
        multipliers = self.block_multipliers(position)
        # A multiplier varies with the source at most, so the first unit's stands for all.
        for name, (_, levels) in self.layers.lookups.items():
            sources[name] = (sources[name][:, None] == torch.arange(levels)).to(x)
        if PERIODIC in sources:  # Each input has its own features, so nothing factors out.
            features = sources[PERIODIC].flatten(1) * multipliers[name := f"{EMBEDDING}_weight"]
            frequencies = self.layers.embedding.frequencies
            deltas[EMBEDDING] = (
                deltas[EMBEDDING].repeat_interleave(frequencies, 2) * features[:, None]
            )
            sources[PERIODIC], multipliers[name] = sources[""], x.new_ones(1, 1)
        return [
            JacobianFactor(
                deltas[block.layer],
                sources[block.source or ""].detach() * multipliers[block.name][0],
            )
            for block in self.layers.blocks
        ]

    @property
    def width(self) -> int:
        embedded = self.layers.inputs if self.layers.embedding.inputs else 0
        return sum(self.layers.units.values()) + 2 * embedded

    @property
    def factor_width(self) -> int:
        levels = sum(count for _, count in self.layers.lookups.values())
        features = len(self.layers.embedding.inputs) * self.layers.embedding.frequencies
        return (self.heads + 2) * (self.width + features) + 2 * levels
