"""Which method to use, what the others get wrong, and whether the model is worth having."""

from collections.abc import Iterator, Sequence

from ppl_mlp.comparison.pooling import Pool
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.comparison.standing import ALIKE, failed_checks, findings_on, shared_failures, standing
from ppl_mlp.comparison.verdict import listed
from ppl_mlp.diagnostics.known_truth import GOOD_COVERAGE
from ppl_mlp.diagnostics.probes import is_network
from ppl_mlp.inference.mcmc.sampler import Sampler
from ppl_mlp.inference.smc import SMC

_LEAST_SECONDS, _LEAST_SHARE = 5.0, 1 / 3
"""A saving matters from so many seconds and this share of the time. Both are heuristics."""


def recommend(ranked: Sequence[Entry], pool: Pool) -> tuple[str | None, list[str]]:
    """Choose among the entries that are scored as the first fit is. Say what to do, and why."""
    fits = [entry for entry in ranked if entry.posterior is not None and not entry.error]
    if not fits:
        return None, ["No method finished, so none can be recommended."]
    alike = [e for e in ranked if not e.error and e.figures.measure == fits[0].figures.measure]
    baselines = [entry for entry in alike if entry.posterior is None]
    if all(map(failed_checks, fits)):
        return min(fits, key=_infidelity).label, [
            *_change_the_model(fits),
            *_against(baselines, fits[0], pool),
        ]
    fits = [entry for entry in alike if entry.posterior is not None]
    if sound := [entry for entry in fits if standing(entry).verdict == "good"]:
        best, opening = _choose(sound, pool)
    else:
        best, opening = _without_a_sound_fit(fits, ranked, pool)
    faults = [
        f"{entry.label} {found[0].brief}{_although_better(entry, best, pool)}."
        for entry in fits
        if (found := standing(entry).faults)
    ]
    return best.label, [*opening, *faults, *_against(baselines, best, pool)]


def use(best: Entry, evidence: Sequence[str]) -> list[str]:
    reasons = listed(evidence)
    return [
        f"Use {best.label} ({best.figures.seconds:.1f} s).",
        f"{reasons[0].upper()}{reasons[1:]}.",
    ]


def _change_the_model(fits: Sequence[Entry]) -> list[str]:
    shared = shared_failures(fits)
    if len(fits) == 1:
        why = f"{fits[0].label} fails a predictive check"
    elif shared:
        why = "every fit fails the same predictive check, so the model, not the method, is at fault"
    else:
        why = "every fit fails a predictive check"
    # A sampler's fit is the least likely to fail for reasons of its own.
    witnesses = sorted(fits, key=lambda entry: not _is_sampler(entry))
    found = (findings_on(entry, shared or failed_checks(entry)) for entry in witnesses)
    how = [each.text for each in next(filter(None, found), [])]
    return [f"Change the model: {why}.", *(how or ["The remarks below say how."])]


def _choose(sound: Sequence[Entry], pool: Pool) -> tuple[Entry, list[str]]:
    """Choose on predictions and on fidelity to the posterior. Time decides only among equals."""
    leaders = [entry for entry in sound if pool.gap(entry, sound[0]).sign >= 0]
    first = min(leaders, key=_infidelity)
    drawbacks = {e.label: _drawback(e, [sound[0], first], pool) for e in sound if e is not first}
    equals = [entry for entry in sound if not drawbacks.get(entry.label)]
    best = min(equals, key=lambda entry: entry.figures.seconds)
    saving = first.figures.seconds - best.figures.seconds
    if saving < max(_LEAST_SECONDS, _LEAST_SHARE * first.figures.seconds):
        best = first
    told = use(best, [*standing(best).evidence, "no sound method predicts better"])
    if best is not first:
        told.append(f"It is as good as {first.label}, and saves {saving:.0f} s.")
    if best.is_tempered:
        told.append("Its posterior is tempered.")
    if rest := [entry.label for entry in equals if entry is not best and entry is not first]:
        told.append(f"You could equally use {listed(rest)}.")
    told += [f"{label} is sound too, but {text}." for label, text in drawbacks.items() if text]
    return best, told


def _infidelity(entry: Entry) -> tuple[bool, ...]:
    return entry.is_tempered, not entry.is_reference, entry.diagnosed != "good"


def _drawback(entry: Entry, betters: Sequence[Entry], pool: Pool) -> str | None:
    """Say how a sound entry falls short of the `betters`, the last of which is the first choice."""
    for other in betters:
        if (gap := pool.gap(entry, other)).sign < 0:
            return f"predicts worse than {other.label}, by {-gap.mean:.2g} in log density"
    first = betters[-1]
    if entry.is_tempered and not first.is_tempered:
        return "its posterior is tempered"
    for task in entry.figures.distances.keys() & first.figures.distances.keys():
        ours, theirs = (
            1.0 if e.is_reference else e.figures.distances[task].spread for e in (entry, first)
        )
        if min(ours, theirs) < ALIKE * max(ours, theirs):
            return f"has {ours / theirs:.2f} times the epistemic sd of {first.label}"
    return None


def _without_a_sound_fit(
    fits: Sequence[Entry], ranked: Sequence[Entry], pool: Pool
) -> tuple[Entry, list[str]]:
    usable = [entry for entry in fits if standing(entry).predictions_hold]
    # A lead within noise is no reason to prefer an approximation to the reference.
    leaders = [entry for entry in usable if pool.gap(entry, usable[0]).sign >= 0]
    usable = sorted(leaders, key=_infidelity)
    if unchecked := [entry for entry in fits if standing(entry).verdict == "unchecked"]:
        names = listed([entry.label for entry in unchecked])
        opening = [f"No fault was found in {names}, but nothing here vouches for the uncertainty."]
    elif usable:
        opening = [
            f"For predictions of new rows, use {usable[0].label}.",
            "No method's bands for the function hold up here.",
        ]
    else:
        opening = ["No method holds up here."]
    if any(map(_shows_a_stiff_model, fits)):
        opening.append(
            "The reference mixed well and still missed the known truths, so the model is too stiff "
            "for a function as rough as the rows allow. Unless you know yours to be smooth, try "
            "more units or `frequencies`."
        )
        return (usable or fits)[0], opening
    steps = []
    samplers = [entry for entry in ranked if _is_sampler(entry)]
    if untempered := [entry.label for entry in samplers if not entry.is_tempered]:
        steps.append(f"see the remarks below on {listed(untempered)}")
    else:
        steps.append("add an untempered sampler" if samplers else "add a sampler")
    if unchecked and unchecked[0].figures.truth_coverage is None:
        steps.append("pass check=True")
    elif unchecked and not unchecked[0].figures.check_error:
        steps.append("run a longer known-truth check, as by check(trials=10)")
    advice = ", or ".join(steps)
    return (unchecked or usable or fits)[0], [*opening, f"{advice[0].upper()}{advice[1:]}."]


def _shows_a_stiff_model(entry: Entry) -> bool:
    is_exact = entry.is_reference and entry.diagnosed == "good" and not entry.is_tempered
    is_short = (entry.figures.truth_coverage or 1.0) < GOOD_COVERAGE
    has_units = entry.posterior is not None and is_network(entry.posterior._of_table)
    return is_exact and is_short and has_units and standing(entry).verdict == "too narrow"


def _is_sampler(entry: Entry) -> bool:
    if entry.posterior is None:
        return isinstance(entry.method, Sampler | SMC)
    return isinstance(entry.method, SMC) or entry.posterior._state.approximation.kind == "chains"


def _although_better(entry: Entry, best: Entry, pool: Pool) -> str:
    gap = pool.gap(entry, best)
    return f", though it leads by {gap.mean:.2g} in log density" if gap.sign > 0 else ""


def _against(baselines: Sequence[Entry], best: Entry, pool: Pool) -> Iterator[str]:
    """Say what `best` wins and loses on against each baseline, by paired errors."""
    signs = {e.label: {k: gap.sign for k, gap in pool.gaps(best, e).items()} for e in baselines}
    if not signs:
        return
    if any(1 not in own.values() for own in signs.values()):
        yield "A baseline may serve as well as this model."
    elif any(-1 in own.values() for own in signs.values()):
        yield "Whether the model is worth having depends on the score."
    else:
        yield "The model is worth having."
    for label, own in signs.items():
        outcomes = [
            f"{verb} on {listed(names)}"
            for sign, verb in ((1, "wins"), (-1, "loses"), (0, "is within noise"))
            if (names := [name for name in own if own[name] == sign])
        ]
        yield f"Against {label}, {best.label} {'; '.join(outcomes)}."
