"""Which method to use: the cheapest that holds up, and what the others get wrong."""

from collections.abc import Iterator, Sequence

from ppl_mlp.comparison.figures import suffix
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.comparison.verdict import judge, listed, narrowness

_WIDE = 2.0
"""A fit is too wide beyond this multiple of the reference's epistemic sd. It is a heuristic."""
_MATERIAL = 0.05
"""A smaller loss of log density, like that of 5% more error, is no reason to reject a method."""


def recommend(ranked: Sequence[Entry]) -> str:
    """Advise on the entries, best first, whose scores are of the same kind as the first's."""
    fits = [entry for entry in ranked if entry.posterior is not None and not entry.error]
    if not fits:
        return "No method finished, so none can be recommended."
    fits = [entry for entry in fits if entry.figures.measure == fits[0].figures.measure]
    faults = {entry.label: next(_faults(entry), None) for entry in fits}
    sound = [entry for entry in fits if not faults[entry.label]]
    vouched = [entry for entry in sound if _evidence(entry, fits)]
    others = [f"{label} {fault}" for label, fault in faults.items() if fault]
    if vouched:
        best = min(vouched, key=lambda entry: entry.figures.seconds)
        opening = (
            f"Use {best.label}, the cheapest method that holds up ({best.figures.seconds:.1f} s)"
            f": {listed(_evidence(best, fits))}."
        )
        if slower := [entry.label for entry in vouched if entry is not best]:
            opening += f" Slower, and also sound: {listed(slower)}."
    elif sound:
        opening = (
            f"No fault was found in {listed([entry.label for entry in sound])}, but nothing here "
            "vouches for the uncertainty. Add a sampler, or check=True."
        )
    else:
        opening = "No method holds up here: see the remedies below, or change the model."
    if others:
        opening += f" Of the others, {'; '.join(others)}." if sound else f" {'; '.join(others)}."
    return " ".join([opening, *_against_baselines(ranked, fits[0])])


def _faults(entry: Entry) -> Iterator[str]:
    verdict, figures = entry.diagnosed, entry.figures
    if verdict == "unreliable":
        yield "is unreliable by its own diagnosis"
    yield from (fault.brief for fault in narrowness(entry))
    gap, error = figures.behind_best_fit
    if gap > max(2 * error, _MATERIAL):
        yield f"predicts worse, by {gap:.2g} in log density"
    if verdict == "rough":
        yield "has rough uncertainty by its own diagnosis"
    for task, own in figures.distances.items():
        if own.spread > _WIDE and not entry.is_reference:
            yield f"has {own.spread:.1f} times the reference's epistemic sd{suffix(task)}"


def _evidence(entry: Entry, fits: Sequence[Entry]) -> list[str]:
    """List what speaks for a fit's uncertainty."""
    found, figures = [], entry.figures
    if entry.diagnosed == "good":
        found.append("it passes its diagnostics")
    if judge(entry)[0] == "good" and (figures.truth_coverage or 0) > 0:
        found.append(f"its bands held a known truth at {figures.truth_coverage:.0%} of rows")
    passed = any(other.is_reference and judge(other)[0] == "good" for other in fits)
    if passed and not entry.is_reference and figures.distances:
        found.append("its epistemic sd is within a factor of two of the reference's")
    return [*found, "it predicts about as well as the best method"] if found else []


def _against_baselines(ranked: Sequence[Entry], best: Entry) -> Iterator[str]:
    alike = (e for e in ranked if not e.error and e.figures.measure == best.figures.measure)
    if entry := next((e for e in alike if e.posterior is None), None):
        gap, error = entry.figures.behind_best_fit
        if gap > 2 * error:
            yield f"The model is worth having: {best.label} beats both baselines."
        else:
            how = "better than" if gap < -2 * error else "within noise of"
            yield f"You may not need this model: {entry.label} predicts {how} {best.label}."
