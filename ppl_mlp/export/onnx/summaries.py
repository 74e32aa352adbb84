"""The columns of `Prediction.to_frame`, in its order, from distributions without a row axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Distribution

from ppl_mlp.encoding.targets import Targets
from ppl_mlp.likelihoods.observation import ObservationModel
from ppl_mlp.prediction.classification import class_probabilities
from ppl_mlp.prediction.regression import mixture_moments

Summary = tuple[Tensor, NDArray[Any] | None]
"""A scalar and, if that is the position of a label, the labels."""


def summaries(
    likelihood: ObservationModel,
    targets: Targets,
    components: Distribution,
    levels: Sequence[float],
) -> list[Summary]:
    if targets.has_tasks:
        parts = zip(likelihood.parts(components), targets.parts, strict=True)
        return [each for (own, part), of in parts for each in summaries(own, of, part, levels)]
    if targets.is_pseudo:
        scores = likelihood.function(components).mean(0)
        return [(scores.argmax(), targets.classes), *_numbers(scores)]
    if targets.is_labels:
        by_draw = class_probabilities(components)
        probs = by_draw.mean(0)
        entropy = torch.special.entr(probs).sum()
        information = (entropy - torch.special.entr(by_draw).sum(-1).mean()).clamp(min=0)
        rest = _numbers(probs, entropy, information, *(_quantile(by_draw, p) for p in levels))
        return [(probs.argmax(), targets.classes), *rest]
    if not targets.is_numeric:
        by_draw = likelihood.function(components)
        return _numbers(by_draw.mean(0), *(_quantile(by_draw, level) for level in levels))
    mean, epistemic, aleatoric = mixture_moments(likelihood, components).reshape(3, -1)
    loc, scale = mean.new_tensor(targets.loc), mean.new_tensor(targets.scale)
    floor = mean.new_tensor(np.where(likelihood.floored, 0.0, -np.inf))
    bounds = [likelihood.quantile(components, level).flatten() for level in levels]
    mean, *bounds = ((each * scale + loc).maximum(floor) for each in (mean, *bounds))
    sds = (epistemic + aleatoric).sqrt() * scale, epistemic.sqrt() * scale
    return _numbers(torch.stack([mean, *sds, *bounds], dim=1))


def _numbers(*tensors: Tensor) -> list[Summary]:
    return [(value, None) for each in tensors for value in each.flatten().unbind()]


def _quantile(by_draw: Tensor, level: float) -> Tensor:
    """Interpolate between the order statistics, as NumPy does."""
    below, share = divmod(level * (len(by_draw) - 1), 1)
    if level > 0.5:  # A partial sort is quicker from the nearer end.
        return -_quantile(-by_draw, 1 - level)
    lowest = by_draw.topk(min(int(below) + 2, len(by_draw)), dim=0, largest=False).values
    return lowest[int(below)] * (1 - share) + lowest[-1] * share
