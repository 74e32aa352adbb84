"""The fused kernel's forward pass under many draws, for prediction."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from scipy import special
from torch import Tensor

from ppl_mlp import likelihoods
from ppl_mlp._internal.handlers import unvalidated
from ppl_mlp._internal.warning import warn
from ppl_mlp.backends.fused import counts, mixtures
from ppl_mlp.backends.fused.columns import Columns
from ppl_mlp.backends.fused.embedding import prepare_embeddings
from ppl_mlp.backends.fused.gather import look_up
from ppl_mlp.backends.fused.kernel import forward_tile
from ppl_mlp.backends.fused.mixtures import NORMAL, STUDENT_T, Noise, packed_goals, summarise
from ppl_mlp.backends.fused.plan import Plan, Scratch, make_scratch
from ppl_mlp.backends.fused.planner import make_plan
from ppl_mlp.backends.fused.scales import scale_weights
from ppl_mlp.backends.native.arrays import Doubles, Floats, aligned_zeros
from ppl_mlp.backends.native.jit import entry
from ppl_mlp.backends.native.simd import TILE, load, store
from ppl_mlp.density import MLPProgram
from ppl_mlp.likelihoods.warped import standard_nodes

_SMALLEST_TAIL = 1e-3
"""Farther out, a distribution function in single precision has too few digits."""
_LARGEST = 1e6
"""Larger inputs are left to double precision, in which their squares cannot overflow."""
_CHECKED_DRAWS, _CHECKED_ROWS, _CHECKED_LEVELS = 16, 16, (0.01, 0.4, 0.95)

Solver = Callable[[Any, Any], Doubles]
"""Maps ``(draws, rows)`` distributions and some levels to ``(levels, rows)`` quantiles."""


@entry
def _scale(plan: Plan, scratch: Scratch, positions: Floats, weights: Floats) -> None:
    for draw in range(len(positions)):
        scale_weights(plan, positions[draw], weights[draw], scratch.factors)
        prepare_embeddings(plan, weights[draw], False)


@entry
def _heads(
    plan: Plan, own: Scratch, weights: Floats, draws: Any, rows: Floats, count: int, out: Floats
) -> None:
    """Fill each row of `out` with the last `count` units, for one tile of `rows` and one draw."""
    first = plan.heads * TILE
    for i in range(len(draws)):
        scratch = Scratch(own[0], weights[draws[i]], own[2], own[3], own[4], own[5])
        forward_tile(plan, scratch, 0, rows, 0)
        look_up(plan, scratch.stack, 1, scratch.weights, backward=False)
        for at in range(0, count * TILE, TILE):
            store(out[i], at, load(scratch.stack, first + at))


class FusedPredictor:
    """Predicts in single precision. A row's result does not depend on the rows beside it."""

    def __init__(self, program: MLPProgram, positions: Tensor) -> None:
        self._program, self._positions = program, positions.float().contiguous()
        self._columns = Columns(program, program.example, gather=False)
        self._plan = make_plan(program, self._columns)._replace(tiles=1)
        self._weights = aligned_zeros(*positions.shape)
        _scale(self._plan, make_scratch(self._plan), self._positions.numpy(), self._weights)

    def agrees_with_pyro(self, x: Tensor) -> bool:
        """Check outputs, moments and quantiles on the rows `x` and around them. A fault warns."""
        count = len(self._positions)
        draws = torch.linspace(0, count - 1, min(count, _CHECKED_DRAWS)).long()
        try:
            with torch.no_grad(), unvalidated():
                x, positions = self._around(x), self._positions[draws]
                found = self.outputs(draws, x)
                expected = self._program.outputs(positions.double(), x.double())
                if torch.allclose(found, expected, rtol=1e-4, atol=1e-4):
                    if self._summaries_agree(draws, x, found):
                        return True
                    fault = "their moments or quantiles disagree with the likelihood's"
                else:
                    rounding = (self._program.outputs(positions, x.float()) - expected).abs().max()
                    if not rounding < 1e-5 and not (found - expected).abs().max() > 30 * rounding:
                        return False  # Single precision is too coarse here, which is no fault.
                    fault = "their outputs disagree with Pyro's"
        except Exception as error:
            fault = f"they failed with {error!r}"
        warn(f"Fused predictions are not used, since {fault}. Using Pyro's, which are slower.")
        return False

    def _around(self, x: Tensor) -> Tensor:
        """Return rows of `x`, and then copies that are moved at random in all but their indices."""
        rows = x[torch.arange(_CHECKED_ROWS) % len(x)]
        noise = torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
        noise[: min(len(x), _CHECKED_ROWS // 2)] = 0
        for first, _, is_index in self._program.network.layers.categories:
            if is_index:
                noise[:, first] = 0
        return (rows + noise * rows.abs().amax(0)).clamp(-_LARGEST, _LARGEST)

    def _summaries_agree(self, draws: Tensor, x: Tensor, outputs: Tensor) -> bool:
        """Compare the mixture over `draws` with the likelihood's own moments and CDF."""
        summaries = self.summaries(x, _CHECKED_LEVELS, True, draws.numpy())
        if summaries is None:
            return True
        found, likelihood = torch.from_numpy(summaries), self._program.likelihood
        components = self._program.distribution(outputs)
        means = likelihood.function(components)
        variances = torch.stack([means.var(0, correction=0), components.variance.mean(0)])
        rounding = 1e-5 * (1 + means.abs().amax(0))
        agreeing = [
            (found[0] - means.mean(0)).abs() <= 1e-3 * variances.sum(0).sqrt() + rounding,
            (found[1:3].sqrt() - variances.sqrt()).abs() <= 1e-3 * variances.sqrt() + rounding,
        ]
        for level, quantile in zip(_CHECKED_LEVELS, found[3:], strict=True):
            step, slack = 1e-5 * (1 + quantile.abs()), 2e-3 * min(level, 1 - level)
            agreeing.append(likelihood.cdf(components, quantile - step).mean(0) <= level + slack)
            agreeing.append(likelihood.cdf(components, quantile + step).mean(0) >= level - slack)
        return all(each.all() for each in agreeing)

    def takes(self, x: Tensor) -> bool:
        return bool(x.abs().max() < _LARGEST)

    def _each_tile(self, x: Tensor, draws: Any, units: int, finish: Any) -> None:
        """Call ``finish(rows, heads)`` for each tile, with `heads` as ``(draws, units * TILE)``."""
        tiles = self._columns.pack(x).reshape(math.ceil(len(x) / TILE), -1)
        threads = max(1, min(torch.get_num_threads(), len(tiles) // 2))

        def work(first: int) -> None:
            scratch, heads = make_scratch(self._plan), aligned_zeros(len(draws), units * TILE)
            for i in range(first, len(tiles), threads):
                count = self._program.network.heads
                _heads(self._plan, scratch, self._weights, draws, tiles[i], count, heads)
                finish(slice(i * TILE, min((i + 1) * TILE, len(x))), heads)

        if threads == 1:
            work(0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(work, range(threads)))

    def outputs(self, draws: Tensor, x: Tensor) -> Tensor:
        """Return `Program.outputs` under the listed draws."""
        count, own = self._program.network.heads, self._program.network.likelihood_coordinates
        found = np.empty((count + len(own), len(draws), len(x)))
        found[count:] = self._positions[:, own][draws].numpy().T[..., None]

        def finish(rows: slice, heads: Floats) -> None:
            by_head = heads.reshape(len(draws), count, TILE).swapaxes(0, 1)
            found[:count, :, rows] = by_head[..., : rows.stop - rows.start]

        self._each_tile(x, draws.contiguous().numpy(), count, finish)
        return torch.from_numpy(found).permute(1, 2, 0)

    @cached_property
    def _noise(self) -> Noise | None:
        """Describe one target's noise, if it is Gaussian, or Student-t of a fixed even `df`."""
        program, whole = self._program, cast(Any, self._program.likelihood)
        base = whole.base if type(whole) is likelihoods.Warped else whole
        known = likelihoods.Gaussian, likelihoods.StudentT, likelihoods.Heteroscedastic
        degrees = None, *range(4, 31, 2)
        if type(base) not in known or program.row_shape or base.tails not in degrees:
            return None
        own = self._positions[:, None, program.network.likelihood_coordinates].double().exp()
        learned = dict.fromkeys(base.priors(), own)
        ceiling = float(np.ravel(getattr(base, "ceiling", None) or math.inf)[0])
        base = replace(base, ceiling=None) if ceiling < math.inf else base
        scales = base.given(own.new_zeros(len(own), 1, program.network.heads), learned).scale[:, 0]
        df, family = int(base.tails or 0), STUDENT_T if base.tails else NORMAL
        bound, gain = float(getattr(base, "bound", 0)), float(getattr(base, "gain", 1))
        noise = Noise(family, scales.float().numpy(), df, bound, gain, ceiling)
        if whole.inner is whole:
            return noise
        nodes, weights = (each.astype(np.float32) for each in standard_nodes(base.tails))
        warp = (whole.warp.centre, whole.warp.spread, *whole.warp.log_range)
        return noise._replace(nodes=nodes, weights=weights, warp=warp)

    @cached_property
    def _solver(self) -> tuple[Solver, float] | None:
        """Return what finds quantiles of one amount or count, and the smallest tail it serves."""
        program, whole = self._program, self._program.likelihood
        base: Any = whole.base if type(whole) is likelihoods.Hurdle else whole
        if program.row_shape or type(base) not in (*counts.FAMILIES, *mixtures.AMOUNTS):
            return None
        if type(base) in counts.FAMILIES:
            return counts.quantiles, counts.SMALLEST_TAIL
        logs = self._positions[:, program.network.likelihood_coordinates]
        noise = base.output_unit(None) * float(logs.min().exp()) if base.priors() else base.noise
        if np.min(noise) >= mixtures.SMALLEST_AMOUNT_NOISE:
            return partial(mixtures.amount_quantiles, type(base)), mixtures.SMALLEST_AMOUNT_TAIL
        return None

    def _solved(
        self, solver: Solver, x: Tensor, levels: Any, moments: bool, draws: Any, given: Any
    ) -> Any:
        """Return what `summaries` does, or None where a value is too large for the `solver`."""
        found, listed = np.zeros((3 + len(levels), len(x))), torch.tensor(draws)
        for start in range(0, len(x), TILE):
            rows = slice(start, start + TILE)
            with torch.no_grad(), unvalidated(), np.errstate(all="ignore"):
                own = given[:, rows] if given is not None else self.outputs(listed, x[rows])
                components = self._program.distribution(own)
                if moments:
                    means, variances = components.mean.numpy(), components.variance.numpy()
                    found[:3, rows] = means.mean(0), means.var(0), variances.mean(0)
                if len(levels):
                    found[3:, rows] = solver(components, levels)
            if not np.isfinite(found[:, rows]).all():
                return None
        return found

    def summaries(
        self, x: Tensor, levels: Any, moments: bool, draws: Any = None, given: Tensor | None = None
    ) -> Any:
        """Return what `summarise` does, as ``(3 + levels, rows)``, or None if it does not apply.

        The mixture is over the listed `draws`, or over all. Outputs that are `given` stand in for
        those of `x`.
        """
        noise, tail = self._noise, min((min(p, 1 - p) for p in levels), default=0.5)
        draws = np.arange(len(self._weights)) if draws is None else draws
        if self._solver and tail >= self._solver[1]:
            return self._solved(self._solver[0], x, levels, moments, draws, given)
        if noise is None or tail < _SMALLEST_TAIL:
            return None
        noise = noise._replace(scales=noise.scales[draws])
        standard = special.stdtrit(noise.df, levels) if noise.df else special.ndtri(levels)
        goals, found = packed_goals(levels, standard, standard), np.zeros((3 + len(levels), len(x)))

        def finish(rows: slice, heads: Floats) -> None:
            out = np.zeros((len(found), TILE), np.float32)
            summarise(noise, heads.ravel(), goals, moments, out.ravel())
            found[:, rows] = out[:, : rows.stop - rows.start]

        if given is None:
            self._each_tile(x, draws, 2, finish)
        else:
            for start in range(0, len(x), TILE):
                own = given[:, start : start + TILE, : self._program.network.heads].mT.numpy()
                heads = aligned_zeros(len(draws), 2, TILE)
                heads[:, : own.shape[1], : own.shape[2]] = own
                finish(slice(start, start + own.shape[2]), heads)
        if len(noise.nodes):
            warp = cast(Any, self._program.likelihood).warp
            found[0] += warp.low - warp.width
            found[3:] = warp.inverse(torch.from_numpy(found[3:])).numpy()
        return found
