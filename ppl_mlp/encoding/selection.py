"""Which columns of a table serve as inputs, and by which encoder."""

import re
from collections.abc import Collection, Hashable, Mapping

import numpy as np
import pandas as pd

from ppl_mlp._internal import limits
from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp.encoding.columns import MOST_ONE_HOT, Categories, Dates, Encoder, Number
from ppl_mlp.rows.frames import Floats
from ppl_mlp.rows.weighted import as_counts

_IDENTIFIER = re.compile(r"(.*[\W_])?(?i:id|uuid)|.*[a-z]I[Dd]|(?i:index|key)|Unnamed: \d+")
_COUNTER = re.compile(
    r"(.*[\W_])?(row\w*|n[or]\.?|num|number|instant|serial|record|obs|#)|column_1", re.I
)
_NAMELESS = re.compile(r"X(\.\d)?|\.{3}1|(V|F|Var|Column ?|field)1|_c0|level_0|_?")
"""R, pandas and others give these names to a first column that has none."""
_TIME = re.compile(r".*(time|date|year|quarter|month|week|day|hour|period|step|age).*|[tx]", re.I)


def learn_encoders(
    columns: list[pd.Series],
    keep_numbers: bool,
    left_out: Mapping[Hashable, str],
    weight: Floats | None = None,
) -> tuple[Encoder | str, ...]:
    """Give each column that has been through `parsed` an encoder, or a reason to leave it out."""
    reasons = [
        None
        if keep_numbers and c.dtype.kind in "biuf"
        else left_out.get(c.name) or why_useless(c, weight)
        for c in columns
    ]
    if all(reasons):
        # Whole numbers are more likely a quantity than an identifier, if they are all there is.
        reasons = [None if c.dtype.kind in "iu" else reasons[i] for i, c in enumerate(columns)]
    if all(reasons):
        found = ", ".join(f"{c.name!r} is {r}" for c, r in zip(columns[:8], reasons, strict=False))
        raise ValueError(f"No column of X can serve as an input: {found}.")
    if not (keep_numbers or reasons[0]) and reasons.count(None) > 1:
        _warn_if_numbering(columns[0])
    return tuple(
        reason or _learn_encoder(c, weight) for c, reason in zip(columns, reasons, strict=True)
    )


def _warn_if_numbering(column: pd.Series) -> None:
    """A first column that counts the rows may be their numbers, or a quantity such as a dose."""
    if column.dtype.kind not in "iu" or len(column) < 20 or _TIME.fullmatch(str(column.name)):
        return
    values = column.to_numpy(float, na_value=np.nan)
    if values[0] in (0, 1) and (np.diff(values) == 1).all():
        warn(
            f"Column {column.name!r} counts the rows from {values[0]:g}, and is used as an input. "
            "If it only numbers them, drop it. If it is a quantity, give it as floats.",
            DataWarning,
        )


def _learn_encoder(column: pd.Series, weight: Floats | None) -> Encoder:
    if column.dtype.kind in "biufm":
        return Number.learn(column, weight)
    dated = column.dtype.kind == "M" and column.notna().any()
    return Dates.learn(column, weight) if dated else Categories.learn(column, weight)


def why_useless(column: pd.Series, weight: Floats | None = None) -> str | None:
    """Return why a column cannot help to predict new rows, such as "constant", or None."""
    present = column.dropna()
    distinct = present.nunique()
    if distinct <= 1:
        return "empty" if present.empty else None if column.hasnans else "constant"
    if column.dtype.kind in "iu":
        named = _IDENTIFIER.fullmatch(str(column.name)) and distinct > len(present) / 2
        counts = distinct == len(present) >= 10 and present.max() - present.min() < 1.2 * distinct
        numbered = counts and _COUNTER.fullmatch(str(column.name))
        rises = distinct == len(present) >= 10 and present.is_monotonic_increasing
        is_nameless = (counts or rises) and _NAMELESS.fullmatch(str(column.name))
        return "an identifier" if named or numbered or is_nameless else None
    if column.dtype.kind != "O":
        return None
    words = np.mean([len(str(label).split()) for label in present.unique()[:1000]])
    # A frequency table may hold each level once. But a weighted survey's respondents are still
    # identifiers, as their number or their column's name shows.
    rows = len(present)
    if distinct <= MOST_ONE_HOT and not _IDENTIFIER.fullmatch(str(column.name)):
        rows = round(as_counts(weight, len(column))[column.notna().to_numpy()].sum())
    unique = distinct > rows / 2 and (distinct > 10 or distinct == rows > 2)
    if unique or (words >= 5 and distinct > 7 and column.dtype != "category"):
        return "free text" if words > 2 else "an identifier"
    return None


def check_levels(used: Mapping[Hashable, Encoder], linear: Collection[Hashable], rows: int) -> None:
    """Refuse categories with more levels than one-hot encoding, or linear terms, can take."""
    widths = {name: len(c.levels) for name, c in used.items() if type(c) is Categories}
    if (total := sum(widths.values())) > limits.ENCODED_COLUMNS or total * rows > limits.CELLS:
        widest = max(widths, key=widths.__getitem__)
        raise ValueError(
            f"The categories come to {total:,} columns of {rows:,} rows, and the limits are "
            f"{limits.ENCODED_COLUMNS:,} columns and {limits.CELLS:,} cells. Drop {widest!r}, "
            f"which has {widths[widest]:,}, or merge its rare ones."
        )
    if (levels := sum(n for name, n in widths.items() if name in linear)) > limits.LINEAR_LEVELS:
        raise ValueError(
            f"The `linear` categories have {levels:,} levels, and the limit is "
            f"{limits.LINEAR_LEVELS:,}. Leave a large one out of `linear`: it then gets an "
            "additive effect for each level, with a learned sd."
        )
