"""Does each method give its model's posterior, and does each model suit the rows?

The two are judged apart. The table, the summary and the report all ask here.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ppl_mlp.comparison.figures import suffix
from ppl_mlp.comparison.methods import SAMPLERS
from ppl_mlp.comparison.scoring import Entry, Region
from ppl_mlp.diagnostics.equivalence import Discrepancy, Fault
from ppl_mlp.diagnostics.known_truth import GOOD_COVERAGE, verdict_of
from ppl_mlp.findings import Finding
from ppl_mlp.inference.ensemble import Ensemble
from ppl_mlp.inference.sghmc import SGHMC
from ppl_mlp.prediction.scores import LEVEL
from ppl_mlp.prediction.thinning import ENOUGH

_DOUBTFUL = 4
"""A reference that is itself in doubt shows only differences above this many tolerances."""
_TOO_EASY = 0.99
"""Intervals that cover a known truth this often may be far too wide."""
_SIGNIFICANCE = 0.01
"""A fit is overconfident below this p-value, a conventional level that keeps false alarms rare."""
_GUESSES = ("underfitted", "collapsed", "tempered_misfit")
"""These findings blame the method for want of a reference, and may be the model's fault."""


class Standing(NamedTuple):
    verdict: str
    reason: str
    """For a method, this is a clause that follows its label. For a model it is a sentence."""


def standing(entry: Entry) -> Standing:
    """Judge the method alone: by the reference, its own diagnosis and any known truths."""
    if entry.error:
        return Standing("failed", f"failed with {entry.error}")
    if entry.posterior is None:
        return Standing("unchecked", "is a baseline")
    found, reference = entry.posterior._state.approximation, entry.reference
    if found.kind == "prior":
        return Standing("too wide", "draws from the prior, and learns nothing from the rows")
    if is_vouched_for(entry):
        return Standing("good", "gives the posterior")
    is_measured = reference is not None and is_usable(reference)
    faults = [each for each in entry.faults if not (is_measured and each.code in _GUESSES)]
    if grave := [each for each in faults if each.is_grave]:
        return _diagnosed(grave[0])
    if entry.figures.draws == 1:
        return Standing("too narrow", "is a single point, with no epistemic uncertainty")
    tempering = f"is tempered ({entry.tempering})" if entry.tempering else ""
    if is_measured and (shown := _difference(entry)):
        return shown._replace(reason=" and ".join(filter(None, [tempering, shown.reason])))
    if faults:
        return _diagnosed(faults[0])
    if reference is not None and _is_sound(reference):
        verdict, reason = "unchecked", _too_noisy(entry, reference)
    else:
        verdict, reason = _by_known_truths(entry)
    if tempering and verdict in ("good", "unchecked"):
        return Standing("rough", f"{tempering}, so it aims at another distribution")
    return Standing(verdict, " and ".join(filter(None, [tempering, reason])))


def _too_noisy(entry: Entry, reference: Entry) -> str:
    if (draws := entry.figures.draws or 0) < ENOUGH:
        what = "members" if isinstance(entry.method, Ensemble) else "draws"
        return f"has {draws} {what}, and needs {ENOUGH} or more to show that it agrees"
    return f"is too noisy, or too near the tolerance, to judge against {reference.label}"


def _diagnosed(fault: Finding) -> Standing:
    return Standing(fault.severity, f"fails its own diagnosis. {fault.text.rstrip('.')}")


def is_usable(reference: Entry) -> bool:
    """Say whether the reference aims at the posterior, and came near enough to compare with."""
    if reference.posterior is None or reference.tempering:
        return False
    has_chains = reference.posterior._state.approximation.kind == "chains"
    is_broken = any(each.is_grave for each in reference.faults)
    return (has_chains or isinstance(reference.method, SAMPLERS)) and not is_broken


def _is_exact(entry: Entry) -> bool:
    """Say whether nothing but Monte Carlo error is known to part a fit from the posterior."""
    # Minibatches bias SGHMC's sds by more than the tolerance, and its chains cannot show that.
    return is_usable(entry) and not entry.faults and not isinstance(entry.method, SGHMC)


def _agrees(entry: Entry) -> bool:
    """Say whether an entry is shown to match the reference or, if it is that, to be precise."""
    each = entry.discrepancies.values()
    has_draws = (entry.figures.draws or 0) >= ENOUGH
    return has_draws and bool(each) and all(own.is_within_tolerance for own in each)


def _is_sound(reference: Entry) -> bool:
    """A reference is sound by its own chains, or if another exact sampler agrees with it."""
    if _is_exact(reference) and _agrees(reference):
        return True
    others = (each for each in reference.measured if isinstance(each.method, SAMPLERS))
    return is_usable(reference) and any(_is_exact(each) and _agrees(each) for each in others)


def is_vouched_for(entry: Entry) -> bool:
    """Say whether a sound reference, or being one, shows that an entry gives the posterior."""
    if entry.is_reference:
        return _is_sound(entry)
    reference = entry.reference
    return bool(reference and _agrees(entry) and (_is_exact(reference) or _is_sound(reference)))


def _difference(entry: Entry) -> Standing | None:
    """Name the largest difference from the reference that is shown to exceed the tolerance."""
    assert entry.reference is not None
    least = 1 if _is_exact(entry.reference) or _is_sound(entry.reference) else _DOUBTFUL
    found = [
        # Sds that are off one way on average are also off one by one.
        (fault != "uneven", size, fault, region)
        for region, own in entry.discrepancies.items()
        for fault, size in own.in_tolerances(margins=-1).items()
        if size > least
    ]
    if not found:
        return None
    *_, fault, region = max(found, key=lambda each: each[:2])
    reason = _in_words(fault, entry.discrepancies[region], region, entry.reference.label)
    return Standing(fault if fault.startswith("too") else "rough", reason)


def _in_words(fault: Fault, found: Discrepancy, region: Region, reference: str) -> str:
    task, where = region
    where = where if task is None else f"for {task} {where}"
    if fault == "shifted":
        return f"has means {found.shift:.2f} sd from {reference}'s {where}"
    if fault == "uneven":
        return f"has sds that stray from {reference}'s by about {found.scatter:.0%} {where}"
    return f"has {found.spread:.2f} times {reference}'s sd {where}"


def _by_known_truths(entry: Entry) -> Standing:
    own = entry.figures
    if own.truth_coverage is None or own.truth_coverage_se is None:
        if not entry.is_reference:
            return Standing("unchecked", "has no sound reference to be compared with")
        if _is_exact(entry):
            return Standing("unchecked", "has too much Monte Carlo error to be sound")
        return Standing("unchecked", "is no exact sampler, so it can vouch for no method")
    each = [(own.truth_coverage, own.truth_coverage_se)]
    reason = f"has {LEVEL:.0%} bands that cover a known truth at {own.truth_coverage:.0%} of rows"
    if own.truth_far is not None and own.truth_far_se is not None:
        each.append((own.truth_far, own.truth_far_se))
        reason += f" near the data, and {own.truth_far:.0%} away from it"
    if any(verdict_of(*found) in ("rough", "unreliable") for found in each):
        return Standing("too narrow", reason)
    if (own.draws or 0) < ENOUGH:
        return Standing("unchecked", f"{reason}, from too few draws to judge")
    if min(each)[0] >= GOOD_COVERAGE and own.truth_coverage < _TOO_EASY:
        return Standing("good", reason)
    return Standing("unchecked", f"{reason}, which does not decide")


def best_sampled(fits: Sequence[Entry]) -> Entry | None:
    """Return the one of a model's `fits` whose faults are least likely to be its method's."""

    def doubts(entry: Entry) -> tuple[object, ...]:
        verdict = standing(entry).verdict
        is_built_in = isinstance(entry.method, SAMPLERS)
        order = verdict != "good", not is_usable(entry), not entry.is_reference, not is_built_in
        return entry.tempering is not None, *order, verdict == "unreliable", -entry.figures.lpd

    learned = (e for e in fits if e.posterior and e.posterior._state.approximation.kind != "prior")
    return min(learned, key=doubts, default=None)


def model_standing(fit: Entry | None) -> Standing:
    """Judge a model by its best-sampled `fit`: its predictive checks, and then the test rows."""
    if fit is None or fit.posterior is None:
        return Standing("unchecked", "No method fitted it.")
    diagnosis = fit.posterior.diagnose()
    faults = [each for each in diagnosis.faults if each.scope != "method"]
    leading = max(faults, key=lambda each: each.is_grave, default=None)
    is_sampled = is_vouched_for(fit) or is_usable(fit)
    if leading and (is_sampled or leading.is_grave or leading.scope == "data"):
        return Standing(leading.severity, leading.text)
    if not is_sampled:
        told = "No sampler fitted it, so its faults cannot be told from a method's."
        return Standing("unchecked", f"{told} {leading.text}" if leading else told)
    for sentence in _overconfidence(fit):
        return Standing("rough", sentence)
    if not len(diagnosis.checks):
        return Standing("unchecked", "No predictive check applies to it.")
    return Standing("good", f"It passes {len(diagnosis.checks)} predictive checks.")


def _overconfidence(entry: Entry) -> Iterator[str]:
    for task, scores in entry.figures.scores.items():
        if scores.overconfidence_p < _SIGNIFICANCE and scores.coverage is not None:
            share = f"only {scores.coverage:.0%} of the test rows"
            yield f"Its {LEVEL:.0%} intervals{suffix(task)} cover {share}."
        elif scores.overconfidence_p < _SIGNIFICANCE:
            yield f"It errs on more test rows than its probabilities{suffix(task)} allow."
