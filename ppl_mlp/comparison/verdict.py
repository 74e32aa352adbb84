"""A comparison in plain sentences."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ppl_mlp.analysis.known_truth import GOOD_COVERAGE, verdict_of
from ppl_mlp.analysis.loo import MOST_HIGH
from ppl_mlp.analysis.scores import LEVEL
from ppl_mlp.comparison.figures import suffix
from ppl_mlp.comparison.scoring import Entry

_SIGNIFICANCE = 0.01
"""A fit is overconfident below this p-value, a conventional level that keeps false alarms rare."""
_NARROW = 0.5
"""A fit is too narrow below this share of the reference's epistemic sd. It is a heuristic."""
_FULL_REFERENCE = {"chains": 4, "warmup": 500, "draws": 500, "max_depth": 10}
"""A shorter reference gets a remark. These are Stan's defaults, with half of its lengths."""


class Fault(NamedTuple):
    brief: str
    """A few words that follow the method's name."""
    sentence: str


def judge(entry: Entry) -> tuple[str, list[str]]:
    """Return a verdict and its reasons, from the diagnosis and the figures."""
    if entry.error:
        return "failed", [f"It failed with {entry.error}"]
    doubts = [fault.sentence for fault in narrowness(entry)]
    if entry.posterior is None:
        return "too narrow" if doubts else "unchecked", doubts
    diagnosis, figures = entry.posterior.diagnose(), entry.figures
    reasons = [diagnosis.headline, *diagnosis.findings] if diagnosis.findings else []
    if doubts and diagnosis.verdict != "unreliable":
        return "too narrow", doubts + reasons
    if diagnosis.verdict == "unchecked" and (figures.truth_coverage or 0) >= GOOD_COVERAGE:
        return "good", []
    return diagnosis.verdict, reasons + doubts


def narrowness(entry: Entry) -> Iterator[Fault]:
    """Yield each sign that a fit is too sure of itself."""
    figures = entry.figures
    for task, scores in figures.scores.items():
        if scores.overconfidence_p < _SIGNIFICANCE and scores.coverage is not None:
            text = f"only {scores.coverage:.0%} of the test rows"
            yield Fault(f"covers {text}", f"Its {LEVEL:.0%} intervals{suffix(task)} cover {text}.")
        elif scores.overconfidence_p < _SIGNIFICANCE:
            text = f"makes more mistakes than its probabilities{suffix(task)} allow"
            yield Fault(text, f"It {text}.")
    if figures.draws == 1:
        sentence = "As a single point, it has no epistemic uncertainty."
        yield Fault("has no epistemic uncertainty", sentence)
        return
    held, error = figures.truth_coverage, figures.truth_coverage_se
    if (
        held is not None
        and error is not None
        and verdict_of(held, error) in ("rough", "unreliable")
    ):
        text = f"a known truth at only {held:.0%} of rows"
        yield Fault(f"holds {text}", f"Its {LEVEL:.0%} bands held {text}.")
    spreads = [(task, "", own.spread) for task, own in figures.distances.items()]
    spreads += [
        (task, " away from the data", own.spread_far) for task, own in figures.distances.items()
    ]
    for task, where, spread in spreads:
        if spread < _NARROW and not entry.is_reference:
            ratio = f"{spread:.2f} times the reference's"
            sentence = f"Its epistemic sd{suffix(task)}{where} is only {ratio}."
            yield Fault(f"has {ratio} epistemic sd{where}", sentence)


def sentences(ranked: Sequence[Entry], scope: str) -> Iterator[str]:
    """Yield one paragraph on the ranking, then one for each fit that needs a remark."""
    finished = [entry for entry in ranked if not entry.error]
    groups = [list(g) for _, g in itertools.groupby(finished, lambda e: e.figures.measure)]
    opening = [sentence for group in groups for sentence in _ranking(group)]
    if len(groups) > 1:
        opening.append("Densities, probability masses and pseudo-likelihoods are ranked apart.")
    yield " ".join([*opening, scope]) if finished else "No method finished."
    for entry in ranked:
        remarks = judge(entry)[1]
        if entry.posterior is not None:
            diagnosis = entry.posterior.diagnose()
            remarks += diagnosis.notes
            if (entry.figures.high_k or 0) > MOST_HIGH and diagnosis.r_hat is not None:
                remarks.append("Too many rows have a high Pareto k to rely on its LOO.")
        if failure := entry.figures.check_error:
            remarks.append(f"The known-truth check could not run: {failure}")
        if entry.is_reference:
            remarks = [*_as_reference(entry), *remarks]
        if remarks:
            yield f"{entry.label}: {' '.join(remarks)}"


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
    if judge(best)[0] in ("too narrow", "unreliable"):
        yield "Even so, do not trust its uncertainty: see below."


def _as_reference(entry: Entry) -> Iterator[str]:
    if entry.posterior is None:
        yield "It was to be the reference, so there are no distances."
        return
    yield "It is the reference; its own distance, between its two halves, is the noise floor."
    if entry.diagnosed != "good":
        yield "It did not pass its own diagnostics, so read the distances with care."
    if any(getattr(entry.method, name, least) < least for name, least in _FULL_REFERENCE.items()):
        yield "It ran for less than the 4 chains of 500 + 500 draws that a reference needs."


def listed(labels: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))
