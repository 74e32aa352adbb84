"""A file of text or a workbook, as a grid of trimmed cells."""

import io
import itertools
import re
import zipfile
from collections.abc import Iterator
from typing import NamedTuple

import charset_normalizer
import pandas as pd
import python_calamine

from ppl_mlp._internal import limits
from ppl_mlp._internal.settings import unknown
from ppl_mlp.io.delimited import Line, find_separator, lines
from ppl_mlp.io.spellings import TEXT

_ROWS_AT_ONCE = 20_000
"""Rows go to Arrow in chunks of this size: a heuristic that trades memory against overhead."""
_FILLED_CELL = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>/]*>')


class Grid(NamedTuple):
    cells: pd.DataFrame
    """The index is the line number. Lines with nothing on them are left out."""
    lengths: pd.Series
    """This counts the cells that each line had."""
    separator: str | None
    """This is None for a workbook."""
    bare: pd.Index
    """These lines were left out for having cells that are all empty."""


def check_size(size: int, cells: int = 0) -> None:
    if size > limits.FILE_BYTES or cells > limits.CELLS:
        found = f"{cells:,} cells" if cells > limits.CELLS else f"{size / 1e9:.1f} GB"
        raise ValueError(
            f"it comes to {found}, and the limits are {limits.FILE_BYTES / 1e9:g} GB and "
            f"{limits.CELLS:,} cells. Export fewer rows or columns, or pass `fit` a DataFrame."
        )


def decoded(data: bytes, encoding: str | None) -> str:
    if encoding:
        text: object = data.decode(encoding)
    else:
        # The last three options stop the detector from judging whether a table reads like prose.
        text = charset_normalizer.from_bytes(
            data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1e9, steps=1, chunk_size=1
        ).best()
    if text is None or "\0" in str(text):
        raise ValueError(
            f"it is no workbook, table or text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. "
            "If it is text, name its `encoding`."
        )
    return str(text).removeprefix("\ufeff")


def read_text(text: str, separator: str | None) -> Grid:
    separator = separator or find_separator(text)
    stream = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")
    return _grid(lines(stream, separator), separator)


def read_workbook(data: bytes, sheet: str | None) -> Grid:
    if zipfile.is_zipfile(io.BytesIO(data)):
        _check_unpacked(data)
    book = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
    if sheet is not None and sheet not in book.sheet_names:
        raise ValueError(unknown("sheet", sheet, book.sheet_names))
    visible = python_calamine.SheetVisibleEnum.Visible
    shown = [each.name for each in book.sheets_metadata if each.visible == visible]
    sheets = {name: book.get_sheet_by_name(name) for name in ([sheet] if sheet else shown)}
    tables = [name for name, each in sheets.items() if each.height > 1 and each.width > 1]
    if len(tables) > 1:
        raise ValueError(f"the sheets {tables} all hold tables. Choose one with `sheet`.")
    chosen = sheets[tables[0]] if tables else max(sheets.values(), key=lambda each: each.height)
    rows = enumerate(chosen.to_python(skip_empty_area=False), start=1)
    return _grid(((number, [_text(cell) for cell in row]) for number, row in rows), None)


def _check_unpacked(data: bytes) -> None:
    """Check a workbook's unpacked size. A sheet loads as the whole rectangle around its cells."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_size(sum(member.file_size for member in archive.infolist()))
        for name in (name for name in archive.namelist() if "worksheets/" in name):
            rows, letters = 0, set()
            for cell in _FILLED_CELL.finditer(archive.read(name)):
                rows = max(rows, int(cell[2]))
                letters.add(cell[1])
            columns = (sum((c - 64) * 26**i for i, c in enumerate(each[::-1])) for each in letters)
            check_size(0, rows * max(columns, default=0))


def _text(cell: object) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _grid(rows: Iterator[Line], separator: str | None) -> Grid:
    rows, parts, width = (row for row in rows if row[1]), [], 0
    lengths: list[int] = []
    while some := dict(itertools.islice(rows, _ROWS_AT_ONCE)):
        lengths += map(len, some.values())
        width = max(width, *lengths[-len(some) :])
        check_size(0, len(lengths) * width)
        columns = itertools.zip_longest(*some.values(), fillvalue="")
        flat = pd.Series(list(itertools.chain.from_iterable(columns)), dtype=TEXT).str.strip()
        # Saved twice with different separators, a file gains cells that hold only those.
        parts.append((flat.str.replace(r"^[,;]+$", "", regex=True), list(some)))
    if not parts:
        raise ValueError("it is empty.")
    cells = _joined(parts)
    if width == 1 and separator:  # A lone empty cell is written as "", and is no blank line.
        cells = cells.replace("", "?")
    used = cells.ne("").any(axis="columns").to_numpy(bool)
    return Grid(cells[used], pd.Series(lengths, cells.index)[used], separator, cells.index[~used])


def _joined(parts: list[tuple[pd.Series, list[int]]]) -> pd.DataFrame:
    """Join chunks of cells, each listed column by column, with their line numbers.

    A short table is one block of objects, which pandas works on at no cost for each column. A long
    one stays in Arrow, which takes far less memory.
    """
    if len(parts) == 1:
        flat, index = parts[0]
        return pd.DataFrame(flat.to_numpy(object).reshape(-1, len(index)).T, index, dtype=object)
    frames = []
    for flat, index in parts:
        columns = (flat.array[i : i + len(index)] for i in range(0, len(flat), len(index)))
        frames.append(pd.DataFrame(dict(enumerate(columns)), index))
    return pd.concat(frames).fillna("")
