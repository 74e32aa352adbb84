"""What a row may carry besides its inputs and target: a weight, an offset, censoring, trials."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
import pandas as pd
import torch

from ppl_mlp._internal.settings import unknown
from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp.data.tables.values import ParseOptions, parsed

SHIFTS = ("offset", "exposure")
WeightType = Literal["frequency", "sampling", "precision"]

EXPECTED: dict[str, tuple[str, Any]] = {
    "weights": ("a number from 0 up", lambda values: (values >= 0) & np.isfinite(values)),
    "offset": ("a finite number", np.isfinite),
    "exposure": ("a positive number", lambda values: (values > 0) & np.isfinite(values)),
    "censored": ("1 (above y), -1 (below y) or 0", lambda values: np.isin(values, (-1, 0, 1))),
    "trials": ("a whole number from 1", lambda v: (v >= 1) & np.isfinite(v) & (v == v.round())),
}


class RowValues(NamedTuple):
    """Each is None, or has a number for each row. An exposure is in the offset."""

    weight: Any = None
    offset: Any = None
    censored: Any = None
    trials: Any = None
    precision: Any = None

    @classmethod
    def of(cls, extras: pd.DataFrame) -> Self:
        found = {str(name): np.array(extras[name], float) for name in extras if name in EXPECTED}
        shifts = [np.log(v) if k == "exposure" else v for k, v in found.items() if k in SHIFTS]
        offset = sum(shifts) if shifts else None
        return cls(found.get("weights"), offset, found.get("censored"), found.get("trials"))

    def take(self, rows: Any) -> Self:
        return type(self)(*(None if values is None else values[rows] for values in self))


@dataclass(frozen=True)
class RowOptions:
    """Which of `fit`'s per-row options were given, and how."""

    columns: Mapping[str, Hashable] = field(default_factory=dict)
    """This maps each option that was given to its column of X, or to None for an array."""
    unit: float = 1.0
    """An offset is divided by this, to bring it to the units of the network's output."""
    weight_type: WeightType = "frequency"
    weight_unit: float = 1.0
    """Weights are divided by this."""

    @classmethod
    def of(cls, given: Mapping[str, Any], weight_type: WeightType = "frequency") -> Self:
        if not isinstance(weight_type, str) or weight_type not in get_args(WeightType):
            raise ValueError(unknown("weight_type", weight_type, get_args(WeightType)))
        if weight_type != "frequency" and given.get("weights") is None:
            raise ValueError(
                f"Got weight_type={weight_type!r} without weights. Pass weights= too, or leave "
                "weight_type out."
            )
        options = (k for k, value in given.items() if k in EXPECTED and value is not None)
        columns = {k: scalar(given[k]) if is_name(given[k]) else None for k in options}
        return cls(columns, weight_type=weight_type)

    def values(self, extras: pd.DataFrame) -> RowValues:
        """Return the options among `extras`, with the weights taken as `weight_type` says."""
        found = RowValues.of(extras)
        if found.weight is None:
            return found
        weight = found.weight / self.weight_unit
        if self.weight_type != "precision":
            return found._replace(weight=weight)
        if not weight.all():
            raise ValueError(
                f"weights holds 0 in row {extras.index[weight == 0][0]}; expected a positive "
                "precision, since 0 would make the noise infinite. Correct it, or drop the row."
            )
        return found._replace(weight=None, precision=weight)

    @property
    def neutral(self) -> dict[str, float]:
        """Map each option that a prediction needs to its value for a plain row."""
        found = {"offset": 0.0, "exposure": 1.0, "trials": 1.0}
        if self.weight_type == "precision":
            found["weights"] = self.weight_unit
        return {option: value for option, value in found.items() if option in self.columns}

    @property
    def named(self) -> dict[str, Hashable]:
        return {option: name for option, name in self.columns.items() if name is not None}

    @property
    def is_shifted(self) -> bool:
        return any(option in self.columns for option in SHIFTS)

    def read(
        self,
        frame: pd.DataFrame,
        given: Mapping[str, Any],
        parse_options: ParseOptions,
        inputs: Collection[Hashable] = (),
    ) -> pd.DataFrame:
        """Return each option of `given` for new rows: as given, or else from its named column.

        One number is every row's value. The columns among `inputs` could not be meant by it.
        """
        found = {}
        for option, value in given.items():
            value = scalar(value)
            if value is None and option in self.columns:
                value = self.columns[option]
                instead = option in SHIFTS and any(given.get(other) is not None for other in SHIFTS)
                if instead and len(self.columns.keys() & set(SHIFTS)) == 1:
                    continue
                if value is None or value not in frame.columns:
                    where = "an array" if value is None else f"the column {value!r}, which X lacks"
                    how = ", as an array or one number" if option in self.neutral else ""
                    remedy = f"Pass {option}= for these rows{how}."
                    raise ValueError(f"The fit took its {option} from {where}. {remedy}")
            elif isinstance(value, int | float):
                if is_name(value) and value in frame.columns and value not in inputs:
                    _warn_of_number(option, value)
                value = np.full(len(frame), value)
            if value is not None:
                found[option] = values_of(option, value, frame, parse_options)
        extras = pd.DataFrame(found, index=frame.index)
        check_values(extras)
        return extras


def _warn_of_number(option: str, value: float) -> None:
    warn(
        f"{option}={value} is taken as the value of every row, though X also has a column {value}. "
        f"Pass {float(value)} for the number, or that column's values for the column.",
        DataWarning,
    )


def scalar(value: Any) -> Any:
    """Return a NumPy scalar, or an array or tensor without axes, as Python's number or text."""
    if isinstance(value, torch.Tensor) and not value.dim():
        return value.item()
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        return np.asarray(value)[()] if value.dtype.kind in "Mm" else value.item()
    return value


def is_name(value: object) -> bool:
    """Return whether `value` could name a column. A truth value could not."""
    value = scalar(value)
    return isinstance(value, str | int) and not isinstance(value, bool)


def values_of(
    option: str, value: Any, frame: pd.DataFrame, parse_options: ParseOptions = ParseOptions()
) -> Any:
    """Return one value for each row of `frame`, from an array or from the name of its column."""
    value = scalar(value)
    if isinstance(value, torch.Tensor):
        value = value.numpy(force=True)
    if option in EXPECTED and is_name(value):
        if value not in frame.columns:
            raise ValueError(f"{option}: {unknown('column', value, frame.columns)}")
        value = parsed(frame[value], parse_options)
    if np.shape(value) != (len(frame),):
        raise ValueError(
            f"{option} has shape {tuple(np.shape(value))}; expected one value for each row: "
            f"{(len(frame),)}."
        )
    return np.asarray(unmasked(value))


def unmasked(values: Any) -> Any:
    """Return a masked array with NaN in place of its masked cells, and anything else as it is."""
    if not np.ma.is_masked(values):
        return values
    cells = values.data.astype(float if values.dtype.kind == "f" else object)
    return np.where(values.mask, np.nan, cells)


def check_values(extras: pd.DataFrame) -> None:
    for option in EXPECTED.keys() & set(extras):
        (expected, is_valid), column = EXPECTED[option], extras[option]
        wrong = ~is_valid(pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan))
        if wrong.any():
            raise ValueError(
                f"{option} holds {column[wrong].tolist()[0]!r} in row {column.index[wrong][0]}; "
                f"expected {expected}. Correct it, or drop the row."
            )


def mean_and_sd(values: Any, weight: Any = None) -> tuple[Any, Any]:
    """Return each column's mean and sd, as of rows that were repeated `weight` times."""
    if weight is None:
        return values.mean(axis=0), values.std(axis=0)
    mean = np.average(values, axis=0, weights=weight)
    return mean, np.sqrt(np.average((values - mean) ** 2, axis=0, weights=weight))
