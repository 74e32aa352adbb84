"""Reading a command's table, and finding the columns that its options name."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pandas as pd

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import unknown
from ppl_mlp.cli.options import Compare, Explain, Fit, Predict
from ppl_mlp.encoding.columns import Categories
from ppl_mlp.encoding.inputs import Encoding, Inputs
from ppl_mlp.io.reading import read_table
from ppl_mlp.io.values import ParseOptions
from ppl_mlp.rows import OPTIONS
from ppl_mlp.rows.frames import is_named

_AS_GIVEN = ("separator", "decimal", "day_first", "sheet", "encoding")
"""These options go to `read_table` unchanged."""


def training_rows(given: Compare | Fit) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, Any]]:
    """Return the inputs, the targets, and the row options. Positions count the file's columns."""
    if given.file is None:
        from sklearn.datasets import load_diabetes  # It is slow to import.

        table = load_diabetes(as_frame=True, scaled=False).frame
        given.target = given.target or ["target"]
    else:
        unread = _spelled(given.drop)
        if any(re.fullmatch(r"-?\d+", name) for name in unread):  # Positions need the names first.
            unread = _spelled(find(given.drop, _read(given, lambda _: True, quiet=True).columns))
        table = _read(given, lambda name: _folded(name) in unread)
    if not given.target:
        raise ValueError(f"Name the column to predict with --target: {', '.join(table.columns)}.")
    targets, dropped = find(given.target, table.columns), find(given.drop, table.columns)
    for name in set(targets) & set(dropped):
        raise ValueError(f"{name!r} is given to both --target and --drop.")
    named = {k: find([v], table.columns)[0] for k in OPTIONS if (v := getattr(given, k, None))}
    rows: dict[str, Any] = {**named, "weight_type": given.weight_type}
    if "groups" in named:
        rows["groups"], dropped = table[named["groups"]], [*dropped, named["groups"]]
    return table.drop(columns=targets + dropped), table[targets], rows


def new_rows(given: Predict | Explain, encoding: Encoding, quiet: bool = False) -> pd.DataFrame:
    """Read a table as the fit's own was read. Columns that it has no use for stay text."""
    inputs = encoding.inputs
    measured = {name for name, own in inputs.used.items() if not isinstance(own, Categories)}
    measured.update(encoding.rows.named.values())
    if isinstance(given, Explain):
        measured.update(encoding.targets.columns)
    by_name = is_named(inputs.columns)
    table = _read(given, lambda name: by_name and name not in measured, inputs.parse_options, quiet)
    _check_width(table, inputs)
    return table


def _read(
    given: Compare | Fit | Predict | Explain,
    is_text: Callable[[str], bool],
    before: ParseOptions = ParseOptions(),
    quiet: bool = False,
) -> pd.DataFrame:
    assert given.file is not None
    as_text = _spelled(given.text)
    table = read_table(
        given.file,
        header="auto" if given.header is None else given.header or False,
        skip=given.skip or (),
        missing=given.missing or (),
        _before=before,
        # Predictions must line up with the file's rows, even with those that are empty.
        _keep_bare_rows=_is_by_row(given),
        text=lambda name: _folded(name) in as_text or is_text(name),
        **{name: getattr(given, name) for name in _AS_GIVEN},
    )
    for note in table.attrs.pop("notes", ()):
        Progress(not quiet).say(note)
    return table.astype(dict.fromkeys(find(given.text, table.columns), "category"))


def _is_by_row(given: Compare | Fit | Predict | Explain) -> bool:
    if isinstance(given, Explain):
        return given.contributions
    return isinstance(given, Predict) and given.suggest is None


def _check_width(table: pd.DataFrame, inputs: Inputs) -> None:
    """Refuse a headerless table of another width, whose columns would be silently shifted."""
    width, fitted = ParseOptions.of(table).width, inputs.parse_options.width
    in_front = list(inputs.columns) == list(table.columns)
    if width and fitted and width != fitted and not in_front:
        raise ValueError(
            f"The table has no header and {width} columns, where the fit's had {fitted}. Keep "
            "every column in its place, with ? for the target."
        )


def _folded(name: object) -> str:
    return " ".join(str(name).split()).casefold()


def _spelled(wanted: Sequence[str] | None) -> set[str]:
    """Return every name that `wanted` may stand for, before the table is read."""
    parts = [part for each in wanted or () for part in (each, *each.split(","))]
    return set(map(_folded, parts))


def find(wanted: Sequence[str] | None, names: Iterable[str]) -> list[str]:
    """Find the `wanted` columns, preferring a name to a position, and a whole name to a list."""
    columns, found = list(names), []
    for each in wanted or ():
        whole = any(_folded(each) == _folded(name) for name in columns)
        found += [_one(part, columns) for part in ([each] if whole else each.split(","))]
    return list(dict.fromkeys(found))


def _one(wanted: str, columns: Sequence[str]) -> str:
    alike = [wanted] if wanted in columns else [c for c in columns if _folded(c) == _folded(wanted)]
    if len(alike) > 1:
        raise ValueError(f"{wanted!r} may be any of {alike}; write it in the same letter case.")
    if alike:
        return alike[0]
    if not re.fullmatch(r"-?\d+", wanted.strip()):
        raise ValueError(unknown("column", wanted, columns))
    if not 0 < abs(position := int(wanted)) <= len(columns):
        raise ValueError(f"There is no column {position}; positions run from 1 to {len(columns)}.")
    return columns[position - (position > 0)]
