"""The step from heads to log likelihood, for the likelihoods that have a hand-written function.

Each is one that `fit` may choose by itself, and whose generated step slows such a fit noticeably.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba import types

from ppl_mlp.backends.fused import links
from ppl_mlp.backends.fused.likelihoods import LIKELIHOODS, TERM, takes_censoring
from ppl_mlp.backends.fused.plan import ABSENT, Plan, Scratch, make_scratch
from ppl_mlp.backends.native.arrays import Reals, Table, observed
from ppl_mlp.backends.native.calls import call_at
from ppl_mlp.backends.native.jit import address_of
from ppl_mlp.backends.native.simd import TILE, load, store, total
from ppl_mlp.density import MLPProgram
from ppl_mlp.likelihoods import NOISE_HEAD, OUTPUT, Hurdle, Task, Warped
from ppl_mlp.likelihoods.hurdle import SIZE_HEAD, ZERO_HEAD
from ppl_mlp.likelihoods.positive import log_range
from ppl_mlp.rows import Rows


def covers(program: MLPProgram, data: Rows) -> bool:
    """Say whether the functions know every part. Types must match: a subclass may differ."""
    each = [task.likelihood for task in program.network.resolved.tasks]
    wrappers = (Hurdle, Warped) if len(each) == 1 else (Hurdle,)
    return observed(data).keys() <= {"y", "offset", "censored", "weight"} and all(
        type(own.inner) in LIKELIHOODS.rows
        and (own is own.inner or type(own) in wrappers)
        and (data.censored is None or takes_censoring(own.inner))
        for own in each
    )


def log_likelihood(context: Any, plan: Plan, scratch: Scratch, tiles: int) -> float:
    """Do as `kernel.Step` says, by summing the terms of all the target columns."""
    (terms, log_slope), stack, value = context[0], scratch.stack, 0.0
    present, deltas = (plan.columns - 1) * TILE, plan.deltas * TILE
    starts = range(0, tiles * plan.stride, plan.stride)
    if log_slope != ABSENT:
        for tile in starts:
            value += total(load(stack, tile + log_slope * TILE))
    for index in range(len(terms)):
        term = terms[index]
        has_events = term.events != ABSENT
        if term.offset != ABSENT:
            for tile in starts:
                head = tile + (term.events if has_events else term.head) * TILE
                store(stack, head, load(stack, head) + load(stack, tile + term.offset * TILE))
        if term.hurdle != ABSENT:
            value += links.hurdle(term, stack, starts, present, deltas)
        if has_events:
            value += links.events(term, stack, starts, present, deltas)
        if term.high < math.inf:
            links.limit(term, stack, starts)
        value += call_at(term.address, (term, scratch, starts, present, deltas))
        if term.high < math.inf:
            links.limit_backward(term, stack, starts, deltas)
        if has_events:
            links.events_backward(term, stack, starts, deltas)
    return value


class HandWrittenStep:
    """Its columns are the targets, any options, a warp's weighted log slope, and the weights."""

    log_likelihood, row_cost = staticmethod(log_likelihood), 0

    def __init__(self, program: MLPProgram, data: Rows) -> None:
        self._network, likelihood = program.network.resolved, program.likelihood
        self._warp = likelihood.warp if type(likelihood) is Warped else None
        *names, weight = observed(data)
        self._names = [*names[1:], *["log_slope"] * bool(self._warp), weight]
        self.columns = self._network.outputs + len(self._names)
        constants: list[float] = []
        self.constants: Sequence[float] = constants
        self._parameters = {name: site.start for name, site in program.sites.items()}
        for own, columns, prefix in self._network.tasks:
            for site, value in own.parameters().items():
                if prefix + site not in program.sites:
                    self._parameters[prefix + site] = program.dim + len(constants)
                    constants.extend(np.log(np.broadcast_to(np.array(value), len(columns))))

    def pack(self, batch: Rows, call: Callable[..., object]) -> list[Reals]:
        fields = observed(batch)
        if self._warp:
            fields["y"], log_slope = self._warp.forward(batch.y.double().reshape(-1))
            fields["log_slope"] = log_slope * batch.densities
        return [fields[name].numpy() for name in ("y", *self._names)]

    def context(self, plan: Plan) -> tuple[Table, int]:
        heads, first_option = self._network.layers.heads, plan.observed + self._network.outputs
        places = dict(zip(heads, np.cumsum([plan.heads, *heads.values()]), strict=False))
        options = {name: first_option + i for i, name in enumerate(self._names)}
        terms = [self._terms(plan, task, places, options) for task in self._network.tasks]
        return np.concatenate(terms), options.get("log_slope", ABSENT)

    def _terms(self, plan: Plan, task: Task, heads: Any, options: dict[str, int]) -> Table:
        """Make a row of TERM for each of the task's columns. This compiles its function alone."""
        (likelihood, columns, prefix), each = task, np.arange(len(task.columns))
        inner, terms = likelihood.inner, np.full(len(columns), ABSENT, TERM)
        row, whole = LIKELIHOODS.rows[type(inner)], types.int64
        given = numba.from_dtype(TERM), numba.typeof(make_scratch(plan)), types.range_state64_type
        signature = types.float64(*given, whole, whole)
        terms["address"] = address_of(LIKELIHOODS.functions[row.index], signature)
        terms["target"] = plan.observed + columns.start + each
        for name in ("offset", "censored"):
            terms[name] = options.get(name, ABSENT)
        for field, head in (("head", OUTPUT), ("noise_head", NOISE_HEAD), ("hurdle", ZERO_HEAD)):
            terms[field] = heads[prefix + head] + each if prefix + head in heads else ABSENT
        if prefix + SIZE_HEAD in heads:
            terms["events"], terms["head"] = terms["head"], heads[prefix + SIZE_HEAD]
        for field, site in zip(("parameter", "excess_df"), inner.parameters(), strict=False):
            terms[field] = self._parameters[prefix + site] + each
        terms["log_rate"] = np.log(getattr(likelihood, "rate", None) or 1.0)
        terms["low"], terms["high"] = log_range(getattr(inner, "high", None))
        for field, value in row.constants(inner).items():
            terms[field] = value
        return terms
