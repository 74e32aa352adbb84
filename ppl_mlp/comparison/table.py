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


class _Column(NamedTuple):
    name: str
    title: str
    spec: str
    values: pd.Series
    lead: str


def tabulate(entries: Sequence[Entry]) -> pd.DataFrame:
    table = pd.DataFrame({column.name: column.values for column in _columns(entries)})
    return table.set_axis(pd.Index([entry.label for entry in entries], name="label"))


def printed(entries: Sequence[Entry], *, leading: bool = False) -> pd.DataFrame:
    """Format the table as text, with one column for each label, and without its empty rows.

    With `leading`, keep the verdict and then the few figures that decide between fits.
    """
    titles, cells, columns = [], [], list(_columns(entries))
    if leading:
        columns = [each._replace(title=each.lead) for each in columns if each.lead]
        columns.insert(0, columns.pop())
    for name, title, spec, values, _ in columns:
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
            title, lead = (f"{about[k]} {suffix(task)}".rstrip() for k in ("title", "lead"))
            yield _Column(name, title, about["spec"], values, about["lead"] and lead)
    yield _Column(
        "verdict", "verdict", "", pd.Series([standing(e).verdict for e in entries]), "verdict"
    )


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
