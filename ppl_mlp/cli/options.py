"""Each command's options, as a dataclass. Its docstring is the command's help."""

from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Any, Literal

from typer import Argument, Option

from ppl_mlp.rows import FOR_SCORES, OPTIONS

_Names = list[str] | None
_LEVEL = Option(0.9, help="The probability that an interval holds.")
_SEED = Option(0, help="The same seed gives the same result.")


def _optional(meaning: str, metavar: str | None = None, **limits: Any) -> Any:
    return Option(None, help=meaning, metavar=metavar, **limits)


@dataclass(kw_only=True)
class TableOptions:
    """The options of every command that reads a table, which are passed to `read_table`."""

    separator: str | None = _optional("Between cells: a character, tab or space.")
    decimal: Literal[".", ","] | None = _optional("The decimal mark.")
    header: int | None = _optional("The line that names the columns; 0 for none.", "LINE", min=0)
    skip: list[int] | None = _optional("A line to leave out. Repeatable.", "LINE")
    missing: _Names = _optional("A value that marks missing cells. Repeatable.", "VALUE")
    text: _Names = _optional("A column of labels that look like numbers.", "COLUMN")
    day_first: bool | None = Option(
        None, "--day-first/--month-first", help="The order in a date such as 01/02/2024."
    )
    sheet: str | None = _optional("The sheet of a workbook.", "NAME")
    encoding: str | None = _optional("If not UTF-8, UTF-16 or Windows-1252.")


RowColumns: Any = make_dataclass(
    "RowColumns",
    [
        (name, str | None, _optional(f"{own.meaning} The column is then no input.", "COLUMN"))
        for name, own in OPTIONS.items()
        if name in FOR_SCORES
    ],
    kw_only=True,
)


@dataclass(kw_only=True)
class Training(RowColumns, TableOptions):
    """The options that `compare` and `fit` share."""

    target: _Names = _optional(
        "The column to predict: its name, or its position from 1 (-1 is the last). "
        "Repeat it, or use commas, for several.",
        "COLUMN",
    )
    drop: _Names = _optional("Columns to leave out, likewise.", "COLUMN")
    task: Literal["regression", "classification"] | None = _optional(
        "Overrules what the target is taken for."
    )
    weight_type: Literal["auto", "frequency", "sampling", "precision"] = Option(
        "auto",
        help="Weights count repeated rows, come from a survey, or divide the variance. auto takes "
        "whole numbers for counts, and any others for a survey's.",
    )
    check: bool = Option(False, "--check", help="Test each method against known truths.")
    seed: int = _SEED
    device: str = Option("cpu", help="cpu or cuda.")


@dataclass(kw_only=True)
class Compare(Training):
    """Compare inference methods on held-out rows.

    Writes report.html, comparison.csv, and each posterior as netCDF for ArviZ. Run again with the
    same --out, it does only the fits that are missing.
    """

    out: Path = Option(metavar="DIR", help="Where the report, table and fits go.")
    file: Path | None = Argument(None, help="A table. Without one: scikit-learn's diabetes table.")
    model: _Names = _optional("A file of model settings. Repeatable.", "TOML")
    method: _Names = _optional("A method's name or a TOML file. Repeatable.")
    test: float = Option(0.2, help="The fraction of rows to hold out.")
    folds: int | None = _optional("Cross-validate instead.")
    repeats: int = Option(1, help="Split and fit this many times.")
    groups: str | None = _optional("Rows that share its value stay together.", "COLUMN")
    shuffle: bool = Option(True, help="Without it, later rows test earlier ones.")
    baselines: bool = Option(False, "--baselines", help="Add a linear model and boosted trees.")
    export_draws: int = Option(
        400, min=0, help="Thin each netCDF file to about this many draws. 0 keeps all."
    )
    jobs: int | None = _optional("Processes that fit at once.")
    scheduler: str | None = _optional("The address of a Dask scheduler.", "ADDRESS")


@dataclass(kw_only=True)
class Fit(Training):
    """Fit all the rows of a table, and save the fit."""

    file: Path = Argument(help="A table: delimited text, a workbook or Parquet.")
    out: Path = Option(metavar="FIT", help="The file to save the fit in.")
    model: str = Option("mlp", metavar="TOML", help="A file of model settings.", show_default=False)
    method: str = Option("auto", help="A method's name or a TOML file; auto suits the table.")


@dataclass(kw_only=True)
class Predict(TableOptions):
    """Write an interval, or class probabilities, for each row of a table."""

    fit: Path = Argument(help="A saved fit.")
    file: Path = Argument(help="A table with the columns that the fit used.")
    out: Path = Option(metavar="CSV", help="The file to write.")
    level: float = _LEVEL
    outside: bool = Option(
        False, "--outside", help="Add a column that marks rows beyond the training rows."
    )
    suggest: int | None = _optional("Write only the N rows to try next, in order.", "N")
    goal: Literal["max", "min", "learn"] = Option("max", help="What --suggest is for.")
    seed: int = _SEED
    keep: _Names = _optional("Columns to copy, such as an identifier.", "COLUMN")


@dataclass(kw_only=True)
class Explain(TableOptions):
    """Rank a fit's columns by importance, or answer one of the questions below.

    Importance needs the target in the table too, and --coefficients needs no table.
    """

    fit: Path = Argument(help="A saved fit.")
    file: Path | None = Argument(None, help="The rows to average over, or to explain.")
    effect: str | None = _optional("Give the mean prediction at its values.", "COLUMN")
    contrast: tuple[str, str, str] | None = _optional(
        "Give the mean prediction at B less that at A.", "COLUMN A B"
    )
    slope: str | None = _optional("Give the mean derivative of the prediction.", "COLUMN")
    coefficients: bool = Option(
        False, "--coefficients", help="Give the linear terms, group sds and noise."
    )
    contributions: bool = Option(False, "--contributions", help="Give each row's Shapley values.")
    background: Path | None = _optional("The rows that those are against; else FILE.", "TABLE")
    scale: Literal["difference", "ratio", "odds_ratio"] = Option(
        "difference", help="How --contrast compares B with A."
    )
    above: float | None = _optional("In place of the mean, the probability of exceeding T.", "T")
    cap: float | None = _optional("In place of the mean, that of the target capped at T.", "T")
    seed: int = _SEED
    out: Path | None = _optional("A file to write the table to.", "CSV")
    level: float = _LEVEL


@dataclass(kw_only=True)
class Export:
    """Write a saved fit as one ONNX file, which predicts with onnxruntime alone."""

    fit: Path = Argument(help="A saved fit.")
    out: Path = Option(metavar="FILE", help="The file to write.")
    draws: int | None = _optional("First thin the fit to so many draws.", "N")
    level: float = _LEVEL
