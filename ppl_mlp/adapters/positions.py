"""Where the columns of X go in the `x` of a user's function or module, which reads by position.

Each column keeps its position, and what the encoding adds comes after them all. A column that is
left out holds zeros, unless the model was evidently written for an `x` without it.
"""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pyro.poutine import Trace

from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp.density.functions.column_use import ColumnUse
from ppl_mlp.density.program import TRACED_ROWS
from ppl_mlp.encoding.account import positions
from ppl_mlp.encoding.columns import Categories, Encoder, Number
from ppl_mlp.encoding.inputs import Inputs, Layout
from ppl_mlp.rows.frames import Floats

Use = Callable[[Floats], ColumnUse]
"""Runs the model on some rows."""


@dataclass(frozen=True, eq=False)
class _Trial:
    """Holds what the model did with the rows `x`, which are in the layout of `inputs`."""

    inputs: Inputs
    x: Floats
    use: ColumnUse

    @property
    def ran(self) -> bool:
        return self.use.error is None

    @property
    def reads_all(self) -> bool:
        return self.ran and len(self.use.columns) == self.x.shape[1]


def layout_for(use: Use, inputs: Inputs, unscaled: Floats, options: Collection[Any]) -> Layout:
    """Choose the layout that a model expects, and refuse one that would mislead it.

    `inputs` and `unscaled` are in the adjacent layout. `options` are the columns that were named
    as weights, an offset and so on.
    """
    scaled = inputs.scaled(unscaled[np.arange(TRACED_ROWS) % len(unscaled)])

    def attempt(layout: Layout) -> _Trial:
        own = replace(inputs, layout=layout)
        x = own.arranged(scaled)
        return _Trial(own, x, use(x))

    trial = attempt("by_position")
    if inputs.left_out:
        trial = _with_or_without_zeros(trial, attempt("compact"), options)
    if scaled.shape[1] > len(inputs.used) and _counts_from_the_end(use, trial):
        trial = _from_the_end(use, attempt("adjacent"), trial)
    _check_codes(trial, trial.inputs.arranged(unscaled))
    if trial.ran:
        _warn_of_split_categories(trial)
        _refuse_blind_reads(use, trial)
    elif len(trial.inputs.names) != len(inputs.columns):
        _check_width(use, trial)
    return trial.inputs.layout


def _with_or_without_zeros(held: _Trial, compact: _Trial, options: Collection[Any]) -> _Trial:
    """Decide whether the columns that are left out hold their positions."""
    inputs = held.inputs
    gaps = {inputs.columns.index(name): name for name in inputs.left_out}
    are_options = all(name in options for name in gaps.values())
    if not held.ran:
        if compact.ran and not are_options and len(compact.inputs.names) == len(inputs.columns):
            _refuse_if_unpacked(compact, gaps[min(gaps)])
        return compact if compact.ran else held
    if held.reads_all and compact.reads_all:
        return compact if are_options or min(gaps) == len(inputs.used) else held
    width = held.x.shape[1]
    picked = {c for read in held.use.reads if len(read.columns) < width for c in read.columns}
    wanted = [gaps[place] for place in sorted(picked & gaps.keys())]
    if wanted and not (compact.ran and are_options):
        raise ValueError(
            f"The model reads x[:, {inputs.columns.index(wanted[0])}], which is the column "
            f"{wanted[0]!r}, left out as {inputs.left_out[wanted[0]]}. Drop that column from X or, "
            "for the model to read it, give it as numbers that no option names."
        )
    chosen = compact if wanted else held
    if are_options and compact.ran and max(picked, default=-1) >= min(gaps):
        name = gaps[min(gaps)]
        warn(
            f"The column {name!r} is {inputs.left_out[name]}, so the model's positions could count "
            f"it or skip it. They were taken as {positions(chosen.inputs)}. To leave no doubt, "
            "drop it from X, and pass its values as an array.",
            DataWarning,
        )
    return chosen


def _refuse_if_unpacked(trial: _Trial, dropped: Hashable) -> None:
    """Refuse a model that picks columns from an `x` whose width equals that of X by accident."""
    if any(len(read.columns) < trial.x.shape[1] for read in trial.use.reads):
        raise ValueError(
            f"The model reads columns by position, but {dropped!r} is left out as "
            f"{trial.inputs.left_out[dropped]}, so x would hold {positions(trial.inputs)}. Drop "
            "that column from X, and fill in or encode the others as numbers."
        )


def _bounds(use: Use, trial: _Trial) -> list[tuple[int, bool]]:
    """List the first and last column of each read, and whether it moves when `x` gets wider."""
    wider = use(np.column_stack([trial.x, trial.x[:, -1]]))
    if len(wider.reads) != len(trial.use.reads):
        return []
    return [
        (end(own.columns), end(own.columns) != end(other.columns))
        for own, other in zip(trial.use.reads, wider.reads, strict=True)
        for end in (min, max)
    ]


def _counts_from_the_end(use: Use, trial: _Trial) -> bool:
    """Return whether the model reads ``x[:, -1]`` or ``x[:, :-1]``, unlike ``x[:, 1:]``."""
    bounds, last = _bounds(use, trial), trial.x.shape[1] - 1
    firsts, lasts = bounds[::2], bounds[1::2]
    return any(moves for _, moves in firsts) or any(moves and at < last for at, moves in lasts)


def _from_the_end(use: Use, adjacent: _Trial, usual: _Trial) -> _Trial:
    """Return the `adjacent` layout, if every position that the model names is right in it."""
    inputs, bounds = adjacent.inputs, _bounds(use, adjacent)
    spans, width = inputs.spans, adjacent.x.shape[1]
    from_start = {i: spans[name] for i, name in enumerate(inputs.columns) if name in spans}
    from_end = dict(zip(range(width - 1, -1, -1), reversed(spans.values()), strict=False))

    def span_at(place: int, moves: bool) -> list[int]:
        return (from_end if moves else from_start).get(place, [-1])

    def is_right(first: tuple[int, bool], last: tuple[int, bool]) -> bool:
        return first[0] == span_at(*first)[0] and (first == last or last[0] == span_at(*last)[-1])

    if bounds and all(map(is_right, bounds[::2], bounds[1::2])):
        return adjacent
    raise ValueError(
        "The model counts columns from the end of x, where the encoding adds its own: x holds "
        f"{positions(usual.inputs)}. Count from the start, or give X as numbers without gaps."
    )


def _check_codes(trial: _Trial, unscaled: Floats) -> None:
    """Refuse to hand the model anything but a column's own values where it expects codes."""
    inputs = trial.inputs
    for name, span in inputs.spans.items():
        encoder, place = inputs.used[name], span[0]
        if not trial.use.codes & set(span):
            continue
        used = f"The model uses the column {name!r}, x[:, {place}], as an index or a code"
        if _is_one_hot(encoder) and not trial.use.codes & set(span[1:]):
            raise ValueError(
                f"{used}, but as a category it is one-hot encoded. Give it as whole numbers, as "
                "pd.factorize does, and pass standardize=False."
            )
        levels = encoder.levels if isinstance(encoder, Categories) else ()
        if len(levels) == 2 and all(map(str.isdecimal, levels)) and levels != ("0", "1"):
            raise ValueError(
                f"{used}, but as a category its values {levels[0]} and {levels[1]} become 0 and 1. "
                "Give it as whole numbers, and pass standardize=False."
            )
        values = unscaled[:, place]
        given = values[unscaled[:, span[-1]] == 0] if encoder.flagged else values
        if (given != given.round()).any():  # The model bins a measurement, at any scale.
            continue
        if not np.array_equal(trial.x[:, place], values[np.arange(TRACED_ROWS) % len(values)]):
            raise ValueError(
                f"{used}, which rescaling would destroy. Pass standardize=False, and rescale any "
                "other columns yourself."
            )
        if isinstance(encoder, Number) and encoder.flagged and place in trial.use.indices:
            raise ValueError(
                f"{used}, but it has missing cells, which would be filled with its mean. Give "
                "them a code of their own, or drop those rows."
            )


def _check_width(use: Use, trial: _Trial) -> None:
    """Name the encoding as the cause, if the model would have run with one input a column."""
    columns = len(trial.inputs.columns)
    if any(use(trial.x[:, :n]).error is None for n in {columns, len(trial.inputs.used)}):
        raise ValueError(
            f"The model fails on rows of {trial.x.shape[1]} encoded inputs, from {columns} "
            f"columns: {trial.use.error}. They are {positions(trial.inputs)}. Size the model for "
            "them, or give X as numbers without gaps."
        ) from trial.use.error


def _refuse_blind_reads(use: Use, trial: _Trial) -> None:
    """Refuse a function that takes added columns along with others, as ``x.mean(1)`` does.

    One that gives each column parameters of its own has more of them on a wider `x`.
    """
    added = {place for span in trial.inputs.spans.values() for place in span[1:]}
    if any(read.columns & added and len(read.columns) > 1 for read in trial.use.reads):
        wider = use(np.column_stack([trial.x, trial.x[:, -1]]))
        widens = wider.reads != trial.use.reads and isinstance(wider.result, Trace)
        if widens and _size(wider.result) == _size(trial.use.result):
            raise ValueError(
                "The model takes in whatever columns x has, with no parameters for each, and "
                f"the encoding adds its own: x holds {positions(trial.inputs)}. Name the columns "
                "that it should read, as in x[:, :2], or give X as numbers without gaps."
            )


def _size(trace: Any) -> int:
    names = trace.stochastic_nodes + trace.param_nodes
    return sum(torch.as_tensor(trace.nodes[name]["value"]).numel() for name in names)


def _warn_of_split_categories(trial: _Trial) -> None:
    """Warn if the model takes some of a category's one-hot columns for all of them."""
    together = [read.columns for read in trial.use.reads if len(read.columns) > 1]
    for name, encoder in trial.inputs.used.items():
        if _is_one_hot(encoder):
            levels = set(trial.inputs.spans[name][: len(encoder.units()) - encoder.flagged])
            if any(levels & read and levels - read for read in [*together, trial.use.columns]):
                warn(
                    f"The model reads only some of the columns that encode the levels of {name!r}: "
                    f"x holds {positions(trial.inputs)}. Read them all, or encode it yourself.",
                    DataWarning,
                )


def _is_one_hot(encoder: Encoder) -> bool:
    return isinstance(encoder, Categories) and len(encoder.levels) > 2
