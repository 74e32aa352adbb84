"""Reading a user's table from a file."""

import csv
import lzma
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from python_calamine import CalamineError

from ppl_mlp._internal.settings import unknown
from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp._internal.wording import listed
from ppl_mlp.io import files, formats
from ppl_mlp.io.locating import Header, Table, find_table
from ppl_mlp.io.spellings import TEXT
from ppl_mlp.io.values import Conventions, ParseOptions, text_codes, typed

_UNREADABLE = (
    *(OSError, EOFError, ValueError, LookupError, TypeError, RuntimeError, StopIteration),
    *(csv.Error, struct.error, zlib.error, lzma.LZMAError, zipfile.BadZipFile, CalamineError),
)
_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}


def read_table(
    path: str | Path,
    *,
    separator: str | None = None,
    decimal: str | None = None,
    header: Header = "auto",
    skip: Iterable[int] = (),
    missing: Iterable[str | float] = (),
    text: Iterable[str] | Callable[[str], bool] = (),
    day_first: bool | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    _before: ParseOptions = ParseOptions(),
    _keep_bare_rows: bool = False,
) -> pd.DataFrame:
    """Read a table: delimited text, a workbook, Parquet, Feather, Stata, ARFF or JSON.

    The file may be compressed by gzip, bzip2, xz or zip. Its content tells its format.

    Titles, footers, totals, empty rows and padding are left out, and ``attrs["notes"]`` says
    which lines those were. Where the file is ambiguous, the error names one of these options.

    Args:
        separator: One character, or ``"space"`` for any run of spaces and tabs.
        decimal: ``"."`` or ``","``. The other one may mark thousands.
        header: The number of the line that names the columns, from 1. With False they are named
            ``column_1``, ``column_2`` and so on.
        skip: The numbers of lines to leave out.
        missing: More ways in which a cell is missing, such as ``[-200, "unknown"]``.
        text: Columns to keep as labels, whatever they look like, or a test of a column's name.
        day_first: Whether 01/02/2024 is in February.
        sheet: The name of a workbook's sheet.
        encoding: The encoding of a text file that is not in UTF-8, UTF-16 or Windows-1252.
    """
    separator = _NAMED_SEPARATORS.get(separator or "", separator)
    if decimal not in (None, ".", ",") or (separator is not None and len(separator) != 1):
        raise ValueError(
            f'Got separator={separator!r} and decimal={decimal!r}; expected one character, "tab" '
            'or "space" for the first, and "." or "," for the second.'
        )
    is_text = text if callable(text) else _as_list(text).__contains__
    path, markers = Path(path), (*map(str, _as_list(missing)), *_before.missing)
    given = Conventions(decimal, day_first, markers, is_text, encoding=encoding, before=_before)
    kind = "text"
    try:
        files.check_size(path.stat().st_size)
        data = path.read_bytes()
        if (kind := formats.format_of(data, encoding)) in formats.COMPRESSIONS:
            data = formats.unpacked(data, kind)
            kind = formats.format_of(data, encoding)
        if kind in formats.TYPED:
            return _tidied(formats.TYPED[kind](data, given), given)
        if kind == "workbook":
            grid = files.read_workbook(data, sheet)
        elif kind == "text":
            grid = files.read_text(files.decoded(data, encoding), separator)
        else:
            raise ValueError("that format is not read. Export it as CSV, or pass a DataFrame.")
        grid = grid._replace(cells=grid.cells.drop(_as_list(skip), errors="ignore"))
        table = find_table(grid, header, given.missing)
        cells = table.cells
        if _keep_bare_rows:
            bare = grid.bare.difference(_as_list(skip))
            bare = bare[(bare > table.start) & (bare < cells.index[-1])]
            cells = cells.reindex(cells.index.union(bare), fill_value="")
        frame = typed(cells, replace(given, separator=grid.separator))
    except _UNREADABLE as error:
        named = "" if kind == "text" else f" as {kind}"
        cause = f"{error.strerror}." if isinstance(error, OSError) and error.strerror else error
        raise ValueError(f"Cannot read {path}{named}: {cause}") from error
    if not callable(text) and (absent := set(_as_list(text)) - set(frame)):
        raise ValueError(unknown("column", absent.pop(), frame))
    _warn_of_markers(frame)
    width = None if table.has_header else frame.shape[1]
    replace(ParseOptions.of(frame), width=width).note_on(frame)
    frame = frame.reset_index(drop=True)
    frame.attrs["notes"] = _notes(table)
    return frame


def _as_list(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | int | float) else list(values)


def _tidied(frame: pd.DataFrame, given: Conventions) -> pd.DataFrame:
    """Typed columns keep their types. Text, unless it holds codes, is read as in a text file."""
    files.check_size(0, frame.size)
    if frame.empty:
        raise ValueError("it is empty.")
    frame = frame.reset_index(drop=not any(frame.index.names))
    frame = frame.rename(columns=lambda name: " ".join(str(name).split()))
    kinds = {name: pd.api.types.infer_dtype(column) for name, column in frame.items()}
    words = [name for name, kind in kinds.items() if kind in ("string", "decimal")]
    labels, is_text = text_codes(frame[words]), given.is_text
    given = replace(given, is_text=lambda name: name in labels or is_text(name))
    cells = frame[words].astype(TEXT).apply(lambda column: column.str.strip())
    frame = ParseOptions(missing=given.missing).masked(frame)
    for name in (name for name, kind in kinds.items() if kind == "categorical"):
        absent = frame[name].cat.categories.intersection(list(given.missing))
        frame[name] = frame[name].cat.remove_categories(absent) if len(absent) else frame[name]
    read = typed(cells.set_axis(cells.index + 1), given)
    for name, column in read.items():
        frame[name] = column.array
    ParseOptions.of(read).note_on(frame)
    codes = [name for name, kind in kinds.items() if kind in ("integer", "floating", "boolean")]
    return frame.astype({name: "category" for name in codes if given.is_text(name)})


def _notes(table: Table) -> list[str]:
    notes = [] if table.has_header else ["No header was found, so the columns are numbered."]
    if lines := table.left_out:
        where = f"lines {listed(lines, 10, ', ...')}" if len(lines) > 1 else f"line {lines[0]}"
        notes.append(f"Left out as titles, headers or footers: {where}.")
    return notes


def _warn_of_markers(frame: pd.DataFrame) -> None:
    """Warn of a likely sentinel, such as the -999 that a logger writes for a missing reading."""
    numbers = frame.select_dtypes("number")
    suspect = (numbers.to_numpy(float, na_value=0.0) <= -9).sum(0) >= 3
    for name, column in numbers.loc[:, suspect].items():
        negative = column[column.lt(0).fillna(False)]
        if len(negative) >= 3 and negative.nunique() == 1 and negative.iloc[0] <= -9:
            warn(
                f"{negative.iloc[0]:g} is the only negative value in column {name!r}, and occurs "
                f"{len(negative):,} times. If it marks missing cells, list it under `missing`.",
                DataWarning,
            )
            return
