"""Sequential Monte Carlo, from the prior to the posterior by tempering the likelihood.

Log weights and log likelihoods are ``(runs, particles)``.
"""

import math
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from ppl_mlp._internal import limits
from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.requirements import Requirement
from ppl_mlp._internal.settings import Auto, Count, Fraction, Positive, known, settings
from ppl_mlp.density import State, Target
from ppl_mlp.density.prior_draws import log_prior_ratio, prior_draws
from ppl_mlp.inference import defaults
from ppl_mlp.inference.mcmc.leapfrog import draw_momentum, energy, leapfrog
from ppl_mlp.inference.method import BuiltIn, Remedies, draw_seed
from ppl_mlp.inference.optim.starts import usable_log_density
from ppl_mlp.inference.results import Approximation, Draws

_TRUSTED_PARAMETERS = 120
"""With more parameters, the runs share errors, so their spread understates the evidence's."""
_MOST_STAGES = 1000
_BAR = 100
"""The progress bar has this many ticks, since the number of stages is not known ahead."""
_USABLE_ERROR = 1.0
"""With a larger standard error in nats, one run holds nearly all of the estimated evidence."""
_FEWEST_DISTINCT, _LEAST_SHARE = 0.5, 0.05
"""The particles have collapsed if smaller shares of them are distinct, or ever effective."""
_ACCEPTANCE, _STEP_RANGE = 0.7, 6.0
"""The step size is tuned to this acceptance rate. Particles differ in stiffness, so each
trajectory divides it by a log-uniform factor of up to 6.
"""
_MIXED = 0.2
"""Moves end once the log density's rank correlation with its first value is below this."""


@settings
class SMC(BuiltIn):
    """Particles from the prior are reweighted, resampled and moved as the likelihood is phased in.

    After Del Moral, Doucet and Jasra 2006, with the adaptive schedule of Jasra et al. 2011 and
    Metropolis-corrected Hamiltonian moves. Modes get their share of the particles by their mass,
    and the weights give `Posterior.log_evidence`. The runs share a schedule and nothing else; they
    are diagnosed as chains, and their spread gives `Posterior.log_evidence_se`.

    Args:
        runs: Independent populations.
        particles: The size of each. ``"auto"`` is 512 up to 20 parameters, and else 128.
        ess: Each stage goes as far as keeps this share of the effective sample size.
        moves: The most trajectories in a stage. It ends sooner once the particles have mixed.
        steps: Leapfrog steps in a trajectory. ``"auto"`` is 8 up to 20 parameters, and else 48.
        temperature: As in `NUTS`. A tempered fit has no `log_evidence`.
    """

    runs: Count = 8
    particles: Count | Auto = "auto"
    ess: Fraction = 0.8
    moves: Count = 6
    steps: Count | Auto = "auto"
    temperature: Positive = 1.0

    requires: ClassVar[tuple[Requirement, ...]] = ("a proper prior", "draws from the prior")
    _defaults = defaults.smc

    def __post_init__(self) -> None:
        if self.runs < 2 or (self.particles != "auto" and self.particles < 8):
            raise ValueError("SMC needs at least 2 `runs` of 8 `particles`, to estimate its error.")

    @property
    def remedies(self) -> Remedies:
        advice = f"Take more `particles`, and more moves, as in moves={4 * self.moves}."
        return Remedies(more_mixing=advice)

    def _run(self, target: Target, generator: torch.Generator, progress: Progress) -> Approximation:
        count, mover = known(self.particles), _Mover(known(self.steps), self.moves)
        limits.check_draws(8 * self.runs * count, target.dim, "Use fewer `particles`, or MCLMC.")
        positions, log_weights = _from_prior(target, self.runs * count, generator)
        log_weights, shape = log_weights.reshape(self.runs, count), (self.runs, count)
        evidences, exponent, last = torch.zeros_like(log_weights[:, 0]), 0.0, 1 / self.temperature
        shares: list[float] = []
        bar, shown = progress(range(_BAR), "tempering"), 0
        while exponent < last and len(shares) < _MOST_STAGES:
            fits = usable_log_density(target, positions, prior_weight=0.0).reshape(shape)
            reached = _next_exponent(fits, exponent, last, self.ess)
            log_weights = log_weights + (reached - exponent) * fits
            if not log_weights.isfinite().any(1).all():
                raise RuntimeError(
                    "No draw from the prior gives the targets a finite density. Narrow the prior."
                )
            evidences += log_weights.logsumexp(1) - math.log(count)
            shares.append(_effective_share(log_weights))
            positions, exponent = positions[_resampled(log_weights, generator)], reached
            with target.tempered(1 / exponent):
                state = mover(target, positions, generator)
            positions, log_weights = state.position, torch.zeros_like(log_weights)
            while shown < _BAR * (exponent / last) ** 0.25:
                next(bar, None)
                shown += 1
        next(bar, None)
        evidence, error = _pooled(evidences, shares, count)
        distinct = len(positions.unique(dim=0)) / len(positions)
        tempered = self.temperature != 1
        note = f"SMC took {len(shares)} stages; the evidence's standard error is {error:.2f} nats."
        if target.dim > _TRUSTED_PARAMETERS:
            note += (
                f" With {target.dim} parameters, its real error may be larger: try another seed."
            )
        return Draws(
            positions.unflatten(0, shape),
            stats={"lp": state.log_density.reshape(shape)},
            temperature=self.temperature,
            log_evidence=None if tempered else evidence,
            log_evidence_se=None if tempered else error,
            problems=self._problems(exponent / last, distinct, min(shares), error),
            notes=(note,),
        )

    def _problems(
        self, reached: float, distinct: float, least: float, error: float
    ) -> tuple[str, ...]:
        signs = {
            f"the likelihood's exponent stalled at {reached:.1g}": reached < 1,
            f"only {distinct:.0%} of them are distinct": distinct < _FEWEST_DISTINCT,
            f"one stage left only {least:.1%} of them effective": least < _LEAST_SHARE,
            f"the runs disagree on the evidence by {error:.1f} nats": not error <= _USABLE_ERROR,
        }
        advice = self.remedies.more_mixing
        found = "; ".join(sign for sign, holds in signs.items() if holds)
        return (f"The particles have collapsed: {found}. {advice}",) if found else ()


def _from_prior(target: Target, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw from the model's sites, with log weights for any factor, scale or mask on the prior."""
    program = target.program
    positions = prior_draws(program, count, draw_seed(generator)).to(target.x)
    log_weights = program.over_prior(partial(log_prior_ratio, program), positions)
    usable = positions.isfinite().all(1) & log_weights.isfinite()
    return positions.nan_to_num(0, 0, 0), log_weights.where(usable, -torch.inf)


def _effective_share(log_weights: Tensor) -> float:
    """Return the effective sample size over the number of particles, averaged over the runs."""
    sizes = 1 / log_weights.softmax(1).square().sum(1)
    return float(sizes.mean()) / log_weights.shape[1]


def _next_exponent(log_likelihoods: Tensor, now: float, last: float, share: float) -> float:
    """Bisect for the longest step that keeps `share` of the particles that can have any weight."""
    goal = share * float(log_likelihoods.isfinite().double().mean())
    if not _effective_share((last - now) * log_likelihoods) < goal:
        return last
    low, high = math.log(1e-30), math.log(last - now)
    for _ in range(25):
        middle = (low + high) / 2
        holds = _effective_share(math.exp(middle) * log_likelihoods) >= goal
        low, high = (middle, high) if holds else (low, middle)
    return now + math.exp(low)


def _resampled(log_weights: Tensor, generator: torch.Generator) -> Tensor:
    """Resample each run systematically, and shuffle it. Returns indices into all the particles."""
    runs, count = log_weights.shape
    points = (torch.rand(runs, 1, generator=generator).double() + torch.arange(count)) / count
    chosen = torch.searchsorted(log_weights.softmax(1).cumsum(1), points).clamp(max=count - 1)
    shuffled = chosen[:, torch.randperm(count, generator=generator)]
    return (shuffled + count * torch.arange(runs)[:, None]).flatten()


class _Mover:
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


def _pooled(evidences: Tensor, shares: list[float], particles: int) -> tuple[float, float]:
    """Average the runs' unbiased estimates, and give the standard error of their logarithms.

    A few runs can agree by chance. So their variance counts as at least that of independent
    particles, which follows from the stages' effective `shares` (Del Moral et al. 2006).
    """
    runs, least = len(evidences), sum(1 / share - 1 for share in shares) / particles
    variance = max(float(evidences.var()), least)
    return float(evidences.logsumexp(0)) - math.log(runs), math.sqrt(variance / runs)
