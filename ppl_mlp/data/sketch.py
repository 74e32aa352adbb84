"""A few hashes of the training rows, which tell whether another table holds those rows too."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_mlp.data.checks import Floats

_HASHES, _MOST_COLUMNS = 64, 64


@dataclass(frozen=True, eq=False)
class Sketch:
    """Holds the smallest `hashes` of so many `rows`, which are a random sample (Broder 1997)."""

    rows: int
    hashes: NDArray[np.int64]

    @classmethod
    def of(cls, x: Floats, y: NDArray[Any]) -> Self:
        return cls(len(x), np.unique(_hashes(x, y))[:_HASHES])

    def share_in(self, x: Floats, y: NDArray[Any]) -> float:
        """Estimate the share of the sketched rows that are among these."""
        return min(float(np.isin(self.hashes, _hashes(x, y)).mean()), len(x) / self.rows)


def _hashes(x: Floats, y: NDArray[Any]) -> NDArray[np.int64]:
    """Single precision hides the rounding that a trip through a text file leaves."""
    some = x[:, :: math.ceil(x.shape[1] / _MOST_COLUMNS) or 1]
    with np.errstate(over="ignore"):
        cells = pd.DataFrame(np.column_stack([some, y]).astype(np.float32))
    return (pd.util.hash_pandas_object(cells, index=False).to_numpy() % 2**32).astype(np.int64)
