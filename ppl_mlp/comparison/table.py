"""The comparison's table, as numbers and as text."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field, fields
from typing import NamedTuple

import pandas as pd

from ppl_mlp.comparison.figures import Figures, suffix
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.comparison.standing import standing
from ppl_mlp.prediction.scores import Task

_ALWAYS = ("lpd", "joint_lpd", "spread_far")
"""The table has these columns even when they are empty."""
_DIFFERENCE = "vs best"
_BRIEF = {
    "shift(_far)?": ("shift", ".2f"),
    "spread": ("sd ratio", ".2f"),
    "spread_far": ("sd ratio far", ".2f"),
    "truth_(coverage|far)": ("truth covered", ".0%"),
    "{}": ("{}", ".3f"),
    "{}_diff": (_DIFFERENCE, ".3f"),
    "auc": ("auc", ".3f"),
    "seconds": ("seconds", ".1f"),
}
"""The printed columns' titles and formats, by a pattern of names. Braces are the ranking score."""


class _Column(NamedTuple):
    name: str
    title: str
    spec: str
    values: pd.Series


def tabulate(entries: Sequence[Entry]) -> pd.DataFrame:
    table = pd.DataFrame({column.name: column.values for column in _columns(entries)})
    return table.set_axis(pd.Index([entry.label for entry in entries], name="label"))


def brief(entries: Sequence[Entry], score: str) -> pd.DataFrame:
    """Format the few columns that decide as text, with a row for each label.

    Of several tasks or regions, each figure is the worst.
    """
    table, cells = tabulate(entries), {}
    for name, (title, spec) in _BRIEF.items():
        name = name.format(score)
        found = table.filter(regex=rf"^{name}(\[|$)").dropna(axis=1, how="all")
        if not found.empty:
            aim = float(name.startswith(("spread", "truth", "auc")))
            worst = [max(row, key=lambda v: abs(v - aim)) for row in found.to_numpy()]
            cells[title.format(score)] = ["-" if pd.isna(v) else format(v, spec) for v in worst]
    shown = pd.DataFrame({"verdict": table["verdict"].tolist(), **cells}, table.index.tolist())
    if _DIFFERENCE in shown:
        shown.loc[[entry.figures.within_noise for entry in entries], _DIFFERENCE] = "tied"
    shown.loc[[not (entry.posterior or entry.error) for entry in entries], "verdict"] = "-"
    return shown


def printed(entries: Sequence[Entry]) -> pd.DataFrame:
    """Format the whole table as text, with a column for each label, and without its empty rows."""
    titles, cells = [], []
    for name, title, spec, values in _columns(entries):
        if values.dropna().ne("").any() and (name != "temperature" or values.dropna().ne(1).any()):
            titles.append(title)
            cells.append(["-" if pd.isna(value) else format(value, spec) for value in values])
    return pd.DataFrame(cells, titles, [entry.label for entry in entries])


def _columns(entries: Sequence[Entry]) -> Iterator[_Column]:
    finished = {row: entry.figures for row, entry in enumerate(entries) if not entry.error}
    for figure, task, holders in _figures(finished):
        name, about = figure.name + suffix(task), figure.metadata
        found = {row: getattr(holder, figure.name) for row, holder in holders.items()}
        if about and (name in _ALWAYS or any(value is not None for value in found.values())):
            values = pd.Series(found, range(len(entries)), float if about["spec"] else None)
            yield _Column(name, f"{about['title']} {suffix(task)}".rstrip(), about["spec"], values)
    yield _Column("verdict", "verdict", "", pd.Series([standing(e).verdict for e in entries]))


def _figures(rows: Mapping[int, Figures]) -> Iterator[tuple[Field, Task, Mapping[int, object]]]:
    """Yield each figure's field and task, and the object that holds the figure in each row."""
    for figure in fields(Figures):
        if "by_task" not in figure.metadata:
            yield figure, None, rows
            continue
        by_task = {row: getattr(figures, figure.name) for row, figures in rows.items()}
        tasks = dict.fromkeys(itertools.chain([None], *by_task.values()))
        for own, task in itertools.product(fields(figure.metadata["by_task"]), tasks):
            yield own, task, {row: each[task] for row, each in by_task.items() if task in each}
