"""The fused gradient of a network whose weights outgrow the cache.

Its matrix products are large enough for torch's. The priors and scales, which torch would apply
in dozens of passes over the weights, stay compiled.
"""

import torch
from torch import Tensor

from ppl_mlp._internal.batching import chunks
from ppl_mlp.backends.fused.columns import Columns
from ppl_mlp.backends.fused.plan import Plan, Scratch, make_scratch
from ppl_mlp.backends.fused.planner import make_plan
from ppl_mlp.backends.fused.priors import log_prior
from ppl_mlp.backends.fused.scales import add_gradients, scale_weights
from ppl_mlp.backends.native.arrays import Floats
from ppl_mlp.backends.native.jit import entry
from ppl_mlp.backends.native.runner import Compiler
from ppl_mlp.density import MLPProgram, Target
from ppl_mlp.rows import Rows


@entry
def set_weights(plan: Plan, scratch: Scratch, position: Floats) -> None:
    scale_weights(plan, position, scratch.weights, scratch.factors)


@entry
def add_prior(
    plan: Plan,
    scratch: Scratch,
    position: Floats,
    gradient: Floats,
    prior_weight: float,
    weight: float,
) -> float:
    """Complete `gradient` from the likelihood's, and return the weighted log prior."""
    value = log_prior(plan.priors, position, gradient, prior_weight)
    add_gradients(plan, scratch, gradient, weight)
    return value


class WideTarget(Target):
    path = "fused"
    program: MLPProgram

    def __init__(self, target: Target, compiler: Compiler) -> None:
        super().__init__(target.program, target.data, target.holdout, target.start)
        plan = make_plan(self.program, Columns(self.program, self.program.example, gather=False))
        self._compiler, self._context = compiler, (plan, make_scratch(plan))

    @property
    def compile_seconds(self) -> float:
        return self._compiler.compile_seconds

    def _on(self, data: Rows) -> Target:
        return WideTarget(super()._on(data), self._compiler)

    def _evaluate(
        self, position: Tensor, batch: Rows, weight: float, prior_weight: float
    ) -> tuple[Tensor, Tensor]:
        positions = position.detach().float().contiguous()
        values, gradients = [], torch.empty_like(positions)
        for at, gradient in zip(positions.numpy(), gradients.numpy(), strict=True):
            self._compiler.call(set_weights, *self._context, at)
            log_likelihood = self._backprop(batch) if weight else 0.0
            task = (*self._context, at, gradient, float(prior_weight), float(weight))
            values.append(weight * log_likelihood + self._compiler.call(add_prior, *task))
        return torch.tensor(values, dtype=torch.float64), gradients.to(position.dtype)

    def _backprop(self, batch: Rows) -> float:
        """Return the log likelihood at the scratch's weights, and leave its gradient there."""
        network, scratch = self.program.network, self._context[1]
        flat, gradients = map(torch.from_numpy, (scratch.weights, scratch.gradients))
        first_own = self.dim - len(network.likelihood_coordinates)
        weights, own = network.by_block(flat), flat[first_own:]
        leaves = [leaf.requires_grad_() for leaf in (*weights.values(), own)]
        sums, value = [*network.by_block(gradients.zero_()).values(), gradients[first_own:]], 0.0
        for rows in map(batch.take, chunks(batch.rows, self.program.width)):
            with torch.enable_grad():
                heads = network.layers.forward(weights, rows.x).outputs
                part = network.log_likelihood(heads, own, rows)
                found = torch.autograd.grad(part, leaves)
            for total, gradient in zip(sums, found, strict=True):
                total += gradient
            value += float(part.detach())
        return value
