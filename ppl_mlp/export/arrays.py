"""A fit's draws as NumPy arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from numpy.typing import NDArray

from ppl_mlp.prediction.state import FitState


class SiteDraws(Mapping[str, NDArray[Any]]):
    """A read-only mapping that shows its sites and their shapes."""

    def __init__(self, state: FitState) -> None:
        shape = state.approximation.shape
        self._sites = {name: v.unflatten(0, shape).numpy() for name, v in state.named.items()}
        for values in self._sites.values():
            values.flags.writeable = False

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._sites[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sites)

    def __len__(self) -> int:
        return len(self._sites)

    def __repr__(self) -> str:
        shapes = pd.Series({name: str(values.shape) for name, values in self.items()})
        listing = shapes.to_string(max_rows=60)
        return f"Draws of {len(self)} sites, as (chain, draw, ...):\n{listing}"
