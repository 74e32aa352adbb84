"""Monte Carlo dropout."""

from dataclasses import replace
from operator import attrgetter
from typing import Annotated, ClassVar, NamedTuple

import pydantic
import torch
from torch import Tensor

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import Auto, Count, CountOrZero, Fraction, settings
from ppl_mlp.density import NetworkProgram, Target
from ppl_mlp.inference.method import draw_seed
from ppl_mlp.inference.optim import adam
from ppl_mlp.inference.optim.batches import GradientMethod, batches, is_costly
from ppl_mlp.inference.optim.quasi_newton import maximize
from ppl_mlp.inference.optim.starts import CLOSE, LOOSE, InitScales, warm_starts
from ppl_mlp.inference.results import Approximation, DropoutMasks, draws_for, scheme_for
from ppl_mlp.models.layers import INPUT, WeightBlock, plain_product
from ppl_mlp.models.observation import log_mixture
from ppl_mlp.models.requirements import Requirement

_RATES, _COSTLY_RATES = (0.002, 0.01, 0.05, 0.15, 0.4), (0.05, 0.2, 0.5)
"""The dropout rates that ``rate="auto"`` tries. Heuristic grids; each rate costs a fit."""
_STEPS, _LEARNING_RATE = 1000, 0.01
"""Adam's defaults unless the network is wide. They are heuristics, and the same as `MAP`'s."""
_WIDE_SCALES = InitScales(1.0, LOOSE.log_noise)
"""A wide network's prior scales. At 1, the weight decay cost 3 points of validation accuracy."""
_FEWEST_DROPPED = 3
"""With fewer units dropped on average, over 5% of the draws are one and the same network."""
_NOTES = {
    False: "Each hidden unit is dropped with probability {:g}.",
    True: "Each hidden unit has Gaussian noise, of the variance of dropout at a rate of {:g}.",
}
_SCORED_DRAWS = 100
"""The masks used to score a rate. A heuristic that trades a noisier score for time."""


@settings
class Dropout(GradientMethod):
    """Units are dropped at random in training, and in prediction too (Gal and Ghahramani 2016).

    The prior acts as weight decay. Learned scales are held, at whichever of a loose and a close
    fit validates better; a costly fit tries only one.
    The draws come from no posterior of this model, so only held-out rows can vouch for them.

    Args:
        steps, epochs, learning_rate, batch_size: Adam's options, as in `MAP`.
        rate: The probability that a hidden unit is dropped. ``"auto"`` tries several on `fit`'s
            validation rows. The final fit includes those rows. They also set the noise, unless
            the training rows show more.
            If so few units would be dropped that most masks keep them all, ``"auto"`` multiplies
            them by Gaussian noise of the same variance instead (Srivastava et al. 2014).
        input_rate: The probability that an input is dropped.
        warm_start: Adam steps without dropout, which every rate then starts from.
        draws: The number of draws behind a prediction. ``"auto"`` is 1,000, or 100 if large.
    """

    rate: Fraction | Auto = "auto"
    input_rate: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
    warm_start: CountOrZero = 1000
    draws: Count | Auto = "auto"

    _requires: ClassVar[tuple[Requirement, ...]] = ()

    def run(
        self, target: Target, *, generator: torch.Generator, progress: Progress
    ) -> Approximation:
        if not target.program.depth:
            raise ValueError("Dropout needs the hidden layers of an MLP. Use SVI or Laplace.")
        program = target.program.network("Dropout", "Use SVI or Laplace.")
        rates = (
            (_COSTLY_RATES if is_costly(target) else _RATES)
            if self.rate == "auto"
            else (self.rate,)
        )
        scales = _WIDE_SCALES if program.wide else LOOSE
        if len(rates) == 1 and not len(program.likelihood_coordinates):
            start = warm_starts(target, 1, self.warm_start, generator, progress, scales)[0]
            return self._train(target, program, rates[0], start, generator, progress)
        with target.validating(generator) as (training, validation):

            def trial(start: Tensor, rate: float) -> _Trial:
                fit = self._train(training, program, rate, start, generator, progress)
                return _with_fitted_noise(fit, rate, program, validation)

            # A loose fit may call a clean signal noise, and a close one fits real noise. The start
            # is chosen first, because all rates score alike from one that has missed the signal.
            both = program.holds_scales and not (is_costly(target) or target.resumed)
            starts = [
                warm_starts(training, 1, self.warm_start, generator, progress, each)[0]
                for each in ((scales, CLOSE) if both else (scales,))
            ]
            start, first = max(
                ((each, trial(each, rates[0])) for each in starts), key=lambda pair: pair[1].score
            )
            best = max([first, *(trial(start, r) for r in rates[1:])], key=attrgetter("score"))
        own = program.likelihood_coordinates
        final = self._train(target, program, best.rate, best.position, generator, progress)
        if len(own) and not is_costly(target):
            # Only by chance are a few held-out rows less noisy than the rows that were trained on.
            in_sample = _with_fitted_noise(final, best.rate, program, target)
            best = min(best, in_sample, key=attrgetter("score"))
        return replace(final, mean=final.mean.index_copy(0, own, best.position[own]))

    def _train(
        self,
        target: Target,
        program: NetworkProgram,
        rate: float,
        start: Tensor,
        generator: torch.Generator,
        progress: Progress,
    ) -> DropoutMasks:
        steps, learning_rate, size = self._budget(target, _STEPS, _LEARNING_RATE)
        by_layer = {
            block.source: rate
            for block in program.layers.blocks
            if block.source in program.layers.units
        } | {INPUT: self.input_rate}
        gaussian = self.rate == "auto" and rate * sum(program.layers.hidden) < _FEWEST_DROPPED
        held = program.scale_coordinates[
            : len(program.scale_coordinates) - len(program.likelihood_coordinates)
        ]
        multipliers = program.block_multipliers(start) if program.learns_prior else {}
        state, stream, history = adam.start(start[None]), batches(target.rows, size, generator), []
        for step_size in progress(adam.schedule(steps, learning_rate).tolist(), f"rate {rate:g}"):
            batch = target.data.take(next(stream))
            log_prior, gradient = target.prior_value_and_grad(state[:, 0])
            with torch.enable_grad():
                position = state[0, 0].detach().requires_grad_()
                weights = program.by_block(position)
                weights |= {name: weights[name] * factor for name, factor in multipliers.items()}
                product = _Dropping(by_layer, gaussian, generator)
                fit = program.noisy_log_likelihood(weights, product, position, batch) * (
                    target.rows / batch.rows
                )
                gradient += torch.autograd.grad(fit, position)[0]
            adam.update(state, gradient.index_fill_(1, held, 0.0), step_size, adam.DECAYS)
            history.append(log_prior[0] + fit.detach())
        sources, rates = _units(program, by_layer)
        draws = draws_for(self.draws, 1000, target.dim)
        return DropoutMasks(
            mean=state[0, 0].clone(),
            sources=sources,
            rates=rates,
            gaussian=gaussian,
            draws=draws,
            scheme=scheme_for(draws, target.dim, len(rates)),
            seed=draw_seed(generator),
            scales="validation",
            history=torch.stack(history),
            notes=(_NOTES[gaussian].format(rate),),
        )


class _Dropping:
    """Computes one forward pass's matrix products under inverted dropout.

    Each row has its own mask, which all the weight blocks that leave a layer share.
    """

    def __init__(self, rates: dict[str, float], gaussian: bool, generator: torch.Generator) -> None:
        self._rates, self._gaussian, self._generator = rates, gaussian, generator
        self._kept: dict[str | None, Tensor] = {}

    def __call__(self, block: WeightBlock, weights: Tensor, source: Tensor | None) -> Tensor:
        rate = self._rates.get(block.source or "")
        if rate and source is not None and block.source not in self._kept:
            self._kept[block.source] = source * self._factors(source, rate)
        return plain_product(block, weights, self._kept.get(block.source, source))

    def _factors(self, source: Tensor, rate: float) -> Tensor:
        if self._gaussian:
            noise = torch.randn(source.shape, generator=self._generator).to(source)
            return 1 + noise * (rate / (1 - rate)) ** 0.5
        return torch.rand(source.shape, generator=self._generator).to(source).ge_(rate) / (1 - rate)


def _units(program: NetworkProgram, by_layer: dict[str, float]) -> tuple[Tensor, Tensor]:
    """Return the `sources` and `rates` of `DropoutMasks`. Index 0 means never dropped."""
    sources, rates = torch.zeros(program.dim, dtype=torch.long), [0.0]
    for layer, rate in by_layer.items():
        places = len(rates) + torch.arange(program.layers.units[layer])
        rates += [rate] * len(places)
        for block in program.layers.blocks:
            if block.source == layer:
                sources[program.span(block)] = places.repeat(block.units)
    return sources, torch.tensor(rates, dtype=program.dtype)


class _Trial(NamedTuple):
    score: float
    """The mean log predictive density of the rows that set the noise."""
    rate: float
    position: Tensor


def _with_fitted_noise(
    fit: DropoutMasks, rate: float, program: NetworkProgram, target: Target
) -> _Trial:
    """Fit the noise to the target's rows, under the mixture over dropout masks."""
    scheme = scheme_for(_SCORED_DRAWS, program.dim, len(fit.rates))
    own = program.likelihood_coordinates
    draws = replace(fit, draws=_SCORED_DRAWS, scheme=scheme).sample()[0]
    heads = program.outputs(draws, target.x)[..., : program.heads]

    def log_density(position: Tensor) -> Tensor:
        outputs = torch.cat([heads, position[own].expand(*heads.shape[:2], -1)], dim=-1)
        by_draw = program.log_likelihoods(outputs, target.data)
        return log_mixture(by_draw, target.data.weight).double().sum()

    def objective(position: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            value = log_density(position.requires_grad_()) + program.log_prior(position)
            return value.detach(), torch.autograd.grad(value, position)[0]

    best = maximize(objective, fit.mean, own, steps=30) if len(own) else fit.mean
    count = target.rows if target.data.weight is None else target.data.weight.sum()
    return _Trial(float((log_density(best) / count).nan_to_num(-torch.inf)), rate, best)
