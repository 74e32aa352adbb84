"""Reading delimited text, such as CSV, and detecting its separator."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import pandas as pd

from ppl_mlp.io.spellings import TEXT, is_value, without_unit

WHITESPACE = " "

Line = tuple[int, list[str]]
"""A line is a row's line number and its cells."""

_SEPARATORS = ("\t", ";", "|", ",", WHITESPACE)
"""Of two that fit equally well, the earlier is less likely to be a part of the cells."""
_SAMPLED = 200
"""The separator is detected on this many lines: a heuristic that trades certainty for time."""
_WORD = re.compile(r'"((?:[^"]|"")*)"|(\S+)')


def lines(text: Iterable[str], separator: str, *, strict: bool = True) -> Iterator[Line]:
    if separator == WHITESPACE:
        for number, line in enumerate(text, start=1):
            words = [bare or quoted.replace('""', '"') for quoted, bare in _WORD.findall(line)]
            yield number, words[1:] if words[:1] == ["#"] and number == 1 else words
        return
    # Spaces after a closing quote are padding, which the strict reader would refuse.
    padding = re.compile(rf'(?<=") +(?={re.escape(separator)}|\r?\n|\Z)')
    unpadded = (padding.sub("", line) if '" ' in line else line for line in text)
    reader = csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=strict)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {number} has a quotation mark that is stray or never closed, or a huge cell "
            f"({error}). Correct it, or double each mark inside a quoted cell."
        ) from error


def find_separator(text: str) -> str:
    """Find the separator that cuts the most lines into the same number of cells.

    A file of one column gets a tab, which its cells are unlikely to hold.
    """
    head = io.StringIO(text[: 2**22], newline="")
    sample = list(itertools.islice((line for line in head if line.strip()), _SAMPLED))
    rows = {each: [cells for _, cells in lines(sample, each, strict=False)] for each in _SEPARATORS}
    fits = {each: _regularity(found) for each, found in rows.items()}
    if not _values(cell for cells in rows[WHITESPACE][-5:] for cell in cells).any():
        fits[WHITESPACE] = 0
    best = max(fits, key=fits.__getitem__)
    # Titles and footers may hold a lesser separator more often than they do the real one.
    best = next(each for each in _SEPARATORS if fits[each] >= 0.9 * fits[best])
    aligned = sum(bool(re.search(r"\d {2,}\S", line)) for line in sample) > len(sample) / 2
    if best == "\t" and aligned and fits[WHITESPACE] >= fits[best]:
        return WHITESPACE
    one_number_a_line = len(rows[best][0]) == 1 and _values(sample[1:]).all() if sample else False
    return "\t" if fits[best] == 0 or one_number_a_line else best


def _regularity(rows: list[list[str]]) -> float:
    lengths = Counter(len(cells) for cells in rows)
    most = max((count for length, count in lengths.items() if length > 1), default=0)
    return most / len(rows) if most > 0.3 * len(rows) and most >= min(2, len(rows)) else 0.0


def _values(cells: Iterable[str]) -> pd.Series:
    return is_value(without_unit(pd.Series([cell.strip() for cell in cells], dtype=TEXT))[0])
