"""Whether a sampler's chains agree, and what it costs if they do not.

The bounds for networks were set on the tuning problems of `benchmarks/verdicts.py`. Its fresh
problems measure them, and its `remedies` tries each remedy.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_mlp.diagnostics import arviz_compat
from ppl_mlp.diagnostics.probes import AT_DATA, AWAY, NOISE, Probes, is_network, total_weight
from ppl_mlp.findings import Finding
from ppl_mlp.inference.method import Remedies
from ppl_mlp.prediction.state import FitState

_FEWEST_DRAWS = 8
_GOOD_R_HAT, _GOOD_WORST_R_HAT, _GOOD_ESS = 1.1, 1.3, 50
"""A model that is not known to be a network is expected to mix, and is held to these."""
_NOTABLE_R_HAT, _USABLE_R_HAT = 1.05, 2.0
_APART_R_HAT = 1.5
"""Above this R-hat a network's bands are mostly the spread between its chains."""
_ENOUGH_CHAINS, _GOOD_SHIFT = 8, 0.4
"""With fewer chains, bands are too narrow if another seed would shift them by 0.4 sds."""
_MOVING_R_HAT, _NOTABLE_GAIN = 1.2, 0.1
"""Chains are still converging if their second halves fit better by this many nats a row."""
_STUCK_NOISY, _STUCK_CLASSES = 0.7, 0.15
"""A chain is stuck if its mean log likelihood is this far below the best chain's.

For numbers, 0.7 is the cost of errors twice as large. The bound for classes was set by simulation.
"""
_GRAVE = 1.5
"""The fit is unreliable if the average chain is behind by this many times that bound."""
_INTERPOLATING = 2 / 3
"""Above this leverage a chain fits the noise, so its close fit says nothing of new rows."""
_GOOD_DIVERGENCES, _USABLE_DIVERGENCES = 0.01, 0.1
_NEARLY_LINEAR, _MOST_INPUTS = 1.55, 10
"""A network is nearly linear if its effective parameters are under 1.55 times a linear model's.

That model has the same inputs, up to ten.
"""
_FEW_ROWS, _CLEAR_IN_FEW, _CLEAR_IN_MANY = 120, 8.0, 1.5
"""Such a fit has a clear signal if its mean varies by 8 epistemic sds, or over 120 rows by 1.5."""


class SeedEffect(NamedTuple):
    """How far a run with another seed would differ, judged from the spread between chains."""

    shift: float
    """The change in the mean, in epistemic sds."""
    stretch: float
    """The relative change in the epistemic sd."""

    @classmethod
    def of(cls, probes: Probes, where: str = AT_DATA) -> "SeedEffect":
        """Take the median over training rows. Rows away differ widely, so take their 90% point."""
        traces, level = probes.traces[where], 0.5 if where == AT_DATA else 0.9
        pieces = -(-4 // traces.shape[1])  # Fewer than four chains are cut into stretches.
        traces = traces[..., : traces.shape[2] // pieces * pieces].unflatten(2, (pieces, -1))
        traces = traces.flatten(1, 2)
        z = (traces - traces.mean((1, 2), True)) / traces.std((1, 2), keepdim=True)
        errors = (values.mean(2).std(1) * (2 / z.shape[1]) ** 0.5 for values in (z, z * z / 2))
        return cls(*(float(error.nanquantile(level).nan_to_num()) for error in errors))


def _seed_effects(probes: Probes) -> dict[str, Any]:
    near, (shift, stretch) = SeedEffect.of(probes), SeedEffect.of(probes, AWAY)
    return near._asdict() | {"shift_away": shift, "stretch_away": stretch}


def tabulate(probes: Probes) -> pd.DataFrame | None:
    """Tabulate R-hat and ESS, or return None if the draws are too few or never vary."""
    figures = {}
    for kind, traces in probes.traces.items():
        spread = traces.flatten(1).std(1, correction=0)
        varying = traces[spread > 1e-12 * traces.flatten(1).abs().amax(1)]
        if len(varying) and traces.shape[2] >= _FEWEST_DRAWS:
            found = arviz_compat.r_hat_and_ess(varying.numpy())
            figures[kind] = np.nan_to_num(found, nan=99, posinf=99)
    if not figures:
        return None
    figures["all"] = np.concatenate(list(figures.values()), axis=1)
    rows = {
        kind: [*np.quantile(r_hat, [0.5, 0.95]), *np.quantile(ess, [0.5, 0.05])]
        for kind, (r_hat, ess) in figures.items()
    }
    return pd.DataFrame(rows, index=["r_hat", "r_hat_worst", "ess", "ess_worst"]).T


def check_chains(
    state: FitState, probes: Probes, table: pd.DataFrame | None, remedies: Remedies
) -> Iterator[Finding]:
    """Judge the chains, given their `table` of R-hat and ESS."""
    yield from check_stuck(probes)
    if table is None:
        yield Finding.fault("too_short", grave=True)
        return
    r_hats = table["r_hat"]
    if is_network(state):
        yield from check_modes(probes, r_hats.get(AT_DATA, r_hats["all"]), remedies)
    else:
        yield from check_mixing(probes, table, remedies)
    if r_hats.get(AWAY, 1) > _APART_R_HAT:
        yield Finding.note("apart_away", r_hat=r_hats[AWAY])


def check_signal(state: FitState, probes: Probes) -> Iterator[Finding]:
    """With little signal, the prior shrinks a network to a simple function, with narrow bands."""
    linear = 1 + min(state.data.x.shape[1], _MOST_INPUTS)
    clear = _CLEAR_IN_FEW if total_weight(state) <= _FEW_ROWS else _CLEAR_IN_MANY
    is_simple = probes.parameters < _NEARLY_LINEAR * linear and probes.signal < clear
    if is_simple and is_network(state) and not probes.has_collapsed:
        yield Finding.fault("weak_signal", rows=state.data.rows, parameters=probes.parameters)


def check_modes(probes: Probes, r_hat: float, remedies: Remedies) -> Iterator[Finding]:
    """Judge a network's chains. They seldom cross between modes, and together they need not."""
    chains, half, remedy = len(probes.fit), probes.fit.shape[1] // 2, remedies.more_mixing
    gain = float(probes.fit[:, half:].mean() - probes.fit[:, :half].mean())
    if r_hat > _MOVING_R_HAT and gain > _NOTABLE_GAIN:
        yield Finding.fault("converging", r_hat=r_hat, gain=gain, remedy=remedy)
    elif chains < _ENOUGH_CHAINS and SeedEffect.of(probes).shift > _GOOD_SHIFT:
        yield Finding.fault("few_chains", r_hat=r_hat, enough=_ENOUGH_CHAINS, remedy=remedy)
    elif r_hat > _APART_R_HAT:
        yield Finding.note("several_modes", r_hat=r_hat)
    yield Finding.note("seed_effects", **_seed_effects(probes))


def check_mixing(probes: Probes, table: pd.DataFrame, remedies: Remedies) -> Iterator[Finding]:
    """Judge the R-hat and ESS of a model that is expected to mix."""
    r_hat, worst, ess = table.T["all"][["r_hat", "r_hat_worst", "ess"]]
    # The noise is one quantity among dozens, and every interval rests on it.
    worst = max(worst, table["r_hat"].max())
    if not (r_hat <= _GOOD_R_HAT and worst <= _GOOD_WORST_R_HAT and ess >= _GOOD_ESS):
        figures = _seed_effects(probes) | {"r_hat": r_hat, "worst": worst, "ess": ess}
        grave = r_hat > _USABLE_R_HAT
        yield Finding.fault("unmixed", grave=grave, remedy=remedies.more_mixing, **figures)
    elif r_hat > _NOTABLE_R_HAT:
        yield Finding.note("chains_differ", **_seed_effects(probes))


def _shortfalls(probes: Probes) -> tuple[Tensor, float]:
    """Return how far each chain's fit is below the best, and the gap from which a chain is stuck.

    Both are in nats a row, and the gap is well beyond the chains' own fluctuations. A chain that
    interpolates fits the training rows closely whether it is right or not, so it counts only
    towards the median.
    """
    means, fluctuation = probes.fit.mean(1), float(probes.fit.std(1, correction=0).median())
    credible = means if probes.leverage is None else means[~(probes.leverage > _INTERPOLATING)]
    gap = max(_STUCK_NOISY if NOISE in probes.traces else _STUCK_CLASSES, 4 * fluctuation)
    return torch.cat([credible, means.median()[None]]).max() - means, gap


def stuck_chains(probes: Probes) -> Tensor:
    shortfalls, gap = _shortfalls(probes)
    return shortfalls > gap


def check_stuck(probes: Probes) -> Iterator[Finding]:
    shortfalls, gap = _shortfalls(probes)
    if stuck := (shortfalls > gap).nonzero()[:, 0].tolist():
        # A chain that is a little behind only widens the intervals. Far behind, it spoils the mean.
        grave = shortfalls.clamp(min=0).mean() > _GRAVE * gap
        most, best = float(shortfalls.max()), int(shortfalls.abs().argmin())
        yield Finding.fault("stuck", grave=grave, chains=stuck, shortfall=most, best=best)
    if ahead := (shortfalls < -gap).nonzero()[:, 0].tolist():
        yield Finding.note("interpolating", chains=ahead)


def check_divergences(stats: Mapping[str, Tensor], remedies: Remedies) -> Iterator[Finding]:
    """An undone step loses only itself, whereas a divergence ends a whole trajectory."""
    code, share = "divergences", float(stats.get("diverging", torch.zeros(1)).bool().float().mean())
    if "steps_undone" in stats:
        code, share = "steps_undone", float(stats["steps_undone"].sum() / stats["n_steps"].sum())
    if share > _GOOD_DIVERGENCES:
        grave = share > _USABLE_DIVERGENCES
        yield Finding.fault(code, grave=grave, share=share, setting=remedies.smaller_steps)
