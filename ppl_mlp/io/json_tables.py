"""Reading a table from JSON lines, or from JSON in any of pandas' orients."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp.io.files import check_size, decoded
from ppl_mlp.io.values import Conventions

_SPACE = re.compile(r"\s*")
_ROW_LABEL = re.compile(r"-?\d+(\.\d+)?|\d{4}-\d\d-\d\d.*|\(.*,.*\)")
"""This is how pandas writes an index of numbers, of dates, or of several levels."""
_YEAR = re.compile(r"(19|20)\d\d")


def read_json(data: bytes, given: Conventions) -> pd.DataFrame:
    text = decoded(data, given.encoding)
    documents = list(_documents(text))
    match documents:
        case [{"schema": {"fields": list()}, "data": list()}]:
            frame = pd.read_json(io.StringIO(text), orient="table", precise_float=True)
        case [{"columns": list(columns), "data": list(rows)}] if _all(rows, list):
            frame = pd.DataFrame(rows, columns=columns)
        case [dict(outer)] if _all(outer.values(), dict):
            frame = _from_objects(outer)
        case [dict(columns)] if _all(columns.values(), list):
            frame = pd.DataFrame(columns)
        case [list(rows)]:
            frame = _from_rows(rows)
        case _:
            frame = _from_rows(documents)
    for name, column in frame.items():
        kinds = set(map(type, column)) if column.dtype == object else set()
        if kinds & {list, dict}:
            remedy = "Flatten them with pandas.json_normalize"
            raise ValueError(f"{name!r} holds nested values. {remedy}.")
        if str in kinds:  # Words among numbers, such as "n/a", are then parsed as in a text file.
            frame[name] = column.map(str, na_action="ignore")
    return frame


def _documents(text: str) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(), 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        document, end = decoder.raw_decode(text, space.end())
        yield document


def _all(values: Iterable[Any], kind: type) -> bool:
    return all(isinstance(value, kind) for value in values)


def _from_rows(rows: list[Any]) -> pd.DataFrame:
    if _all(rows, dict):
        check_size(0, len(rows) * len(set().union(*rows)))
    elif not _all(rows, list) or len(set(map(len, rows))) > 1:
        raise ValueError("its rows must all be objects, or all be arrays of one length.")
    return pd.DataFrame(rows)


def _from_objects(outer: dict[str, dict[str, Any]]) -> pd.DataFrame:
    """Read an object of objects, which are columns under ``orient="columns"`` or else rows.

    Two signs tell which: the cells of a column have one type, and rows are labelled by numbers or
    dates. Where they are silent or disagree, the objects are columns, as by pandas' default.
    """
    inner = list(dict.fromkeys(key for each in outer.values() for key in each))
    check_size(0, len(outer) * len(inner))
    cells = [[each.get(key) for key in inner] for each in outer.values()]
    by_type = _any_mixed(cells) - _any_mixed(zip(*cells, strict=True))
    by_label = _label_rows(outer) - _label_rows(inner)
    if by_type + by_label > 0:
        return pd.DataFrame(cells, columns=inner)
    if by_type + by_label == 0 and inner:
        warn(
            f"The JSON's outer keys, such as {next(iter(outer))!r}, are read as columns, and the "
            f"inner ones, such as {inner[0]!r}, as rows. If it is the other way round, as under "
            'orient="index", save it with orient="records", or read it with pandas.read_json.',
            DataWarning,
        )
    return pd.DataFrame(dict(zip(outer, cells, strict=True)))


def _any_mixed(groups: Iterable[Iterable[Any]]) -> bool:
    return any(len({type(cell) for cell in group if cell is not None}) > 1 for group in groups)


def _label_rows(keys: Iterable[str]) -> bool:
    """Say whether `keys` look like the labels of rows. Years name columns just as often."""
    return all(map(_ROW_LABEL.fullmatch, keys)) and not all(map(_YEAR.fullmatch, keys))
