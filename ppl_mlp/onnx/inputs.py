"""The file's inputs, and one row of them as the model sees it."""

import re
import unicodedata
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_mlp.data.batch import Batch
from ppl_mlp.data.columns import Categories, Dates, Number
from ppl_mlp.data.encoding import Encoding, Inputs
from ppl_mlp.data.rows import SHIFTS
from ppl_mlp.data.scaling import ORDINARY
from ppl_mlp.data.tables.spellings import MISSING
from ppl_mlp.density.new_levels import NewLevels
from ppl_mlp.prediction.state import FitState

UNSEEN = "\N{REPLACEMENT CHARACTER}unseen"
"""ONNX cannot hash a label, so every unseen level gets the effects that are drawn for this one."""


@dataclass(frozen=True)
class Column:
    """One input of the file: a column that has an `encoder`, or else a row `option`."""

    key: Hashable
    encoder: Number | Categories | None = None
    option: str | None = None

    @property
    def name(self) -> str:
        return str(self.key)

    @property
    def labels(self) -> list[str | None]:
        """List a category's label for each code: an unseen one, the levels, and a missing one."""
        return [UNSEEN, *self.encoder.levels, None] if isinstance(self.encoder, Categories) else []

    def example(self) -> Tensor:
        return torch.ones((), dtype=torch.int64 if self.labels else torch.float64)

    def patterns(self) -> tuple[list[str], str]:
        """Return regular expressions for the spellings of each level, and of a missing cell."""
        assert isinstance(self.encoder, Categories)
        folding, found = self.encoder.folding, []
        for level in self.encoder.levels:
            forms = [] if folding == "none" else ["NFC", "NFD"]
            spellings = {level, *(unicodedata.normalize(form, level) for form in forms)}  # type: ignore[arg-type]
            either = ("0*" if level.isdecimal() else "") + _either(spellings)
            if level.removeprefix("-").isdecimal() and f"{level}.0" not in self.encoder.levels:
                either += r"(?:\.0)?"  # A missing cell makes pandas hold whole numbers as floats.
            found.append(f"(?i:{either})" if folding == "case" else either)
        return found, f"(?i:{_either(MISSING)})"


def _either(words: frozenset[str] | set[str]) -> str:
    escaped = (re.sub(r"[^\w ]", lambda c: rf"\x{{{ord(c[0]):x}}}", w) for w in sorted(words))
    return "(?:{})".format("|".join(escaped).replace(" ", r"[ \x{a0}]"))


def columns_of(encoding: Encoding) -> list[Column]:
    columns = []
    for name, encoder in encoding.inputs.used.items():
        if isinstance(encoder, Dates):
            raise ValueError(
                f"Column {name!r} holds dates, which ONNX has no type for. Replace it with "
                "numbers, such as days since a start and the month, and refit."
            )
        columns.append(Column(name, encoder))
    rows = encoding.rows
    return columns + [Column(rows.named.get(own, own), option=own) for own in rows.neutral]


def encoded(
    state: FitState, columns: Sequence[Column], cells: Sequence[Tensor]
) -> tuple[Batch, list[NewLevels]]:
    """Do what `encode_rows` does, in torch. A category's cell is its code among its `labels`."""
    inputs, rows = state.encoding.inputs, state.encoding.rows
    markers = inputs.parse_options.markers()
    units, given, unseen = [], {}, []
    for column, cell in zip(columns, (cell[None] for cell in cells), strict=True):
        match column.encoder:
            case Number(fill=fill, flagged=flagged):
                absent = cell.isnan()
                for marker in markers:
                    absent = absent | (cell == marker)
                units += [cell.where(~absent, fill)[:, None], *[absent.double()[:, None]] * flagged]
            case Categories() as encoder:
                with warnings.catch_warnings(action="ignore"):
                    table = encoder.encode(pd.Series(column.labels, dtype=object))
                units.append(torch.from_numpy(table)[cell])
                unseen.append((int(encoder.unseen(pd.Series([UNSEEN]))[0]), cell == 0))
            case None:
                given[column.option] = cell
    shifts = [v.log() if k == "exposure" else v for k, v in given.items() if k in SHIFTS]
    batch = Batch(
        _scaled(inputs, torch.cat(units, dim=1)),
        offset=torch.stack(shifts).sum(0) / rows.unit if shifts else None,
        trials=given.get("trials"),
        precision=given["weights"] / rows.weight_unit if "weights" in given else None,
    )
    levels = [(torch.tensor([0, hashed]), is_new.long()) for hashed, is_new in unseen]
    return batch, state.new_levels(dict(enumerate(levels)))


def _scaled(inputs: Inputs, values: Tensor) -> Tensor:
    """Do what `Inputs.scaled` does, in torch."""
    scaling, tensor = inputs.scaling, values.new_tensor
    indices = [first for first, _, is_index in inputs.categories if is_index]
    is_index = torch.from_numpy(np.isin(np.arange(values.shape[1]), indices))
    x = values.where(~is_index, 0.0)
    if scaling.fences is not None:
        low, high, sd = tensor(scaling.fences)
        excess = (x - (near := x.maximum(low).minimum(high))) / sd
        x = near + sd * excess.sign() * excess.abs().log1p().log1p()
    if scaling.ordinary is not None:
        z = (x - tensor(scaling.ordinary[0])) / tensor(scaling.ordinary[1])
        near = z.clamp(-ORDINARY, ORDINARY)
        x = near + z.sign() * (z - near).abs().log1p()
    x = (x - tensor(scaling.loc)) / tensor(scaling.scale)
    x = (x if scaling.whitener is None else x @ tensor(scaling.whitener)).where(~is_index, values)
    if (stage := inputs.first_stage) is None:
        return x
    free = x[:, list(stage.free)]
    ridges = (free @ tensor(stage.directions) + tensor(stage.biases)).tanh()
    expected = torch.cat([x.new_ones(1, 1), free, ridges], dim=1) @ tensor(stage.coefficients)
    places = tensor(np.eye(x.shape[1])[list(stage.linear)])
    return torch.cat([x - expected @ places, expected], dim=1)
