"""The program of a `Network`, whose module is known only by its parameters."""

import torch
from torch import Tensor

from ppl_mlp._internal.batching import over_draws
from ppl_mlp.data.batch import Batch
from ppl_mlp.density.consistency import check_fixed_function
from ppl_mlp.density.program import JacobianFactor
from ppl_mlp.density.weight_program import Named, WeightProgram
from ppl_mlp.models.network import ModuleLayers, Network


class ModuleProgram(WeightProgram):
    architecture: ModuleLayers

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
    def depth(self) -> int:
        return max(0, sum(block.source is not None for block in self.architecture.blocks) - 1)

    def initial(self, chains: int, generator: torch.Generator, data: Batch | None = None) -> Tensor:
        """Draw matrices at Glorot's scale. A constant vector, such as a gain, starts as it is."""
        origin, blocks = torch.zeros(self.dim, dtype=self.dtype), self.architecture.blocks
        centre, sd = origin.clone(), origin.clone()
        for block in blocks:
            glorot, given = (
                (2 / (block.fan_in + block.units)) ** 0.5,
                self.architecture.given[block.name],
            )
            sd[self.span(block)] = glorot if block.source else 0.1 * glorot
            centre[self.span(block)] = float(given.max()) * bool(given.max() == given.min())
        positions = centre + sd * torch.randn(
            chains, self.dim, generator=generator, dtype=self.dtype
        )
        positions[:, self.linear] /= self.multipliers(origin)
        return positions

    def named(self, positions: Tensor) -> Named:
        named, given = super().named(positions), self.architecture.given
        return named | {name: named[name].reshape(-1, *given[name].shape) for name in given}

    def factors(self, position: Tensor, x: Tensor) -> list[JacobianFactor]:
        """Differentiate each row's heads by the weights, in one backward pass for each head."""
        weights = self.weights(position)

        def gradients(row: Tensor) -> Tensor:
            found = torch.func.jacrev(lambda w: self.architecture.run(w, row[None])[0])(weights)
            return torch.cat([block.flatten(1) for block in found.values()], dim=1)

        jacobian = over_draws(gradients, x) * self.multipliers(position)
        return [JacobianFactor(jacobian, position.new_ones(len(x), 1))]

    @property
    def width(self) -> int:
        return 2 * sum(block.units for block in self.architecture.blocks)

    @property
    def factor_width(self) -> int:
        return 2 * self.heads * self.dim
