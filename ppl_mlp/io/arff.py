"""Reading Weka's ARFF.

SciPy's reader lacks strings, sparse rows and mixed quoting, and liac-arff lacks dates.
"""

import io
import re
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp.io.files import check_size, decoded
from ppl_mlp.io.values import Conventions

_WEIGHT = "instance_weight"
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_QUOTED_OR_COMMENT = re.compile(rf"(?<![^\s,{{])({_QUOTED})(?:%.*)?|(?<!\S)%.*")
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]++)\s*(\{{.*\}}|\w+)\s*(.*)", re.I)
_CELL = re.compile(rf"(?:^|,)\s*((?:\d+\s+)?(?:{_QUOTED})(?=\s*(?:,|$))|[^,]*)")
_WORD = re.compile(rf"{_QUOTED}|[^\s,]+")
_ENDS_IN_WEIGHT = re.compile(r"(.*[^\s,])[\s,]+\{\s*([\d.eE+-]+)\s*\}")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_DATE_FIELDS = {
    **{"yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM?": "%m", "dd?": "%d"},
    **{"HH?": "%H", "hh?": "%I", "mm?": "%M", "ss?": "%S", "SSS": "%f", "a": "%p"},
    **{"EEEE": "%A", "E+": "%a", "Z|X+": "%z", "z+": "%Z"},
}
"""This maps the fields of Java's SimpleDateFormat to those of strptime."""


class _Attribute(NamedTuple):
    name: str
    kind: str
    """This is "numeric", "nominal", "string" or "date"."""
    labels: tuple[str, ...] = ()
    date_format: str = "ISO8601"

    @property
    def omitted(self) -> str:
        """Return the value that a sparse row means by leaving this attribute out."""
        return self.labels[0] if self.labels else "0" if self.kind == "numeric" else "?"


def read_arff(data: bytes, given: Conventions) -> pd.DataFrame:
    lines, attributes = _lines(decoded(data, given.encoding)), []
    for number, line in lines:
        if line.lower().startswith("@data"):
            break
        if line.lower().startswith("@attribute"):
            attributes.append(_attribute(number, line))
    if len({each.name for each in attributes}) < len(attributes):
        raise ValueError("two of its attributes have the same name. Rename one.")
    rows: dict[int, list[str]] = {}
    weights, omitted = {}, [each.omitted for each in attributes]
    for number, line in lines:
        if line.endswith("}") and (weighted := _ENDS_IN_WEIGHT.fullmatch(line)):
            line, weights[number] = weighted[1], float(weighted[2])
        rows[number] = _row(number, line, omitted)
        check_size(0, len(rows) * len(attributes))
    cells = pd.DataFrame(list(rows.values()), list(rows), range(len(attributes)), dtype=object)
    frame = pd.DataFrame({a.name: _column(cells[i], a, given) for i, a in enumerate(attributes)})
    if weights:
        frame[_WEIGHT] = pd.Series(weights).reindex(frame.index, fill_value=1.0)
        message = f"The rows' weights are in the column {_WEIGHT!r}; fit with weights={_WEIGHT!r}."
        warn(message, DataWarning)
    return frame


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines that hold more than a comment, without their comments."""
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if line := (_QUOTED_OR_COMMENT.sub(r"\1", line) if "%" in line else line).strip():
            yield number, line


def _attribute(number: int, line: str) -> _Attribute:
    if found := _ATTRIBUTE.fullmatch(line):
        name, kind = _unquoted(found[1]), found[2].lower()
        if kind.startswith("{"):
            listed = found[2][1:-1]
            labels = _CELL.findall(listed) if "," in listed else _WORD.findall(listed)
            return _Attribute(name, "nominal", tuple(map(_unquoted, labels)))
        if kind == "date" and found[3]:
            return _Attribute(name, kind, date_format=_strptime_format(_unquoted(found[3])))
        if kind in ("date", "string"):
            return _Attribute(name, kind)
        if kind in ("numeric", "real", "integer", "int"):
            return _Attribute(name, "numeric")
    raise ValueError(
        f"line {number} is {line!r}; expected a name, and then numeric, string, date or a list of "
        "labels in braces. Quote a name that has spaces, and flatten a relational attribute."
    )


def _strptime_format(java: str) -> str:
    def translated(part: re.Match[str]) -> str:
        fields = (new for old, new in _DATE_FIELDS.items() if re.fullmatch(old, part[0]))
        return next(fields, part[0].strip("'"))

    return re.sub(r"'[^']*'|([a-zA-Z])\1*", translated, java)


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    if len(cell) < 2 or cell[0] not in "'\"" or cell[-1] != cell[0]:
        return cell

    def unescaped(escape: re.Match[str]) -> str:
        return chr(int(escape[1], 16)) if escape[1] else _ESCAPES.get(escape[2], escape[2])

    return re.sub(r"\\(?:u([0-9a-fA-F]{4})|(.))", unescaped, cell[1:-1])


def _row(number: int, line: str, omitted: list[str]) -> list[str]:
    width = len(omitted)
    if line.startswith("{") and line.endswith("}"):
        cells = omitted.copy()
        for entry in filter(str.strip, _CELL.findall(line[1:-1])):
            index, *value = entry.split(maxsplit=1)
            if not (value and index.isdigit() and int(index) < width):
                raise ValueError(
                    f"line {number} holds {entry!r}; expected an index below {width}, and a value."
                )
            cells[int(index)] = _unquoted(value[0])
        return cells
    # Weka also takes tabs and spaces between the values, and ignores a comma at the end.
    for pattern in (_CELL, _WORD):
        if len(cells := pattern.findall(line)) == width:
            return list(map(_unquoted, cells))
    raise ValueError(
        f"line {number} has {len(_CELL.findall(line))} values for {width} attributes. Correct it, "
        "and quote any value that holds a comma."
    )


def _column(cells: pd.Series, attribute: _Attribute, given: Conventions) -> pd.Series:
    cells = cells.mask(cells.isin(["?", "", *given.missing]))
    if attribute.kind == "string":
        return cells
    values: pd.Series
    if attribute.kind == "nominal":
        values = cells.where(cells.isin(attribute.labels)).infer_objects().astype("category")
        expected = "one of its declared labels"
    elif attribute.kind == "date":
        values = pd.to_datetime(cells, format=attribute.date_format, errors="coerce", utc=True)
        values, expected = values.dt.tz_localize(None), f"a date as {attribute.date_format}"
    else:
        cells = cells.mask(cells.isin(["NaN", "nan"]))
        # `to_numeric` may round the last digit wrongly, so it only finds the numbers.
        values = cells.where(pd.to_numeric(cells, errors="coerce").notna()).astype(float)
        expected = "a number"
    if (wrong := values.isna() & cells.notna()).any():
        raise ValueError(
            f"{cells[wrong].iloc[0]!r} in column {attribute.name!r}, line {wrong.idxmax()}, is not "
            f"{expected}. Correct it, or list it under `missing`."
        )
    return values
