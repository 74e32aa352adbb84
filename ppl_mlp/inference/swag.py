"""Stochastic weight averaging with a Gaussian (SWAG)."""

import math
from itertools import count
from typing import ClassVar

import torch
from torch import Tensor

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.requirements import Requirement
from ppl_mlp._internal.settings import Auto, Count, CountOrZero, Positive, known, settings
from ppl_mlp.density import Target
from ppl_mlp.inference import defaults
from ppl_mlp.inference.curvature.spectrum import largest_eigenvalue
from ppl_mlp.inference.map import ModeSearch
from ppl_mlp.inference.method import draw_seed
from ppl_mlp.inference.optim.batches import Batches, IndependentBatches
from ppl_mlp.inference.optim.descent import sgd_steps
from ppl_mlp.inference.results import Approximation, LowRank, scheme_for

_BATCHES_FOR_NOISE, _ROWS_FOR_CURVATURE = 30, 1000
_SNAPSHOTS_EACH = 10
"""The moments take this many snapshots for each one that the low-rank part keeps."""


@settings
class SWAG(ModeSearch):
    """A Gaussian fitted to the iterates of SGD at a constant rate (Maddox et al. 2019).

    SGD starts from `MAP`'s mode, with its learned scales and noise held. The covariance is half the
    iterates' variances plus half the sample covariance of a few snapshots. Its size follows the
    rate and the batch size, so it is no posterior of this model.

    Args:
        optimizer, steps, epochs, learning_rate, batch_size, tau, polish, starts, rounds: As in
            `MAP`, to find the mode.
        sgd_steps: The steps of SGD, of which the first tenth are dropped.
        sgd_rate: Multiplies the mean gradient per row. ``"auto"`` is the rate at which the iterates
            spread most like a posterior (Mandt, Hoffman and Blei 2017), up to 1 / lambda_max.
        trials: The most runs of SGD. The first is at that estimated rate and each later one at a
            third of the last, until one stays near the mode. A given `sgd_rate` is the final run's.
        sgd_batch_size: Rows in a step. ``"auto"`` is a tenth of them, up to 32, or 128 if large.
        rank: The snapshots in the low-rank part. They are spread over the whole run.
        draws: The number of draws behind a prediction. ``"auto"`` is 1,000, or 100 if large.
    """

    sgd_steps: Count = 3000
    sgd_rate: Positive | Auto = "auto"
    sgd_batch_size: Count | Auto = "auto"
    trials: CountOrZero | Auto = "auto"
    rank: Count = 20
    draws: Count | Auto = "auto"

    requires: ClassVar[tuple[Requirement, ...]] = ("independent rows",)
    _defaults = defaults.swag

    def _run(self, target: Target, generator: torch.Generator, progress: Progress) -> Approximation:
        size, trials, draws = known(self.sgd_batch_size), known(self.trials), known(self.draws)
        if target.program.needs_all_rows:
            raise ValueError(
                "SWAG's spread comes from minibatches, and a minibatch would change this model: "
                "its prior, a factor or a scale depends on the rows. Use Laplace or a sampler."
            )
        if size >= target.rows or self.sgd_steps < 2 * self.rank or self.rank < 2:
            raise ValueError(
                f"SWAG needs a `sgd_batch_size` below the {target.rows} rows, since its spread "
                "comes from minibatches, a `rank` of at least 2, and twice as many `sgd_steps`."
            )
        (mode,), scales, history = self._find_modes(target, 1, generator, progress)
        # Shuffled epochs would cancel the noise that the spread comes from.
        stream = IndependentBatches(target.rows, size, generator)
        mode = mode.to(target.x)
        moving = torch.zeros_like(mode).index_fill(0, target.program.linear, 1.0)
        given = None if self.sgd_rate == "auto" else self.sgd_rate
        rate = given if given and not trials else _matching_rate(target, mode, stream, generator)
        for trial in count(1):
            rate = given if given and trial >= trials else rate
            mean, variance, snapshots = self._walk(target, mode, rate * moving, stream, progress)
            is_stable = _is_stable(target, mode, mean, variance)
            if trial >= trials or (is_stable and not given):
                break
            rate /= 3
        return LowRank(
            mean=mean,
            sd=(variance / 2).sqrt(),
            factors=(snapshots - mean) / math.sqrt(2 * (len(snapshots) - 1)),
            draws=draws,
            scheme=scheme_for(draws, target.dim, target.dim + len(snapshots)),
            seed=draw_seed(generator),
            scales=scales,
            history=history,
            notes=(f"SWAG's spread is that of SGD at a rate of {rate:.2g}, on batches of {size}.",),
            problems=() if is_stable else ("SGD left the mode, or diverged. Lower `sgd_rate`.",),
            chosen={} if given else {"sgd_rate": rate, "trials": trial},
        )

    def _walk(
        self, target: Target, mode: Tensor, rates: Tensor, stream: Batches, progress: Progress
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the iterates' mean and variance, and `rank` of them."""
        dropped = self.sgd_steps // 10
        gap = max(1, (self.sgd_steps - dropped) // (self.rank * _SNAPSHOTS_EACH))
        snapshots, rates = (self.sgd_steps - dropped) // gap, rates / target.rows
        position = sgd_steps(target, mode, rates, 1, dropped, stream)[0] if dropped else mode
        (total, squares), kept = mode.new_zeros(2, len(mode)), []
        for _ in progress(range(self.rank), "averaging"):
            iterates = sgd_steps(target, position, rates, snapshots // self.rank, gap, stream)
            position, moved = iterates[-1].clone(), iterates - mode
            total, squares = total + moved.sum(0), squares + moved.square().sum(0)
            kept.append(position)
        seen = self.rank * (snapshots // self.rank)
        variance = (squares / seen - (total / seen).square()).clamp(min=0)
        return mode + total / seen, variance, torch.stack(kept)


def _matching_rate(
    target: Target, mode: Tensor, stream: Batches, generator: torch.Generator
) -> float:
    linear, variance = target.program.linear, 0.0
    for _ in range(_BATCHES_FOR_NOISE):  # The mean gradient is 0 at the mode.
        gradient = target.value_and_grad(mode[None], rows=next(stream))[1][0, linear]
        variance += float(gradient.double().square().mean()) / _BATCHES_FOR_NOISE
    rows = torch.randperm(target.rows, generator=generator)[:_ROWS_FOR_CURVATURE]
    steepest = largest_eigenvalue(target, mode, linear, rows)
    return min(2 * target.rows / (variance + 1e-30), 1 / max(steepest, 1e-30))


def _is_stable(target: Target, mode: Tensor, mean: Tensor, variance: Tensor) -> bool:
    """Say whether `mean` is as likely as a posterior draw, which loses half a nat a coordinate."""
    here, there = target.value_and_grad(torch.stack([mode, mean]))[0]
    return bool(variance.isfinite().all() and there > here - 10 - min(target.dim, target.rows) / 2)
