"""Comparing a fast path with Pyro: every row's log likelihood, and each site's gradient.

Rounding alone can make the two differ, where it flips a ReLU or where large terms cancel. So a
difference counts only if it persists at neighbouring positions, and is well beyond what rounding
does to Pyro's own result.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp._internal import limits
from ppl_mlp._internal.batching import chunks, over_draws
from ppl_mlp.density import Target
from ppl_mlp.rows import Rows

_TOLERANCE = 1e-3
_POSITIONS, _NEIGHBOURS = 3, 5
_NEARBY = 1e-5
"""Neighbours differ by this fraction, which is about a hundred roundings in single precision."""
_WORK, _FEWEST_ROWS = 2e7, 1500
"""Within this many rows times weights, about 0.1 s, all rows are compared at every position."""
_GROUP_ROWS, _MOST_GROUPS, _GROUPS_SEARCHED = 1024, 256, 6
_MOST_SHRINKINGS = 6
_LARGEST = 1e24
"""A larger log likelihood is near overflow, where the fused kernel clamps it."""

Function = Callable[[Tensor], Tensor]
"""Maps ``(positions, dim)`` to ``(positions, results)``."""


class Mismatch(NamedTuple):
    where: str
    excess: float
    """The difference, as a multiple of the tolerance."""


def mismatch(target: Target, fast: Target) -> Mismatch | None:
    """Return the first difference between `fast` and Pyro's `target`, if there is any."""
    generator, wide = torch.Generator().manual_seed(1), limits.is_wide(target.dim)
    positions = target.program.initial(_POSITIONS, generator)
    noise = torch.randn(positions.shape, generator=generator, dtype=positions.dtype)
    # Much noise on a wide layer's many weights would saturate its units, and hide a fault.
    positions += (0.01 if wide else 0.2) * noise
    sample, count = target.data, max(_FEWEST_ROWS, int(_WORK / target.dim))
    if target.rows > count:
        sample = sample.take(torch.randperm(target.rows, generator=generator)[:count])

    if not wide:
        positions = _within_range(target, sample.take(slice(_FEWEST_ROWS)), positions)

    def differences() -> Iterator[Mismatch]:
        yield from _in_sites(target, fast, positions, sample)
        if not wide:  # A wide network's rows go through torch's own layers on both paths.
            some = positions if sample is target.data else positions[:1]
            yield from _in_rows(target, fast, some, generator)

    return next((each for each in differences() if not each.excess <= 1), None)


def _within_range(target: Target, batch: Rows, positions: Tensor) -> Tensor:
    """Shrink each position until no row overflows, as large inputs need, if that helps."""
    shrunk = positions
    for _ in range(_MOST_SHRINKINGS):
        if (fits := (_by_row(target, batch, shrunk).abs() < _LARGEST).all(1, keepdim=True)).all():
            break
        shrunk = shrunk.where(fits, shrunk / 30)
    return shrunk.where(fits, positions)


def _in_sites(target: Target, fast: Target, positions: Tensor, batch: Rows) -> Iterator[Mismatch]:
    """Compare values and gradients. The prior is also compared alone, since rows outweigh it."""
    parts = {
        f"the gradient of {name!r}": site.span for name, site in target.program.sites.items()
    } | {"the log density": slice(-1, None)}
    compared = False
    for rows, weight in ((batch, 1.0), (batch.take(slice(1)), 0.0)):
        pyro, kernel = (functools.partial(_joined, each, rows, weight) for each in (target, fast))
        for position, expected, found in zip(
            positions, pyro(positions), kernel(positions), strict=True
        ):
            if not expected.isfinite().all():
                continue
            compared |= weight == 1
            nearby = functools.cache(functools.partial(_nearby, pyro, kernel, position))
            for where, span in parts.items():
                least = weight * rows.rows + 1 if span.stop is None else 1e-3
                allowed = _TOLERANCE * (expected[span].norm() + least)
                if not (found[span] - expected[span]).norm() <= allowed:
                    errors, changes = nearby()
                    yield Mismatch(where, _excess(errors[:, span], changes[:, span], allowed))
    if not compared:
        yield Mismatch("the log density, which is not finite at any position tried", torch.inf)


def _joined(target: Target, batch: Rows, weight: float, positions: Tensor) -> Tensor:
    """Return each position's gradient, followed by its value."""
    if positions.dtype != batch.x.dtype:
        batch = batch.to(positions)
    value, gradient = target._evaluate(positions, batch, weight, 1.0)
    return torch.column_stack([gradient.double(), value])


def _in_rows(
    target: Target, fast: Target, positions: Tensor, generator: torch.Generator
) -> Iterator[Mismatch]:
    """Compare each row's log likelihood.

    A kernel gives only a weighted sum over rows. So each row is weighted by the inverse of its own
    size, lest a large row hide the others, and by a random factor, lest two errors cancel. A group
    of rows whose sum differs is then bisected down to one row.
    """
    data = target.data
    given = data.x.new_ones(data.rows) if data.weight is None else data.weight
    factors = 1 + torch.rand(data.rows, generator=generator, dtype=torch.float64)
    for position, expected in zip(positions, _by_row(target, data, positions), strict=True):
        sizes = given + expected.abs()
        usable = ((given > 0) & (expected.abs() < _LARGEST * given)).nonzero()[:, 0]
        weighted = data._replace(weight=(given * factors / sizes).to(given))
        terms = expected * factors / sizes
        error = functools.partial(_error_of_sum, fast, position, weighted, terms)
        groups = usable.split(max(_GROUP_ROWS, data.rows // _MOST_GROUPS)) if len(usable) else ()
        ranked = sorted(((error(rows), i) for i, rows in enumerate(groups)), reverse=True)
        for rows in (groups[i] for size, i in ranked[:_GROUPS_SEARCHED] if size > _TOLERANCE):
            while len(rows) > 1:
                rows = max(rows.chunk(2), key=error)
            if error(rows) > _TOLERANCE:
                pyro = functools.partial(_by_row, target, data.take(rows))
                kernel = functools.partial(_summed, fast, data.take(rows))
                excess = _excess(*_nearby(pyro, kernel, position), _TOLERANCE * sizes[rows[0]])
                yield Mismatch("the log likelihood of a row", excess)


def _by_row(target: Target, batch: Rows, positions: Tensor) -> Tensor:
    """Return Pyro's log likelihoods, as ``(positions, rows)``."""
    program = target.program
    if positions.dtype != batch.x.dtype:
        batch = batch.to(positions)

    def of(rows: Rows) -> Tensor:
        return over_draws(lambda at: program.densities(at, rows).log_likelihood, positions)

    with torch.no_grad():
        parts = chunks(batch.rows, len(positions) * program.width)
        return torch.cat([of(batch.take(part)) for part in parts], dim=1).double()


def _summed(fast: Target, batch: Rows, positions: Tensor) -> Tensor:
    return fast._evaluate(positions, batch, 1.0, 0.0)[0][:, None]


def _error_of_sum(fast: Target, position: Tensor, data: Rows, terms: Tensor, rows: Tensor) -> float:
    error = _summed(fast, data.take(rows), position[None]) - terms[rows].sum()
    return float(error.abs().nan_to_num(torch.inf))


def _nearby(pyro: Function, kernel: Function, position: Tensor) -> tuple[Tensor, Tensor]:
    """Return the kernel's errors at neighbours of `position`, and the changes in Pyro's results."""
    generator = torch.Generator().manual_seed(2)
    noise = torch.randn(_NEIGHBOURS, len(position), generator=generator, dtype=position.dtype)
    positions = position * (1 + _NEARBY * noise)
    expected = pyro(positions)
    changes = expected - expected[0]
    with contextlib.suppress(RuntimeError):  # A model's own matrices may fix its precision.
        changes = torch.cat([changes, pyro(positions[:1].double()) - expected[0]])
    return kernel(positions) - expected, changes


def _excess(errors: Tensor, changes: Tensor, allowed: Tensor) -> float:
    """Return the typical error, as a multiple of what is allowed and what rounding explains."""
    rounding = changes.norm(dim=1).nan_to_num(0.0, 0.0).max()
    return float(errors.norm(dim=1).nan_to_num(torch.inf).median() / (allowed + 3 * rounding))
