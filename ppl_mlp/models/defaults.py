"""The rules that fill a model's ``"auto"`` fields from its training data."""

import numpy as np
import pandas as pd

from ppl_mlp.data.checks import as_numbers
from ppl_mlp.data.encoding import Labels
from ppl_mlp.models.likelihoods import Bernoulli, Categorical, Gaussian, Heteroscedastic, Likelihood

MOST_NUMBERED_CLASSES = 20

_MANY_ROWS = 3000
_MANY_TIES = 0.05
"""The chance that two rows share a target: that of about 20 equally common values."""


def hidden(inputs: pd.DataFrame) -> tuple[int, ...]:
    return (16, 16) if len(inputs) < _MANY_ROWS else (32, 32)


def likelihood(targets: pd.DataFrame, *, chose_layers: bool) -> Likelihood:
    """A user who names the layers gets the plain Gaussian likelihood that goes with them."""
    if targets.shape[1] == 1 and _holds_classes(targets.iloc[:, 0]):
        return Bernoulli() if class_count(targets) == 2 else Categorical()
    if not chose_layers:
        return Gaussian()
    columns = [np.unique(column, return_counts=True) for column in as_numbers(targets, "y").T]
    pairs = max(1, len(targets) * (len(targets) - 1))
    tied = [(counts * (counts - 1)).sum() > _MANY_TIES * pairs for _, counts in columns]
    if not any(tied):
        return Heteroscedastic(df=8)
    # Heavy tails or varying noise would put spikes of density on the few values.
    steps = [
        float(np.diff(values).min()) if coarse and len(values) > 1 else 0.0
        for (values, _), coarse in zip(columns, tied, strict=True)
    ]
    return Gaussian(rounding=steps[0] if len(steps) == 1 else tuple(steps))


def class_count(targets: pd.DataFrame) -> int:
    return len(Labels.learn(targets).classes)


def _holds_classes(column: pd.Series) -> bool:
    if column.infer_objects().dtype.kind not in "iuf":
        _refuse_stray_words(column)
        return True
    values = np.sort(column.unique())
    if len(values) <= 2:
        return True
    return (
        column.dtype.kind in "iu"
        and len(values) <= MOST_NUMBERED_CLASSES
        and values[0] in (0, 1)
        and values[-1] - values[0] == len(values) - 1
    )


def _refuse_stray_words(column: pd.Series) -> None:
    """One word among measurements must not turn every measurement into a class."""
    values = pd.Series(column.unique(), dtype=object)
    words = values[pd.to_numeric(values, errors="coerce").isna()]
    if len(values) - len(words) > MOST_NUMBERED_CLASSES and len(words):
        raise ValueError(
            f"y is mostly numbers, but also holds {words.iloc[0]!r}. Drop or correct those rows, "
            'or set likelihood="categorical" if the values are class labels.'
        )
