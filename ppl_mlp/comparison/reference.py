"""Measuring each fit against the reference: in function space, or with `data` by its sites."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import scipy

from ppl_mlp._internal.warning import silenced
from ppl_mlp.comparison.figures import Distances
from ppl_mlp.comparison.scoring import Entry, Region, predicted, thinned
from ppl_mlp.diagnostics.equivalence import Discrepancy, Moments
from ppl_mlp.diagnostics.parameters import scalars
from ppl_mlp.inference.results import Draws
from ppl_mlp.prediction import scores
from ppl_mlp.prediction.neighbours import far_rows
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats

NEAR, AWAY = "near the data", "away from the data"

_ROWS, _VALUES = 100, 1000
"""Fits are compared at `_ROWS` training rows, as many test rows, and twice as many far away.

With many outputs there are fewer rows, so as to keep to about `_VALUES` values.
"""
_DISTANCE_ROWS = 1000
_LEVELS = (np.arange(100) + 0.5) / 100


def measure(entries: Iterable[Entry], reference: Entry, test: Rows) -> None:
    """Add to each entry how it differs from the `reference`.

    The reference's own row gets its Monte Carlo error, and the distance between its two halves.
    """
    reference.is_reference = True
    if reference.posterior is None:
        return
    state = reference.posterior._state
    rows = _compared_rows(state, test) if state.program.predicts else {}
    theirs = _moments(state, rows)
    for entry in entries:
        if entry.posterior is None:
            continue
        if entry is reference:
            found = {region: Discrepancy.of_noise(own) for region, own in theirs.items()}
            halves = state.positions[None].tensor_split(2, dim=1) if state.draws > 3 else ()
            pair = [replace(state, approximation=Draws(half)) for half in halves]
        else:
            ours = _moments(entry.posterior._state, rows)
            found = {region: Discrepancy.of(ours[region], own) for region, own in theirs.items()}
            entry.reference, pair = reference, [entry.posterior._state, state]
            reference.measured.append(entry)
        entry.discrepancies = {region: own for region, own in found.items() if own}
        entry.figures.distances = _distances(pair, test) if pair else {}
        summarise(entry)


def summarise(entry: Entry) -> None:
    """Put the entry's discrepancies among its figures. Of a model's sites, the worst stands."""
    for task, figures in entry.figures.distances.items():
        own = {where: each for (of, where), each in entry.discrepancies.items() if of == task}
        if far := own.pop(AWAY, None):
            figures.shift_far, figures.spread_far = far.shift, far.spread
        if own:
            figures.shift = max(each.shift for each in own.values())
            figures.spread = max(own.values(), key=lambda each: abs(each.log_spread.value)).spread


def _compared_rows(state: FitState, test: Rows) -> dict[str, list[Rows]]:
    count = int(np.clip(_VALUES // state.columns, 8, _ROWS))
    with silenced():  # A split may leave a rare category to the test rows alone.
        held_out = state.encoding.encode(thinned(test, count))
    return {NEAR: [state.unmasked(count), held_out], AWAY: [thinned(far_rows(state), 2 * count)]}


def _moments(state: FitState, rows: Mapping[str, Sequence[Rows]]) -> dict[Region, Moments]:
    found: dict[Region, list[Floats]] = {}
    if not state.program.predicts:
        for site, values in scalars(state).T.groupby(level="site", sort=False):
            found[None, f"for {site}"] = [values.to_numpy().T]
    for where, parts in rows.items():
        for part in parts:
            for task, own in scores.tasks_of(state.predict_encoded(part)).items():
                values = own.function_draws.reshape(state.draws, -1)
                # On the scale of the link, no posterior is squeezed against a bound.
                if own._targets.is_amount:
                    values = np.log(values.clip(min=1e-300))
                elif not (own._targets.is_numeric or own._targets.is_pseudo):
                    values = scipy.special.logit(values.clip(1e-15, 1 - 1e-15))
                found.setdefault((task, where), []).append(values)
    shape = (*state.approximation.shape, -1)
    return {region: Moments.of(np.hstack(each).reshape(shape)) for region, each in found.items()}


def _distances(pair: Sequence[FitState], test: Rows) -> dict[scores.Task, Distances]:
    if pair[0].program.predicts:
        test = thinned(test, _DISTANCE_ROWS)
        ours, theirs = (scores.tasks_of(predicted(each, test)) for each in pair)
        return {task: Distances(**scores.distances(ours[task], theirs[task])) for task in ours}
    first, second = map(scalars, pair)
    gaps = (first.quantile(_LEVELS) - second.quantile(_LEVELS)).abs().mean() / second.std(ddof=0)
    return {None: Distances(distance=float(gaps.replace(math.inf, math.nan).max()))}
