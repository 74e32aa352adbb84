"""Telling a file's format from its first bytes, and reading those that have typed columns."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zipfile
from collections.abc import Callable
from typing import IO, Any

import pandas as pd
import pyarrow.ipc
import pyarrow.parquet

from ppl_mlp.io.arff import read_arff
from ppl_mlp.io.files import check_size
from ppl_mlp.io.json_tables import read_json
from ppl_mlp.io.stata import read_stata
from ppl_mlp.io.values import Conventions

_BINARY_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9]1AY",
    "xz": rb"\xfd7zXZ",
    "zip": rb"PK\x03\x04",
    "workbook": rb"\xd0\xcf\x11\xe0",
    "Parquet": rb"PAR1",
    "Feather": rb"ARROW1\0\0",
    "Stata": rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01",
    "Zstandard": rb"\x28\xb5\x2f\xfd",
    "7z": rb"7z\xbc\xaf",
    "tar": rb"(?s).{257}ustar[\0 ]",
    "HDF5": rb"\x89HDF",
    "NumPy": rb"\x93NUMPY",
    "pickle": rb"\x80[\x02-\x05]",
    "R data": rb"(?:RDX[23]\n)?X\n\0",
    "SAS": rb"\0{12}\xc2\xea",
    "SPSS": rb"\$FL[23]",
    "SQLite": rb"SQLite format 3\0",
}
"""A column's name may spell one of these, so they count only near a `_CONTROL` byte."""
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x19]")
_HEAD_BYTES = 2**20

_COMMENTS = r"(?:\s|%[^\r\n]*+)*+"
_OBJECT = r'\{\s*"(?:[^"\\\r\n]|\\.)*+"\s*:'
_ARRAY = r'\[\s*(?:["\[\]{]|(?:-?[\d.][\d.eE+-]*|true|false|null|NaN)\s*[,\]])'
_TEXT_SIGNATURES = {
    "ARFF": rf"(?i){_COMMENTS}@relation\s[^\r\n]*+{_COMMENTS}@attribute\s",
    "JSON": rf"\s*(?:{_OBJECT}|\[\s*(?:{_OBJECT}|\{{\s*\}}|{_ARRAY}))",
    "PDF": r"%PDF-\d\.\d *[\r\n]",
    "SAS": r"HEADER RECORD\*{7}LIB",
}
"""These formats begin as text, so each signature goes on for longer than a column's name would."""
_WORKBOOK_PARTS = {"[Content_Types].xml", "mimetype"}


def format_of(data: bytes, encoding: str | None) -> str:
    head = data[:_HEAD_BYTES]
    is_utf_16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = head.decode(encoding or ("utf-16" if is_utf_16 else "utf-8"), "replace")
    text = text.removeprefix("\ufeff")
    binary = _BINARY_SIGNATURES if _CONTROL.search(head[:4096]) else {}
    names = [name for name, start in binary.items() if re.match(start, head)]
    names += [name for name, start in _TEXT_SIGNATURES.items() if re.match(start, text)]
    name = names[0] if names else "text"
    if name == "JSON" and _is_first_cell(text.lstrip().partition("\n")[0]):
        return "text"
    if name == "zip" and _WORKBOOK_PARTS & set(zipfile.ZipFile(io.BytesIO(data)).namelist()):
        return "workbook"
    return name


def _is_first_cell(line: str) -> bool:
    """Say whether the JSON that starts `line` is only the first of its cells."""
    try:
        end = json.JSONDecoder().raw_decode(line)[1]
    except json.JSONDecodeError:
        return False
    return bool(re.match(r"\s*[,;|]?\s*[^\s,{\[]", line[end:]))


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", name)]
    if len(names) != 1:
        raise ValueError(f"it holds the files {names[:10]}, where one was expected. Unpack it.")
    return archive.open(names[0])


COMPRESSIONS = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open, "zip": _only_member}


def unpacked(data: bytes, compression: str) -> bytes:
    opener: Any = COMPRESSIONS[compression]
    parts, size = [], 0
    with opener(io.BytesIO(data)) as file:
        while part := file.read(2**24):
            parts.append(part)
            check_size(size := size + len(part))
    return b"".join(parts)


def _parquet(data: bytes, given: Conventions) -> pd.DataFrame:
    about = pyarrow.parquet.read_metadata(io.BytesIO(data))
    size = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
    check_size(size, about.num_rows * about.num_columns)
    return pd.read_parquet(io.BytesIO(data))


def _feather(data: bytes, given: Conventions) -> pd.DataFrame:
    reader, size, cells = pyarrow.ipc.open_file(data), 0, 0
    for batch in map(reader.get_batch, range(reader.num_record_batches)):
        size, cells = size + batch.nbytes, cells + batch.num_rows * batch.num_columns
        check_size(size, cells)
    return pd.read_feather(io.BytesIO(data))


TYPED: dict[str, Callable[[bytes, Conventions], pd.DataFrame]] = {
    "Parquet": _parquet,
    "Feather": _feather,
    "Stata": read_stata,
    "ARFF": read_arff,
    "JSON": read_json,
}
"""Each takes a file's bytes, and what the user said of its cells."""
