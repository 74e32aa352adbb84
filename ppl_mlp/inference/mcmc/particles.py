"""The parts of a stage of sequential Monte Carlo. Log weights are ``(runs, particles)``."""

import math
from functools import partial

import torch
from torch import Tensor

from ppl_mlp.density import State, Target
from ppl_mlp.density.prior_draws import log_prior_ratio, prior_draws
from ppl_mlp.inference.mcmc.leapfrog import draw_momentum, energy, leapfrog
from ppl_mlp.inference.method import draw_seed

_ACCEPTANCE, _STEP_RANGE = 0.7, 6.0
"""The step size is tuned to this acceptance rate. Particles differ in stiffness, so each
trajectory divides it by a log-uniform factor of up to 6.
"""
_MIXED = 0.2
"""Moves end once the log density's rank correlation with its first value is below this."""


def from_prior(target: Target, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw from the model's sites, with log weights for any factor, scale or mask on the prior."""
    program = target.program
    positions = prior_draws(program, count, draw_seed(generator)).to(target.x)
    log_weights = program.over_prior(partial(log_prior_ratio, program), positions)
    usable = positions.isfinite().all(1) & log_weights.isfinite()
    return positions.nan_to_num(0, 0, 0), log_weights.where(usable, -torch.inf)


def effective_share(log_weights: Tensor) -> float:
    """Return the effective sample size over the number of particles, averaged over the runs."""
    sizes = 1 / log_weights.softmax(1).square().sum(1)
    return float(sizes.mean()) / log_weights.shape[1]


def next_exponent(log_likelihoods: Tensor, now: float, last: float, share: float) -> float:
    """Bisect for the longest step that keeps `share` of the particles that can have any weight."""
    goal = share * float(log_likelihoods.isfinite().double().mean())
    if not effective_share((last - now) * log_likelihoods) < goal:
        return last
    low, high = math.log(1e-30), math.log(last - now)
    for _ in range(25):
        middle = (low + high) / 2
        holds = effective_share(math.exp(middle) * log_likelihoods) >= goal
        low, high = (middle, high) if holds else (low, middle)
    return now + math.exp(low)


def resampled(log_weights: Tensor, generator: torch.Generator) -> Tensor:
    """Resample each run systematically, and shuffle it. Returns indices into all the particles."""
    runs, count = log_weights.shape
    points = (torch.rand(runs, 1, generator=generator).double() + torch.arange(count)) / count
    chosen = torch.searchsorted(log_weights.softmax(1).cumsum(1), points).clamp(max=count - 1)
    shuffled = chosen[:, torch.randperm(count, generator=generator)]
    return (shuffled + count * torch.arange(runs)[:, None]).flatten()


class Mover:
    """Moves particles by HMC, with a mass and a step size that the whole population sets."""

    def __init__(self, steps: int, most_moves: int) -> None:
        self._steps, self._most_moves, self._step_size = steps, most_moves, 0.5

    def __call__(self, target: Target, positions: Tensor, generator: torch.Generator) -> State:
        state = first = target.state(positions)
        # As in `RunningVariance.scale`, with ranges in place of sds, since tails are heavy.
        ranges = [_spread(values) for values in (state.position, state.gradient)]
        scale = (ranges[0] / ranges[1]).sqrt()
        scale = scale.where(scale.isfinite() & (scale > 0), 1e-3)
        for move in range(self._most_moves):
            shares, chances = torch.rand(2, len(positions), generator=generator).to(scale)
            stride = self._step_size * _STEP_RANGE ** -shares[:, None] * scale
            momentum = draw_momentum(state, generator)
            proposal, final = leapfrog(target, state, momentum, stride, self._steps)
            acceptance = (energy(state, momentum) - energy(proposal, final)).exp().nan_to_num(0.0)
            state = proposal.where(chances < acceptance, state)
            self._step_size *= math.exp(1.5 * (float(acceptance.clamp(max=1).mean()) - _ACCEPTANCE))
            if move and _rank_correlation(first.log_density, state.log_density) < _MIXED:
                break
        return state


def _spread(values: Tensor) -> Tensor:
    ordered, tenth = values.sort(0).values, len(values) // 10
    return ordered[-1 - tenth] - ordered[tenth]


def _rank_correlation(a: Tensor, b: Tensor) -> float:
    ranks = torch.stack([a, b]).argsort(1).argsort(1).double()
    return float(torch.corrcoef(ranks)[0, 1])
