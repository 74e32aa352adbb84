"""What a conclusion is about: the mean prediction, a probability of exceeding, or a capped mean."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_mlp._internal.batching import spaced
from ppl_mlp._internal.settings import unknown
from ppl_mlp.findings import Finding
from ppl_mlp.likelihoods.cdfs import NoCdfError
from ppl_mlp.prediction import Prediction, RegressionPrediction, TaskPrediction
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows.frames import Floats, scalar

_TAIL_SHARE = 0.05
"""A result rests on the unobserved tail if that gives more than this share of it: a heuristic."""
_TAIL_DRAWS, _TAIL_ROWS = 50, 300
"""That share is measured on at most so many draws and rows, which trade its noise for time."""


@dataclass(frozen=True)
class Quantity:
    """The mean, unless one of `above` and `cap` is given: a value, or one for each target."""

    above: Any = None
    cap: Any = None

    def __post_init__(self) -> None:
        if self.above is not None and self.cap is not None:
            raise ValueError(f"Got above={self.above} and cap={self.cap}; give one of them.")

    @property
    def option(self) -> str:
        return "cap" if self.above is None else "above"

    @property
    def threshold(self) -> Any:
        return scalar(self.cap if self.above is None else self.above)

    def by_row(self, prediction: Prediction) -> dict[Hashable, Floats]:
        """Map each output or class to its ``(draws, rows)`` values. Of two classes, the second."""
        targets, chosen = prediction._targets, self._thresholds(prediction)
        if isinstance(prediction, TaskPrediction):
            each = {
                task: Quantity(**{self.option: threshold}).by_row(prediction[task])
                for task, threshold in chosen.items()
            }
            return {
                task if len(own) == 1 else f"{task}: {name}": values
                for task, own in each.items()
                for name, values in own.items()
            }
        if self.threshold is None:
            names = list(targets.classes if targets.is_labels else targets.columns)
            found = _by_name(names, prediction.function_draws)
            return {names[1]: found[names[1]]} if len(targets.classes) == 2 else found
        if not isinstance(prediction, RegressionPrediction):
            return {name: self._of_classes(prediction, label) for name, label in chosen.items()}
        thresholds = [chosen.get(name, 0.0) for name in targets.columns]
        found = _by_name(list(targets.columns), self._of_numbers(prediction, thresholds))
        return {name: found[name] for name in chosen}

    def averaged(self, prediction: Prediction, counts: Floats) -> pd.DataFrame:
        """Average the rows by their `counts`, a few at a time, into a table of draws by outputs."""
        total: dict[Hashable, Any] = {}
        for part in prediction._parts:
            rows = np.arange(part.start, part.stop)
            for name, values in self.by_row(prediction._of_rows(rows)).items():
                total[name] = total.get(name, 0.0) + values @ counts[rows]
        return pd.DataFrame(total) / counts.sum()

    def _thresholds(self, prediction: Prediction) -> dict[Hashable, Any]:
        columns = prediction._targets.columns
        if not isinstance(self.threshold, Mapping):
            return dict.fromkeys(columns, self.threshold)
        for name in set(self.threshold) - set(columns) if self.threshold else [None]:
            raise ValueError(f"{self.option}: {unknown('target', name, columns)}")
        return dict(self.threshold)

    def _of_classes(self, prediction: Any, label: Any) -> Floats:
        if self.above is None or not prediction._mixture.likelihood.is_ordered:
            raise ValueError(
                f"Got {self.option}={label!r} for the classes of "
                f"{list(prediction._targets.columns)}; it needs a numeric target, or for `above` "
                f"ordered classes. Leave it out, or name the targets: {self.option}={{target: t}}."
            )
        classes, label = pd.Index(prediction.classes.tolist()), scalar(label)
        if classes.dtype.kind in "iuf" and classes.is_monotonic_increasing and _is_number(label):
            return prediction.function_draws @ (classes.to_numpy() > label)
        place = prediction._targets.encode([label]).item()
        return prediction.function_draws @ (np.arange(len(classes)) > place)

    def _of_numbers(self, prediction: RegressionPrediction, thresholds: list[Any]) -> Floats:
        if not all(_is_number(scalar(each)) for each in thresholds):
            raise ValueError(
                f"Got {self.option}={self.threshold!r}; expected a finite number, in the target's "
                "units."
            )
        targets, likelihood = prediction._targets, prediction._mixture.likelihood
        at, floored = np.array(thresholds, float), np.array(likelihood.floored)

        def evaluated(values: Floats) -> Floats:
            encoded = torch.tensor((values - targets.loc) / targets.scale).squeeze(0)

            def of(components: Distribution) -> Tensor:
                if self.above is None:
                    return likelihood.capped_mean(components, encoded)
                shape = components.batch_shape[1:] + components.event_shape
                return 1 - likelihood.cdf(components, encoded.expand(shape))

            return prediction._gather(of, rows_axis=1)

        try:
            if self.above is not None:
                return np.where(floored & (at < 0), 1.0, np.atleast_3d(evaluated(at)))
            found = targets.decode(evaluated(at))
            if floored.any():  # Values below 0 count as 0.
                negative = targets.decode(evaluated(at.clip(max=0))) - at.clip(max=0)
                found = found - floored * negative
            return found
        except NoCdfError:
            raise ValueError(
                f"`{self.option}` needs a CDF, which the targets' distribution lacks. Give its "
                "likelihood a `cdf`, or summarise prediction.sample(n)."
            ) from None


MEAN = Quantity()


def _by_name(names: list[Hashable], draws: Floats) -> dict[Hashable, Floats]:
    return dict(zip(names, np.moveaxis(np.atleast_3d(draws), 2, 0), strict=True))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def check_tail(
    state: FitState, quantity: Quantity, prediction: Prediction, counts: Floats
) -> Iterator[Finding]:
    """Find whether censoring hid a part of the distribution that matters."""
    if "censored" not in state.encoding.rows.columns or not (state.extent and state.extent.targets):
        return
    (low, high), rows = state.extent.targets, spaced(len(counts), _TAIL_ROWS).numpy()
    prediction = prediction._of_rows(rows)._of_draws(spaced(state.draws, _TAIL_DRAWS))

    def value(of: Quantity) -> float:
        return float(of.averaged(prediction, counts[rows]).to_numpy().mean())

    if quantity.above is not None:
        (at,) = quantity._thresholds(prediction).values()
        upper = value(Quantity(above=high)) * (at > high)
        lower = (1 - value(Quantity(above=low))) * (at < low)
    else:  # Compare each tail's contribution to the mean with that of the observed range.
        within, shortfall = value(Quantity(cap=high)), low - value(Quantity(cap=low))
        upper = (value(quantity) - within) / max(within + shortfall - low, 1e-300)
        lower = shortfall / max(high - within - shortfall, 1e-300)
    if max(upper, lower) > _TAIL_SHARE:
        side, end = ("above", high) if upper > lower else ("below", low)
        yield Finding.fault("unobserved_tail", side=side, end=end, low=low, high=high)
