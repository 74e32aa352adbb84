"""Columns of text as numbers, dates, truth values or labels."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn, Self

import pandas as pd

from ppl_mlp.io import spellings
from ppl_mlp.io.alike import alike_columns
from ppl_mlp.io.spellings import MISSING_ANYWHERE, YEAR_LAST, is_missing, matches, mostly

_PARSE_OPTIONS = "parse_options"
"""The key of a DataFrame's ``attrs`` under which `read_table` notes them."""
_TRUTHS = {"true": True, "false": False}


@dataclass(frozen=True)
class ParseOptions:
    """Records how a table was parsed. A fit keeps them, to parse new rows in the same way."""

    decimal: str | None = None
    day_first: bool | None = None
    missing: tuple[str, ...] = ()
    units: Mapping[str, str] = field(default_factory=dict)
    """This maps a column's name to the unit that was stripped from its cells."""
    width: int | None = None
    """This is the number of columns, if there was no header."""

    @classmethod
    def of(cls, *sources: object) -> Self:
        """Merge parse options, or those in tables' ``attrs``. The first source wins."""
        found: dict[str, Any] = {}
        units: dict[str, str] = {}
        for source in reversed(sources):
            noted = getattr(source, "attrs", {}).get(_PARSE_OPTIONS, {})
            if isinstance(source, ParseOptions):
                noted = asdict(source)
            found |= {name: value for name, value in noted.items() if value not in (None, [], ())}
            units |= noted.get("units", {})
        found |= {"missing": tuple(found.get("missing", ())), "units": units}
        return cls(**found)

    def note_on(self, table: pd.DataFrame | pd.Series) -> None:
        table.attrs[_PARSE_OPTIONS] = asdict(self) | {"missing": list(self.missing)}

    def markers(self) -> list[float]:
        """Return the numbers that mark missing cells, such as -999."""
        numbers = pd.to_numeric(pd.Series(self.missing, dtype=object), errors="coerce")
        return numbers.dropna().tolist()

    def masked(self, values: Any) -> Any:
        """Return `values` with the `markers` made missing."""
        return values.mask(values.isin(markers)) if (markers := self.markers()) else values


@dataclass(frozen=True)
class Conventions:
    """Holds what the user said of a table's cells, and how errors should refer to them."""

    decimal: str | None = None
    day_first: bool | None = None
    missing: tuple[str, ...] = ()
    is_text: Callable[[Any], bool] = lambda _: False
    separator: str | None = None
    encoding: str | None = None
    in_file: bool = True
    before: ParseOptions = ParseOptions()
    """These are the parse options of a fit's training table, which settle what is ambiguous."""


def typed(cells: pd.DataFrame, given: Conventions) -> pd.DataFrame:
    """Parse each column of trimmed text. An ambiguous column follows the table's others."""
    try:
        return _typed(cells, given, alike_columns(cells, given.missing, given.is_text))
    except ValueError:  # Only a column that is parsed alone can name its own fault.
        return _typed(cells, given, [[name] for name in cells.columns])


def _typed(cells: pd.DataFrame, given: Conventions, groups: list[list[Any]]) -> pd.DataFrame:
    """Parse each of the `groups` as one long column."""
    columns = {names[0]: _Column(names[0], _stacked(cells, names), given) for names in groups}
    marks = {column.decimal for column in columns.values()} - {None}
    orders = {column.day_first for column in columns.values()} - {None}
    # Where numbers are missing as "NA", so are labels. Elsewhere it may be North America.
    usual = MISSING_ANYWHERE.union(*(column.gaps for column in columns.values()))
    decimal = given.decimal or (marks.pop() if len(marks) == 1 else None)
    day_first = orders.pop() if len(orders) == 1 else given.before.day_first
    found: dict[Any, pd.Series] = {}
    for names in groups:
        whole, rows = columns[names[0]].read(decimal, day_first, usual), len(cells)
        for i, name in enumerate(names):
            found[name] = whole.iloc[i * rows : (i + 1) * rows].set_axis(cells.index)
            if given.is_text(name):
                found[name] = found[name].astype("category")
    table = pd.DataFrame({name: found[name] for name in cells.columns}, cells.index)
    units = {str(n): unit for names in groups if (unit := columns[names[0]].unit) for n in names}
    ParseOptions(decimal, day_first, given.missing, units).note_on(table)
    return table


def _stacked(cells: pd.DataFrame, names: list[Any]) -> pd.Series:
    if len(names) == 1:
        return cells[names[0]].astype(spellings.TEXT)
    return pd.Series(cells[names].to_numpy(object).ravel("F"), dtype=spellings.TEXT)


def parsed(column: pd.Series, before: ParseOptions) -> pd.Series:
    """Parse a DataFrame's column of text or mixed objects as if it came from a file."""
    column = column.infer_objects()
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return column
    cells = column.astype(spellings.TEXT).str.strip().reset_index(drop=True)
    given = Conventions(missing=before.missing, in_file=False, before=before)
    return typed(cells.to_frame(), given).iloc[:, 0].set_axis(column.index)


def text_codes(frame: pd.DataFrame) -> list[Any]:
    """Name the columns of text that hold a few repeated whole numbers, and so are categories.

    Text declares nothing if a mark such as "?" explains it, or if measurements are text too.
    """
    found = []
    for name, column in frame.items():
        if column.dtype == "category" or pd.api.types.infer_dtype(column) != "string":
            continue
        cells = pd.Series(column.dropna().unique(), dtype=spellings.TEXT).str.strip()
        cells = cells[cells != ""]
        if matches(cells, r"-?\d+").all() and 2 <= len(cells) <= column.count() / 2:
            found.append(name)
        elif len(cells) and mostly(cells, matches(cells, r"-?\d*[.,]\d+")):
            return []
    return found


class _Column:
    """Infers one column's type and format from its own cells; `read` then parses them."""

    def __init__(self, name: Hashable, cells: pd.Series, given: Conventions) -> None:
        self.name, self.given = name, given
        self.cells = cells.mask(cells.isin(["", *given.missing]))
        self.kind = "text"
        self.decimal: str | None = None
        self.day_first: bool | None = None
        self.gaps: set[str] = set()
        self.unit = ""
        if given.is_text(name):
            return
        absent = is_missing(self.cells)
        present, unit = spellings.without_unit(self.cells[~absent])
        self.present = present
        marks = given.decimal or ".,"
        fits = {mark: spellings.is_number(present, mark) for mark in marks}
        best = max(marks, key=lambda mark: fits[mark].sum())
        if present.empty:
            self.kind = "numbers" if is_missing(self.cells, MISSING_ANYWHERE).all() else "text"
        elif mostly(present, fits[best]):
            self._require(fits[best], "numbers")
            self._examine_unit(unit)
            self.decimal = None if all(each.all() for each in fits.values()) else best
        elif mostly(present, shaped := spellings.is_date(present)):
            self._examine_dates(shaped)
        elif present.str.lower().isin(_TRUTHS).all():
            self.kind = "truths"
        if self.kind != "text":
            self.gaps = set(self.cells[absent].dropna().str.lower().unique())

    def _examine_unit(self, unit: str) -> None:
        if (percent := self.present.str.endswith("%").astype(bool)).any():
            self._require(percent | matches(self.present, "0"), "percentages")
        self.kind, self.unit = "numbers", "%" if percent.any() else unit
        wanted = self.given.before.units.get(str(self.name), self.unit)
        if self.unit and wanted != self.unit:
            with_unit = self.cells.str.endswith(self.unit).fillna(False)
            self._refuse(with_unit, f"is not in {wanted}, as the fit's were")

    def _examine_dates(self, shaped: pd.Series) -> None:
        numeric = self.present[matches(self.present, YEAR_LAST)]
        if matches(numeric, r"\d+\D00?\D.*").any():  # Times of day, such as 18.00.00.
            return
        self._require(shaped, "dates")
        self.kind = "dates"
        over_12 = r"(?:1[3-9]|[23]\d)\D.*"
        days = {True: matches(numeric, over_12), False: matches(numeric, rf"\d+\D{over_12}")}
        self.day_first = self.given.day_first
        known = self.day_first is not None or self.given.before.day_first is not None
        if len(numeric) and not known and (short := matches(numeric, r"\d\d-\d\d-[0-3]\d")).all():
            self._refuse(short, "may have the year first. Write years in full, or set `day_first`")
        if self.day_first is None and (days[True].any() or days[False].any()):
            self.day_first = bool(days[True].sum() >= days[False].sum())
        elif not known and matches(numeric, r"\d+\..*").any():
            self.day_first = True
        if self.day_first is not None:
            order = "day" if self.day_first else "month"
            self._require(~days[not self.day_first], f"dates with the {order} first")

    def read(self, decimal: str | None, day_first: bool | None, usual: frozenset[str]) -> pd.Series:
        if self.given.is_text(self.name):
            return self.cells.astype(object)
        if self.kind == "text":
            labels = self.cells.mask(is_missing(self.cells, usual)).str.replace("\u00a0", " ")
            return pd.Series(labels.to_numpy(object, na_value=float("nan")), labels.index)
        cells = self.present.reindex(self.cells.index)
        if self.kind == "truths":
            return cells.str.lower().map(_TRUTHS).astype("boolean" if cells.hasnans else bool)
        if self.kind == "dates":
            return self._dates(cells, day_first if self.day_first is None else self.day_first)
        if self.present.empty:
            return pd.Series(float("nan"), cells.index)
        values = spellings.numbers(cells, self.decimal or self._settle(decimal))
        return ParseOptions(missing=self.given.missing).masked(values)

    def _settle(self, decimal: str | None) -> str:
        """Choose the decimal mark of a column whose every cell reads either way."""
        separator = self.given.separator
        if self.given.decimal or (decimal and separator):
            return self.given.decimal or decimal or "."
        before, commas = self.given.before.decimal, matches(self.present, ".*,.*").any()
        # A workbook's own numbers, and those between commas, have points whatever came before.
        if before and (commas or not self.given.in_file or separator not in (None, ",")):
            return before
        doubtful = {None: "", ",": "", ";": "[.,]"}.get(separator, ",")
        if doubtful and (marked := matches(self.present, f".*{doubtful}.*")).any():
            self._refuse(marked, "has either three decimals or thousands. Name the `decimal` mark")
        return "."

    def _dates(self, cells: pd.Series, day_first: bool | None) -> pd.Series:
        values = spellings.dates(cells, bool(day_first))
        self._require(values[self.present.index].notna(), "dates")
        if (zoned := spellings.has_zone(self.present)).any():
            self._require(zoned, "times that have a zone")
        if day_first is None:
            doubtful = matches(cells, YEAR_LAST) & (values.dt.day != values.dt.month)
            if doubtful.any():
                remedy = "Set `day_first`" if self.given.in_file else "Use pandas.to_datetime"
                self._refuse(doubtful, f"may have the day or the month first. {remedy}")
        return values

    def _require(self, fits: pd.Series, kind: str) -> None:
        if not fits.all():
            remedy = (
                "`skip` that line, list the value under `missing`, or the column under `text`"
                if self.given.in_file
                else 'or give the column the dtype "category" if it holds labels'
            )
            self._refuse(~fits, f"stands among {kind}. Correct it, {remedy}")

    def _refuse(self, where: pd.Series, reason: str) -> NoReturn:
        place: Any = where.idxmax()
        raise ValueError(
            f"{self.cells[place]!r} in column {self.name!r}, "
            f"{'line' if self.given.in_file else 'row'} {place}, {reason}."
        )
