"""Reading a user's row options, and what a fit's weights and offsets mean."""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, get_args

import numpy as np
import pandas as pd
import torch

from ppl_mlp._internal.nested import map_tensors
from ppl_mlp._internal.settings import unknown
from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp.io.values import ParseOptions, parsed, text_codes
from ppl_mlp.rows import FOR_PREDICTIONS, FOR_SCORES, OPTIONS, PRECISION, SHIFTS, RowOption, Rows
from ppl_mlp.rows.frames import as_frame, refuse_cells, scalar, trimmed, unmasked
from ppl_mlp.rows.splits import codes
from ppl_mlp.rows.weighted import are_counts

WeightType = Literal["auto", "frequency", "sampling", "precision"]

_WEIGHTS = {
    "frequency": "Frequency weights: each counts as that many identical rows. To overrule that: "
    'weight_type="sampling" or "precision"',
    "sampling": "Sampling weights: their scale does not matter, and errors follow a sandwich "
    'estimate. To overrule that: weight_type="frequency" or "precision"',
    "precision": "Precision weights: they divide the noise variance, and the noise is stated for a "
    "weight of {:.4g}",
}


@dataclass(frozen=True)
class RowEncoding:
    """Says which row options a fit has and where they came from, and brings them to its units."""

    columns: Mapping[str, Hashable] = field(default_factory=dict)
    """This maps each option that was given to its column of X, or to None for an array."""
    unit: float = 1.0
    """An offset is divided by this, to bring it to the units of the network's output."""
    weight_type: WeightType = "frequency"
    """`learned` settles ``"auto"``."""
    weight_unit: float = 1.0
    """Weights are divided by this."""
    rows_given: int = 0
    """The length of a table of unequal weights, by which it is known again without them."""

    @classmethod
    def of(cls, given: Mapping[str, Any], weight_type: WeightType = "auto") -> Self:
        if not isinstance(weight_type, str) or weight_type not in get_args(WeightType):
            raise ValueError(unknown("weight_type", weight_type, get_args(WeightType)))
        if weight_type not in ("auto", "frequency") and given.get("weights") is None:
            raise ValueError(
                f"Got weight_type={weight_type!r} without weights. Pass weights= too, or leave "
                "weight_type out."
            )
        present = (name for name in FOR_SCORES if given.get(name) is not None)
        columns = {k: scalar(given[k]) if _is_name(given[k]) else None for k in present}
        return cls(columns, weight_type=weight_type)

    def carried_over(self, table: pd.DataFrame, given: Mapping[str, Any]) -> dict[str, Any]:
        """Complete the options `given` for a fit that goes on from this one, on a new `table`.

        A named column is read again. Only weights may be left out, since they change no model.
        """
        found = dict(given)
        for option in self._lacking(given):
            if option != "weights" or option in self.neutral or self.columns[option] in table:
                found[option] = self._column_of(option, table)
        return found

    def _lacking(self, given: Mapping[str, Any]) -> list[str]:
        """List the fit's options that are not `given`. Either shift may stand for a single one."""
        has = {option for option, value in given.items() if value is not None}
        if has & {*SHIFTS} and len(self.columns.keys() & SHIFTS) == 1:
            has.update(SHIFTS)
        return [option for option in self.columns if option not in has]

    def learned(self, rows: Rows, *, has_fixed_noise: bool) -> Self:
        """Learn from the training `rows` what their weights are, and what they are divided by."""
        unit, kind = 1.0, self.weight_type
        if kind == "auto":
            kind = "frequency" if rows.weight is None or are_counts(rows.weight) else "sampling"
        if kind == "sampling":  # They then sum to Kish's effective sample size.
            unit = rows.weight @ (rows.weight / rows.weight.sum())
        # A fixed noise is that of a row of weight 1, as where weights are inverse variances.
        elif kind == "precision" and not has_fixed_noise:
            unit = rows.precision.mean()
        return replace(self, weight_type=kind, weight_unit=float(unit))

    def option(self, name: str) -> RowOption:
        if name == "weights" and self.weight_type == "precision":
            return replace(PRECISION, neutral=self.weight_unit)
        return OPTIONS[name]

    @property
    def neutral(self) -> dict[str, float]:
        """Map each option that a prediction needs to its value for a plain row."""
        found = {name: self.option(name).neutral for name in (*FOR_PREDICTIONS, "weights")}
        return {k: value for k, value in found.items() if k in self.columns and value is not None}

    @property
    def named(self) -> dict[str, Hashable]:
        return {option: name for option, name in self.columns.items() if name is not None}

    @property
    def is_shifted(self) -> bool:
        return any(option in self.columns for option in SHIFTS)

    @property
    def one_observation(self) -> float:
        """Return the largest weight of one observation. Only a frequency stands for several."""
        return 1.0 if self.weight_type == "frequency" else math.inf

    def account(self) -> Iterator[str]:
        yield from filter(None, (OPTIONS[name].account for name in self.columns))
        if "weights" in self.columns:
            yield _WEIGHTS[self.weight_type].format(self.weight_unit)

    def labelled(self, X: Any, y: Any, given: Mapping[str, Any]) -> Rows:
        """Pair the rows of `X` and `y` with the options `given`: arrays, or columns' names."""
        inputs, targets = as_frame(X, "X"), trimmed(as_frame(y, "y"))
        if len(inputs) != len(targets):
            raise ValueError(
                f"X has {len(inputs)} rows and y has {len(targets)}; give one target for each row."
            )
        if inputs.empty or targets.empty:
            raise ValueError(
                f"The data are empty: X has shape {inputs.shape} and y has shape {targets.shape}. "
                "Give at least one row, one input and one target."
            )
        if labels := [name for name in text_codes(inputs) if name not in self.named.values()]:
            inputs = inputs.replace(dict.fromkeys(labels, ""), np.nan)
            inputs = inputs.astype(dict.fromkeys(labels, "category"))
        inputs.attrs = dict(getattr(X, "attrs", {}))  # They say how a file was read.
        is_infinite = targets.isin([np.inf, -np.inf]).to_numpy(bool)
        refuse_cells(is_infinite, targets, "y", "Drop those rows")
        return self._with_options(Rows(inputs, targets.set_axis(inputs.index)), given)

    def usable(self, rows: Rows, *, gaps: bool = False) -> Rows:
        """Keep the rows that have their targets, or with `gaps` some, and a weight other than 0."""
        present = rows.y.notna().to_numpy()
        kept = present.any(axis=1) if gaps else present.all(axis=1)
        if not kept.any():
            as_tasks = ", or give each column its own likelihood" if present.shape[1] > 1 else ""
            raise ValueError(f"Every row of y has a missing target. Fill them in{as_tasks}.")
        if (weights := rows.options(["weights"]).get("weights")) is not None:
            kept = kept & ~pd.Series(weights).isin([0]).to_numpy()
            if not kept.any():
                raise ValueError("All the weights are zero; give some rows a positive weight.")
        if not kept.all():
            rows = rows.take(kept)._replace(y=rows.y.loc[kept].infer_objects())
        return self._checked(rows)

    def read(
        self,
        table: pd.DataFrame,
        given: Mapping[str, Any],
        parse_options: ParseOptions = ParseOptions(),
        inputs: Collection[Hashable] = (),
    ) -> Rows:
        """Return new rows with each option of `given`: as given, or else from its named column.

        One number is every row's value. The columns among `inputs` could not be meant by it.
        """
        found = {option: scalar(value) for option, value in given.items()}
        for option, value in found.items():
            if isinstance(value, int | float):
                if _is_name(value) and value in table.columns and value not in inputs:
                    _warn_of_number(option, value)
                found[option] = np.full(len(table), value)
        found |= {k: self._column_of(k, table) for k in self._lacking(given) if k in given}
        return self._checked(self._with_options(Rows(table), found, parse_options))

    def for_predictions(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Add None for each option that predictions need, and refuse one that the fit lacked."""
        for name in (name for name in FOR_PREDICTIONS if given.get(name) is not None):
            alike = SHIFTS if name in SHIFTS else [name]
            if not self.columns.keys() & alike:
                lacked = " or ".join(alike)
                raise ValueError(f"The fit had no {lacked}, so its predictions take none.")
        return dict.fromkeys(self.neutral) | dict(given)

    def values(self, rows: Rows) -> Rows:
        """Return the numeric options alone, as arrays, for a model in the user's units."""
        found = replace(self, unit=1.0).encode(rows._replace(group=None))
        return map_tensors(torch.Tensor.numpy, found._replace(x=None, y=None))

    def encode(self, rows: Rows) -> Rows:
        """Turn the options into float64 tensors in the model's units. Shifts add to `offset`."""
        found: dict[str, Any] = {}
        shifts = []
        for name, given in rows.options(FOR_SCORES).items():
            option = self.option(name)
            values = given if torch.is_tensor(given) else torch.tensor(given, dtype=torch.float64)
            if option.as_offset:
                shifts.append(option.as_offset(values))
                found[option.field] = None
            else:
                found[option.field] = values / self.weight_unit if name == "weights" else values
        if shifts:
            found["offset"] = sum(shifts[1:], shifts[0]) / self.unit
        if rows.group is not None:
            found["group"] = torch.tensor(codes(rows.group))
        return rows._replace(**found)

    def decode(self, rows: Rows) -> dict[str, Any]:
        """Return encoded rows' options by keyword, in the user's units. Two shifts stay summed."""
        found = {name: values.double() for name, values in rows.options(FOR_SCORES).items()}
        if "weights" in found:
            found["weights"] = found["weights"] * self.weight_unit
        if "offset" in found:
            offset = found.pop("offset") * self.unit
            found |= {"offset": offset} if "offset" in self.columns else {"exposure": offset.exp()}
        return {
            k: (v.long() if OPTIONS[k].is_whole else v).numpy().copy() for k, v in found.items()
        }

    def _column_of(self, option: str, table: pd.DataFrame) -> Hashable:
        if (name := self.columns[option]) is None or name not in table.columns:
            where = "an array" if name is None else f"the column {name!r}, which X lacks"
            how = ", as an array or one number" if option in self.neutral else ""
            raise ValueError(
                f"The fit took its {option} from {where}. Pass {option}= for these rows{how}."
            )
        return name

    def _with_options(
        self, rows: Rows, given: Mapping[str, Any], parse_options: ParseOptions = ParseOptions()
    ) -> Rows:
        found = {
            self.option(name).field: _values_of(name, value, rows.x, parse_options)
            for name, value in given.items()
            if value is not None
        }
        return rows._replace(**found)

    def _checked(self, rows: Rows) -> Rows:
        """Turn the numeric options into floats, and refuse a value that its option cannot have."""
        found: dict[str, Any] = {}
        for name, given in rows.options(FOR_SCORES).items():
            option, column = self.option(name), pd.Series(given, rows.x.index)
            values = np.array(pd.to_numeric(column, errors="coerce"), float)
            if (wrong := ~option.accepts(values)).any():
                raise ValueError(
                    f"{name} holds {column[wrong].tolist()[0]!r} in row {column.index[wrong][0]}; "
                    f"expected {option.expected}. Correct it, or drop the row."
                )
            found[option.field] = values
        return rows._replace(**found)


def _warn_of_number(option: str, value: float) -> None:
    warn(
        f"{option}={value} is taken as the value of every row, though X also has a column {value}. "
        f"Pass {float(value)} for the number, or that column's values for the column.",
        DataWarning,
    )


def _is_name(value: object) -> bool:
    """Return whether `value` could name a column. A truth value could not."""
    value = scalar(value)
    return isinstance(value, str | int) and not isinstance(value, bool)


def _values_of(option: str, value: Any, frame: pd.DataFrame, parse_options: ParseOptions) -> Any:
    """Return one value for each row of `frame`, from an array or from the name of its column."""
    value = scalar(value)
    if isinstance(value, torch.Tensor):
        value = value.numpy(force=True)
    if _is_name(value):
        if value not in frame.columns:
            raise ValueError(f"{option}: {unknown('column', value, frame.columns)}")
        value = parsed(frame[value], parse_options) if option in FOR_SCORES else frame[value]
    if np.shape(value) != (len(frame),):
        raise ValueError(
            f"{option} has shape {tuple(np.shape(value))}; expected one value for each row: "
            f"{(len(frame),)}."
        )
    return np.asarray(unmasked(value))
