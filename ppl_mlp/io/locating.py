"""Finding the table among titles, headers, totals and footers."""

import itertools
import re
from collections.abc import Collection
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ppl_mlp.io.files import Grid
from ppl_mlp.io.spellings import by_cell, is_missing, is_value, matches

Header = int | bool | Literal["auto"]

_TOP, _BOTTOM = 200, 30
"""The layout is inferred from this many first and last rows, a heuristic cap on the time."""
_MOST_SUBHEADERS = 3
_TOTAL = re.compile(r"((grand )?totals?|summe|gesamt)( ?\(.*\))?:?", re.I)
_SUMMARY = re.compile(r"(sum|average|mean|count):?", re.I)
"""These words may be ordinary labels too, so they need other signs of a footer."""
_REMARK = re.compile(
    r"[#*©]+ |(sources?|notes?):|(generated|exported|end of) |\(?\d+ rows?\b", re.I
)
_UNITS = r"[(\[].*[)\]]|°.?|deg[CF]?|[kcmµ][mgl]|[kM]W|[hk]Pa|[kmµ]?[mgW]/[a-zL][23²³]?"
"""A cell such as these shows that its line holds units, and not names."""


class Table(NamedTuple):
    cells: pd.DataFrame
    """The columns have their names, and the index is the line number."""
    left_out: list[int]
    """These lines were taken for titles, repeated headers or footers."""
    has_header: bool
    start: int
    """This is the line of the header, or else of the first row."""


class _Ends:
    """Compares the first and last rows with the columns' usual contents."""

    def __init__(self, grid: Grid, missing: Collection[str]) -> None:
        cells = pd.concat([grid.cells[:_TOP], grid.cells[_TOP:][-_BOTTOM:]])
        self.cells, self.lengths = cells, grid.lengths[cells.index]
        self.filled = cells.ne("").sum(axis="columns")
        self.full = self.filled > self.filled.quantile(0.75) / 2
        self.length = self.lengths[self.full].mode().max()
        values = by_cell(cells, is_value)
        words = ~(values | by_cell(cells, is_missing) | cells.isin(missing))
        self.typed = values[self.full].sum() >= words[self.full].sum().clip(lower=1)
        self.values = values.loc[:, self.typed].sum(axis="columns")
        self.words = words.loc[:, self.typed].sum(axis="columns")

    def first_cell(self, line: int) -> str:
        return next(str(cell) for cell in self.cells.loc[line] if cell)

    def find_header(self) -> tuple[int, bool]:
        """Return the first line of the table, and whether it names the columns."""
        full = self.cells.index[self.full & (self.lengths >= self.length - 1)]
        worded = self.words[full] > 0
        if self.length > 1 and worded.iloc[:2].sum() == 2:
            top = full[: int(worded.cummin().sum())]
            is_prose = self.filled[top] > 1.5 * self.length  # Spaces cut it into many cells.
            top = top if is_prose.all() else top[~is_prose]
            top = top[self.filled[top] == self.filled[top].max()]
            top = top[[not _REMARK.match(self.first_cell(line)) or line == top[-1] for line in top]]
            if len(top) > 1 and by_cell(self.cells.loc[top[-1:]], _is_unit).any(axis=None):
                top = top[:-1]
            if len(top) > 1 and top[-1] - top[-2] == 1 and not self.values[top[-1]]:
                raise ValueError(
                    f"lines {top[-2]} and {top[-1]} both look like a header. Give the right one's "
                    "number as `header`, and `skip` any second header below it."
                )
            return (top[self.values[top] == self.values[top].min()][-1], True)
        first = full[0]
        if worded[first] or self._names_by_itself(first):
            return first, True
        above = first - 1
        if above in self.cells.index and self.filled[above] > 1 and self.words[above]:
            return above, True
        return first, False

    def _names_by_itself(self, line: int) -> bool:
        """Return whether a line is a header even though it has no word above a numeric column."""
        row, rest = self.cells.loc[line], self.cells.loc[line + 1 :]
        rest = rest[self.full[rest.index] & rest.ne(row).any(axis="columns")]
        if not self.typed.any():
            return rest.eq(row).any()[row != ""].mean() <= 0.5
        typed = row[self.typed & (row != "")]
        short_numbers = matches(typed.astype(rest.dtypes.iloc[0]), r"\d{1,4}").all()
        if not self.values[line] or not short_numbers:
            return False
        numbers, below, years = typed.astype(int).to_numpy(), rest[typed.index], r"(19|20)\d\d"
        rising = len(numbers) > 1 and (np.diff(numbers) > 0).all()
        if all(re.fullmatch(years, cell) for cell in typed):
            return bool(by_cell(below, lambda c: matches(c, years)).to_numpy().mean() < 0.5)
        fractional = by_cell(below, lambda c: ~matches(c, r"-?\d*")).mean()
        counting = numbers[0] == 0 and numbers[-1] == len(numbers) - 1
        return bool(rising and (fractional.any() if counting else fractional.min() > 0.8))

    def subheaders(self, header: int) -> list[int]:
        """Return the lines under the header that hold units or kinds of answer, and no data.

        Such a line has no number, and none of its cells recurs below. It has a survey's "Response",
        or distinct words over numbers. Any other is a row, whose words may then be refused.
        """
        found: list[int] = []
        for line in self.cells.index[self.cells.index > header][:_MOST_SUBHEADERS]:
            row, rest = self.cells.loc[line], self.cells.loc[line + 1 :]
            filled = ~is_missing(row)
            over_numbers = row[filled & self.typed].nunique()
            is_clear = matches(row, "(?:Open-Ended )?Response").any() or (
                self.words[line] and (over_numbers > 1 or _is_unit(row[self.typed]).any())
            )
            says_no_units = not filled.any() and {"", "-"} <= set(row[: self.length])
            recurs = (filled & rest.eq(row).any()).any()
            if self.values[line] or recurs or not (is_clear or says_no_units):
                break
            found.append(line)
        return found

    def footer(self, after: int) -> list[int]:
        """Return the last lines, as far up as they hold no data."""
        found: list[int] = []
        lines = self.cells.index[self.cells.index > after][-_BOTTOM:]
        gaps = lines[1:][np.diff(lines) > 1]
        apart = gaps[-1] if 0 < len(gaps) <= 3 else np.inf
        for line in lines[:0:-1]:
            if not self._is_footer(line, line >= apart):
                break
            found.append(line)
        return found

    def _is_footer(self, line: int, apart: bool) -> bool:
        first = self.first_cell(line)
        sparse = self.length > 1 and (not self.full[line] or self.filled[line] == 1)
        if self.cells.eq(first).to_numpy(bool).sum() > 1 and not self.words[line]:
            return False
        if _TOTAL.fullmatch(first) or (_REMARK.match(first) and (sparse or apart)):
            return True
        unlike_data = apart or self.words[line] or self.filled[line] < self.length
        if _SUMMARY.fullmatch(first) and unlike_data:
            return True
        prose = self.lengths[line] < self.length or (apart and " " in first)
        if not self.typed.any():
            return bool(sparse and prose)
        return not self.values[line] and bool(prose or (sparse and self.words[line]))


def _is_unit(cells: pd.Series) -> pd.Series:
    return matches(cells, _UNITS)


def find_table(grid: Grid, header: Header, missing: Collection[str]) -> Table:
    if grid.cells.empty:
        raise ValueError("it is empty.")
    rows = _Ends(grid, missing)
    if isinstance(header, bool):
        start, has_header = rows.cells.index[rows.full | (rows.values > 0)][0], header
    elif header == "auto":
        start, has_header = rows.find_header()
    elif header in grid.cells.index:
        start, has_header = header, True
    else:
        raise ValueError(
            f"`header` is {header}; expected a line that is not empty, from 1, or False for none."
        )
    others = {*rows.footer(start), *(rows.subheaders(start) if has_header else ())}
    body = grid.cells.loc[start + has_header :].drop(index=list(others))
    names = grid.cells.loc[start] if has_header else pd.Series("", body.columns)
    body = body.drop(index=_interruptions(body, names))
    if body.empty:
        raise ValueError(f"it has no rows under the header on line {start}.")
    used = body.ne("").any()
    _check_lengths(body, grid.lengths, start, used[used].index.max() + 1)
    kept = used | (names != "")
    table = body.loc[:, kept].set_axis(_distinct(names[kept].tolist()), axis="columns")
    left_out = grid.cells.index.difference(body.index).difference([start]).tolist()
    return Table(table, left_out, has_header, start)


def _interruptions(body: pd.DataFrame, names: pd.Series) -> pd.Index:
    """Find the lines of repeated headers, their titles, comments and subtotals."""
    repeated = body.eq(names).all(axis="columns").astype(bool)
    lone = body.ne("").sum(axis="columns").eq(1) & (body.shape[1] > 1)
    titles = lone & repeated.shift(-1, fill_value=False)
    comments = lone & body.iloc[:, 0].str.startswith("# ")
    subtotals = matches(body.iloc[:, 0], "(?i:sub-?total):?")
    return body.index[(repeated | titles | comments | subtotals).to_numpy(bool)]


def _check_lengths(body: pd.DataFrame, lengths: pd.Series, start: int, needed: int) -> None:
    """Empty cells at the end of a line may be lacking, or extra, if all the others' are empty."""
    width = lengths[start]
    overflowing = body.iloc[:, width:].ne("").any(axis="columns").to_numpy(bool)
    broken = body.index[overflowing | (lengths[body.index] < min(width, needed)).to_numpy()]
    if len(broken):
        line = broken[0]
        more = f" So do {len(broken) - 1:,} more lines." if len(broken) > 1 else ""
        raise ValueError(
            f"line {line} has {lengths[line]} cells, but line {start} has {width}.{more} Correct "
            f"it, `skip` line {line}, or name the `separator` or the `header` line."
        )


def _distinct(names: list[str]) -> list[str]:
    found: dict[str, None] = {}
    for position, given in enumerate(names, start=1):
        name = " ".join(given.split()) or f"column_{position}"
        numbered = (f"{name} ({n})" if n > 1 else name for n in itertools.count(1))
        found[next(each for each in numbered if each not in found)] = None
    return list(found)
