"""The program of a `Network`, whose module is known only by its parameters."""

import torch
from torch import Tensor

from ppl_mlp._internal.batching import over_draws
from ppl_mlp.data.batch import Batch
from ppl_mlp.density.consistency import check_fixed_function
from ppl_mlp.density.program import JacobianFactor
from ppl_mlp.density.weight_program import WeightProgram
from ppl_mlp.density.weights import Named
from ppl_mlp.models.network import ModuleLayers, Network


class ModuleProgram(WeightProgram):
    def __init__(self, model: Network, x: Tensor) -> None:
        try:
            super().__init__(model, x)
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"The module fails on rows of {x.shape[1]} encoded inputs: {error}. A category "
                "takes one input for each level, and indices need standardize=False."
            ) from error

    def check(self, data: Batch) -> None:
        super().check(data)
        check_fixed_function(self, data)

    @property
    def _module(self) -> ModuleLayers:
        return self._resolved.layers

    def initial(self, chains: int, generator: torch.Generator, data: Batch | None = None) -> Tensor:
        """Draw matrices at Glorot's scale. A constant vector, such as a gain, starts as it is."""
        origin, centre, sd = torch.zeros(3, self.dim, dtype=self.dtype)
        for block in self.network.blocks:
            span, given = self.network.span(block), self._module.given[block.name]
            glorot = (2 / (block.fan_in + block.units)) ** 0.5
            sd[span] = glorot if block.source else 0.1 * glorot
            centre[span] = float(given.max()) if given.max() == given.min() else 0.0
        noise = torch.randn(chains, self.dim, generator=generator, dtype=self.dtype)
        positions = centre + sd * noise
        positions[:, self.linear] /= self.network.multipliers(origin)
        return positions

    def named(self, positions: Tensor) -> Named:
        named, given = super().named(positions), self._module.given
        return named | {name: named[name].reshape(-1, *given[name].shape) for name in given}

    def factors(self, position: Tensor, x: Tensor) -> list[JacobianFactor]:
        """Differentiate each row's heads by the weights, in one backward pass for each head."""
        weights = self.network.weights(position)

        def gradients(row: Tensor) -> Tensor:
            found = torch.func.jacrev(lambda w: self._module.run(w, row[None])[0])(weights)
            return torch.cat([block.flatten(1) for block in found.values()], dim=1)

        jacobian = over_draws(gradients, x) * self.network.multipliers(position)
        return [JacobianFactor(jacobian, position.new_ones(len(x), 1))]

    @property
    def width(self) -> int:
        return 2 * sum(block.units for block in self.network.blocks)

    @property
    def factor_width(self) -> int:
        return 2 * self.network.heads * self.dim
