"""Comparing a file with `predict`, on made-up rows, since a saved fit has none of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
from numpy.typing import NDArray

from ppl_mlp.encoding.columns import Number
from ppl_mlp.export.onnx.inputs import UNSEEN, Input
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows

Cells = Mapping[str, NDArray[Any]]

_ROWS, _TOLERANCE = 64, 2e-3
_MOST_TIES = 3
"""In so many rows, rounding may tip a label or a count's quantile to its neighbour."""


def probe_rows(state: FitState, columns: Sequence[Input]) -> Cells:
    """Draw rows from the training ranges and a little beyond, with missing and unseen cells."""
    random, inputs, rows = np.random.default_rng(0), state.encoding.inputs, state.encoding.rows
    spans, found = inputs.spans, {}
    extent, loc, scale = state.extent, inputs.scaling.loc, inputs.scaling.scale
    low, high = (extent.low, extent.high) if extent else (loc - scale, loc + scale)
    for column in columns:
        values: Any = random.uniform(-0.1, 1.1, _ROWS)
        if column.labels:
            levels = random.permutation(np.array(column.labels[1:-1], object))
            values = random.permutation(np.resize(np.array([UNSEEN, "", *levels], object), _ROWS))
        elif option := column.option:
            values = (0.5 + values) * (option.neutral or rows.unit)
            values = np.ceil(10 * values**2) if option.is_whole else values
            values = values.clip(option.least, option.most)
        else:
            place = spans[column.key][0]
            values = low[place] + values * (high[place] - low[place])
            values[random.integers(_ROWS, size=2)] = np.nan
        found[column.name] = values
    return found


def predicted(state: FitState, columns: Sequence[Input], rows: Cells, level: float) -> pd.DataFrame:
    cells = {each.key: rows[each.name] for each in columns if each.encoder}
    for each in columns:
        if isinstance(each.encoder, Number):
            cells[each.key] = each.encoder.as_given(cells[each.key])
    table = pd.DataFrame({key: cells.get(key, np.nan) for key in state.encoding.inputs.columns})
    options: Any = {each.option.field: rows[each.name] for each in columns if each.option}
    return state.predict_rows(Rows(table, **options)).to_frame(level)


def check(content: bytes, rows: Cells, expected: pd.DataFrame) -> None:
    options, names = onnxruntime.SessionOptions(), list(map(str, expected.columns))
    options.log_severity_level = 4
    try:
        results = onnxruntime.InferenceSession(content, options).run(names, dict(rows))
    except Exception as error:  # Its errors share no narrower class.
        raise ValueError(
            f"onnxruntime cannot run this fit, so nothing was written: {error}"
        ) from error
    for (name, column), found in zip(expected.items(), results, strict=True):
        if (wrong := _differences(column, found)).any():
            raise RuntimeError(
                f"The exported model gives {found[wrong][0]} as {name!r} where predict gives "
                f"{column[wrong].iloc[0]}, so nothing was written. Use save and load instead."
            )


def _differences(column: pd.Series, found: NDArray[Any]) -> NDArray[np.bool_]:
    if column.dtype.kind != "f":
        wrong = np.array([str(a) != str(b) for a, b in zip(column, found, strict=True)])
        return wrong & (wrong.sum() > _MOST_TIES)
    expected = column.to_numpy()
    finite = np.nan_to_num(expected, nan=0.0, posinf=0.0, neginf=0.0)
    distances = np.abs(finite - np.median(finite))
    allowed = _TOLERANCE * (distances + np.median(distances))
    allowed = allowed + 1e-5 * np.abs(finite) + 1e-9 * distances.max()
    wrong = ~np.isclose(found, expected, rtol=0, atol=allowed, equal_nan=True)
    if (expected == expected.round()).all() and wrong.sum() <= _MOST_TIES:
        return ~np.isclose(found, expected, rtol=0, atol=allowed + 1)
    return wrong
