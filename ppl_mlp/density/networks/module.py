"""The program of a `Network`, whose module is known only by its parameters."""

import torch
from torch import Tensor

from ppl_mlp._internal.batching import over_draws
from ppl_mlp.density.consistency import check_fixed_function
from ppl_mlp.density.networks.program import WeightProgram, head_gradients
from ppl_mlp.density.networks.weights import Named
from ppl_mlp.density.program import JacobianFactor
from ppl_mlp.models.modules.copying import with_padding
from ppl_mlp.models.modules.operations import LinearLayers
from ppl_mlp.models.network import ModuleLayers, Network
from ppl_mlp.rows import Rows

_JITTER = 0.1
"""Later chains start this far from pretrained weights, relative to each parameter's size."""


class ModuleProgram(WeightProgram):
    def __init__(self, model: Network, x: Tensor) -> None:
        try:
            super().__init__(model, x)
            self._module: ModuleLayers = self._resolved.layers
            operations = self._module.module.operations_on(self.example)
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"The module fails on rows of {x.shape[1]} encoded inputs: {error}. A category "
                "takes one input for each level, and indices need standardize=False."
            ) from error
        self._activations, self._dense = operations.activations, operations.dense
        self.network.reuse, self.network.is_pretrained = operations.reuse, model.pretrained
        self.network.factor_shapes = [
            (b.units, b.fan_in) if b.name in self._dense else (b.units * b.fan_in, 1)
            for b in self.network.blocks
        ]

    def check(self, data: Rows) -> None:
        super().check(data)
        check_fixed_function(self, data)

    def initial(self, chains: int, generator: torch.Generator, data: Rows | None = None) -> Tensor:
        """Draw matrices at Glorot's scale. A constant vector, such as a gain, starts as it is.

        A pretrained module starts at its own weights. Later chains start near them, since members
        of an ensemble that began alike would end alike.
        """
        origin, centre, sd = torch.zeros(3, self.dim, dtype=self.dtype)
        for block in self.network.blocks:
            span, given = self.network.span(block), self._module.given[block.name]
            glorot = (2 / (block.fan_in + block.units)) ** 0.5
            if self.network.is_pretrained:
                centre[span] = given.flatten().to(centre)
                sd[span] = _JITTER * (float(given.square().mean().sqrt()) or glorot)
            else:
                sd[span] = glorot if block.source else 0.1 * glorot
                centre[span] = float(given.max()) if given.max() == given.min() else 0.0
        noise = torch.randn(chains, self.dim, generator=generator, dtype=self.dtype)
        if self.network.is_pretrained:
            noise[0] = 0.0
        positions = centre + sd * noise
        positions[:, self.linear] /= self.network.multipliers(origin)
        return positions

    def named(self, positions: Tensor) -> Named:
        named, given = super().named(positions), self._module.given
        shaped = {name: named[name].reshape(-1, *given[name].shape) for name in given}
        return named | with_padding(self._module.module.module, shaped)

    def factors(self, position: Tensor, x: Tensor) -> list[JacobianFactor]:
        """Return one factor for each parameter. Only a linear layer's has more than one source."""
        weights, ones = self.network.weights(position.detach()), position.new_ones(len(x), 1)
        values = {k: weights[k].reshape(given.shape) for k, given in self._module.given.items()}
        multipliers = self.network.block_multipliers(position)
        deltas, inputs = self._of_linear_layers(values, x)
        jacobians = self._of_other_layers(values, x)
        return [
            JacobianFactor(deltas[b.name], (inputs[b.name] if b.source else ones) * scales[0])
            if b.name in self._dense
            else JacobianFactor(
                jacobians[b.name].reshape(len(x), -1, b.units * b.fan_in) * scales.flatten(), ones
            )
            for b, scales in zip(self.network.blocks, multipliers.values(), strict=True)
        ]

    def _of_linear_layers(self, values: Named, x: Tensor) -> tuple[Named, Named]:
        """Return the heads' gradients by each linear layer's outputs, and that layer's inputs."""
        if not self._dense:
            return {}, {}
        with torch.enable_grad():
            own = {name: values[name].detach().requires_grad_() for name in self._dense}
            with LinearLayers(own) as layers:
                heads = self._module.heads_under(values | own, x)
            # A layer's weight and bias share their outputs, and so their deltas.
            deltas = head_gradients(heads, {id(each): each for each in layers.outputs.values()})
        return {name: deltas[id(each)] for name, each in layers.outputs.items()}, layers.inputs

    def _of_other_layers(self, values: Named, x: Tensor) -> Named:
        """Differentiate each row's heads by the other parameters, as ``(rows, heads, ...)``."""
        rest = {name: value for name, value in values.items() if name not in self._dense}

        def gradients(row: Tensor) -> Named:
            run = self._module.heads_under
            return torch.func.jacrev(lambda own: run(values | own, row[None])[0])(rest)

        return over_draws(gradients, x) if rest else {}

    @property
    def width(self) -> int:
        return max(self._activations, 2 * sum(block.units for block in self.network.blocks))

    @property
    def factor_width(self) -> int:
        deltas, sources = map(sum, zip(*self.network.factor_shapes, strict=True))
        shared = self.width if self.network.reuse > 1 else 0
        return self.network.heads * (2 * deltas + shared) + 2 * sources + self.width
