"""Several target columns that share the hidden layers, each under its own likelihood."""

from collections.abc import Hashable, Mapping
from typing import Any

import pyro.distributions as dist
from torch import Tensor

from ppl_mlp.models.distributions import Joint
from ppl_mlp.models.likelihoods.base import Likelihood, Task
from ppl_mlp.models.scale_priors import ScalePrior
from ppl_mlp.settings import settings


@settings
class Tasks(Likelihood):
    """What ``likelihood={column: ...}`` becomes. A task's sites are named ``COLUMN.SITE``.

    Targets come in the order of `columns`, and NaN marks one that is missing.
    """

    columns: tuple[Hashable, ...]
    likelihoods: tuple[Any, ...]
    """One for each column. Until the model is resolved, some may be ``"auto"``."""

    def __post_init__(self) -> None:
        if len({str(column) for column in self.columns}) < max(2, len(self.columns)):
            raise ValueError(
                f"Got likelihoods for the columns {list(self.columns)}; tasks need at least two "
                "columns with distinct names. For a single target, give its likelihood alone."
            )

    def __getitem__(self, column: Hashable) -> Likelihood:
        return dict(zip(self.columns, self.likelihoods, strict=True))[column]

    def __repr__(self) -> str:
        return repr({column: self[column] for column in self.columns})

    def tasks(self, outputs: int) -> list[Task]:
        return [Task(self[c], range(i, i + 1), f"{c}.") for i, c in enumerate(self.columns)]

    def heads(self, outputs: int) -> dict[str, int]:
        return {
            task.prefix + head: units
            for task in self.tasks(outputs)
            for head, units in task.likelihood.heads(1).items()
        }

    def priors(self) -> dict[str, ScalePrior]:
        return {
            task.prefix + site: prior
            for task in self.tasks(len(self.columns))
            for site, prior in task.likelihood.priors().items()
        }

    def distribution(
        self, heads: Tensor, parameters: Mapping[str, Tensor]
    ) -> dist.TorchDistribution:
        tasks = self.tasks(len(self.columns))
        pieces = heads.split([sum(task.likelihood.heads(1).values()) for task in tasks], dim=-1)
        return Joint(
            [
                each.distribution(piece, {s: parameters[prefix + s] for s in each.priors()})
                for (each, _, prefix), piece in zip(tasks, pieces, strict=True)
            ]
        )
