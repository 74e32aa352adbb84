"""One row for each label, from its fits on every split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd
import scipy

from ppl_mlp.comparison.figures import Distances, Figures, Scores
from ppl_mlp.comparison.reference import summarise
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.diagnostics.equivalence import Discrepancy
from ppl_mlp.prediction.scores import standard_error
from ppl_mlp.rows.frames import Floats
from ppl_mlp.rows.weighted import mean_and_sd

F = TypeVar("F", Figures, Scores, Distances)

_LEAST_GAIN = 0.01
"""A smaller difference in log density, in nats a row, is a tie however sure it is."""


@dataclass(frozen=True)
class Design:
    """Describes how the splits relate, which sets the standard errors."""

    splits: int
    test_share: float
    """The ratio of test rows to training rows."""
    one_split: bool
    """Whether the rows are the same every time, and only the seed differs."""
    weights: Sequence[Floats | None]
    """The weights of each split's test rows, or None."""
    of_counts: bool = False
    """Whether a weight counts independent observations. Otherwise a row was held out whole."""

    def error(self, by_split: Sequence[float] | pd.Series) -> float:
        """Return the standard error of a mean over splits, corrected for their overlap.

        Splits share training rows, so their scores agree more than new data's would.
        The correction is that of Nadeau and Bengio 2003: ``sd * sqrt(1 / splits + test_share)``.
        """
        overlap = 0.0 if self.one_split else self.test_share * self.splits
        return standard_error(np.asarray(by_split, float)) * (1 + overlap) ** 0.5

    def mean(self, by_row: Sequence[Floats]) -> "Gap":
        """Return the mean of a score or a difference, which is given for each split's test rows."""
        with np.errstate(invalid="ignore"):
            means = [np.average(v, weights=w) for v, w in zip(by_row, self.weights, strict=True)]
            sources = [(self.error(means), self.splits - 1)] if self.splits > 1 else []
            if self.one_split or self.splits == 1:
                sources.append(self._within_split(np.mean(by_row, axis=0)))
            errors, each = np.transpose(sources)
            variances = np.square(errors) + 1e-100
            # This is Satterthwaite's formula, for an error that has two sources.
            freedom = variances.sum() ** 2 / (variances**2 / each).sum()
            return Gap(float(np.mean(means)), float(np.hypot.reduce(errors)), freedom)

    def _within_split(self, values: Floats) -> tuple[float, int]:
        """Return the standard error of one split's mean, and its degrees of freedom."""
        weight = self.weights[0]
        if weight is None or not self.of_counts:
            return standard_error(values, weight), max(1, len(values) - 1)
        freedom = max(1, round(weight.sum()) - 1)
        return mean_and_sd(values, weight)[1] / freedom**0.5, freedom


class Gap(NamedTuple):
    """How much better one label scores than another, on the same rows."""

    mean: float
    error: float
    freedom: float
    """The error's degrees of freedom."""
    least: float = 0.0

    @property
    def sign(self) -> int:
        """Return 1 for a win and -1 for a loss, by a paired t-test at 5%, and 0 for a tie."""
        if math.isinf(self.mean):
            return int(np.sign(self.mean))
        bound = max(self.least, scipy.stats.t.ppf(0.975, self.freedom) * self.error)
        return int(self.mean > bound) - int(self.mean < -bound)


class Pool:
    """Holds each label's fits on every split."""

    def __init__(self, entries: Sequence[Entry], design: Design, score: str = "lpd") -> None:
        """`score` names the figure that the entries' `log_probs` average to: "lpd" or "loo"."""
        self._design, self.fits, self.score = design, dict[str, list[Entry]](), score
        for entry in entries:
            self.fits.setdefault(entry.label, []).append(entry)

    def ranked(self) -> list[Entry]:
        """Pool each label's fits, and sort them best first, with paired differences from the best.

        Each measure (density, mass or pseudo-likelihood) is ranked apart. Fits that have no score
        follow, by their shift from the reference.
        """
        pooled = {label: _pooled(each, self._design) for label, each in self.fits.items()}
        groups: dict[tuple[str, int], list[Entry]] = {}
        for entry in pooled.values():
            entry.reference = entry.reference and pooled[entry.reference.label]
            entry.measured = [pooled[each.label] for each in entry.measured]
            if len(entry.log_probs) and not entry.error:
                groups.setdefault(self.kind(entry), []).append(entry)
        found = []
        for _, group in sorted(groups.items(), key=itemgetter(0)):
            group.sort(key=lambda entry: -getattr(entry.figures, self.score))
            for entry in group:
                own = self._design.mean([each.log_probs for each in self.fits[entry.label]])
                gap = self.gap(entry, group[0])
                figures = {"_se": own.error, "_diff": gap.mean, "_diff_se": gap.error}
                vars(entry.figures).update({self.score + k: v for k, v in figures.items()})
                entry.figures.within_noise = gap.sign >= 0
            found += group
        rest = [entry for entry in pooled.values() if entry not in found]
        return found + sorted(rest, key=lambda entry: (bool(entry.error), _largest_shift(entry)))

    def kind(self, entry: Entry) -> tuple[str, int]:
        """Scores compare only if they are of one measure, and of the same rows."""
        return entry.figures.measure, len(self.fits[entry.label][0].log_probs)

    def gap(self, ours: Entry, theirs: Entry) -> Gap:
        """Return the lead of `ours` in log density. Scores that do not compare give a tie."""
        if self.kind(ours) != self.kind(theirs) or not len(ours.log_probs):
            return Gap(math.nan, math.nan, 1)
        with np.errstate(invalid="ignore"):
            by_row = [a.log_probs - b.log_probs for a, b in self._pairs(ours, theirs)]
        return self._design.mean(by_row)._replace(least=_LEAST_GAIN)

    def gaps(self, ours: Entry, theirs: Entry) -> dict[str, Gap]:
        """Return the lead of `ours` in each score that both have on every split."""
        pairs, found = self._pairs(ours, theirs), {"log density": self.gap(ours, theirs)}
        for name in ours.losses:
            if all(name in a.losses and name in b.losses for a, b in pairs):
                by_row = [b.losses[name] - a.losses[name] for a, b in pairs]
                found[name] = self._design.mean(by_row)
        return {name: gap for name, gap in found.items() if not math.isnan(gap.mean)}

    def _pairs(self, ours: Entry, theirs: Entry) -> list[tuple[Entry, Entry]]:
        return list(zip(self.fits[ours.label], self.fits[theirs.label], strict=True))


def _largest_shift(entry: Entry) -> float:
    return max((each.shift for each in entry.discrepancies.values()), default=math.inf)


def _pooled(fits: Sequence[Entry], design: Design) -> Entry:
    """Average one label's figures over the splits, and keep the worst of its diagnoses."""
    if len(fits) == 1:
        return fits[0]
    if failures := [entry for entry in fits if entry.error]:
        error = f"{failures[0].error} (in {len(failures)} of {len(fits)} splits)"
        return replace(failures[0], error=error)
    worst = max(fits, key=lambda entry: sorted((f.is_grave for f in entry.faults), reverse=True))
    each = [entry.figures for entry in fits]
    scores = {t: [f.scores.get(t, Scores()) for f in each] for own in each for t in own.scores}
    distances = {
        t: [f.distances.get(t, Distances()) for f in each] for own in each for t in own.distances
    }
    figures = _mean(each, worst.figures)
    figures.scores = {task: _pooled_scores(own, design) for task, own in scores.items()}
    figures.distances = {task: _mean(own, Distances()) for task, own in distances.items()}
    for name in ("truth_coverage_se", "truth_far_se"):  # Each split has truths of its own.
        if getattr(figures, name) is not None:
            setattr(figures, name, (_numbers(each)[name].pow(2).mean() / len(fits)) ** 0.5)
    shared = [
        region for region in worst.discrepancies if all(region in e.discrepancies for e in fits)
    ]
    discrepancies = {r: Discrepancy.pooled([e.discrepancies[r] for e in fits]) for r in shared}
    summarise(pooled := replace(worst, figures=figures, discrepancies=discrepancies))
    return pooled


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
