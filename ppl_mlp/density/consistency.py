"""Checks that a user's model is one fixed function of its sites, row by row.

Predictions, minibatches and the compiled path all rest on that.
"""

import torch
from torch import Tensor

from ppl_mlp._internal.batching import spaced
from ppl_mlp._internal.handlers import isolated
from ppl_mlp.density.program import Program
from ppl_mlp.rows import Rows

_ROWS = 200


def check_fixed_function(program: Program, data: Rows) -> None:
    """Refuse a model whose predictions are random, or depend on other rows or on the targets."""
    batch = data.take(spaced(data.rows, _ROWS))
    # Unequal parts, in another order, have other sizes, means and neighbours.
    backwards = torch.arange(batch.rows).flip(0)
    parts = [part for part in backwards.tensor_split([batch.rows // 3]) if len(part)]
    for position in trial_positions(program):
        with isolated(0):
            whole, again = (program.outputs(position[None], batch.x)[0] for _ in range(2))
        if not close(whole, again):
            raise ValueError(
                "The model gives another result each time it runs with the same values of its "
                "sites, as dropout in training mode, torch.randn or a counter would. Draw random "
                "numbers with pyro.sample, and call eval() on any module."
            )
        apart = torch.cat([program.outputs(position[None], batch.x[part])[0] for part in parts])
        if not close(whole, apart.flip(0)):
            raise ValueError(
                "A row's prediction depends on the other rows in its batch, as under BatchNorm in "
                "training mode or with x.mean(0). Compute such statistics outside the model, or "
                "use LayerNorm. For a joint likelihood, use fit(model, data={...})."
            )
        rebuilt = program.log_likelihoods(whole[None], program.weighted(position, batch))[0]
        if not close(program.densities(position, batch).log_likelihood, rebuilt):
            raise ValueError(
                "The likelihood of the targets is not the distribution that the model gives "
                "without them, so its predictions would be wrong. Pass y unchanged as `obs`, and "
                "use it nowhere else; transform the targets before the fit."
            )


def needs_all_rows(program: Program, data: Rows) -> bool:
    """Return whether the prior, a factor or a row's weight depends on which rows are given."""
    batch = data.take(slice(_ROWS))
    position, half = trial_positions(program)[0], batch.take(slice(batch.rows // 2, None))
    whole, part = program.densities(position, batch), program.densities(position, half)
    priors = torch.stack([part.log_prior, program.log_prior(position)])
    same_prior = priors.allclose(whole.log_prior, 1e-6, 1e-4, equal_nan=True)
    return not (same_prior and close(whole.log_likelihood[-half.rows :], part.log_likelihood))


def trial_positions(program: Program) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    positions = program.initial(2, generator)
    return positions + 0.2 * torch.randn(positions.shape, generator=generator).to(positions)


def close(a: Tensor, b: Tensor, tolerance: float = 1e-3) -> bool:
    """Allow for rounding, which differs with the shape of a product."""
    typical = float(a.abs().nan_to_num(0, 0, 0).double().mean())
    allowed = tolerance * typical + 1e-6
    return a.shape == b.shape and a.double().allclose(b.double(), tolerance, allowed, True)
