"""Telling a file's format from its first bytes, and reading those that have typed columns."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Callable
from typing import IO, Any

import pandas as pd
import pyarrow.ipc
import pyarrow.parquet
import scipy.io.arff

from ppl_mlp.data.tables.files import check_size, decoded, read_within_limit

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9]1AY",
    "xz": rb"\xfd7zXZ",
    "zip": rb"PK\x03\x04",
    "workbook": rb"\xd0\xcf\x11\xe0",
    "Parquet": rb"PAR1",
    "Feather": rb"ARROW1\0\0",
    "Stata": rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01",
    "ARFF": rb"(?i)(?:\xef\xbb\xbf)?(?:\s|%[^\r\n]*+)*+@relation\s",
    "JSON": rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*[\[{]|\{\s*")',
    "Zstandard": rb"\x28\xb5\x2f\xfd",
    "7z": rb"7z\xbc\xaf",
    "tar": rb"(?s).{257}ustar",
    "HDF5": rb"\x89HDF",
    "NumPy": rb"\x93NUMPY",
    "pickle": rb"\x80[\x02-\x05]",
    "PDF": rb"%PDF-",
    "R data": rb"(?:RDX[23]\n)?X\n\0",
    "SAS": rb"\0{12}\xc2\xea|HEADER RECORD\*",
    "SPSS": rb"\$FL[23]",
    "SQLite": rb"SQLite format 3\0",
}
_WORKBOOK_PARTS = {"[Content_Types].xml", "mimetype"}


def format_of(data: bytes) -> str:
    name = next((name for name, start in _SIGNATURES.items() if re.match(start, data)), "text")
    if name == "zip" and _WORKBOOK_PARTS & set(zipfile.ZipFile(io.BytesIO(data)).namelist()):
        return "workbook"
    return name


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", name)]
    if len(names) != 1:
        raise ValueError(f"it holds the files {names[:10]}, where one was expected. Unpack it.")
    return archive.open(names[0])


COMPRESSIONS = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open, "zip": _only_member}


def unpacked(data: bytes, compression: str) -> bytes:
    opener: Any = COMPRESSIONS[compression]
    with opener(io.BytesIO(data)) as file:
        return read_within_limit(file)


def _parquet(data: bytes, encoding: str | None) -> pd.DataFrame:
    about = pyarrow.parquet.read_metadata(io.BytesIO(data))
    size = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
    check_size(size, about.num_rows * about.num_columns)
    return pd.read_parquet(io.BytesIO(data))


def _feather(data: bytes, encoding: str | None) -> pd.DataFrame:
    reader, size, cells = pyarrow.ipc.open_file(data), 0, 0
    for batch in map(reader.get_batch, range(reader.num_record_batches)):
        size, cells = size + batch.nbytes, cells + batch.num_rows * batch.num_columns
        check_size(size, cells)
    return pd.read_feather(io.BytesIO(data))


def _stata(data: bytes, encoding: str | None) -> pd.DataFrame:
    """Stata labels the values of any category, so its labels imply no order."""
    return pd.read_stata(io.BytesIO(data), order_categoricals=False)


def _arff(data: bytes, encoding: str | None) -> pd.DataFrame:
    """SciPy keeps labels as ASCII, so any other character goes through it as an escape."""
    text = re.sub(r"[^\0-\x7f]|&", lambda c: f"&#{ord(c[0])};", decoded(data, encoding))
    records, _ = scipy.io.arff.loadarff(io.StringIO(text, newline=None))

    def restored(label: str) -> str:
        return re.sub(r"&#(\d+);", lambda code: chr(int(code[1])), label)

    frame = pd.DataFrame(records)
    for name in frame.columns[frame.dtypes == "O"]:
        labels = frame[name].str.decode("ascii").map(restored)
        frame[name] = labels.mask(labels == "?").astype("category")
    return frame.rename(columns=restored)


def _json(data: bytes, encoding: str | None) -> pd.DataFrame:
    text = decoded(data, encoding)
    lines = bool(re.match(r"\s*\{.*\}\s*(\n\s*\{|\Z)", text)) and not re.match(_BY_COLUMN, text)
    orient: Any = next((name for name, start in _ORIENTS.items() if re.match(start, text)), None)
    options: dict[str, Any] = {"convert_dates": False, "convert_axes": False, "precise_float": True}
    frame = pd.read_json(io.StringIO(text), orient=orient, lines=lines, dtype=False, **options)
    for name, column in frame.items():
        if column.dtype == object and column.map(lambda c: isinstance(c, list | dict)).any():
            remedy = "Flatten them with pandas.json_normalize"
            raise ValueError(f"{name!r} holds nested values. {remedy}.")
    return frame


_BY_COLUMN = r'\s*\{\s*"[^"]*"\s*:\s*[\[{][^\n]*\s*\Z'
_ORIENTS = {"split": r'\s*\{\s*"columns"\s*:\s*\[', "table": r'\s*\{\s*"schema"\s*:\s*\{'}

TYPED: dict[str, Callable[[bytes, str | None], pd.DataFrame]] = {
    "Parquet": _parquet,
    "Feather": _feather,
    "Stata": _stata,
    "ARFF": _arff,
    "JSON": _json,
}
"""Each takes a file's bytes and the encoding that the user named."""
