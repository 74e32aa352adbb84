"""Monte Carlo dropout."""

import math
from dataclasses import replace
from operator import attrgetter
from typing import Annotated, ClassVar, Literal, NamedTuple

import pydantic
import torch
from torch import Tensor

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.requirements import Requirement
from ppl_mlp._internal.settings import Auto, Count, CountOrZero, Fraction, Positive, known, settings
from ppl_mlp.density import Target
from ppl_mlp.density.networks.weights import MLPWeights
from ppl_mlp.inference import defaults
from ppl_mlp.inference.method import draw_seed
from ppl_mlp.inference.noise import Masks, draw_seeds
from ppl_mlp.inference.optim import adam
from ppl_mlp.inference.optim.batches import Batches, GradientMethod
from ppl_mlp.inference.optim.quasi_newton import maximize
from ppl_mlp.inference.optim.starts import CLOSE, LOOSE, InitScales, warm_starts
from ppl_mlp.inference.optim.stopping import some_rows
from ppl_mlp.inference.results import Approximation, DropoutMasks, scheme_for
from ppl_mlp.inference.traits import Traits
from ppl_mlp.likelihoods.observation import log_mixture
from ppl_mlp.models.layers import INPUT

_NOTES = {
    False: "Each hidden unit is dropped with probability {:g}.",
    True: "Each hidden unit has Gaussian noise, of the variance of dropout at a rate of {:g}.",
}
_SCORED_DRAWS, _SCORED_ROWS = 100, 2000
"""The masks and the most rows that score a rate. Heuristics that trade a noisier score for time."""


@settings
class Dropout(GradientMethod):
    """Units are dropped at random in training, and in prediction too (Gal and Ghahramani 2016).

    The rows of a step share one mask. The prior acts as weight decay. Learned scales are held. The
    draws come from no posterior of this model, so only held-out rows can vouch for them.

    Args:
        steps, epochs, learning_rate, batch_size: Adam's options, as in `MAP`.
        rate: The probability that a hidden unit is dropped, or an input on a skip connection.
            ``"auto"`` is the best of `trials`.
        trials: The rates that are fitted first, and scored on `fit`'s validation rows. Those rows
            also set the noise, unless the training rows show more. The final fit is on all rows.
            A `rate` that is not among them replaces them.
        starts: With 2, the trials start from whichever of a loose and a close fit validates better.
        prior_scale: The value at which the loose fit holds the prior's learned scales.
        gaussian_below: At a lower rate, units are multiplied by Gaussian noise of the same variance
            instead (Srivastava et al. 2014). ``"auto"`` is 0 for a given `rate`, and else the rate
            that drops 3 units on average.
        input_rate: The probability that an input of the first layer is dropped.
        warm_start: Adam steps without dropout, which every rate then starts from.
        draws: The number of draws behind a prediction. ``"auto"`` is 1,000, or 100 if large.
    """

    rate: Fraction | Auto = "auto"
    input_rate: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
    warm_start: CountOrZero = 1000
    draws: Count | Auto = "auto"
    trials: tuple[Fraction, ...] | Auto = "auto"
    starts: Literal[1, 2] | Auto = "auto"
    prior_scale: Positive | Auto = "auto"
    gaussian_below: Annotated[float, pydantic.Field(ge=0)] | Auto = "auto"

    requires: ClassVar[tuple[Requirement, ...]] = ()
    _defaults = defaults.dropout

    def __post_init__(self) -> None:
        GradientMethod.__post_init__(self)
        if self.rate == "auto" and not self.trials:
            raise ValueError('Got rate="auto" and no `trials` to choose it from; list some rates.')

    def _run(self, target: Target, generator: torch.Generator, progress: Progress) -> Approximation:
        network = target.program.network
        if not (isinstance(network, MLPWeights) and network.depth):
            raise ValueError("Dropout needs the hidden layers of an MLP. Use SVI or Laplace.")
        rates, loose = known(self.trials), InitScales(math.log(known(self.prior_scale)), LOOSE[1])
        if not rates:
            start = warm_starts(target, 1, self.warm_start, generator, progress, loose)[0]
            return self._train(target, network, known(self.rate), start, generator, progress)
        with target.validating(generator) as (training, validation):

            def trial(start: Tensor, rate: float) -> _Trial:
                fit = self._train(training, network, rate, start, generator, progress)
                return _with_fitted_noise(fit, rate, network, validation)

            # A loose fit may call a clean signal noise, and a close one fits real noise. The start
            # is chosen first, because all rates score alike from one that has missed the signal.
            starts = [
                warm_starts(training, 1, self.warm_start, generator, progress, each)[0]
                for each in (loose, CLOSE)[: known(self.starts)]
            ]
            start, first = max(
                ((each, trial(each, rates[0])) for each in starts), key=lambda pair: pair[1].score
            )
            trials = [first, *(trial(start, rate) for rate in rates[1:])]
        best = max((t for t in trials if self.rate in ("auto", t.rate)), key=attrgetter("score"))
        own = network.likelihood_coordinates
        final = self._train(target, network, best.rate, best.position, generator, progress)
        if len(own) and defaults.fits_scales_on_all_rows(Traits.of(target)):
            # Only by chance are a few held-out rows less noisy than the rows that were trained on.
            in_sample = _with_fitted_noise(final, best.rate, network, target)
            best = min(best, in_sample, key=attrgetter("score"))
        return replace(final, mean=final.mean.index_copy(0, own, best.position[own]))

    def _train(
        self,
        target: Target,
        network: MLPWeights,
        rate: float,
        start: Tensor,
        generator: torch.Generator,
        progress: Progress,
    ) -> DropoutMasks:
        steps, size = self.budget(target.rows)
        gaussian = rate < known(self.gaussian_below)
        moving = torch.ones_like(start).index_fill(0, network.prior_coordinates, 0.0)
        units, rates = _units(network, target.dim, rate, self.input_rate)
        state, stream, history = adam.start(start[None]), Batches(target.rows, size, generator), []
        for block in progress(adam.schedule(steps, self._rate).split(500), f"rate {rate:g}"):
            masks = Masks(draw_seeds(generator, len(block)), units, rates, gaussian)
            state, values = adam.dropout_steps(
                target, state, masks, moving, block, adam.DECAYS, stream
            )
            history.append(values)
        draws = known(self.draws)
        return DropoutMasks(
            mean=state[0, 0].clone(),
            sources=units,
            rates=rates,
            gaussian=gaussian,
            draws=draws,
            scheme=scheme_for(draws, target.dim, len(rates)),
            seed=draw_seed(generator),
            scales="validation",
            history=torch.cat(history),
            notes=(_NOTES[gaussian].format(rate),),
            chosen={"rate": rate},
        )


def _units(network: MLPWeights, dim: int, rate: float, input_rate: float) -> tuple[Tensor, Tensor]:
    """Return the `sources` and `rates` of `DropoutMasks`. Index 0 means never dropped.

    Inputs on a skip connection are dropped as hidden units are. Otherwise the fit would escape the
    noise by moving into the skip, and have no spread.
    """
    sources, rates = torch.zeros(dim, dtype=torch.long), [0.0]
    first = next(block for block in network.blocks if block.source == INPUT)
    places: dict[tuple[str | None, bool], Tensor] = {}
    for block in (block for block in network.blocks if block.source in network.layers.units):
        if (key := (block.source, block is first)) not in places:
            places[key] = len(rates) + torch.arange(block.fan_in)
            rates += [input_rate if block is first else rate] * block.fan_in
        sources[network.span(block)] = places[key].repeat(block.units)
    return sources, torch.tensor(rates, dtype=torch.float32)


class _Trial(NamedTuple):
    score: float
    """The mean log predictive density of the rows that set the noise."""
    rate: float
    position: Tensor


def _with_fitted_noise(
    fit: DropoutMasks, rate: float, network: MLPWeights, target: Target
) -> _Trial:
    """Fit the noise to the target's rows, under the mixture over dropout masks."""
    scheme = scheme_for(_SCORED_DRAWS, target.dim, len(fit.rates))
    own, rows = network.likelihood_coordinates, some_rows(target, _SCORED_ROWS)
    draws = replace(fit, draws=_SCORED_DRAWS, scheme=scheme).sample()[0]
    heads = target.program.outputs(draws, rows.x)[..., : network.heads]

    def log_density(position: Tensor) -> Tensor:
        outputs = torch.cat([heads, position[own].expand(*heads.shape[:2], -1)], dim=-1)
        by_draw = target.program.log_likelihoods(outputs, rows)
        return log_mixture(by_draw, rows.weight).double().sum()

    def objective(position: Tensor) -> tuple[Tensor, Tensor]:
        log_prior, by_prior = target.prior_value_and_grad(position[None])
        with torch.enable_grad():
            value = log_density(position.requires_grad_())
            (gradient,) = torch.autograd.grad(value, position)
        return value.detach() + log_prior[0], gradient + by_prior[0]

    # A slope of this size is about a hundredth of a standard error from the best noise.
    tolerance = 0.01 * rows.rows**0.5
    best = maximize(objective, fit.mean, own, 30, tolerance=tolerance) if len(own) else fit.mean
    count = rows.rows if rows.weight is None else rows.weight.sum()
    return _Trial(float((log_density(best) / count).nan_to_num(-torch.inf)), rate, best)
