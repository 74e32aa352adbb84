"""The tables and the memory that the interpreter reads. `planner` fills the tables.

Shared scalars live in `scalars`, in double precision, starting with the position and the weights of
the prior and the likelihood. Rows travel in tiles, as in the fused kernel: each tile of the `stack`
has one *slot* of `TILE` numbers for each of a row's scalars, starting with its data.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ppl_mlp.backends.native.arrays import Doubles, Reals, Table, aligned_zeros, record

# For each i < count, applies `op` to the places ``a + i * a_step`` (likewise b and c), and writes
# to ``out + i``. `interpreter` says how operations that are not elementwise read these fields.
INSTRUCTION = record("op single count out a a_step b b_step c c_step")


class Tape(NamedTuple):
    before: Table
    """These instructions run on the scalars, before the rows."""
    weights: Table
    """These copy the scalars that layers and lookups read, in the precision of the rows."""
    broadcasts: Table
    rows: Table
    masks: Table
    """These zero the rows that pad the last tile, in each slot that `sums` reads."""
    sums: Table
    after: Table
    layers: Table
    products: Table
    results: NDArray[np.int64]
    """These are the places in the scalars of the gradient, and then of the value."""
    first_sum: int
    end_sum: int
    columns: int
    """The leading slots of the stack are copied from the data. The last is the row's weight."""
    deltas: NDArray[np.int64]
    """If a network's heads follow those slots, these slots receive their gradients."""
    stride: int
    tiles: int


Memory = tuple[Doubles, Reals, Reals]
"""One thread's working memory: its scalars, weights and stack."""


class Compiled(NamedTuple):
    """A tape, with what it takes to give it memory and data."""

    tape: Tape
    scalars: Doubles
    """This holds the constants in their places."""
    weights: int
    dtype: type[np.floating]
    """The rows are computed in this precision."""
    preparation: Table
    """These instructions run once, on a table that starts with the data and the `constants`."""
    constants: Doubles
    table_size: int
    kept: NDArray[np.int64]
    """These lines of the prepared table become the leading slots of the stack."""

    def memory(self) -> Memory:
        stack = aligned_zeros(self.tape.tiles * self.tape.stride, dtype=self.dtype)
        return self.scalars.copy(), np.zeros(self.weights, self.dtype), stack
