"""Whether a sampler's chains agree, and what it costs if they do not.

The bounds for networks were set on the first half of the problems of `benchmarks/verdicts.py`,
whose second half measures them, and whose `remedies` tries each remedy.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from ppl_mlp.analysis.finding import Finding
from ppl_mlp.analysis.findings import has_collapsed
from ppl_mlp.analysis.probes import AT_DATA, AWAY, NOISE, Probes
from ppl_mlp.inference.method import Remedies
from ppl_mlp.prediction.state import FitState

_GOOD_R_HAT, _GOOD_WORST_R_HAT, _GOOD_ESS = 1.1, 1.3, 50
"""A model that is not known to be a network is expected to mix, and is held to these."""
_GOOD_NETWORK_R_HAT, _GOOD_SHIFT = 1.5, 0.3
"""A network's chains seldom cross between modes. Their mixture must barely depend on the seed."""
_NOTABLE_R_HAT, _USABLE_R_HAT = 1.05, 2.0
_STUCK_NOISY, _STUCK_CLASSES = 0.7, 0.15
"""A chain is stuck if its mean log likelihood is this far below the best chain's.

For numbers, 0.7 is the cost of errors twice as large. The bound for classes was set by simulation.
"""
_INTERPOLATING = 2 / 3
"""Above this leverage a chain fits the noise, so its close fit says nothing of new rows."""
_GOOD_DIVERGENCES, _USABLE_DIVERGENCES = 0.01, 0.1
_WEAK_SIGNAL = 2.35
"""If predictions vary over the rows by fewer epistemic sds, the bands are usually too narrow."""


class SeedEffect(NamedTuple):
    """How far a run with another seed would differ at the training rows, from chains' spread."""

    shift: float
    """The change in the median row's mean, in epistemic sds."""
    stretch: float
    """The relative change in its epistemic sd."""

    @classmethod
    def of(cls, probes: Probes) -> "SeedEffect":
        traces = probes.traces[AT_DATA]
        pieces = -(-4 // traces.shape[1])  # Fewer than four chains are cut into stretches.
        traces = traces[..., : traces.shape[2] // pieces * pieces].unflatten(2, (pieces, -1))
        traces = traces.flatten(1, 2)
        z = (traces - traces.mean((1, 2), True)) / traces.std((1, 2), keepdim=True)
        errors = (values.mean(2).std(1) * (2 / z.shape[1]) ** 0.5 for values in (z, z * z / 2))
        return cls(*(float(error.nanmedian().nan_to_num()) for error in errors))

    def __str__(self) -> str:
        return (
            f"Another seed would move a typical prediction by about {self.shift:.2f} of its "
            f"epistemic sd, and that sd by about {self.stretch:.0%}."
        )


def check_chains(
    state: FitState, probes: Probes, table: pd.DataFrame | None, remedies: Remedies
) -> Iterator[Finding]:
    """Judge the chains, given their `table` of R-hat and ESS."""
    figures: Any = {} if table is None else table.T["all"].to_dict()
    yield from check_stuck(probes)
    yield from check_mixing(state, probes, figures, remedies)
    if table is not None and AWAY in table.index:
        yield from check_extrapolation(table["r_hat"][AWAY])


def check_signal(state: FitState, probes: Probes) -> Iterator[Finding]:
    """Where the rows say little, the prior shrinks a network to a simple function, too surely."""
    if _is_network(state) and not has_collapsed(probes) and probes.signal < _WEAK_SIGNAL:
        yield Finding(
            "rough",
            f"The signal is weak: predictions vary by only {probes.signal:.1f} epistemic sds over "
            f"the {state.data.rows} rows. The bands then rest on the prior, which favours simple "
            "functions, and are often too narrow. Only more rows can sharpen them.",
        )


def check_mixing(
    state: FitState, probes: Probes, figures: Mapping[str, float], remedies: Remedies
) -> Iterator[Finding]:
    """Judge R-hat and ESS. A finding whose verdict is ``"good"`` is only a note."""
    if not figures:
        yield Finding(
            "unreliable", "The chains are too short to check, or never moved.", "predictions"
        )
        return
    r_hat, worst, ess = figures["r_hat"], figures["r_hat_worst"], figures["ess"]
    seed, chains = SeedEffect.of(probes), state.approximation.shape[0]
    if _is_network(state):
        good = r_hat <= _GOOD_NETWORK_R_HAT and seed.shift <= _GOOD_SHIFT
        remedy = f"Run more chains, as in chains={4 * chains}."
    else:
        good = r_hat <= _GOOD_R_HAT and worst <= _GOOD_WORST_R_HAT and ess >= _GOOD_ESS
        remedy = (
            "Take more `warmup` and `draws`. If R-hat stays high, the posterior has several modes, "
            "and a narrower prior can rule some out."
        )
    if not good:
        yield Finding(
            "unreliable" if r_hat > _USABLE_R_HAT else "rough",
            f"The chains have not mixed: R-hat {r_hat:.2f} (worst 5%: {worst:.2f}), ESS {ess:.0f}. "
            f"{seed} {remedies.more_mixing or remedy}",
        )
    elif r_hat > _NOTABLE_R_HAT:
        yield Finding("good", f"The chains lie in somewhat different modes. {seed}")


def check_extrapolation(r_hat: float) -> Iterator[Finding]:
    """Note a high R-hat away from the data, which the median over all quantities hides."""
    if r_hat > _GOOD_NETWORK_R_HAT:
        yield Finding(
            "good",
            f"Away from the data the chains disagree (R-hat {r_hat:.2f}), so the width of the "
            "bands there depends on the seed.",
            "away",
        )


def _shortfalls(probes: Probes) -> Tensor:
    """Return how far each chain's fit is below the best, in nats a row.

    A chain that interpolates fits the training rows closely whether it is right or not, so it
    counts only towards the median.
    """
    means = probes.fit.mean(1)
    credible = means if probes.leverage is None else means[~(probes.leverage > _INTERPOLATING)]
    return torch.cat([credible, means.median()[None]]).max() - means


def _far(probes: Probes) -> float:
    """Return the gap in fit that is large, and well beyond the chains' own fluctuations."""
    fluctuation = float(probes.fit.std(1, correction=0).median())
    return max(_STUCK_NOISY if NOISE in probes.traces else _STUCK_CLASSES, 4 * fluctuation)


def stuck_chains(probes: Probes) -> Tensor:
    return _shortfalls(probes) > _far(probes)


def _chains_are(marked: Tensor) -> str:
    names = ", ".join(map(str, marked.nonzero()[:, 0].tolist()))
    return f"Chains {names} are" if marked.sum() > 1 else f"Chain {names} is"


def check_stuck(probes: Probes) -> Iterator[Finding]:
    shortfalls, stuck = _shortfalls(probes), stuck_chains(probes)
    if stuck.any():
        yield Finding(
            "unreliable" if 4 * stuck.sum() >= len(stuck) else "rough",
            f"{_chains_are(stuck)} stuck in a worse mode, up to {shortfalls.max():.2f} nats a row "
            f"below chain {int(shortfalls.abs().argmin())}. "
            "Go on from the other chains, with fit(..., start=posterior).",
            "predictions",
        )
    if (ahead := shortfalls < -_far(probes)).any():
        yield Finding(
            "good",
            f"{_chains_are(ahead)} close to interpolating the training rows, unlike the rest. "
            "That may be fitted noise; the predictions allow for both readings.",
        )


def check_divergences(stats: Mapping[str, Tensor], remedies: Remedies) -> Iterator[Finding]:
    """An undone step loses only itself, whereas a divergence ends a whole trajectory."""
    if "steps_undone" in stats:
        share = float(stats["steps_undone"].sum() / stats["n_steps"].sum())
        what = f"{share:.1%} of the steps diverged and were undone"
    else:
        share = float(stats.get("diverging", torch.zeros(1)).bool().float().mean())
        what = f"{share:.0%} of the draws met a divergence"
    if share > _GOOD_DIVERGENCES:
        option = remedies.smaller_steps
        yield Finding(
            "unreliable" if share > _USABLE_DIVERGENCES else "rough",
            f"{what}, so part of the posterior may be missed. Take smaller steps"
            f"{f', with {option}' if option else ''}.",
        )


def _is_network(state: FitState) -> bool:
    return state.program.network is not None and state.program.network.depth > 0
