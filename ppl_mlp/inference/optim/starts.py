"""Where samplers and variational fits begin."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp._internal.progress import Progress
from ppl_mlp.density import Target
from ppl_mlp.density.prior_draws import prior_draws
from ppl_mlp.inference import defaults
from ppl_mlp.inference.method import draw_seed
from ppl_mlp.inference.optim.adam import adam
from ppl_mlp.inference.optim.config import OptimizerConfig
from ppl_mlp.inference.optim.quasi_newton import lbfgs
from ppl_mlp.inference.traits import Traits


class InitScales(NamedTuple):
    """The scales that a network is held at while it starts, which set how closely it fits."""

    log_scale: float
    """The logarithm of each weight block's prior scale."""
    log_noise: float
    """The logarithm of the noise, relative to the target's sd."""


# Heuristic: they run from a nearly linear network that calls everything noise, to a flexible one
# that explains 99% of the variance.
RIGID, STIFF = InitScales(-2.0, 0.0), InitScales(-1.0, 0.0)
LOOSE, CLOSE = InitScales(0.0, -1.0), InitScales(0.5, -2.5)

_LEAST_RATE, _LARGEST_RATE, _QUASI_NEWTON_STEPS = 0.02, 0.5, 100
"""The bounds on Adam's rate, and the L-BFGS steps, that take a function's start to its basin."""
_MOST_PRIOR_STARTS, _SEARCH_WORK = 96, 400_000
"""With 96 draws, a basin of 5% prior mass is found 99 times in 100. A large problem takes fewer, so
that draws times rows times coordinates stay within `_SEARCH_WORK`.
"""
_FINISHED = 4
"""The best starts from the prior that go on to L-BFGS, which takes them one at a time."""


def warm_starts(
    target: Target,
    chains: int,
    steps: int,
    generator: torch.Generator,
    progress: Progress,
    init_scales: InitScales | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """Return dispersed starting points, each optimised for `steps` steps, as ``(chains, dim)``.

    The prior's own scales stay where they began, since their joint mode with the weights is
    degenerate. So does a network's noise: optimised, it would shrink onto the training rows.
    Unless `init_scales` are given, a network's chains run from `LOOSE` to `CLOSE`.

    A minibatch sampler gives its `batch_size`. On a large table such a sampler moves too slowly to
    correct a wrong noise, so there ``steps / 2`` more steps follow, which optimise the noise too.
    """
    positions, program = target.initial(chains, generator), target.program
    if steps == 0 or target.resumed:
        return positions
    rate, size = defaults.warm_start(traits := Traits.of(target))
    size = min(filter(None, (size, batch_size)), default=None)
    config = OptimizerConfig(target, program.linear, steps, generator, progress, rate, size)
    if not (network := program.network):
        config = replace(config, moving=_in_likelihood(target, positions))
        return _plausible_starts(config, positions)
    ends = torch.tensor([init_scales or LOOSE, init_scales or CLOSE], device="cpu").double()
    ladder = ends[0].lerp(ends[1], torch.linspace(0, 1, chains, device="cpu")[:, None].double())
    rungs = zip(positions.split(1), ladder.tolist(), strict=True)
    held = [network.with_scales(position, target.data, *scales) for position, scales in rungs]
    positions = adam(config, torch.cat(held)).positions
    if batch_size and defaults.prefers_minibatches(traits) and traits.rows > traits.dim:
        moving = torch.cat([config.moving, network.likelihood_coordinates])
        positions = adam(replace(config, moving=moving, steps=1 + steps // 2), positions).positions
    return positions


def _plausible_starts(config: OptimizerConfig, central: Tensor) -> Tensor:
    """Optimise a function's `central` starts and many from its prior, and keep the plausible ones.

    A lower mode may still hold much of the posterior if it is wider. So a start is plausible if its
    log density is within 10, plus 1 for each coordinate, of the best. Starts from the prior
    alternate with central ones, so that the chains disagree where there are several such modes.
    """
    target, chains = config.target, len(central)
    if not len(config.moving):
        return central
    count = min(_MOST_PRIOR_STARTS, _SEARCH_WORK // (target.size * target.dim))
    seed, pool = draw_seed(config.generator), central[:1].repeat(max(count, 1), 1)
    draws = prior_draws(target.program, len(pool), seed)
    pool[:, config.moving] = draws[:, config.moving].to(pool)
    pool = pool.where(pool.isfinite(), central[:1])
    # The steps must be able to cross the prior, or the ranking would reflect the draws alone.
    reach = float((pool - central[:1]).abs().median(0).values.max())
    rate = min(max(_LEAST_RATE, 8 * reach / config.steps), _LARGEST_RATE)
    pool = adam(replace(config, learning_rate=rate), pool).positions
    central = adam(config, central).positions
    best = usable_log_density(target, pool).argsort(descending=True)[:_FINISHED]
    # A function's parameters may be in raw units, much farther away than Adam can walk.
    finish = OptimizerConfig(target, config.moving, _QUASI_NEWTON_STEPS, config.generator)
    ends = lbfgs(finish, torch.cat([central, pool[best]])).positions
    values = usable_log_density(target, ends)
    order = torch.cat([2 * torch.arange(chains), 2 * torch.arange(len(best)) + 1]).argsort()
    plausible = order[values[order] >= values.max() - 10 - target.dim]
    return ends[plausible[torch.arange(chains) % len(plausible)]]


def usable_log_density(target: Target, positions: Tensor, prior_weight: float = 1.0) -> Tensor:
    """Give -inf where the value or the gradient overflows, since such a point could never move."""
    value, gradient = target.value_and_grad(positions, prior_weight=prior_weight)
    return value.where(value.isfinite() & gradient.isfinite().all(1), -torch.inf)


def _in_likelihood(target: Target, position: Tensor) -> Tensor:
    """Return the coordinates on which the likelihood depends directly."""
    with_data, without = (target.value_and_grad(position, weight=w)[1] for w in (1.0, 0.0))
    return (with_data != without).any(0).nonzero()[:, 0]
