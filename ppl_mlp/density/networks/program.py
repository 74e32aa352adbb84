"""What the programs of an `MLP` and of a `Network` share."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_mlp._internal.batching import chunks, over_draws
from ppl_mlp.density.networks.weights import MLPWeights, Named, Weights
from ppl_mlp.density.program import Program
from ppl_mlp.likelihoods import Likelihood
from ppl_mlp.models.layers import Layers, Product
from ppl_mlp.models.resolved import NeuralModel
from ppl_mlp.rows import Rows


class WeightProgram(Program):
    """Wraps a network. Its outputs are the heads, then the logs of the likelihood's parameters."""

    likelihood: Likelihood
    network: Weights

    def __init__(self, model: NeuralModel, x: Tensor) -> None:
        self._resolved = model._network(x.shape[1])
        self.likelihood = self._resolved.likelihood
        super().__init__(model, x)

    def _describe(self, observed: Distribution, rows: int) -> None:
        kind = MLPWeights if isinstance(self._resolved.layers, Layers) else Weights
        self.network = network = kind(self._resolved, self.sites)
        self.linear, outputs = network.coordinates, self._resolved.outputs
        self.row_shape = (outputs,) if outputs > 1 else ()
        self.columns = network.heads + max(network.heads, len(self.likelihood.priors()))
        shape = tuple(observed.batch_shape + observed.event_shape)
        if shape != (rows, *self.row_shape):
            raise ValueError(
                f"{type(self.likelihood).__name__} gives values of shape {shape} for {rows} rows; "
                f"expected {(rows, *self.row_shape)}. For one output, squeeze the last dimension."
            )

    def check(self, data: Rows) -> None:
        outputs = self.outputs(self.example.new_zeros(1, self.dim), self.example[:1])
        self.likelihood.check_support(self.distribution(outputs[0]), data.y)
        self._note_weights(data)

    def prior_precision(self, position: Tensor) -> Tensor:
        """Return the prior precision of each `linear` coordinate; they are independent a priori."""
        each = [
            self._resolved.prior_of(block).precision(block, position[self.network.span(block)])
            for block in self.network.blocks
        ]
        return self._enclosing_scale * torch.cat(each)

    @cached_property
    def _enclosing_scale(self) -> float | Tensor:
        """Return the factor by which a `poutine.scale` around the fit multiplies the prior."""
        execution = self.execute(self.example.new_zeros(self.dim), self.example)
        return execution.messages[next(iter(self.sites))]["scale"]

    def column_weights(self, batch: Rows) -> Tensor:
        tasks, weights = self._resolved.tasks, super().column_weights(batch)
        if len(tasks) == 1:
            return weights
        units = torch.tensor([sum(task.likelihood.heads(1).values()) for task in tasks])
        return weights * (~batch.y.isnan()).repeat_interleave(units, dim=1)

    def named(self, positions: Tensor) -> Named:
        sites = super().named(positions) | over_draws(self.network.weights, positions)
        return sites | self.likelihood.derived(sites, self._resolved.outputs)

    def outputs(
        self, positions: Tensor, x: Tensor, products: Callable[[slice], Product] | None = None
    ) -> Tensor:
        """`products` gives the `Product` for a slice of the draws, if it is not the plain one."""
        weights, heads = over_draws(self.network.weights, positions), []
        for part in chunks(len(positions), len(x) * self.width, budget=2**19):
            some = {name: each[part] for name, each in weights.items()}
            product = [products(part)] if products else []
            heads.append(self._resolved.layers.forward(some, x, *product).outputs)
        own = positions[:, None, self.dim - len(self.network.likelihood_coordinates) :]
        return torch.cat([torch.cat(heads), own.expand(-1, len(x), -1)], dim=-1)

    def distribution(self, outputs: Tensor) -> Distribution:
        return self.network.distribution(outputs)


def head_gradients(heads: Tensor, layers: dict[Any, Tensor]) -> dict[Any, Tensor]:
    """Differentiate `heads` by the pre-activations of `layers`, as ``(rows, heads, units)``."""
    sums = list(layers.values())
    # Rows are independent, so one backward pass for each head serves every row.
    passes = [
        torch.autograd.grad(head.sum(), sums, retain_graph=True, materialize_grads=True)
        for head in heads.unbind(-1)
    ]
    return {key: torch.stack([each[i] for each in passes], 1) for i, key in enumerate(layers)}
