"""Encoders from one column of a user's table to a network's inputs, fitted on training rows.

Numbers and dates come already parsed. Each gives ``(rows, units)``. A missing cell gets the
training mean and, if the training rows had some, a last unit that flags it.
"""

import re
import zlib
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp._internal.wording import listed
from ppl_mlp.encoding.labels import Folding, folding_for, key_of, label_counts, merges, value_of
from ppl_mlp.encoding.outliers import usual_mean
from ppl_mlp.io.spellings import MISSING
from ppl_mlp.rows.frames import Floats, Mask

MOST_ONE_HOT = 200
"""Each level of a one-hot category costs what a number does. At this many, a fit takes about eight
times as long as with a few numbers, so a larger category gets an additive effect alone.
"""

_DAYS_IN = {"year": 365.2425, "week": 7.0, "day": 1.0}


@dataclass(frozen=True, eq=False)
class Number:
    fill: float
    flagged: bool
    is_duration: bool | None = False
    """Durations are encoded in seconds. With None, they and plain numbers are both taken."""
    fences: tuple[float, float] | None = None
    """A value that is not strictly between these counts as missing."""

    @classmethod
    def learn(cls, column: pd.Series, weight: Floats | None = None) -> Self:
        values = _floats(column)
        absent = np.isnan(values)
        fill = 0.0 if absent.all() else float(usual_mean(values[:, None], weight)[0])
        return cls(fill, bool(absent.any()), column.dtype.kind == "m")

    def without(self, wild: Floats) -> Self:
        """Take these values, and any farther out, for missing."""
        low, high = wild[wild < self.fill], wild[wild > self.fill]
        fences = float(low.max(initial=-np.inf)), float(high.min(initial=np.inf))
        return replace(self, flagged=True, fences=fences)

    def units(self) -> list[str]:
        return _with_flag([""], self.flagged)

    def as_given(self, values: Floats) -> Any:
        """Turn encoded values back into the kind of thing that the column holds."""
        return pd.to_timedelta(values, unit="s") if self.is_duration else values

    def encode(self, column: pd.Series) -> Floats:
        values = _floats(column)
        absent = np.isnan(values)
        if self.is_duration not in (None, column.dtype.kind == "m") and not absent.all():
            kinds = ("plain numbers", "durations")[:: 1 if self.is_duration else -1]
            remedy = 'pandas.to_timedelta(values, unit="D")'
            remedy = remedy if self.is_duration else 'values / pandas.Timedelta("1D")'
            raise ValueError(
                f"Column {column.name!r} holds {kinds[0]}, but its training rows held {kinds[1]}, "
                f"so the unit is unknown. Convert them; for days, by {remedy}."
            )
        if self.fences and (far := (values <= self.fences[0]) | (values >= self.fences[1])).any():
            cells = [
                f"{v:g} in row {i}" for v, i in zip(values[far], column.index[far], strict=True)
            ]
            warn(
                f"X holds values far from the rest of their column: {listed(cells, 4)} of column "
                f"{column.name!r}. They count as missing, since they would decide its linear term. "
                "If they are no mistakes, take the column's logarithm.",
                DataWarning,
            )
            absent = absent | far
        return _filled(values[:, None], absent, self.fill, self.flagged, column.name)


@dataclass(frozen=True, eq=False)
class Dates:
    """Encodes a date as days since 1970, and the sine and cosine of each of the `cycles`.

    The cycles are those of the year, week and day that the training dates cover.
    """

    cycles: tuple[str, ...]
    fill: Floats
    flagged: bool
    is_zoned: bool | None = False
    """Times that have a zone are encoded in UTC. With None, naive ones are taken to be in it."""

    @classmethod
    def learn(cls, column: pd.Series, weight: Floats | None = None) -> Self:
        days = _days(column)
        present = days[~np.isnan(days)]
        cycles = tuple(
            name
            for name, length in _DAYS_IN.items()
            if np.ptp(present) > length / 2 and len(np.unique((present % length).round(5))) > 1
        )
        fill = usual_mean(_with_cycles(days, cycles), weight)
        return cls(cycles, fill, len(present) < len(days), _is_zoned(column))

    def units(self) -> list[str]:
        waves = [f"{wave} of {cycle}" for cycle in self.cycles for wave in ("sine", "cosine")]
        return _with_flag(["", *waves], self.flagged)

    def encode(self, column: pd.Series) -> Floats:
        days = _days(column)
        if self.is_zoned not in (None, _is_zoned(column)) and not np.isnan(days).all():
            kinds = ("no time zone", "a time zone")[:: 1 if self.is_zoned else -1]
            remedy = "Name their zone, by .dt.tz_localize(zone)"
            if not self.is_zoned:
                remedy = "Give local times, by .dt.tz_convert(zone).dt.tz_localize(None)"
            raise ValueError(
                f"The times in column {column.name!r} have {kinds[0]}, but those of its training "
                f"rows had {kinds[1]}. {remedy}."
            )
        values = _with_cycles(days, self.cycles)
        return _filled(values, np.isnan(days), self.fill, self.flagged, column.name)


@dataclass(frozen=True, eq=False)
class Categories:
    """One-hot encodes the `levels`, with a single unit if there are only two.

    An unseen level gets the training mean, which is the levels' frequencies, `shares`. With `fresh`
    it is none of the levels instead, and the model draws an effect for it.
    """

    levels: tuple[str, ...]
    shares: Floats
    flagged: bool
    fresh: bool = False
    folding: Folding = "none"

    @classmethod
    def learn(cls, column: pd.Series, weight: Floats | None = None) -> Self:
        labels = _labels(column)
        folding = folding_for(labels, weight)
        merged = merges(column.name, labels, folding, weight)
        counts = pd.Series(label_counts(labels.replace(merged), weight), dtype=float).sort_index()
        shares = np.array(counts / counts.sum())
        return cls(tuple(counts.index), shares, bool(column.hasnans), folding=folding)

    def in_order_of(self, column: pd.Series) -> Self:
        """Put the levels in a categorical's own order or, if they are all numbers, in theirs."""
        ranks = pd.to_numeric(pd.Series(self.levels), errors="coerce").to_numpy(float)
        if isinstance(column.dtype, pd.CategoricalDtype) and (
            column.cat.ordered or np.isnan(ranks).any()
        ):
            declared = self._spelled(pd.Series(column.cat.categories)).tolist()
            ranks = np.array([declared.index(v) if v in declared else np.nan for v in self.levels])
        if np.isnan(ranks).any():
            return self
        order = ranks.argsort(kind="stable")
        return replace(self, levels=tuple(self.levels[i] for i in order), shares=self.shares[order])

    def as_groups(self) -> "Categories":
        """Return the encoder for a model that learns the scale of the levels' effects."""
        kind = Indices if len(self.levels) > MOST_ONE_HOT else Categories
        return kind(self.levels, self.shares, self.flagged, True, self.folding)

    def _spelled(self, column: pd.Series) -> pd.Series:
        """Return the labels, with each level's own spelling in place of any other."""
        levels = {key_of(level, self.folding): level for level in self.levels}
        codes, seen = pd.factorize(_labels(column))
        found = [
            levels.get(key_of(v, self.folding)) or self._by_value.get(value_of(v)) for v in seen
        ]
        for i, label in enumerate(seen):
            found[i] = found[i] or levels.setdefault(key_of(label, self.folding), label)
        return _by_code(found, codes)

    @cached_property
    def _by_value(self) -> dict[Hashable, str]:
        """Map each number that one level alone stands for to that level."""
        values = pd.Series(self.levels, [value_of(level) for level in self.levels], object)
        return values[values.index.notna() & ~values.index.duplicated(keep=False)].to_dict()

    @property
    def _first(self) -> int:
        return int(len(self.levels) <= 2)

    def units(self) -> list[str]:
        return _with_flag([*self.levels[self._first :]], self.flagged)

    def unseen(self, column: pd.Series) -> NDArray[np.int64]:
        """Return a hash of each level that the training rows did not hold, and 0 for the rest."""
        codes, labels = pd.factorize(self._spelled(column))
        known = labels.isin(self.levels) | labels.str.lower().isin(MISSING)
        hashes = [
            0 if old else 1 + zlib.crc32(key_of(new, self.folding).encode())
            for new, old in zip(labels, known, strict=True)
        ]
        return np.array([*hashes, 0])[codes]

    def encode(self, column: pd.Series) -> Floats:
        codes, absent = self._codes(column)
        values = (codes[:, None] == np.arange(self._first, len(self.levels))).astype(float)
        if self._first or not self.fresh:
            values[codes < 0] = self.shares[self._first :]
        return _filled(values, absent, self.shares[self._first :], self.flagged, column.name)

    def _codes(self, column: pd.Series) -> tuple[NDArray[np.intp], Mask]:
        """Return each cell's level or -1, and a mask of missing cells. Warn of unseen levels."""
        labels = self._spelled(column)
        codes = pd.Index(self.levels, dtype=object).get_indexer(pd.Index(labels, dtype=object))
        others = labels[codes < 0].dropna()
        if unseen := [label for label in others.unique() if label.lower() not in MISSING]:
            how = "a new level, whose effect is unknown" if self.fresh else "an average category"
            message = (
                f"Column {column.name!r} holds {listed([*map(repr, unseen)], 5, ' and more')}, "
                f"which the training rows did not. Those rows are predicted as if of {how}."
            )
            warn(message, DataWarning)
        return codes, (codes < 0) & ~labels.isin(unseen).to_numpy()


class Indices(Categories):
    """Encodes a category of many levels as each level's index, or -1, for a model to look up."""

    def units(self) -> list[str]:
        return _with_flag([""], self.flagged)

    def encode(self, column: pd.Series) -> Floats:
        codes, absent = self._codes(column)
        return _filled(codes[:, None].astype(float), absent, -1.0, self.flagged, column.name)


Encoder = Number | Dates | Categories


def _with_flag(units: list[str], flagged: bool) -> list[str]:
    return [*units, "missing"] if flagged else units


def _filled(values: Floats, absent: Mask, fill: ArrayLike, flagged: bool, name: Hashable) -> Floats:
    if absent.any():
        values = np.where(absent[:, None], fill, values)
        if not flagged:
            warn(
                f"Column {name!r} has missing cells, which its training rows did not. They are "
                "filled with the training mean.",
                DataWarning,
            )
    return np.column_stack([values, absent]) if flagged else values


def _as(column: pd.Series, kinds: str, expected: str) -> pd.Series:
    if column.dtype.kind in kinds:
        return column
    present = column.dropna()
    if len(others := present[~present.astype(str).str.lower().isin(MISSING)]):
        raise ValueError(
            f"Column {column.name!r} of X holds {others.tolist()[0]!r}, where {expected} were "
            "expected. Correct it, or leave the cell empty."
        )
    return pd.Series(np.nan, column.index)


def _floats(column: pd.Series) -> Floats:
    column = _as(column, "biufm", "numbers")
    numbers = column.dt.total_seconds() if column.dtype.kind == "m" else column
    values = numbers.to_numpy(np.float64, na_value=np.nan)
    if np.isinf(values).any():
        raise ValueError(
            f"X is infinite in row {column.index[np.isinf(values)][0]} of column "
            f"{column.name!r}. Make the cell NaN if it is missing, or drop the row."
        )
    return values


def _is_zoned(column: pd.Series) -> bool:
    return column.dtype.kind == "M" and column.dt.tz is not None


def _days(column: pd.Series) -> Floats:
    moments = pd.to_datetime(_as(column, "M", "dates"), utc=True).dt.tz_localize(None)
    return np.array((moments - pd.Timestamp(0).as_unit("s")) / pd.Timedelta(days=1), np.float64)


def _with_cycles(days: Floats, cycles: tuple[str, ...]) -> Floats:
    angles = [2 * np.pi * (days % _DAYS_IN[cycle]) / _DAYS_IN[cycle] for cycle in cycles]
    waves = [wave(angle).round(9) for angle in angles for wave in (np.sin, np.cos)]
    return np.column_stack([days, *waves])


def _labels(column: pd.Series) -> pd.Series:
    """Return the labels as trimmed text, so that 3, 3.0 and " 03" are one category."""
    codes, seen = pd.factorize(column)
    names = [str(int(v) if isinstance(v, float) and v.is_integer() else v).strip() for v in seen]
    names = [re.sub(r"^0+(?=\d+$)", "", name).replace("\u00a0", " ") for name in names]
    return _by_code(names, codes)


def _by_code(labels: list[Any], codes: NDArray[np.intp]) -> pd.Series:
    """Undo `pd.factorize`, whose code for a missing cell is -1."""
    return pd.Series(np.array([*labels, None], dtype=object)[codes], dtype=object)
