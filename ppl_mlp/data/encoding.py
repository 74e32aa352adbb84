"""How a fit sees its inputs and its targets."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd

from ppl_mlp.data.checks import Floats, as_numbers, distinct_columns, select
from ppl_mlp.data.scaling import Scaling
from ppl_mlp.data.targets import Targets


@dataclass(frozen=True, eq=False)
class Inputs:
    columns: tuple[Hashable, ...]
    scaling: Scaling

    @classmethod
    def learn(cls, frame: pd.DataFrame, **scaling: bool) -> Self:
        return cls(distinct_columns(frame, "X"), Scaling.learn(as_numbers(frame, "X"), **scaling))

    def encode(self, values: Any) -> Floats:
        return self.scaling.apply(as_numbers(select(values, self.columns, "X"), "X"))


@dataclass(frozen=True)
class Encoding:
    inputs: Inputs
    targets: Targets
