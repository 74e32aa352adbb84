"""Minibatches for compiled loops. Each is gathered once, and then read by every chain."""

from typing import NamedTuple

from ppl_mlp.backends.native.arrays import Reals, Table
from ppl_mlp.backends.native.calls import Problem
from ppl_mlp.backends.native.jit import entry, inline
from ppl_mlp.backends.native.simd import TILE


class Steps(NamedTuple):
    """The steps that one call of a loop takes. Later calls go on from its arrays."""

    start: int
    stop: int
    stride: int
    """The bytes from one step's rows to the next one's, or 0 if each step reads all the rows."""


@inline
def at_step(problem: Problem, steps: Steps, step: int) -> Problem:
    data = problem.data + (step - steps.start) * steps.stride
    return Problem(problem.function, problem.context, data, problem.tiles, problem.weight)


@entry
def gather(table: Reals, rows: Table, into: Reals) -> None:
    """Copy ``(steps, size)`` `rows` of `table` into ``(steps, tiles, columns, TILE)``."""
    for step in range(rows.shape[0]):
        for i in range(rows.shape[1]):
            row, tile = table[rows[step, i]], into[step, i // TILE]
            for column in range(len(row)):
                tile[column, i % TILE] = row[column]
