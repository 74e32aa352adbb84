"""The file's inputs, and one row of them as the model sees it."""

import re
import unicodedata
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ppl_mlp.density.networks.new_levels import NewLevels
from ppl_mlp.encoding.columns import Categories, Dates, Number
from ppl_mlp.encoding.inputs import Encoding
from ppl_mlp.io.spellings import MISSING
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import RowOption, Rows

UNSEEN = "\N{REPLACEMENT CHARACTER}unseen"
"""ONNX cannot hash a label, so every unseen level gets the effects that are drawn for this one."""


@dataclass(frozen=True)
class Input:
    """One input of the file: a column that has an `encoder`, or else a row `option`."""

    key: Hashable
    encoder: Number | Categories | None = None
    option: RowOption | None = None

    @property
    def name(self) -> str:
        """A duration's name states its unit, since the file takes plain numbers for it."""
        return str(self.key) + " (seconds)" * bool(getattr(self.encoder, "is_duration", False))

    @property
    def labels(self) -> list[str | None]:
        """List a category's label for each code: an unseen one, the levels, and a missing one."""
        return [UNSEEN, *self.encoder.levels, None] if isinstance(self.encoder, Categories) else []

    def example(self) -> Tensor:
        return torch.ones((), dtype=torch.int64 if self.labels else torch.float64)

    def spellings(self) -> dict[str, int]:
        """Map the usual spellings of each level, and of a missing cell, to its code."""
        assert isinstance(self.encoder, Categories)
        levels, folding = self.encoder.levels, self.encoder.folding
        cases: Any = (str, str.lower, str.upper, str.title)
        found = {case(word): len(levels) + 1 for word in MISSING for case in cases}
        width = max(map(len, levels))
        for place, level in enumerate(levels, 1):
            found |= {case(level): place for case in cases if folding == "case"}
            if level.isdecimal():
                found |= dict.fromkeys([f"{level}.0", level.zfill(width)], place)
        return found | {level: place for place, level in enumerate(levels, 1)}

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


def columns_of(encoding: Encoding) -> list[Input]:
    columns = []
    for name, encoder in encoding.inputs.used.items():
        if isinstance(encoder, Dates):
            raise ValueError(
                f"Column {name!r} holds dates, which ONNX has no type for. Replace it with "
                "numbers, such as days since a start and the month, and refit."
            )
        columns.append(Input(name, encoder))
    rows = encoding.rows
    return columns + [Input(rows.named.get(k, k), option=rows.option(k)) for k in rows.neutral]


def encoded(
    state: FitState, columns: Sequence[Input], cells: Sequence[Tensor]
) -> tuple[Rows, list[NewLevels]]:
    """Do what `Encoding.encode` does, for one row. A category's cell is a code of `labels`."""
    inputs, rows = state.encoding.inputs, state.encoding.rows
    markers = inputs.parse_options.markers()
    units, unseen, given = [], [], dict[str, Any]()
    for column, cell in zip(columns, (cell[None] for cell in cells), strict=True):
        match column.encoder:
            case Number(fill=fill, flagged=flagged, fences=fences):
                absent = cell.isnan()
                if fences:
                    absent = absent | (cell <= fences[0]) | (cell >= fences[1])
                for marker in markers:
                    absent = absent | (cell == marker)
                units += [cell.where(~absent, fill)[:, None], *[absent.double()[:, None]] * flagged]
            case Categories() as encoder:
                with warnings.catch_warnings(action="ignore"):
                    table = encoder.encode(pd.Series(column.labels, dtype=object))
                units.append(torch.from_numpy(table)[cell])
                unseen.append((int(encoder.unseen(pd.Series([UNSEEN]))[0]), cell == 0))
            case None if column.option:
                given[column.option.field] = cell
    batch = rows.encode(Rows(inputs.transform(torch.cat(units, dim=1)), **given))
    levels = [(torch.tensor([0, hashed]), is_new.long()) for hashed, is_new in unseen]
    return batch, state.new_levels(dict(enumerate(levels)))
