"""What an `MLP` and a `Network` share: a likelihood that may be left to the data."""

import operator
from dataclasses import fields, is_dataclass, replace
from typing import Any, Self

import pandas as pd

from ppl_mlp.adapters.base import Preparation, Problem
from ppl_mlp.adapters.table import Built, TableAdapter
from ppl_mlp.density import Program
from ppl_mlp.encoding.inputs import Encoding, Inputs
from ppl_mlp.encoding.outliers import WildCells
from ppl_mlp.likelihoods import OPEN, Likelihood, by_task
from ppl_mlp.likelihoods.support import SUPPORTS, Support
from ppl_mlp.models.auto import rules
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats


class NeuralAdapter(TableAdapter):
    def _with_targets(
        self, model: Any, rows: Rows, how: Preparation, inputs: Inputs, wild: WildCells
    ) -> tuple[Any, Encoding, str]:
        """Return the resolved `model` as it is for encoded targets, the encoding, and a hint."""
        values, standardize = how.options.values(rows), how.scaling["standardize"]
        likelihood, targets = model.likelihood.encoding(rows.y, standardize, values)
        if (wild := wild.among_numbers(targets, rows.y, values.weight)).targets.any():
            ordinary = wild.with_medians(rows.y, values.weight)
            likelihood, targets = model.likelihood.encoding(ordinary, standardize, values)
        options = replace(how.options, unit=likelihood.output_unit(targets))
        is_guessed = self.model.likelihood == "auto" and rows.trials is None
        hint = rules.hint(rows.y, targets) if is_guessed else ""
        scaled = model._replace(likelihood=likelihood.allowing(rows.y))
        return scaled, Encoding(inputs, targets, options), hint

    def _may_become(self, model: Any, program: Program) -> bool:
        return _leaves_open(self.model, model)

    @property
    def _chooses_likelihood(self) -> bool:
        given = self.model.likelihood
        return any(each in OPEN for each in by_task(given).values() or [given])

    def _resumed(
        self, program: Program, inputs: Inputs, unscaled: Floats, rows: Rows, weight: Any
    ) -> tuple[Program, Inputs]:
        scaled: Any = program.model
        if (allowing := scaled.likelihood.allowing(rows.y)) is not scaled.likelihood:
            program = type(program)(scaled._replace(likelihood=allowing), program.example)
        return program, inputs

    def _allowing(self, chosen: Built | Problem, y: pd.DataFrame) -> Self:
        given, own = self.model.likelihood, chosen.model.likelihood
        targets = chosen.encoding.targets
        if targets.is_labels and not targets.is_soft:
            classes = tuple(targets.classes.tolist())
            are_plain = all(isinstance(label, str | int | float) for label in classes)
            given = own.with_classes(classes) if are_plain else own
        elif targets.has_tasks:
            each = []
            for column, part in zip(targets.columns, targets.parts, strict=True):
                own = by_task(given).get(column, given)
                each.append(own if part.is_labels else _within_support(own, y[column].dropna()))
            given = replace(chosen.program.likelihood, likelihoods=tuple(each))  # type: ignore[type-var]
        elif targets.is_numeric:
            given = _within_support(given, y)
        return replace(self, model=self.model._replace(likelihood=given))


def _within_support(given: Any, y: pd.DataFrame | pd.Series) -> Any:
    if given not in OPEN:
        return given
    found = Support.of(y.to_numpy(float))
    return Support(*map(operator.or_, found, SUPPORTS.get(given, found))).name


def _leaves_open(given: Any, earlier: Any) -> bool:
    """Say whether `given` differs from `earlier` only in options that it leaves to the data."""
    if given == earlier or given in OPEN:
        return True
    if (ours := by_task(given)) and (theirs := by_task(earlier)):
        return ours.keys() == theirs.keys() and all(_leaves_open(ours[k], theirs[k]) for k in ours)
    if type(given) is not type(earlier) or not is_dataclass(given):
        return False
    is_likelihood = isinstance(given, Likelihood)
    pairs = [(f, getattr(given, f.name), getattr(earlier, f.name)) for f in fields(given)]
    return all(
        _leaves_open(own, other) or (is_likelihood and own is None and f.name != "df")
        for f, own, other in pairs
        if f.compare
    )
