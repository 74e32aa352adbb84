"""Randomise, then optimise: the problems that an ensemble's members solve.

A member's gradient at the mode is random, with the posterior's precision as its covariance. Its
prior gives one part of that, and its rows the other. Under a linear model with Gaussian noise and
prior, a member's optimum is therefore an exact draw from the posterior.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ppl_mlp._internal.batching import chunks
from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp.density import Program, Target
from ppl_mlp.density.target import Quadratic
from ppl_mlp.inference.method import draw_seed
from ppl_mlp.rows import Rows


def can_simulate(target: Target) -> bool:
    """Say whether each row is one plain draw from the model's likelihood."""
    program, data = target.program, target.data
    if not (program.predicts and program.likelihood.is_generative) or data.censored is not None:
        return False
    return program.weighted(data.x.new_zeros(target.dim), data).weight is None


def member_targets(target: Target, mode: Tensor, generator: torch.Generator) -> Iterator[Target]:
    """Yield one target for each member, without end.

    Its prior is a Gaussian with the model's own curvature at `mode`, moved by a draw of itself.
    Its rows are simulated from `mode` or, failing that, resampled.
    """
    if can_simulate(target):
        # Simulated rows pull towards the mode, and so must the prior, or it would shrink twice.
        tables, slope = _simulated(target, mode, generator), torch.zeros_like(mode)
    else:
        tables = _resampled(target, generator)
        slope = target.prior_value_and_grad(mode[None])[1][0]
    linear, root = target.program.linear, _root_of_precision(target.program, mode)
    if root.dim() == 1:
        pairs, entries = linear.repeat(2, 1), root.square()
    else:
        pairs, entries = torch.cartesian_prod(linear, linear).T.contiguous(), root @ root.T
    for rows in tables:
        noise = torch.randn(len(root), generator=generator).to(mode)
        pulled = slope.index_add(0, linear, root * noise if root.dim() == 1 else root @ noise)
        yield target.with_rows(rows, Quadratic(mode, pulled, pairs, entries.flatten()))


def _root_of_precision(program: Program, mode: Tensor) -> Tensor:
    """Return a square root of the prior's curvature: its diagonal, if that is all there is."""
    if program.network:
        return program.prior_precision(mode).sqrt()
    # A user's prior may curve the wrong way, so only the sizes of the eigenvalues count.
    matrix = torch.autograd.functional.hessian(program.log_prior, mode).nan_to_num(0.0, 0.0, 0.0)
    if matrix.equal(matrix.diagonal().diag()):
        return matrix.diagonal().abs().sqrt()
    values, vectors = torch.linalg.eigh(matrix.double())
    return (vectors * values.abs().sqrt()).to(mode)


def _simulated(target: Target, mode: Tensor, generator: torch.Generator) -> Iterator[Rows]:
    """The parametric bootstrap. A target is kept if it is missing, or its draw has density 0."""
    program, data = target.program, target.data
    parts = chunks(data.rows, program.width)
    outputs = torch.cat([program.outputs(mode[None], data.x[part]) for part in parts], dim=1)
    while True:
        with isolated(draw_seed(generator)), unvalidated():
            y = program.distribution_at(outputs, data).sample().reshape(data.y.shape).to(data.y)
        y = y.where(~data.y.isnan(), data.y)
        is_possible = program.log_likelihoods(outputs, data._replace(y=y))[0].isfinite()
        yield data._replace(y=y.where(is_possible[(..., *[None] * (y.dim() - 1))], data.y))


def _resampled(target: Target, generator: torch.Generator) -> Iterator[Rows]:
    """The bootstrap. A row of weight w stands for w rows, so it gets a Gamma(w) weight.

    A model's own scale is such a weight too, and the model applies it itself.
    """
    program, data = target.program, target.data
    counts, own = data.weight, torch.ones(data.rows).to(data.x)
    if program.is_weighted:
        own = program.row_weights(data.x, data.y).to(own)
        own = own.where(own > 0, 1.0)
    if (own != 1).any():
        counts = own if counts is None else own * counts
    while counts is None:
        yield data.take(torch.randint(data.rows, (data.rows,), generator=generator))
    while True:
        with isolated(draw_seed(generator)), unvalidated():
            weight = torch.distributions.Gamma(counts, 1.0).sample() / own
        yield data._replace(weight=weight.where(counts > 0, 0.0))
