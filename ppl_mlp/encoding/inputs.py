"""The encoding of a fit's inputs and targets."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppl_mlp.encoding.columns import Categories, Encoder, Indices, Number
from ppl_mlp.encoding.extent import Extent
from ppl_mlp.encoding.first_stage import FirstStage
from ppl_mlp.encoding.options import RowEncoding
from ppl_mlp.encoding.outliers import WildCells, usual_mean
from ppl_mlp.encoding.scaling import Scaling, reach_limit
from ppl_mlp.encoding.selection import check_levels, learn_encoders
from ppl_mlp.encoding.targets import Numbers, Targets
from ppl_mlp.io.values import ParseOptions, parsed
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats, Mask, as_frame, distinct_columns, is_named, select

Encoders = tuple[Encoder | str, ...]
"""Each column has its encoder, or the reason that it is left out."""
Layout = Literal["adjacent", "by_position", "compact"]
"""The order of the encoded columns.

- ``"adjacent"``: each column's encoded columns stand together.
- ``"by_position"``: each column's first keeps the column's position, and its others follow the last
  column. A column that is left out holds zeros.
- ``"compact"``: the same, without those zeros.
"""


class Frozen(Protocol):
    """The part of a module that no inferred parameter affects."""

    @property
    def width(self) -> int: ...

    def features(self, values: NDArray[Any]) -> Floats: ...


@dataclass(frozen=True, eq=False)
class Inputs:
    columns: tuple[Hashable, ...]
    encoders: Encoders
    scaling: Scaling
    parse_options: ParseOptions
    layout: Layout = "adjacent"
    first_stage: FirstStage | None = None
    frozen: Frozen | None = None
    """If there is one, a model's `x` holds its features of the scaled rows. It is never saved."""

    @classmethod
    def learn(
        cls,
        frame: pd.DataFrame,
        *,
        targets: pd.DataFrame,
        weight: Floats | None = None,
        keep_numbers: bool = False,
        groups: bool = False,
        linear: Collection[Hashable] = (),
        monotone: Collection[Hashable] = (),
        reserved: Mapping[Hashable, str] | None = None,
        left_out: Mapping[Hashable, str] | None = None,
        parse_options: ParseOptions = ParseOptions(),
        bends: bool = False,
        **scaling: bool,
    ) -> tuple[Self, Floats, WildCells]:
        """Fit an encoder for each column, and then the scaling.

        Returns the `Inputs`, the encoded rows before scaling, and the wild cells found in them.

        Numeric columns all stay if they are unnamed, or with `keep_numbers`. With `groups`, the
        model learns a scale for each category. The `linear` columns are no groups, and their
        wild cells count as missing. The `reserved` columns are no inputs. If the model `bends`
        its inputs anyway, those with long tails are squashed.

        `left_out` and `parse_options` carry over from the file, or from a larger set of rows.
        """
        columns = distinct_columns(frame, "X")
        keep_numbers = keep_numbers or not is_named(columns)
        encoders: Encoders
        if keep_numbers and (values := _plain(frame)) is not None:
            encoders = tuple(Number(mean, False) for mean in usual_mean(values, weight).tolist())
        else:
            read = [parsed(column, parse_options) for _, column in frame.items()]
            parse_options = ParseOptions.of(parse_options, *read)
            encoders = learn_encoders(read, keep_numbers, left_out or {}, weight)
        chosen: list[Encoder | str] = []
        for name, own in zip(columns, encoders, strict=True):
            # The sign of a coefficient or a constraint follows the levels' order.
            if isinstance(own, Categories) and name in (*linear, *monotone):
                own = own.in_order_of(frame[name])
            if isinstance(own, Categories) and groups and name not in linear:
                own = own.as_groups()
            chosen.append((reserved or {}).get(name, own))
        inputs = cls(columns, tuple(chosen), Scaling(np.zeros(0), np.ones(0)), parse_options)
        if not (used := inputs.used):
            raise ValueError(f"X has no column left to serve as an input: {inputs.left_out}.")
        check_levels(used, linear, len(frame))
        frame = frame.loc[:, [name in used for name in columns]]
        values = inputs._encode(frame)
        if linear and (fenced := inputs._fenced(values, targets, weight, linear)) is not inputs:
            inputs, values = fenced, fenced._encode(frame)
        return inputs.with_scaling(values, targets, weight, linear, bends, **scaling)

    def _fenced(
        self, values: Floats, y: pd.DataFrame, weight: Floats | None, linear: Collection[Hashable]
    ) -> Self:
        """Take a linear number's wild cells for missing, since pulling them in would bend it."""
        wild, spans, found = self.wild_cells(values, y, weight).inputs, self.spans, {}
        for name, own in self.used.items():
            if name in linear and isinstance(own, Number) and wild[:, (i := spans[name][0])].any():
                found[name] = own.without(values[wild[:, i], i])
        encoders = tuple(map(found.get, self.columns, self.encoders))
        return replace(self, encoders=encoders) if found else self

    def with_scaling(
        self,
        values: Floats,
        targets: pd.DataFrame,
        weight: Floats | None,
        linear: Collection[Hashable] = (),
        bends: bool = False,
        **scaling: Any,
    ) -> tuple[Self, Floats, WildCells]:
        """Fit the scaling to encoded rows, and return what `learn` does."""
        wild, is_free = self.wild_cells(values, targets, weight), np.ones(values.shape[1], bool)
        is_free[[i for name in linear for i in self.spans.get(name, ())]] = False
        wild.inputs[:, ~is_free] = False
        if bends:
            scaling["most_reach"] = np.where(is_free, reach_limit(targets, weight), np.inf)
        measured = np.where(self._is_index, 0.0, values) if self._indices else values
        learned = Scaling.learn(measured, self.indicators, wild.inputs, weight, **scaling)
        return replace(self, scaling=learned), values, wild

    def wild_cells(self, values: Floats, targets: pd.DataFrame, weight: Floats | None) -> WildCells:
        return WildCells.find(values, self.indicators, targets, weight)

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
        names = [f"{name}: {unit}" if unit else name for name, _, unit in self._slots()]
        linear = self.first_stage.linear if self.first_stage else ()
        return [*names, *(f"{names[i]}: expected" for i in linear)]

    @property
    def names_in_x(self) -> list[Hashable]:
        """Name the columns of a model's `x`, which are the encoded ones, or `frozen`'s features."""
        return [f"feature {i}" for i in range(self.frozen.width)] if self.frozen else self.names

    @property
    def indicators_in_x(self) -> Mask:
        return np.zeros(self.frozen.width, bool) if self.frozen else self.indicators

    def _slots(self) -> list[tuple[Hashable, int | None, str]]:
        """List each encoded column's source, its number among that source's, and its unit's name.

        The number is None for the zeros that stand for a column that is left out.
        """
        slots: list[tuple[Hashable, int | None, str]] = []
        for name, encoder in zip(self.columns, self.encoders, strict=True):
            if not isinstance(encoder, str):
                slots += [(name, i, unit) for i, unit in enumerate(encoder.units())]
            elif self.layout == "by_position":
                slots.append((name, None, "zeros"))
        return slots if self.layout == "adjacent" else sorted(slots, key=lambda slot: bool(slot[1]))

    @property
    def spans(self) -> dict[Hashable, list[int]]:
        """Map each column in use to the places of its encoded columns."""
        spans: dict[Hashable, list[int]] = {name: [] for name in self.used}
        for place, (name, number, _) in enumerate(self._slots()):
            if number is not None:
                spans[name].append(place)
        return spans

    def arranged(self, adjacent: NDArray[Any], fill: Any = 0) -> NDArray[Any]:
        """Move the last axis from the adjacent layout to this one."""
        if self.layout == "adjacent":
            return adjacent
        moved = np.full((*adjacent.shape[:-1], len(self._slots())), fill, adjacent.dtype)
        moved[..., [place for span in self.spans.values() for place in span]] = adjacent
        return moved

    @property
    def categories(self) -> tuple[tuple[int, int, bool], ...]:
        """Describe the categories whose levels share a scale, as `Layers` takes them."""
        spans = self.spans
        return tuple(
            (spans[name][0], len(e.levels), True)
            if isinstance(e, Indices)
            else (spans[name][0], len(spans[name]), False)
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
        """Mark the encoded columns that stand for a category, a missing cell or nothing."""
        flags = [flag for encoder in self.used.values() for flag in _indicators(encoder)]
        return self.arranged(np.array(flags), fill=True)

    def unscaled(self, values: Any) -> Floats:
        """Encode rows as numbers in the user's units."""
        return self.arranged(self._encode(self.select(values)))

    def _encode(self, frame: pd.DataFrame) -> Floats:
        used = self.used
        simple = all(
            isinstance(each, Number) and not (each.flagged or each.is_duration)
            for each in used.values()
        )
        if simple and not self.parse_options.missing and (values := _plain(frame)) is not None:
            return values
        return np.hstack([used[name].encode(column) for name, column in self._read(frame).items()])

    def encode(self, values: Any) -> Floats:
        return self.scaled(self.unscaled(values))

    def scaled(self, values: Floats) -> Floats:
        """Turn encoded rows into a model's `x`."""
        scaled = self.transform(
            torch.from_numpy(np.require(values, requirements=["C", "W"]))
        ).numpy()
        return self.frozen.features(scaled) if self.frozen else scaled

    def transform(self, values: Tensor) -> Tensor:
        """Scale encoded rows, but for indices. It is written in torch, which ONNX can record."""
        if self._indices:
            is_index = torch.from_numpy(self._is_index)
            scaled = self.scaling.apply(values.where(~is_index, 0.0)).where(~is_index, values)
        else:
            scaled = self.scaling.apply(values)
        return self.first_stage.split(scaled) if self.first_stage else scaled

    @property
    def _indices(self) -> list[int]:
        return [first for first, _, indexed in self.categories if indexed]

    @property
    def _is_index(self) -> Mask:
        return np.isin(np.arange(len(self._slots())), self._indices)

    def source_of(self, place: int) -> Hashable:
        """Name a column of a model's `x` as the user knows it, or None if it is derived."""
        return self.names_in_x[place] if self.frozen or place < len(self._slots()) else None

    def outgrown(self, frame: pd.DataFrame) -> Iterator[str]:
        """Say what the rows hold that this encoding has no input for."""
        table = self.table(frame)
        for name, encoder in zip(self.columns, self.encoders, strict=True):
            if name not in table.columns:
                continue
            column = table[name]
            if isinstance(encoder, Categories) and (new := encoder.unseen(column) > 0).any():
                yield f"Column {name!r} holds the new level {column[new].tolist()[0]!r}"
            elif encoder in ("constant", "empty") and column.nunique() > 1:
                yield f"Column {name!r} is no longer {encoder}"

    def unseen(self, values: Any) -> Any:
        """Hash the levels that the training rows did not hold, as ``(rows, categories)``."""
        frame = self.select(values)
        each = [e.unseen(frame[name]) for name, e in self.used.items() if isinstance(e, Categories)]
        return np.column_stack([np.zeros((len(frame), 0), np.int64), *each])


@dataclass(frozen=True)
class Encoding:
    inputs: Inputs
    targets: Targets
    rows: RowEncoding = RowEncoding()

    def read(self, X: Any, *, optional: bool = False, **given: Any) -> Rows:
        """Return the new rows `X` with each option of `given`: as given, or from its named column.

        With `optional`, an option that is neither given nor in `X` is left out, and not refused.
        """
        inputs, named = self.inputs, self.rows.named
        table = inputs.table(X)
        if optional:
            at_hand = {option for option, name in named.items() if name in table.columns}
            given = {k: value for k, value in given.items() if value is not None or k in at_hand}
        return self.rows.read(table, given, inputs.parse_options, inputs.used)

    def encode(self, rows: Rows, extent: Extent | None = None) -> Rows:
        """Encode rows to predict, and mark those beyond the `extent` of the training rows."""
        inputs = self.inputs
        values, unseen = inputs.unscaled(rows.x), inputs.unseen(rows.x)
        if len(values) == 0:
            raise ValueError("X has no rows; give at least one row to predict.")
        found = self.rows.encode(rows)._replace(x=torch.from_numpy(inputs.scaled(values)), y=None)
        if unseen.any() and inputs.categories:
            found = found._replace(unseen=torch.from_numpy(unseen))
        if extent is None:
            return found
        extent.warn_if_far(values, rows.x.index, inputs.names)
        return found._replace(outside=torch.from_numpy(extent.outside(values) | unseen.any(1)))


NO_ENCODING = Encoding(
    Inputs((), (), Scaling(np.zeros(0), np.ones(0)), ParseOptions()),
    Numbers((), np.zeros(0), np.ones(0)),
)
"""The encoding of a model that is given no table."""


def _indicators(encoder: Encoder) -> list[bool]:
    measured = 0 if isinstance(encoder, Categories) else len(encoder.units()) - encoder.flagged
    return [i >= measured for i in range(len(encoder.units()))]


def _plain(frame: pd.DataFrame) -> Floats | None:
    """Return the whole table as one array if it is all finite numbers, or else None."""
    if not all(dtype.kind in "biuf" for dtype in set(frame.dtypes)):
        return None
    values = frame.to_numpy(np.float64, na_value=np.nan)
    return values if np.isfinite(values).all() else None
