"""Which rows to try next: to find an optimum, or to learn the most."""

import numbers
from typing import Any

import numpy as np
import pandas as pd
import scipy  # It imports each subpackage when that is first used.
import torch
from numpy.typing import NDArray

from ppl_mlp._internal.settings import unknown
from ppl_mlp.conclusions.quantities import MEAN
from ppl_mlp.prediction import Prediction, RegressionPrediction, TaskPrediction
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows.frames import Floats

_GOALS = ("max", "min", "learn")


def suggest(state: FitState, candidates: Any, n: int, goal: str, seed: int) -> NDArray[np.intp]:
    if goal not in _GOALS:
        raise ValueError(unknown("goal", goal, _GOALS))
    batch = state.predict_or_rate(candidates)._batch
    keys = [k for k in (batch.x.flatten(1), *batch.conditions, batch.unseen) if k is not None]
    first = np.flatnonzero(~pd.DataFrame(np.column_stack(keys)).duplicated())
    if not isinstance(n, numbers.Integral) or not 1 <= n <= len(first):
        raise ValueError(
            f"Got n={n!r}; expected a whole number from 1 to the {len(first)} distinct candidates."
        )
    if state.encoding.targets.is_pseudo:
        raise ValueError(
            'The hinge gives no probabilities to act on; use likelihood="categorical".'
        )
    prediction = state.predict_encoded(batch.take(torch.from_numpy(first)))
    draws = list(MEAN.by_row(prediction).values())
    if goal == "learn":
        if state.draws == 1:
            raise ValueError(
                "A single point has no uncertainty to reduce. Fit by a sampler or Laplace."
            )
        return first[_most_informative(np.stack(draws), _noise(prediction), n)]
    if len(draws) > 1:
        raise ValueError(
            f"goal={goal!r} needs one number to optimise: a single target, or two classes."
        )
    sign, seen = (1 if goal == "max" else -1), state.extent and state.extent.targets
    values, chosen = sign * draws[0], []
    if seen and state.draws > 1:
        best = max(sign * each for each in seen)
        chosen.append(int(_log_expected_improvement(values, best).argmax()))
    for draw in np.random.default_rng(seed).integers(len(values), size=n - len(chosen)):
        free = np.delete(np.arange(values.shape[1]), chosen)
        chosen.append(int(free[values[draw, free].argmax()]))
    return first[chosen]


def _log_expected_improvement(values: Floats, best: float) -> Floats:
    """Treat each candidate's draws as Gaussian (Jones, Schonlau and Welch 1998).

    The logarithm still ranks candidates that no draw takes past `best`.
    """
    sd = values.std(0) + 1e-300
    z = ((values.mean(0) - best) / sd).clip(-1e4, 1e4)
    low = z.clip(max=0)
    mills = np.sqrt(np.pi / 2) * scipy.special.erfcx(-low / np.sqrt(2))
    below = scipy.stats.norm.logpdf(low) + np.log1p(low * mills)
    above = np.log(z.clip(min=0) * scipy.special.ndtr(z) + scipy.stats.norm.pdf(z.clip(min=0)))
    return np.log(sd) + np.where(z < 0, below, above)


def _noise(prediction: Prediction) -> Floats:
    """Return the variance of an observation around the function, as ``(outputs, rows)``."""
    if isinstance(prediction, TaskPrediction):
        return np.concatenate([_noise(prediction[task]) for task in prediction])
    if isinstance(prediction, RegressionPrediction):
        return prediction.aleatoric_std.reshape(len(prediction), -1).T ** 2
    return np.stack([(p * (1 - p)).mean(0) + 1e-6 for p in MEAN.by_row(prediction).values()])


def _most_informative(draws: Floats, noise: Floats, n: int) -> NDArray[np.intp]:
    """Choose greedily by information gain, ``log(1 + epistemic / noise variance) / 2``.

    `draws` is ``(outputs, draws, rows)``. After each choice they shrink as a Gaussian posterior
    would on observing that row (MacKay 1992), so a batch avoids rows that tell the same thing.
    """
    spread, chosen = (draws - draws.mean(1, keepdims=True)) / draws.shape[1] ** 0.5, list[int]()
    for _ in range(n):
        variance = np.square(spread).sum(1)
        gain = np.log1p(variance / noise).sum(0)
        gain[chosen] = -np.inf
        chosen.append(row := int(gain.argmax()))
        own, total = spread[:, :, row, None].copy(), (variance + noise)[:, row, None, None]
        spread -= own * (own.mT @ spread) / (total + np.sqrt(total * noise[:, row, None, None]))
    return np.array(chosen)
