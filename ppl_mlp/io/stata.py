"""Reading a Stata file, whose variables are numbers that may have labels."""

import io
from collections.abc import Mapping
from typing import Any

import pandas as pd

from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp._internal.wording import listed
from ppl_mlp.io.values import Conventions, ParseOptions


def read_stata(data: bytes, given: Conventions) -> pd.DataFrame:
    reader: Any
    with pd.read_stata(io.BytesIO(data), convert_categoricals=False, iterator=True) as reader:
        frame, label_sets = reader.read(), reader.value_labels()
        # Variables may share a set of labels, and pandas has no public way to ask which.
        set_names = dict(zip(frame.columns, reader._lbllist, strict=True))
    for name, set_name in set_names.items():
        if set_name in label_sets and frame[name].dtype.kind in "iuf":
            frame[name] = _labelled(frame[name], label_sets[set_name], given)
    return frame


def _labelled(codes: pd.Series, labels: Mapping[int, str], given: Conventions) -> pd.Series:
    """Return categories if most of the distinct values have a label, and else the numbers.

    Stata labels the values of any category, so its labels imply no order.
    """
    absent = [code for code, label in labels.items() if label in given.missing]
    codes = ParseOptions(missing=given.missing).masked(codes.mask(codes.isin(absent)))
    values = sorted(codes.dropna().unique().tolist())
    named = [f"{value:g} is {labels[value]!r}" for value in values if value in labels]
    bare = [f"{value:g}" for value in values if value not in labels]
    is_category = given.is_text(codes.name) or len(named) > len(bare)
    if named and bare and not given.is_text(codes.name):
        reading = (
            f"is read as categories, though it has no label for {listed(bare, 5, ', ...')}"
            if is_category
            else f"is read as numbers, its labelled codes included: {listed(named, 5, ', ...')}"
        )
        warn(
            f"Column {codes.name!r} {reading}. If a code marks a missing answer, list it or its "
            f"label in `missing=`. To take every value as a category, pass text=[{codes.name!r}].",
            DataWarning,
        )
    if not is_category:
        return codes
    names = {value: labels.get(value, f"{value:.15g}") for value in values}
    return codes.map(names).astype(pd.CategoricalDtype(list(dict.fromkeys(names.values()))))
