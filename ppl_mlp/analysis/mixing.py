"""Whether a sampler's chains agree, and what it costs if they do not.

The bounds for networks were set on the tuning problems of `benchmarks/verdicts.py`. Its fresh
problems measure them, and its `remedies` tries each remedy.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from ppl_mlp.analysis.finding import Finding
from ppl_mlp.analysis.findings import has_collapsed
from ppl_mlp.analysis.probes import AT_DATA, AWAY, NOISE, Probes, is_network, total_weight
from ppl_mlp.inference.method import Remedies
from ppl_mlp.prediction.state import FitState

_GOOD_R_HAT, _GOOD_WORST_R_HAT, _GOOD_ESS = 1.1, 1.3, 50
"""A model that is not known to be a network is expected to mix, and is held to these."""
_NOTABLE_R_HAT, _USABLE_R_HAT = 1.05, 2.0
_APART_R_HAT = 1.5
"""Above this R-hat a network's bands are mostly the spread between its chains."""
_ENOUGH_CHAINS, _GOOD_SHIFT = 8, 0.4
"""Fewer chains give too narrow bands if another seed would move them by so many epistemic sds."""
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
"""A network is nearly linear below this many times a linear model's parameters, for ten inputs."""
_FEW_ROWS, _CLEAR_IN_FEW, _CLEAR_IN_MANY = 120, 8.0, 1.5
"""Such a fit is believed if its predictions vary by so many epistemic sds over the rows."""


class SeedEffect(NamedTuple):
    """How far a run with another seed would differ, judged from the spread between chains."""

    shift: float
    """The change in the mean, in epistemic sds."""
    stretch: float
    """The relative change in the epistemic sd."""

    @classmethod
    def of(cls, probes: Probes, where: str = AT_DATA) -> "SeedEffect":
        """Take the median training row, or the worst tenth of rows away, which differ widely."""
        traces, level = probes.traces[where], 0.5 if where == AT_DATA else 0.9
        pieces = -(-4 // traces.shape[1])  # Fewer than four chains are cut into stretches.
        traces = traces[..., : traces.shape[2] // pieces * pieces].unflatten(2, (pieces, -1))
        traces = traces.flatten(1, 2)
        z = (traces - traces.mean((1, 2), True)) / traces.std((1, 2), keepdim=True)
        errors = (values.mean(2).std(1) * (2 / z.shape[1]) ** 0.5 for values in (z, z * z / 2))
        return cls(*(float(error.nanquantile(level).nan_to_num()) for error in errors))


def _seed_effects(probes: Probes) -> str:
    near, away = SeedEffect.of(probes), SeedEffect.of(probes, AWAY)
    return (
        f"Near the data, another seed would move a prediction by about {near.shift:.2f} of its "
        f"epistemic sd, and that sd by about {near.stretch:.0%}. In gaps and beyond the data, "
        f"expect {away.shift:.2f} and {away.stretch:.0%}, or more if every chain missed a mode."
    )


def check_chains(
    state: FitState, probes: Probes, table: pd.DataFrame | None, remedies: Remedies
) -> Iterator[Finding]:
    """Judge the chains, given their `table` of R-hat and ESS. A ``"good"`` finding is a note."""
    yield from check_stuck(probes)
    if table is None:
        yield Finding(
            "unreliable", "The chains are too short to check, or never moved.", "predictions"
        )
        return
    r_hats = table["r_hat"]
    if is_network(state):
        yield from check_modes(probes, r_hats.get(AT_DATA, r_hats["all"]), remedies)
    else:
        yield from check_mixing(probes, table, remedies)
    if r_hats.get(AWAY, 1) > _APART_R_HAT:
        yield Finding(
            "good",
            f"Away from the data the chains disagree (R-hat {r_hats[AWAY]:.2f}), so the bands "
            "there depend on the seed, and often miss the truth.",
            "away",
        )


def check_signal(state: FitState, probes: Probes) -> Iterator[Finding]:
    """Where the rows say little, the prior shrinks a network to a simple function, too surely."""
    linear = 1 + min(state.data.x.shape[1], _MOST_INPUTS)
    clear = _CLEAR_IN_FEW if total_weight(state) <= _FEW_ROWS else _CLEAR_IN_MANY
    is_simple = probes.parameters < _NEARLY_LINEAR * linear and probes.signal < clear
    if is_simple and is_network(state) and not has_collapsed(probes):
        yield Finding(
            "rough",
            f"The signal is weak: the {state.data.rows} rows determine only about "
            f"{probes.parameters:.0f} parameters, so the network is hardly more flexible than a "
            "linear model. Its bands are too narrow if the truth has curves or interactions that "
            "the noise hides. Only more rows can show them.",
        )


def check_modes(probes: Probes, r_hat: float, remedies: Remedies) -> Iterator[Finding]:
    """Judge a network's chains. They seldom cross between modes, and their mixture need not."""
    chains, half = len(probes.fit), probes.fit.shape[1] // 2
    gain = float(probes.fit[:, half:].mean() - probes.fit[:, :half].mean())
    if r_hat > _MOVING_R_HAT and gain > _NOTABLE_GAIN:
        remedy = remedies.more_mixing or "Take several times the `warmup`."
        yield Finding(
            "rough",
            f"The chains have not mixed, and are still converging: R-hat is {r_hat:.2f} at the "
            f"data, and their second halves fit better by {gain:.2f} nats a row. Intervals are "
            f"then usually too wide, and predictions less sharp than they could be. {remedy}",
            "predictions",
        )
    elif chains < _ENOUGH_CHAINS and SeedEffect.of(probes).shift > _GOOD_SHIFT:
        remedy = remedies.more_mixing or f"Run more chains, as in chains={_ENOUGH_CHAINS}."
        yield Finding(
            "rough",
            f"The chains have not mixed (R-hat {r_hat:.2f} at the data), and are too few to span "
            f"the modes, so the bands may be too narrow. {remedy}",
        )
    elif r_hat > _APART_R_HAT:
        yield Finding(
            "good",
            f"The chains have settled in different modes (R-hat {r_hat:.2f} at the data). That "
            "needs no remedy: with known truths, such a mixture's intervals and its bands near "
            "the data held their level.",
        )
    yield Finding("good", _seed_effects(probes))


def check_mixing(probes: Probes, table: pd.DataFrame, remedies: Remedies) -> Iterator[Finding]:
    """Judge the R-hat and ESS of a model that is expected to mix."""
    r_hat, worst, ess = table.T["all"][["r_hat", "r_hat_worst", "ess"]]
    # The noise is one quantity among dozens, and every interval rests on it.
    worst = max(worst, table["r_hat"].max())
    if not (r_hat <= _GOOD_R_HAT and worst <= _GOOD_WORST_R_HAT and ess >= _GOOD_ESS):
        remedy = remedies.more_mixing or (
            "Take more `warmup` and `draws`. If R-hat stays high, the posterior has several modes, "
            "and a narrower prior can rule some out."
        )
        yield Finding(
            "unreliable" if r_hat > _USABLE_R_HAT else "rough",
            f"The chains have not mixed: R-hat {r_hat:.2f} (at worst {worst:.2f}), ESS {ess:.0f}. "
            f"{_seed_effects(probes)} {remedy}",
        )
    elif r_hat > _NOTABLE_R_HAT:
        yield Finding("good", f"The chains differ somewhat. {_seed_effects(probes)}")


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
        # A chain that is a little behind only widens the intervals. Far behind, it spoils the mean.
        is_grave = shortfalls.clamp(min=0).mean() > _GRAVE * _far(probes)
        yield Finding(
            "unreliable" if is_grave else "rough",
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
