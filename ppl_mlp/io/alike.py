"""Finding the columns of a wide table that can be parsed as one.

Parsing a column takes some milliseconds however short it is. Whether a column holds plain numbers
or plain labels, and how its numbers are written, depends only on which kinds of cell occur in it.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pandas as pd

from ppl_mlp.io.spellings import TEXT, is_date, is_missing, is_number, matches

_FEWEST_COLUMNS, _MOST_ROWS = 12, 5000
"""Outside these bounds the fixed cost of a column is less than that of comparing them."""
_TRAITS = (
    r".*,.*",
    r".*[.].*",
    r".*%",
    r"[^.]*(?:[.]0*)?",
    r"[^,]*(?:,0*)?",
    r".*[a-zA-Z].*|.{18,}",
    r".*[.].*[1-9].*\D",
)
"""These decide a number's decimal mark, its unit, and whether it is whole."""


def alike_columns(
    cells: pd.DataFrame, missing: Collection[str], is_text: Callable[[Any], bool]
) -> list[list[Any]]:
    """Group the names of the columns. A column of dates, units or mixed cells stays alone."""
    if cells.shape[1] < _FEWEST_COLUMNS or not 0 < len(cells) <= _MOST_ROWS:
        return [[name] for name in cells.columns]
    flat = pd.Series(cells.to_numpy(object).ravel("F"), dtype=TEXT)
    point, comma = is_number(flat, "."), is_number(flat, ",")
    number, unit_or_truth = point | comma, matches(flat, r"[-+]?[\d.,]*\d\D.*|(?i:true|false)")
    special = is_date(flat) | unit_or_truth & ~number
    tests = [point, comma, special, *(matches(flat, trait) & number for trait in _TRAITS)]
    # A cell's kind has one bit for each test, and is -1 if the cell is missing.
    kinds = sum(test.to_numpy(int) << bit for bit, test in enumerate(tests))
    kinds = np.where(is_missing(flat) | flat.isin(missing), -1, kinds).reshape(cells.shape[::-1])
    groups: dict[Any, list[Any]] = {}
    for name, own in zip(cells.columns, map(np.unique, kinds), strict=True):
        present = own[own >= 0]
        is_plain = len(present) and (np.bitwise_and.reduce(present) & 3 or not present.any())
        together = is_plain and not (present & 4).any()
        key = tuple(own) if together else (name, "alone")
        groups.setdefault("text" if is_text(name) else key, []).append(name)
    return list(groups.values())
