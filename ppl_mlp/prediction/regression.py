"""Predictions of numbers."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution

from ppl_mlp._internal.batching import chunks
from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp.encoding.targets import Numbers
from ppl_mlp.likelihoods.cdfs import NoCdfError
from ppl_mlp.likelihoods.moments import sample, variance
from ppl_mlp.likelihoods.observation import ObservationModel
from ppl_mlp.prediction.base import Columns, Prediction, tails
from ppl_mlp.rows.frames import Floats

_SAMPLES = 20_000
"""Without a CDF, each row takes this many samples. A probability's error is then 0.0035 at most."""
_FEWEST_BEYOND = 10
"""A quantile with fewer samples beyond it would say more about their number than about the tail."""


class RegressionPrediction(Prediction):
    """Each summary has shape ``(rows,)`` for one output and ``(rows, outputs)`` for several."""

    _targets: Numbers

    @property
    def mean(self) -> Floats:
        return self._decode(self._moments[:1])[0]

    @property
    def std(self) -> Floats:
        """Return a new observation's sd, ``sqrt(epistemic_std**2 + aleatoric_std**2)``."""
        return np.hypot(self.epistemic_std, self.aleatoric_std)

    @property
    def epistemic_std(self) -> Floats:
        """Return the function's posterior sd: the epistemic uncertainty, which data reduce."""
        return self._targets.rescale(np.sqrt(self._moments[1:2]))[0]

    @property
    def aleatoric_std(self) -> Floats:
        """Return the sd of the noise around the function, as the root of its mean variance."""
        return self._targets.rescale(np.sqrt(self._moments[2:]))[0]

    @property
    def function_draws(self) -> Floats:
        return self._decode(self._gather(self._mixture.likelihood.function, rows_axis=1))

    def cdf(self, values: ArrayLike) -> Floats:
        frame = self._by_row(values)
        if any(dtype.kind not in "biuf" for dtype in frame.infer_objects().dtypes):
            raise ValueError(f"Got values such as {frame.iloc[0].tolist()}; expected numbers.")
        encoded = torch.tensor((frame.to_numpy(float) - self._targets.loc) / self._targets.scale)

        def below(rows: slice, components: Distribution) -> Tensor:
            shape = components.batch_shape[1:] + components.event_shape
            return self._mixture.likelihood.mixture_cdf(components, encoded[rows].reshape(shape))

        def share_below(rows: slice, samples: Floats) -> Floats:
            return (samples <= encoded[rows].numpy().reshape(samples.shape[1:])).mean(0)[None]

        is_below_floor = (frame.to_numpy(float) < 0) & np.array(self._mixture.likelihood.floored)
        try:
            found = self._join(below, rows_axis=0)
        except NoCdfError:
            found = self._from_samples(share_below)[0]
        return (found.reshape(encoded.shape) * ~is_below_floor).reshape(encoded.squeeze(1).shape)

    def quantile(self, q: ArrayLike) -> Floats:
        """Return the `q` quantile of a new observation. Several levels add a first axis."""
        levels = np.asarray(q, dtype=float)
        if levels.ndim > 1 or not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"Got q={q!s}; expected levels strictly between 0 and 1, like 0.05.")
        values = self._decode(self._quantiles(levels.ravel()))
        return values if levels.ndim else values[0]

    def _fused(self, levels: ArrayLike, *, moments: bool) -> Floats | None:
        """Return the moments and the quantiles in one array, if the mixture has a quick way."""
        summaries = getattr(self._mixture, "summaries", None)
        return summaries and summaries(self._batch, np.asarray(levels, float), moments)

    def _quantiles(self, levels: Floats) -> Floats:
        if (found := self._fused(levels, moments=False)) is not None:
            return found[3:]

        def quantiles(components: Distribution) -> Tensor:
            return torch.stack([self._mixture.likelihood.quantile(components, p) for p in levels])

        try:
            return self._gather(quantiles, rows_axis=1)
        except NoCdfError:
            if (np.minimum(levels, 1 - levels) < (least := _FEWEST_BEYOND / _SAMPLES) - 1e-9).any():
                raise ValueError(
                    "The targets' distribution has no CDF, so its quantiles come from samples, and "
                    f"their levels must lie between {least} and {1 - least}. For others, take "
                    "quantiles of a larger prediction.sample(n)."
                ) from None
        return self._from_samples(lambda _, y: np.quantile(y, levels, 0, method="inverted_cdf"))

    def _from_samples(self, summary: Callable[[slice, Floats], Floats]) -> Floats:
        """Summarise seeded, encoded samples, from ``(n, rows, ...)`` to ``(k, rows, ...)``."""
        repeats, found = math.ceil(_SAMPLES / self._mixture.draws), []
        with isolated(0), unvalidated():
            for rows in chunks(len(self), _SAMPLES * self._mixture.columns, 2**23):
                samples = sample(self._mixture.components(self._batch.take(rows)), repeats)
                found.append(summary(rows, samples.flatten(0, 1).double().numpy()))
        return np.concatenate(found, axis=1)

    def interval(self, level: float = 0.9) -> tuple[Floats, Floats]:
        """Return the central interval that covers a new observation with probability `level`."""
        low, high = self.quantile(tails(level))
        return low, high

    def _summaries(self, level: float) -> Columns:
        if (both := self._fused(tails(level), moments=True)) is not None:
            vars(self)["_moments"] = both[:3]
        lower, upper = self.interval(level) if both is None else self._decode(both[3:])
        found = {"mean": self.mean, "std": self.std, "epistemic_std": self.epistemic_std}
        found |= {"lower": lower, "upper": upper}
        if lower.ndim == 1:
            return found
        columns = enumerate(self._targets.columns)
        return {f"{c}_{name}": values[:, i] for i, c in columns for name, values in found.items()}

    @cached_property
    def _moments(self) -> Floats:
        if (found := self._fused([], moments=True)) is not None:
            return found[:3]
        return self._gather(partial(mixture_moments, self._mixture.likelihood), rows_axis=1)


def mixture_moments(likelihood: ObservationModel, components: Distribution) -> Tensor:
    """Stack the mean, the epistemic variance and the aleatoric variance."""
    means = likelihood.function(components)
    mean = means.mean(0)
    return torch.stack([mean, (means - mean).square().mean(0), variance(components).mean(0)])
