"""How people write numbers, dates and missing cells. Each function takes a column of text."""

import re
from collections.abc import Callable

import pandas as pd

TEXT = pd.StringDtype("pyarrow")

MISSING_ANYWHERE = frozenset(
    {"", "?", "n/a", "n.a.", "nan", "nat", "null", "<na>", "\\n"}
    | {"#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"}
)
"""These mark a missing cell in any column. They are compared in lower case."""
_DASHES = {"-", "--", "---", "\u2013", "\u2014"}
MISSING = MISSING_ANYWHERE | _DASHES | {"na", "none", "nil", "missing", ".", ".."}
"""These mark a missing number or date. Among labels, the added ones may be labels themselves."""

_CURRENCY = "[$€£¥₹]"
_SPACERS = "[ '\u2019_\u00a0\u202f\u2009]"
_UNIT = r"(?: |(?=(?:[kcm]?[mgl]|°[CF])$))([^\W\d][^\s]{0,5}|°[CF]?)"
_ZONE = r"(?: ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?))"
_TIME = rf"(?:,?[ T]\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?{_ZONE}?)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]{0,6}\.?"
YEAR_FIRST = rf"\d{{4}}(?:[-/.]\d\d?[-/.]\d\d?{_TIME}|-(?:0[1-9]|1[0-2]))"
# With points, a two-digit year needs a two-digit day and month: 1.2.10 is more likely a version.
YEAR_LAST = rf"(?:\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d){_TIME}"
_NAMED_MONTH = rf"(?:\d\d?\.?[- ]{_MONTH},?[- ]\d\d(?:\d\d)?|{_MONTH} (?:\d\d?,? )?\d{{4}}){_TIME}"


def matches(cells: pd.Series, pattern: str) -> pd.Series:
    return cells.astype(TEXT).str.fullmatch(f"(?:{pattern})").fillna(False).astype(bool)


def is_missing(cells: pd.Series, spellings: frozenset[str] = MISSING) -> pd.Series:
    return cells.isna() | cells.str.lower().isin(spellings)


def is_number(cells: pd.Series, decimal: str) -> pd.Series:
    """Test each cell, allowing thousands marks, currency and per cent signs, and brackets."""
    mark, thousands = ("[.]", ",") if decimal == "." else (",", "[.]")
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:(?:{thousands}|{_SPACERS})\d{{3}})+)"
    size = rf"(?:{whole}(?:{mark}\d*)?|{mark}\d+)(?:[eE][+-]?\d+)?"
    sign, gap = "[+\u2212-]?", "[ \u00a0\u202f]?"
    amount = rf"(?:{_CURRENCY}{gap}{sign})?{size}(?:{gap}(?:{_CURRENCY}|%))?"
    return matches(cells, rf"{sign}(?:{amount}|[Ii]nf(?:inity)?)|\({amount}\)")


def numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """Parse cells that `is_number` accepts, or that are missing. Whole numbers stay whole."""
    percent = cells.str.endswith("%").fillna(False).astype(bool)
    noise = f"{_CURRENCY}|{_SPACERS}|[%)+{',' if decimal == '.' else '.'}]"
    plain = cells.str.replace(noise, "", regex=True).str.replace("[(\u2212]", "-", regex=True)
    plain = plain.str.replace(",", ".")
    if not percent.any() and (matches(plain, r"-?\d{1,18}(?:\.0*)?") | plain.isna()).all():
        plain = plain.str.replace(r"\..*", "", regex=True)
        return plain.astype("int64[pyarrow]").astype("Int64" if plain.hasnans else "int64")
    values = plain.astype("float64[pyarrow]").astype("float64")
    return values.mask(percent, values / 100)


def without_unit(cells: pd.Series) -> tuple[pd.Series, str]:
    """Strip the unit, as in "12 kg", that most cells have. Return the cells and that unit."""
    pattern = rf"[-+]?[\d.,]*\d{_UNIT}"
    units = [found[1] for cell in cells.iloc[:50] if (found := re.fullmatch(pattern, cell))]
    unit = max(units, key=units.count, default="")
    if 2 * units.count(unit) <= min(len(cells), 50):
        return cells, ""
    return cells.str.replace(rf"(\d) ?{re.escape(unit)}$", r"\1", regex=True), unit


def is_date(cells: pd.Series) -> pd.Series:
    return matches(cells, f"{YEAR_FIRST}|{YEAR_LAST}|{_NAMED_MONTH}")


def dates(cells: pd.Series, day_first: bool) -> pd.Series:
    """Parse dates, as zoned times in UTC if any has a zone. Any other cell becomes NaT."""
    iso = cells.where(matches(cells, YEAR_FIRST))
    found = pd.to_datetime(iso, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
    for pattern, first in ((YEAR_FIRST, False), (f"{YEAR_LAST}|{_NAMED_MONTH}", day_first)):
        rest = cells[found.isna() & matches(cells, pattern)]
        parsed = pd.to_datetime(rest, format="mixed", dayfirst=first, errors="coerce", utc=True)
        found = found.fillna(parsed.dt.as_unit("us"))
    return found if has_zone(cells).any() else found.dt.tz_localize(None)


def has_zone(cells: pd.Series) -> pd.Series:
    return matches(cells, rf".*\d:\d\d[\d:.]*(?: ?[AaPp][Mm])?{_ZONE}")


def is_value(cells: pd.Series) -> pd.Series:
    return is_number(cells, ".") | is_number(cells, ",") | is_date(cells)


def mostly(cells: pd.Series, fits: pd.Series) -> bool:
    """Return whether the present `cells` that do not fit are only strays among the rest."""
    if not fits.any() or fits.mean() >= 0.75:
        return bool(fits.any())
    words = cells[~fits].nunique()
    return words <= 3 and cells[fits].nunique() > words


def by_cell(grid: pd.DataFrame, test: Callable[[pd.Series], pd.Series]) -> pd.DataFrame:
    """Apply `test` to every cell of a small grid, in one call."""
    flat = test(pd.Series(grid.to_numpy().ravel(), dtype=TEXT))
    return pd.DataFrame(flat.to_numpy(bool).reshape(grid.shape), grid.index, grid.columns)
