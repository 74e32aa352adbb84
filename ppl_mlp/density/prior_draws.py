"""Draws from a model's prior, as unconstrained positions."""

from collections.abc import Mapping

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import biject_to

from ppl_mlp._internal.batching import chunks
from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp.density.functions.family import unwrapped
from ppl_mlp.density.program import Program


def position_of(program: Program, trace: poutine.Trace) -> Tensor:
    """Return the unconstrained position of the values in a Pyro `trace` of the model."""
    nodes: list = [trace.nodes[name] for name in program.sites]
    return torch.cat([biject_to(n["fn"].support).inv(n["value"]).reshape(-1) for n in nodes])


def _draw(program: Program) -> Tensor:
    rows = program.prior_rows
    trace = poutine.trace(program.function).get_trace(rows.x, rows.y)
    return position_of(program, trace).detach().to(program.dtype)


def prior_draw(program: Program, seed: int) -> Tensor:
    with isolated(seed), unvalidated():
        return _draw(program)


def prior_draws(program: Program, count: int, seed: int) -> Tensor:
    """Return `count` independent draws from the latent sites' own distributions."""
    draw_each = torch.vmap(lambda _: _draw(program), randomness="different")
    parts = chunks(count, program.prior_rows.rows * program.width, 2**24)
    with isolated(seed), unvalidated():
        try:
            return torch.cat([draw_each(torch.arange(count)[part]) for part in parts])
        except RuntimeError:  # vmap refuses some samplers. A real fault recurs in the loop.
            return torch.stack([_draw(program) for _ in range(count)])


def near_prior_median(
    program: Program, starts: Mapping[str, Tensor], chains: int, generator: torch.Generator
) -> Tensor:
    """Return starting points, with a little noise to break symmetry. Some sites have `starts`."""
    seed = int(torch.randint(2**31, (), generator=generator))
    draws = torch.stack([prior_draw(program, seed + i) for i in range(15)])
    low, median, high = draws.quantile(draws.new_tensor([0.25, 0.5, 0.75]), dim=0)
    # A vague or flat prior says nothing about where to start, so begin near the origin.
    is_vague = ~(high - low <= 2) | (high == low)
    spread, centre = (high - low).clamp(max=1.0).where(~is_vague, 1.0), median.where(~is_vague, 0.0)
    for name, start in starts.items():
        centre[program.sites[name].span] = start.flatten()
    return centre + 0.3 * spread * torch.randn(chains, program.dim, generator=generator).to(centre)


def log_prior_ratio(program: Program, position: Tensor) -> Tensor:
    """Return the log prior over the density of `prior_draws`. It is 0 for a plain prior."""
    with unvalidated():
        execution = program.execute_prior(position)
        drawn = execution.log_jacobian().double()
        for msg in map(execution.messages.__getitem__, program.sites):
            drawn = drawn + unwrapped(msg["fn"]).log_prob(msg["value"]).double().sum()
        return program.log_prior(position) - drawn
