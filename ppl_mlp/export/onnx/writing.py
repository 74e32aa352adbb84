"""From a fit to a checked ONNX file.

The fit's own torch code is recorded for one row, and the file scans that graph over the rows, so
its memory does not grow with their number.
"""

import copy
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ppl_mlp.density import MLPProgram
from ppl_mlp.export.onnx import assembly, checking, inputs, recording
from ppl_mlp.export.onnx.summaries import summaries
from ppl_mlp.io.writing import check_writable, replacing
from ppl_mlp.likelihoods.cdfs import is_users
from ppl_mlp.models.resolved import shifted
from ppl_mlp.prediction.base import tails
from ppl_mlp.prediction.state import FitState

_MOST_WEIGHTS = 2**28
"""These fill half of the 2 GB that an ONNX file can hold."""


class _HeldState(FitState):
    """Holds even streamed draws once they are first used, so that a recording finds constants."""

    def some_positions(self, draws: Tensor | None = None) -> Iterator[Tensor]:
        yield self.positions


def export(state: FitState, path: Path, level: float) -> None:
    levels = tails(level)
    network = _exportable(state).network
    columns = inputs.columns_of(state.encoding)
    check_writable(path)
    rows = checking.probe_rows(state, columns)
    with warnings.catch_warnings(action="ignore"):  # Some rows are far out, or lack cells.
        expected = checking.predicted(state, columns, rows, level)
    names = [column.name for column in columns] + list(expected.columns)
    names += [assembly.UNSEEN_OUTPUT] * any(column.labels for column in columns)
    if clashes := sorted({name for name in names if not name or names.count(name) > 1}):
        raise ValueError(
            f"The columns {clashes} have no name, or that of an output or another input of the "
            "file. Rename them, and refit."
        )
    single = _in_single_precision(state)

    # The likelihood's parameters are the same in every row, so what follows from them is constant.
    any_row = single.outputs_in_torch(state.program.example[:1].float(), [])
    logs = any_row[:, 0, network.heads :].double()
    labels: list[NDArray[Any] | None] = []

    def one_row(*cells: Tensor) -> list[Tensor]:
        batch, new = inputs.encoded(state, columns, cells)
        # Broadcasting along a last axis of one row would be many times slower in onnxruntime.
        heads = single.outputs_in_torch(batch.x.float(), new)[:, 0, : network.heads].double()
        plain = network.given(shifted(heads, batch.offset), logs)
        components = state.likelihood.for_rows(plain, batch, len(state.program.row_shape))
        found = summaries(state.likelihood, state.encoding.targets, components, levels)
        labels.extend(own for _, own in found)
        return [value for value, _ in found]

    body = recording.exported(one_row, [column.example() for column in columns])
    outputs = dict(zip(map(str, expected.columns), labels, strict=True))
    content = assembly.assembled(body, columns, outputs, level).SerializeToString()
    checking.check(content, rows, expected)
    with replacing(path) as draft:
        draft.write_bytes(content)


def _in_single_precision(state: FitState) -> FitState:
    """The network's weights were fitted in it. They then take half the space and the time."""
    program = copy.copy(state.program)
    program.output_dtype = torch.float32
    return _HeldState(program, state.encoding, state.approximation, state.data)


def _exportable(state: FitState) -> MLPProgram:
    program = state.program
    if not isinstance(program, MLPProgram):
        name = getattr(program.model, "__name__", type(program.model).__name__)
        raise ValueError(
            f"Only a fit of an MLP can be exported, and this is of {name}. Use save and load."
        )
    for task in program.network.resolved.tasks:
        for kind in filter(is_users, map(type, (task.likelihood, task.likelihood.inner))):
            raise ValueError(
                f"The likelihood {kind.__name__} is your own code, which may branch on a row's "
                "values, so it cannot be exported. Use a built-in likelihood."
            )
    if state.draws * program.dim > _MOST_WEIGHTS:
        raise ValueError(
            f"{state.draws:,} draws of {program.dim:,} parameters are too many for one ONNX file. "
            f"First thin the fit, to at most {_MOST_WEIGHTS // program.dim:,} draws."
        )
    return program
