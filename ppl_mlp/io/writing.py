"""Files that are written whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

_FORMULAS = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if no error is raised."""
    path = path.resolve()
    draft = path.with_name(f".{secrets.token_hex(6)}.part")
    try:
        draft.touch(path.stat().st_mode & 0o777 if path.exists() else 0o666)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        if draft.exists():
            draft.unlink()


def check_writable(path: Path) -> None:
    """Make the folder of `path`, and refuse now what `replacing` would refuse after the work."""
    try:
        if path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        probe = path.with_name(f".{secrets.token_hex(6)}.part")
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}.") from error


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write `table`, with an apostrophe before text that a spreadsheet would run as a formula."""

    def inert(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULAS)
        return f"'{cell}" if is_formula else cell

    cells = table.apply(lambda column: column.map(inert) if column.dtype.kind == "O" else column)
    with replacing(path) as draft:
        cells.rename(columns=inert).to_csv(draft, index=False)
