"""The encoding of a fit's inputs and targets."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from ppl_mlp._internal import limits
from ppl_mlp.data.checks import Floats, Mask, as_frame, distinct_columns, is_named, select
from ppl_mlp.data.columns import Categories, Encoder, Indices, Number, as_groups, learn_encoders
from ppl_mlp.data.outliers import WildCells, without_wild
from ppl_mlp.data.rows import RowOptions, RowValues
from ppl_mlp.data.scaling import Scaling
from ppl_mlp.data.tables.values import ParseOptions, parsed
from ppl_mlp.data.targets import Targets

Encoders = tuple[Encoder | str, ...]
"""Each column has its encoder, or the reason that it is left out."""


@dataclass(frozen=True, eq=False)
class Inputs:
    columns: tuple[Hashable, ...]
    encoders: Encoders
    scaling: Scaling
    parse_options: ParseOptions

    @classmethod
    def learn(
        cls,
        frame: pd.DataFrame,
        *,
        targets: pd.DataFrame,
        weight: Floats | None = None,
        keep_numbers: bool = False,
        groups: bool = False,
        reserved: Mapping[Hashable, str] | None = None,
        left_out: Mapping[Hashable, str] | None = None,
        parse_options: ParseOptions = ParseOptions(),
        **scaling: bool,
    ) -> tuple[Self, Floats, WildCells]:
        """Fit an encoder for each column, and then the scaling.

        Returns the `Inputs`, the encoded rows before scaling, and the wild cells found in them.

        Numeric columns all stay if they are unnamed, or with `keep_numbers`. With `groups`, the
        model learns a scale for each category. The `reserved` columns are no inputs.

        `left_out` and `parse_options` carry over from the file, or from a larger set of rows.
        """
        columns = distinct_columns(frame, "X")
        keep_numbers = keep_numbers or not is_named(columns)
        encoders: Encoders
        if keep_numbers and (values := _plain(frame)) is not None:
            means = np.nanmean(without_wild(values), 0).tolist()
            encoders = tuple(Number(mean, False) for mean in means)
        else:
            read = [parsed(column, parse_options) for _, column in frame.items()]
            parse_options = ParseOptions.of(parse_options, *read)
            encoders = learn_encoders(read, keep_numbers, left_out or {})
        pairs = zip(columns, map(as_groups, encoders) if groups else encoders, strict=True)
        encoders = tuple((reserved or {}).get(name, encoder) for name, encoder in pairs)
        inputs = cls(columns, encoders, Scaling(np.zeros(0), np.ones(0)), parse_options)
        if not (used := inputs.used):
            raise ValueError(f"X has no column left to serve as an input: {inputs.left_out}.")
        _check_width(used, len(frame))
        values = inputs._encode(frame.loc[:, [name in used for name in columns]])
        wild = WildCells.find(values, inputs.indicators, targets)
        measured = inputs._without_indices(values)
        learned = Scaling.learn(measured, inputs.indicators, wild.inputs, weight, **scaling)
        return replace(inputs, scaling=learned), values, wild

    @property
    def used(self) -> dict[Hashable, Encoder]:
        pairs = zip(self.columns, self.encoders, strict=True)
        return {name: encoder for name, encoder in pairs if not isinstance(encoder, str)}

    @property
    def left_out(self) -> dict[Hashable, str]:
        pairs = zip(self.columns, self.encoders, strict=True)
        return {name: encoder for name, encoder in pairs if isinstance(encoder, str)}

    @property
    def names(self) -> list[Hashable]:
        """Return the name of each encoded column, in the order of the network's inputs."""
        return [
            f"{name}: {unit}" if unit else name
            for name, encoder in self.used.items()
            for unit in encoder.units()
        ]

    @property
    def spans(self) -> dict[Hashable, range]:
        """Map each column in use to the places of its encoded columns."""
        ends = np.cumsum([0, *(len(encoder.units()) for encoder in self.used.values())]).tolist()
        return dict(zip(self.used, map(range, ends, ends[1:]), strict=False))

    @property
    def categories(self) -> tuple[tuple[int, int, bool], ...]:
        """Describe the categories whose levels share a scale, as `MLP.categories` does."""
        spans = self.spans
        return tuple(
            (spans[name].start, len(e.levels), True)
            if isinstance(e, Indices)
            else (spans[name].start, len(spans[name]), False)
            for name, e in self.used.items()
            if isinstance(e, Categories) and e.fresh
        )

    def table(self, values: Any) -> pd.DataFrame:
        """Return `values` under the fit's column names. A dict or a Series may be one row."""
        if isinstance(values, Mapping):
            one_row = all(np.ndim(value) == 0 for value in values.values())
            values = pd.DataFrame([values] if one_row else values)
        elif isinstance(values, pd.Series) and self._is_row(values):
            values = pd.DataFrame([values.to_dict()], [0 if values.name is None else values.name])
        frame = as_frame(values, "X")
        if is_named(self.columns) and is_named(frame.columns):
            return frame
        return select(frame, self.columns, "X").set_axis(list(self.columns), axis="columns")

    def _is_row(self, values: pd.Series) -> bool:
        """For a fit of one column, a Series is that column unless its labels name it."""
        return len(self.columns) > 1 or (is_named(self.columns) and self.columns[0] in values.index)

    def select(self, values: Any) -> pd.DataFrame:
        """Return the columns in use. If matched by position, `values` must have the others too."""
        used, frame = self.used, self.table(values)
        if missing := [name for name in used if name not in frame.columns]:
            raise ValueError(f"X lacks the columns {missing}, which the fit used.")
        frame = frame if list(frame.columns) == list(used) else frame[list(used)]
        distinct_columns(frame, "X")
        return frame

    def read(self, values: Any) -> dict[Hashable, pd.Series]:
        """Return the columns in use, with numbers and dates parsed."""
        return self._read(self.select(values))

    def _read(self, frame: pd.DataFrame) -> dict[Hashable, pd.Series]:
        found, used = dict(frame.items()), self.used
        for name, column in found.items():
            if not isinstance(used[name], Categories):
                column = column.astype(object) if column.dtype == "category" else column
                found[name] = self.parse_options.masked(parsed(column, self.parse_options))
        return found

    @property
    def indicators(self) -> Mask:
        """Mark the encoded columns that stand for a category or a missing cell."""
        return np.array([flag for encoder in self.used.values() for flag in _indicators(encoder)])

    def unscaled(self, values: Any) -> Floats:
        """Encode rows as numbers in the user's units."""
        return self._encode(self.select(values))

    def _encode(self, frame: pd.DataFrame) -> Floats:
        used = self.used
        simple = all(isinstance(each, Number) and not each.flagged for each in used.values())
        if simple and not self.parse_options.missing and (values := _plain(frame)) is not None:
            return values
        return np.hstack([used[name].encode(column) for name, column in self._read(frame).items()])

    def encode(self, values: Any) -> Floats:
        return self.scaled(self.unscaled(values))

    def scaled(self, values: Floats) -> Floats:
        """Scale encoded rows. Indices stay as they are."""
        scaled = self.scaling.apply(self._without_indices(values))
        scaled[:, self._indices] = values[:, self._indices]
        return scaled

    @property
    def _indices(self) -> list[int]:
        return [first for first, _, indexed in self.categories if indexed]

    def _without_indices(self, values: Floats) -> Floats:
        if self._indices:
            values = values.copy()
            values[:, self._indices] = 0.0
        return values

    def unseen(self, values: Any) -> Any:
        """Hash the levels that the training rows did not hold, as ``(rows, categories)``."""
        frame = self.select(values)
        each = [e.unseen(frame[name]) for name, e in self.used.items() if isinstance(e, Categories)]
        return np.column_stack([np.zeros((len(frame), 0), np.int64), *each])


@dataclass(frozen=True)
class Encoding:
    inputs: Inputs
    targets: Targets
    rows: RowOptions = RowOptions()

    def per_row(self, extras: pd.DataFrame, dtype: torch.dtype = torch.float64) -> dict[str, Any]:
        """Return the fields of a `Batch` that the per-row options among `extras` give."""
        values = RowValues.of(extras)
        if values.offset is not None:
            values = values._replace(offset=values.offset / self.rows.unit)
        given = values._asdict().items()
        return {name: torch.tensor(each, dtype=dtype) for name, each in given if each is not None}


def _indicators(encoder: Encoder) -> list[bool]:
    measured = 0 if isinstance(encoder, Categories) else len(encoder.units()) - encoder.flagged
    return [i >= measured for i in range(len(encoder.units()))]


def _check_width(used: dict[Hashable, Encoder], rows: int) -> None:
    widths = {name: len(c.levels) for name, c in used.items() if type(c) is Categories}
    if (total := sum(widths.values())) > limits.ENCODED_COLUMNS or total * rows > limits.CELLS:
        widest = max(widths, key=widths.__getitem__)
        raise ValueError(
            f"The categories come to {total:,} columns of {rows:,} rows, and the limits are "
            f"{limits.ENCODED_COLUMNS:,} columns and {limits.CELLS:,} cells. Drop {widest!r}, "
            f"which has {widths[widest]:,}, or merge its rare ones."
        )


def _plain(frame: pd.DataFrame) -> Floats | None:
    """Return the whole table as one array if it is all finite numbers, or else None."""
    if not all(dtype.kind in "biuf" for dtype in set(frame.dtypes)):
        return None
    values = frame.to_numpy(np.float64, na_value=np.nan)
    return values if np.isfinite(values).all() else None
