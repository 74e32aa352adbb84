"""The rules that fill a model's ``"auto"`` fields from its training data."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from ppl_mlp.encoding.outliers import without_wild
from ppl_mlp.encoding.targets import Labels, Targets
from ppl_mlp.likelihoods import OPEN, Gamma, Hurdle, Likelihood, NegativeBinomial, Tasks
from ppl_mlp.likelihoods.classes import Bernoulli, Categorical, Ordinal
from ppl_mlp.likelihoods.continuous import Gaussian, Heteroscedastic, StudentT
from ppl_mlp.likelihoods.positive import Weibull
from ppl_mlp.likelihoods.proportions import Binomial
from ppl_mlp.likelihoods.support import SUPPORTS, Support
from ppl_mlp.likelihoods.warped import Warp, Warped
from ppl_mlp.models.auto.pilot import Pilot
from ppl_mlp.rows.frames import Floats, as_numbers, is_ordered

MOST_NUMBERED_CLASSES = 20
"""Consecutive integers count as classes up to this many values.

It is a heuristic: a higher limit would take more counts and grades for class labels.
"""

_MANY_ROWS = 3000
"""From this many rows the default layers double in width, a heuristic trade of time for fit."""
_ROWS_IF_EXACT, _INPUTS_IF_EXACT, _UNEXPLAINED_IF_EXACT = 600, 16, 0.2
"""Wider layers also help a nearly exact function: enough rows, few inputs, little noise."""
_FEWEST_FREQUENCIES, _MOST_FREQUENCIES, _MOST_EMBEDDING_WEIGHTS = 4, 48, 256
_FEWEST_TO_WARP, _GAIN_TO_WARP = 10, 0.03
"""A warp needs this many distinct targets, and this gain in log density for each row."""
_ROWS_TO_VARY_NOISE = 100
"""With fewer rows, a noise that varies explains away the function's own peaks."""
_NOISE_BOUNDS, _NEARLY_EXACT = (0.5, 1.5), 0.1
"""A function that leaves less than this share of the variance gets the lower bound."""
_MANY_TIES = 0.05
"""Targets count as rounded if two rows share a value with a higher probability than this.

It is a heuristic, and is the probability that 20 equally common values give.
"""


def hidden(
    pilot: Pilot, rows: int, targets: pd.DataFrame, likelihood: Likelihood
) -> tuple[int, ...]:
    """Widen the layers for many rows, or for a nearly exact function of a few inputs."""
    wide = rows >= _MANY_ROWS
    may_be_exact = rows >= _ROWS_IF_EXACT and pilot.inputs <= _INPUTS_IF_EXACT
    if may_be_exact and not wide and likelihood.is_symmetric:
        wide = pilot.unexplained(_responses(targets, likelihood)[:, 0]) < _UNEXPLAINED_IF_EXACT
    return (32, 32) if rows >= _MANY_ROWS else (32, 8) if wide else (16, 16)


def embedding(rows: int, embeddable: int) -> tuple[int, int]:
    """Return the frequencies and the channels, from about one weight for every three rows."""
    most = _MOST_EMBEDDING_WEIGHTS * (2 if rows >= _MANY_ROWS else 1)
    each = min(rows // 3, most) // max(1, embeddable)
    # A lone input has no other to interact with, which is what a second channel is for.
    channels = 2 if embeddable > 1 and each >= 4 * _FEWEST_FREQUENCIES else 1
    each = min(each // channels, _MOST_FREQUENCIES)
    return each if embeddable and each >= _FEWEST_FREQUENCIES else 0, channels


def with_noise_bound(pilot: Pilot, targets: pd.DataFrame, likelihood: Likelihood) -> Likelihood:
    """Let a noise vary only as far as the pilot's errors do.

    A free noise takes whatever is hard to fit for noise, and the mean suffers, most of all where
    the function is nearly exact. Along a single input, the rows lie close enough to tell the two.
    """
    noise = likelihood.inner
    if not isinstance(noise, Heteroscedastic) or pilot.inputs == 1:
        return likelihood
    each = _responses(targets, likelihood).T
    spread = max(pilot.noise_spread(y) * (pilot.unexplained(y) > _NEARLY_EXACT) for y in each)
    bound = round(float(np.clip(3 * spread, *_NOISE_BOUNDS)), 1)
    # A tight bound means little evidence, so the prior then also shrinks to a constant noise.
    noise = replace(noise, bound=bound, gain=round(min(1.0, bound**3), 3))
    return replace(likelihood, base=noise) if isinstance(likelihood, Warped) else noise


def _responses(targets: pd.DataFrame, likelihood: Likelihood) -> Floats:
    return likelihood.response(torch.tensor(as_numbers(targets, "y"))).numpy()


def warped(pilot: Pilot, targets: pd.DataFrame, base: Likelihood) -> Likelihood:
    """Warp a target that is never negative, if the pilot fits it clearly better so."""
    y = as_numbers(targets, "y")[:, 0]
    if y.min() < 0 or len(np.unique(y)) < _FEWEST_TO_WARP:
        return base
    # Outliers are capped, so that one alone cannot decide for a warp.
    usual = np.minimum(y, np.nanmax(without_wild(y[:, None], pilot.weight)))
    # Widths below the smaller gaps would put a spike of density on ties at the lowest value.
    gaps = y[y > y.min()] - y.min()
    widths = np.geomspace(np.quantile(gaps, 0.1), 4 * np.median(gaps), 6)
    warps = [Warp.learn(y, width=width) for width in widths]
    warped = (warp.forward(torch.tensor(usual)) for warp in warps)
    scores = [pilot.log_density(image.numpy(), log_slope.numpy()) for image, log_slope in warped]
    gain = max(scores) - pilot.log_density(usual, np.zeros(len(y)))
    if not gain > max(_GAIN_TO_WARP, 3 / pilot.rows):
        return base
    best = warps[int(np.argmax(scores))]
    if rounding := getattr(base, "rounding", 0):  # The step shrinks with the warp's slope.
        slope = float(best.forward(torch.tensor(np.median(y)))[1].exp())
        base = Gaussian(rounding=slope * rounding)
    return Warped(base, **best._asdict())


def likelihood(
    given: Any, targets: pd.DataFrame, weight: Floats | None = None, *, chose_layers: bool
) -> Likelihood:
    """Resolve the likelihood that was `given`, or choose one for ``"auto"``, from the targets."""
    weight = np.ones(len(targets)) if weight is None else weight
    if given == "auto" and (kinds := _by_kind(targets)):
        given = kinds
    elif given == "classification":
        given = _for_classes(targets)
    elif given in OPEN:
        given = _for_numbers(targets, weight, chose_layers)
    if isinstance(given, Tasks):
        _check_tasks(given, targets)
        each = [
            likelihood(own, y, weight[present], chose_layers=chose_layers)
            for own, y, present in given.split(targets)
        ]
        return replace(given, likelihoods=tuple(each))
    return given.resolve(targets)


def for_row_options(
    given: Any, targets: pd.DataFrame, options: Collection[str], *, chose_layers: bool
) -> Any:
    """Choose an open likelihood that suits the per-row options. Leave any other as it is."""
    if "trials" in options and given in OPEN:
        return Binomial()
    if given not in OPEN or given == "classification" or targets.dtypes.iloc[0].kind not in "iuf":
        return given
    if "exposure" in options:
        support = SUPPORTS.get(given) or Support.of(as_numbers(targets, "y"))
        if not support.fractions:
            return NegativeBinomial()
        amounts = Weibull() if "censored" in options else Gamma()  # A censored gamma is slow.
        return Hurdle(amounts, link="poisson") if support.zeros or support.negatives else amounts
    if "censored" in options:  # Rows at the limit tie, and Gaussian tails have a closed form.
        return Heteroscedastic() if chose_layers else Gaussian()
    return given


def hint(targets: pd.DataFrame, encoding: Targets) -> str:
    """Say how to overrule the guess at a task, where a few whole numbers leave it in doubt."""
    y = targets.iloc[:, 0]
    if targets.shape[1] > 1 or y.dtype.kind not in "iuf" or (y % 1).any():
        return ""
    counts = y.value_counts().sort_index().to_numpy()
    if not 3 <= len(counts) <= min(MOST_NUMBERED_CLASSES, len(y) / 2):
        return ""
    other = "regression" if encoding.is_labels else "classification"
    told = f' To overrule that: likelihood="{other}", or --task {other}.'
    # Labels are often equally common.
    if not encoding.is_labels or counts.max() < 2 * counts.min():
        return told
    if y.min() == 0 and counts[-1] < counts.max() / 4:
        return f'{told} They look like counts: try likelihood="poisson" or "negative_binomial".'
    return f'{told} They look like grades; if they have an order, use likelihood="ordinal".'


def _check_tasks(tasks: Tasks, targets: pd.DataFrame) -> None:
    if len(tasks.columns) != targets.shape[1] or set(tasks.columns) != set(targets.columns):
        raise ValueError(
            f"The likelihoods are for the columns {list(tasks.columns)}, but y has "
            f'{targets.columns.tolist()}. Give each column one; "auto" will do.'
        )
    for column in targets.columns[targets.isna().all()]:
        raise ValueError(f"The task {column!r} has no target in any training row; leave it out.")


def _by_kind(targets: pd.DataFrame) -> Likelihood | None:
    """Choose a likelihood from the targets' types, or return None if all are measurements."""
    if targets.shape[1] == 1:
        return _for_classes(targets) if _holds_classes(targets.iloc[:, 0]) else None
    if targets.isin([0, 1]).all(axis=None):
        return Bernoulli()
    if any(dtype.kind not in "iuf" for dtype in targets.infer_objects().dtypes):
        return Tasks(columns=tuple(targets.columns), likelihoods=("auto",) * targets.shape[1])
    return None


def _for_classes(targets: pd.DataFrame) -> Likelihood:
    if targets.shape[1] == 1:
        if is_ordered(column := targets.iloc[:, 0]) and len(column.cat.categories) > 2:
            return Ordinal()
        return Bernoulli() if len(Labels.learn(targets).classes) == 2 else Categorical()
    if targets.isin([0, 1]).all(axis=None):
        return Bernoulli()
    return Tasks(columns=tuple(targets.columns), likelihoods=("classification",) * targets.shape[1])


def _for_numbers(targets: pd.DataFrame, weight: Floats, chose_layers: bool) -> Likelihood:
    """Choose the noise of real targets. If the user set `hidden`, it is plain Gaussian."""
    if not chose_layers:
        return Gaussian()
    columns = [np.unique(column, return_inverse=True) for column in as_numbers(targets, "y").T]
    counts = weight / min(1.0, weight.mean())  # Weights that are shares do not make rows fewer.
    pairs = max(1, counts.sum() * (counts.sum() - 1))
    totals = [np.bincount(codes, counts) for _, codes in columns]
    tied = [(each * (each - 1)).sum() > _MANY_TIES * pairs for each in totals]
    if not any(tied):
        return Heteroscedastic(df=8) if len(targets) >= _ROWS_TO_VARY_NOISE else StudentT(df=8)
    # Heavy tails or varying noise would put spikes of density on the few values.
    steps = [
        float(np.diff(values).min()) if coarse and len(values) > 1 else 0.0
        for (values, _), coarse in zip(columns, tied, strict=True)
    ]
    return Gaussian(rounding=steps[0] if len(steps) == 1 else tuple(steps))


def _holds_classes(column: pd.Series) -> bool:
    if column.dtype.kind in "Mm":
        raise ValueError("y holds dates or durations; turn them into numbers, such as days.")
    if column.infer_objects().dtype.kind not in "iuf":
        _refuse_stray_words(column)
        return True
    values = np.sort(column.unique())
    if len(values) == 1:
        raise ValueError(
            f"y is constant: it is {values[0]:g} in every row, so there is nothing to learn. Check "
            'that it is the right column, or set likelihood="regression" to fit it anyway.'
        )
    if len(values) == 2:
        return True
    is_numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    return column.dtype.kind in "iu" and len(values) <= MOST_NUMBERED_CLASSES and is_numbered


def _refuse_stray_words(column: pd.Series) -> None:
    """One word among measurements must not turn every measurement into a class."""
    values = pd.Series(column.unique(), dtype=object)
    words = values[pd.to_numeric(values, errors="coerce").isna()]
    if len(values) - len(words) > MOST_NUMBERED_CLASSES and column.dtype != "category":
        found = (
            f"mostly numbers, but also holds {words.iloc[0]!r}. Drop or correct those rows"
            if len(words)
            else "numbers written as text. Convert them with pandas.to_numeric"
        )
        raise ValueError(f'y is {found}, or set likelihood="classification" if they are labels.')
