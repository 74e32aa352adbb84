"""A comparison in plain sentences."""

import itertools
from collections.abc import Iterator, Sequence

from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.comparison.standing import findings_on, shared_failures, standing
from ppl_mlp.diagnostics.loo import MOST_HIGH
from ppl_mlp.inference.mcmc.sampler import Sampler

_AS_ABOVE = "It fails a predictive check, as the recommendation says."
_FULL_REFERENCE = {"chains": 4, "warmup": 500, "draws": 500, "max_depth": 10}
"""A shorter reference gets a remark. These are Stan's defaults, with half of its lengths. A
sampler's own defaults are enough too, since its iterations may be longer than Stan's."""


def sentences(ranked: Sequence[Entry], scope: str) -> Iterator[str]:
    """Yield one paragraph on the ranking, then one for each fit that needs a remark."""
    finished = [entry for entry in ranked if not entry.error]
    groups = [list(g) for _, g in itertools.groupby(finished, lambda e: e.figures.measure)]
    opening = [sentence for group in groups for sentence in _ranking(group)]
    if len(groups) > 1:
        opening.append("Densities, probability masses and pseudo-likelihoods are ranked apart.")
    yield " ".join([*opening, scope]) if finished else "No method finished."
    yield from remarks(ranked)


def remarks(ranked: Sequence[Entry]) -> Iterator[str]:
    shared = shared_failures(ranked)
    for entry in ranked:
        told = findings_on(entry, shared)  # The recommendation gives these, once for all the fits.
        said = (_AS_ABOVE if f.finding in told else f.sentence for f in standing(entry).faults)
        own = list(dict.fromkeys(said))
        if entry.posterior is not None:
            diagnosis = entry.posterior.diagnose()
            own += diagnosis.notes
            if (entry.figures.high_k or 0) > MOST_HIGH and diagnosis.r_hat is not None:
                own.append("Too many rows have a high Pareto k to rely on its LOO.")
        if failure := entry.figures.check_error:
            own.append(f"The known-truth check could not run: {failure}")
        if entry.is_reference:
            own = [*_as_reference(entry), *own]
        if own:
            yield f"{entry.label}: {' '.join(own)}"


def _ranking(group: Sequence[Entry]) -> Iterator[str]:
    best, *rest = group
    score = "pseudo-likelihood" if "hinge" in best.figures.measure else "density"
    if not rest:
        yield f"{best.label} has a held-out log {score} of {best.figures.lpd:.3f}."
        return
    yield f"{best.label} did best on held-out log {score}."
    close = [entry.label for entry in rest if entry.figures.within_noise]
    behind = [entry.label for entry in rest if entry.label not in close]
    if behind:
        yield f"Its lead over {listed(behind)} is beyond noise (two paired standard errors)."
    if close:
        yield f"Its lead over {listed(close)} is within noise."
    verdict, predictions_hold, *_ = standing(best)
    if verdict in ("too narrow", "unreliable") and predictions_hold:
        yield "Its predictions of new rows are usable, but its function's bands are not: see below."
    elif verdict in ("too narrow", "unreliable"):
        yield "Even so, do not trust its uncertainty: see below."


def _as_reference(entry: Entry) -> Iterator[str]:
    if entry.posterior is None:
        yield "It was to be the reference, so there are no distances."
        return
    yield "It is the reference; its own distance, between its two halves, is the noise floor."
    if entry.diagnosed != "good":
        yield "It did not pass its own diagnostics, so read the distances with care."
    if isinstance(entry.method, Sampler) and any(
        getattr(entry.method, name, least) < min(least, getattr(type(entry.method), name, least))
        for name, least in _FULL_REFERENCE.items()
    ):
        yield "It ran with fewer chains or iterations than a reference needs."


def listed(labels: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))
