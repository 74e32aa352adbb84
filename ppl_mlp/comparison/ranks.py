"""Which methods rank better across tables, by Friedman's and Nemenyi's tests (Demsar 2006)."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import scipy

LEVEL, _PERMUTATIONS = 0.05, 9999


class Ranking(NamedTuple):
    ranks: pd.DataFrame
    """Has a row for each table and a column for each method, best first. The best rank is 1."""
    p_value: float
    """Friedman's, by permutation, since its usual approximations need many tables."""
    critical_difference: float

    @classmethod
    def of(cls, scores: pd.DataFrame) -> Self:
        """Rank ``(tables, methods)`` of `scores`, where the highest is best and NaN is worst."""
        tables, methods = scores.shape
        ranks = scores.rank(axis=1, ascending=False, na_option="bottom")
        ranks = ranks[ranks.mean().sort_values(kind="stable").index]
        if tables < 2 or methods < 2:
            return cls(ranks, np.nan, np.inf)
        copies = np.tile(ranks.to_numpy(np.float32), (_PERMUTATIONS, 1, 1))
        by_chance = np.random.default_rng(0).permuted(copies, axis=2).sum(1, float)
        as_large = np.square(by_chance).sum(1) >= np.square(ranks.sum()).sum()
        quantile = scipy.stats.studentized_range.ppf(1 - LEVEL, methods, np.inf)
        difference = quantile * (methods * (methods + 1) / (12 * tables)) ** 0.5
        return cls(ranks, (1 + as_large.sum()) / (1 + _PERMUTATIONS), difference)

    def beaten_by(self, label: str) -> list[str]:
        """List the methods that `label` is shown to outrank."""
        gaps = self.ranks.mean() - self.ranks[label].mean()
        return gaps.index[(gaps > self.critical_difference) & (self.p_value < LEVEL)].tolist()
