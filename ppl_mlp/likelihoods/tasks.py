"""Several target columns that share the hidden layers, each under its own likelihood."""

# mypy: disable-error-code="override"
import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_mlp._internal.settings import settings
from ppl_mlp.encoding.targets import Targets, TaskColumns
from ppl_mlp.likelihoods.base import Encoded, Likelihood, Parameter, Parameters, Task
from ppl_mlp.likelihoods.distributions import Joint
from ppl_mlp.likelihoods.observation import Mask, ObservationModel
from ppl_mlp.rows import Rows

T = TypeVar("T")


@settings
class Tasks(Likelihood):
    """Implements ``likelihood={column: ...}``. A task's sites are named ``COLUMN.SITE``.

    Targets come in the order of `columns`, and NaN marks one that is missing.
    """

    columns: tuple[Hashable, ...]
    likelihoods: tuple[Any, ...]
    """There is one for each column. Until the model is resolved, some may be ``"auto"``."""

    def __post_init__(self) -> None:
        if len({str(column) for column in self.columns}) < max(2, len(self.columns)):
            raise ValueError(
                f"Got likelihoods for the columns {list(self.columns)}; tasks need at least two "
                "columns with distinct names. For a single target, give its likelihood alone."
            )

    def __getitem__(self, column: Hashable) -> Likelihood:
        return by_task(self)[column]

    def __repr__(self) -> str:
        return repr(by_task(self))

    def split(self, targets: pd.DataFrame) -> Iterator[tuple[Any, pd.DataFrame, Any]]:
        """Yield each task's likelihood, the targets that it has, and a mask of their rows."""
        for column, likelihood in by_task(self).items():
            present = targets[column].notna().to_numpy()
            yield likelihood, targets.loc[present, [column]], present

    def tasks(self, outputs: int) -> list[Task]:
        return [Task(self[c], range(i, i + 1), f"{c}.") for i, c in enumerate(self.columns)]

    def _prefixed(self, named: Callable[[Likelihood], dict[str, T]]) -> dict[str, T]:
        """Merge what each task's likelihood has `named`, under that task's prefix."""
        tasks = self.tasks(len(self.columns))
        return {t.prefix + key: value for t in tasks for key, value in named(t.likelihood).items()}

    def heads(self, outputs: int) -> dict[str, int]:
        return self._prefixed(lambda each: each.heads(1))

    def of_column(self, column: int) -> Likelihood:
        return self.likelihoods[column]

    def head_signs(self, outputs: int) -> dict[str, int | None]:
        return self._prefixed(lambda each: each.head_signs(1))

    def check_rows(self, rows: Rows, targets: Targets) -> None:
        Likelihood.check_rows(self, rows, targets)
        for each, y, part in zip(self.likelihoods, rows.y.T, targets.parts, strict=True):
            each.check_rows(rows._replace(y=y), part)

    def parameters(self) -> dict[str, Parameter]:
        return self._prefixed(lambda each: each.parameters())

    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        tasks = self.tasks(len(self.columns))
        pieces = heads.split([sum(task.likelihood.heads(1).values()) for task in tasks], dim=-1)
        parts = [
            each.distribution(piece, {s: parameters[prefix + s] for s in each.parameters()})
            for (each, _, prefix), piece in zip(tasks, pieces, strict=True)
        ]
        return Joint(parts)

    @property
    def is_resolved(self) -> bool:
        return all(isinstance(each, Likelihood) and each.is_resolved for each in self.likelihoods)

    @property
    def is_generative(self) -> bool:
        return all(each.is_generative for each in self.likelihoods)

    def encoding(self, targets: pd.DataFrame, standardize: bool, rows: Rows = Rows()) -> Encoded:
        each = [
            own.encoding(y, standardize, rows.take(present))
            for own, y, present in self.split(targets)
        ]
        likelihoods, encodings = zip(*each, strict=True)
        return replace(self, likelihoods=likelihoods), TaskColumns(self.columns, encodings)

    def allowing(self, targets: pd.DataFrame) -> Likelihood:
        each = tuple(own.allowing(y) for own, y, _ in self.split(targets))
        is_same = all(map(operator.is_, each, self.likelihoods))
        return self if is_same else replace(self, likelihoods=each)

    def parts(self, distribution: Joint) -> list[tuple[ObservationModel, Distribution]]:
        return list(zip(self.likelihoods, distribution.parts, strict=True))

    def check_support(self, distribution: Joint, y: Tensor, rows: Mask = True) -> None:
        for (each, part), column in zip(self.parts(distribution), y.unbind(-1), strict=True):
            each.check_support(part, column[~column.isnan()])

    def measure(self, distribution: Joint) -> str:
        return ", ".join(each.measure(part) for each, part in self.parts(distribution))

    def divergence(self, p: Joint, q: Joint) -> Tensor:
        pairs = zip(self.likelihoods, p.parts, q.parts, strict=True)
        return torch.stack([each.divergence(a, b) for each, a, b in pairs]).sum(0)


def by_task(given: object) -> dict[Hashable, Any]:
    """Map each column to its own likelihood, which may be a name, if `given` has tasks."""
    return dict(zip(given.columns, given.likelihoods, strict=True)) if type(given) is Tasks else {}
