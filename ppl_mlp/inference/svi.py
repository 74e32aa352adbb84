"""Mean-field variational inference: Bayes by backprop."""

import itertools
import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ppl_mlp.inference import adam
from ppl_mlp.inference.batches import Batches, batches
from ppl_mlp.inference.method import draw_seed
from ppl_mlp.inference.results import Approximation, MeanField
from ppl_mlp.inference.starts import CLOSE, LOOSE, warm_starts
from ppl_mlp.progress import Progress
from ppl_mlp.settings import Count, CountOrZero, Positive, settings
from ppl_mlp.target import NetworkProgram, Target, inner_loop

_LARGEST_FULL_BATCH = 4096
_TEMPERED_TRIALS = ((0.3, LOOSE), (0.3, CLOSE), (0.1, CLOSE))
_FEWEST_TO_VALIDATE = 20
_CLEAR_GAIN = 0.15
"""In nats a validation row."""
_INITIAL_SD = 0.01
_GAUSSIAN_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


@settings
class SVI:
    """Independent Gaussians ``w = mu + softplus(rho) * eps`` (Blundell et al. 2015).

    Adam maximises ``E[log likelihood] - kl_weight * KL(q, prior)``. Learned scales and noise get
    Gaussians too, on their logarithms.

    Args:
        steps: Adam steps.
        learning_rate: Adam's first rate; it falls to zero along a cosine.
        batch_size: Rows in a step. ``"auto"`` takes up to 4,096, and None takes all.
        samples: Draws of the weights in a step.
        kl_weight: Below 1, the posterior is tempered: narrower than Bayes' rule gives.
            ``"auto"`` is 1, unless validation rows show that a network then underfits. With
            more weights than rows, the ELBO's best mean-field fit can be a constant.
        warm_start: Adam steps towards the mode that set the first `mu`.
        draws: The number of draws behind a prediction.
    """

    steps: Count = 20_000
    learning_rate: Positive = 0.003
    batch_size: Count | Literal["auto"] | None = "auto"
    samples: Count = 1
    kl_weight: Positive | Literal["auto"] = "auto"
    warm_start: CountOrZero = 1000
    draws: Count = 1000

    def run(
        self, target: Target, *, generator: torch.Generator, progress: Progress
    ) -> Approximation:
        if self.kl_weight == "auto" and (trial := self._try_tempering(target, generator, progress)):
            # Going on from the validated fit keeps to its optimum; a new start may find another.
            return self._fit(target, trial.kl_weight, trial.mean[None], generator, progress)
        start = warm_starts(target, 1, self.warm_start, generator, progress)
        kl_weight = 1.0 if self.kl_weight == "auto" else self.kl_weight
        return self._fit(target, kl_weight, start, generator, progress)

    def _try_tempering(
        self, target: Target, generator: torch.Generator, progress: Progress
    ) -> MeanField | None:
        """The tempered fit that does best on validation rows, if it clearly beats the plain one."""
        program = target.program
        deep = isinstance(program, NetworkProgram) and program.layers.hidden
        if not deep or not _FEWEST_TO_VALIDATE <= target.rows < 4 * target.dim:
            return None
        fits, scores = [], []
        with target.validating(generator) as (training, validation):
            for weight, closeness in ((1.0, LOOSE), *_TEMPERED_TRIALS):
                start = warm_starts(training, 1, self.warm_start, generator, progress, closeness)
                fits.append(self._fit(training, weight, start, generator, progress))
                scores.append(validation.log_likelihood(fits[-1].sample()[0]).logsumexp(0))
        best = int(torch.stack(scores).mean(1).nan_to_num(-torch.inf).argmax())
        gain = scores[best] - scores[0]
        return fits[best] if gain.mean() > max(_CLEAR_GAIN, gain.std() / len(gain) ** 0.5) else None

    def _fit(
        self,
        target: Target,
        kl_weight: float,
        mu: Tensor,
        generator: torch.Generator,
        progress: Progress,
    ) -> MeanField:
        rho = torch.full_like(mu, math.log(math.expm1(_INITIAL_SD)))
        state, history = adam.start(torch.cat([mu, rho], dim=1)), []
        size = _LARGEST_FULL_BATCH if self.batch_size == "auto" else self.batch_size or target.rows
        rows = batches(target.rows, size, generator)
        for rates in progress(adam.schedule(self.steps, self.learning_rate).split(100), "fitting"):
            noise = torch.randn(len(rates), self.samples, target.dim, generator=generator).to(mu)
            arguments = (target, state, noise, rates, adam.DECAYS, 1 / kl_weight)
            if size < target.rows:
                state, values = _minibatch_steps(*arguments, rows)
            else:
                state, values = elbo_steps(*arguments)
            history.append(kl_weight * values)
        mean, rho = state[0, 0].chunk(2)
        return MeanField(
            mean=mean.clone(),
            sd=softplus(rho),
            draws=self.draws,
            seed=draw_seed(generator),
            scales="fitted",
            kl_weight=kl_weight,
            history=torch.cat(history),
        )


def elbo_and_gradient(
    target: Target, parameters: Tensor, noise: Tensor, weight: float, rows: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """An unbiased estimate, for `parameters` ``(mu, rho)`` and `noise` ``(samples, dim)``.

    The likelihood counts `weight` times, which is the KL weight's inverse.
    """
    mu, rho = parameters.chunk(2)
    sd = softplus(rho)
    value, gradient = target.value_and_grad(mu + sd * noise, rows=rows, weight=weight)
    by_rho = ((gradient * noise).mean(0) + 1 / sd) * rho.sigmoid()
    entropy = sd.log().sum() + len(sd) * _GAUSSIAN_ENTROPY
    return value.mean() + entropy, torch.cat([gradient.mean(0), by_rho])


def _minibatch_steps(
    target: Target,
    state: Tensor,
    noise: Tensor,
    rates: Tensor,
    decays: tuple[float, float],
    weight: float,
    stream: Batches,
) -> tuple[Tensor, Tensor]:
    state, values = state.clone(), []
    for eps, rate, rows in zip(noise, rates.tolist(), stream, strict=False):
        value, gradient = elbo_and_gradient(target, state[0, 0], eps, weight, rows)
        adam.update(state, gradient[None], rate, decays)
        values.append(value)
    return state, torch.stack(values)


@inner_loop
def elbo_steps(
    target: Target,
    state: Tensor,
    noise: Tensor,
    rates: Tensor,
    decays: tuple[float, float],
    weight: float,
) -> tuple[Tensor, Tensor]:
    """One full-batch Adam step for each rate. Returns the new state and each step's ELBO."""
    return _minibatch_steps(target, state, noise, rates, decays, weight, itertools.repeat(None))
