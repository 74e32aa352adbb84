"""One row for each label, from its fits on every split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar, get_args

import numpy as np
import pandas as pd

from ppl_mlp.comparison.figures import Distances, Figures, Scores
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.findings import Verdict
from ppl_mlp.prediction.scores import standard_error
from ppl_mlp.rows.frames import Floats

F = TypeVar("F", Figures, Scores, Distances)


@dataclass(frozen=True)
class Design:
    """Describes how the splits relate, which sets the standard errors."""

    splits: int
    test_share: float
    """This is the ratio of test rows to training rows."""
    one_split: bool
    """This is True if the rows are the same every time, and only the seed differs."""
    weights: Sequence[Floats | None]
    """This holds the weights of each split's test rows, or None."""

    def error(self, by_split: Sequence[float] | pd.Series) -> float:
        """Return the standard error of a mean over splits, corrected for their overlap.

        Splits share training rows, so their scores agree more than new data's would.
        The correction is that of Nadeau and Bengio 2003: ``sd * sqrt(1 / splits + test_share)``.
        """
        overlap = 0.0 if self.one_split else self.test_share * self.splits
        return standard_error(np.asarray(by_split, float)) * (1 + overlap) ** 0.5

    def mean_and_error(self, by_row: Sequence[Floats]) -> tuple[float, float]:
        """Return the mean and standard error of a score, given for each split's test rows."""
        with np.errstate(invalid="ignore"):
            means = [np.average(v, weights=w) for v, w in zip(by_row, self.weights, strict=True)]
            same_rows = self.one_split or self.splits == 1
            of_rows = standard_error(np.mean(by_row, axis=0), self.weights[0]) if same_rows else 0.0
            of_fits = self.error(means) if self.splits > 1 else 0.0
            return float(np.mean(means)), float(np.hypot(of_rows, of_fits))


class Gap(NamedTuple):
    """How much better one label scores than another, on the same rows."""

    mean: float
    error: float

    @property
    def sign(self) -> int:
        """Return 1 for a real win, -1 for a real loss, and 0 within two standard errors."""
        return int(self.mean > 2 * self.error) - int(self.mean < -2 * self.error)


class Pool:
    """Holds each label's fits on every split."""

    def __init__(self, entries: Sequence[Entry], design: Design) -> None:
        self._design, self._fits = design, dict[str, list[Entry]]()
        for entry in entries:
            self._fits.setdefault(entry.label, []).append(entry)

    def ranked(self) -> list[Entry]:
        """Pool each label's fits, and sort them best first, with paired differences from the best.

        Each measure (density, mass or pseudo-likelihood) is ranked apart.
        """
        pooled = {label: _pooled(each, self._design) for label, each in self._fits.items()}
        finished, found = [entry for entry in pooled.values() if not entry.error], []
        for measure in sorted({entry.figures.measure for entry in finished}):
            group = [entry for entry in finished if entry.figures.measure == measure]
            group.sort(key=lambda entry: -entry.figures.lpd)
            for entry in group:
                figures = entry.figures
                figures.lpd_diff, figures.lpd_diff_se = self.gap(entry, group[0])
                figures.within_noise = -figures.lpd_diff <= 2 * figures.lpd_diff_se
                entry.reference = entry.reference and pooled[entry.reference.label]
            found += group
        return found + [entry for entry in pooled.values() if entry.error]

    def gap(self, ours: Entry, theirs: Entry) -> Gap:
        """Return the lead of `ours` in held-out log density."""
        with np.errstate(invalid="ignore"):
            by_row = [a.log_probs - b.log_probs for a, b in self._pairs(ours, theirs)]
        return Gap(*self._design.mean_and_error(by_row))

    def gaps(self, ours: Entry, theirs: Entry) -> dict[str, Gap]:
        """Return the lead of `ours` in each score that both have on every split."""
        pairs, found = self._pairs(ours, theirs), {"log density": self.gap(ours, theirs)}
        for name in ours.losses:
            if all(name in a.losses and name in b.losses for a, b in pairs):
                by_row = [b.losses[name] - a.losses[name] for a, b in pairs]
                found[name] = Gap(*self._design.mean_and_error(by_row))
        return found

    def _pairs(self, ours: Entry, theirs: Entry) -> list[tuple[Entry, Entry]]:
        return list(zip(self._fits[ours.label], self._fits[theirs.label], strict=True))


def _pooled(fits: Sequence[Entry], design: Design) -> Entry:
    """Average one label's figures over the splits, and keep the worst of its diagnoses."""
    if len(fits) == 1:
        return fits[0]
    if failures := [entry for entry in fits if entry.error]:
        error = f"{failures[0].error} (in {len(failures)} of {len(fits)} splits)"
        return replace(failures[0], error=error)
    worst = max(fits, key=lambda entry: get_args(Verdict).index(entry.diagnosed))
    each = [entry.figures for entry in fits]
    scores = {t: [f.scores.get(t, Scores()) for f in each] for own in each for t in own.scores}
    distances = {
        t: [f.distances.get(t, Distances()) for f in each] for own in each for t in own.distances
    }
    figures = _mean(each, worst.figures)
    figures.scores = {task: _pooled_scores(own, design) for task, own in scores.items()}
    figures.distances = {task: _mean(own, Distances()) for task, own in distances.items()}
    if figures.truth_coverage_se is not None:  # Each split has truths of its own.
        variance = _numbers(each)["truth_coverage_se"].pow(2).mean()
        figures.truth_coverage_se = (variance / len(fits)) ** 0.5
    figures.lpd, figures.lpd_se = design.mean_and_error([entry.log_probs for entry in fits])
    return replace(worst, figures=figures)


def _pooled_scores(each: Sequence[Scores], design: Design) -> Scores:
    table = _numbers(each)
    chance = table.pop("overconfidence_p").median()
    errors = {f"{name}_se": design.error(values) for name, values in table.items()}
    return replace(_mean(each, Scores(**errors)), overconfidence_p=chance)


def _mean(each: Sequence[F], rest: F) -> F:
    """Return `rest` with every number that `each` has replaced by its mean."""
    means: dict = {name: values.mean() for name, values in _numbers(each).items()}
    return replace(rest, **means)


def _numbers(each: Sequence[F]) -> pd.DataFrame:
    return pd.DataFrame([vars(figures) for figures in each]).select_dtypes("number")
