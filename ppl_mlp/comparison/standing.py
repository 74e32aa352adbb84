"""How far to trust each row of a comparison. The table, the advice and the report all ask here."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ppl_mlp.comparison.figures import suffix
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.diagnostics.diagnosis import Diagnosis
from ppl_mlp.diagnostics.known_truth import GOOD_COVERAGE, verdict_of
from ppl_mlp.findings import Finding
from ppl_mlp.prediction.scores import LEVEL

_SIGNIFICANCE = 0.01
"""A fit is overconfident below this p-value, a conventional level that keeps false alarms rare."""
ALIKE = 0.75
"""Epistemic sds are alike if the smaller is this share of the larger: 90% bands then cover 78%."""
_NARROW = 0.5
"""Below this share they differ grossly, and even away from the data. It is a heuristic."""
_LARGEST_SHIFT = 0.3
"""A parameter's mean may differ by so many sds: about four standard errors at an ESS of 400."""

_TITLES = {
    ("good", True): "Sound",
    ("unchecked", True): "No fault found, but not checked",
    ("rough", True): "Usable predictions, with rough bands",
    ("too narrow", True): "Usable predictions, with bands that are too narrow",
    ("unreliable", True): "Usable predictions, with bands that are not to be trusted",
    ("rough", False): "Predictions in doubt",
    ("too narrow", False): "Too sure of its predictions",
    ("unreliable", False): "Not to be trusted",
    ("failed", False): "Failed",
}
_TITLES_OF_PARAMETERS = {"rough": "In doubt", "too narrow": "Too narrow"}


class Fault(NamedTuple):
    verdict: str
    brief: str
    """A few words that follow the method's name."""
    sentence: str
    of_predictions: bool = False
    """Whether predictions of new rows are in doubt, and not only the function's bands."""
    finding: Finding | None = None
    """This is set if the fault comes from the fit's own diagnosis."""


class Standing(NamedTuple):
    verdict: str
    predictions_hold: bool
    faults: Sequence[Fault] = ()
    """The one that gives the verdict is first."""
    evidence: Sequence[str] = ()
    """What speaks for a good fit's uncertainty."""


def standing(entry: Entry) -> Standing:
    """Judge an entry by its diagnosis, the test rows, any known truth and the reference."""
    if entry.error:
        failure = Fault("failed", "failed", f"It failed with {entry.error}")
        return Standing("failed", False, [failure])
    faults = [*_on_the_test_rows(entry)]
    if entry.posterior is not None:
        faults += [*_of_the_bands(entry), *_diagnosed(entry.posterior.diagnose())]
    if faults:
        faults.sort(key=lambda fault: ("unreliable", "too narrow", "rough").index(fault.verdict))
        return Standing(faults[0].verdict, not any(f.of_predictions for f in faults), faults)
    evidence = list(_evidence(entry))
    return Standing("good" if evidence else "unchecked", True, (), evidence)


def grouped(entries: Sequence[Entry]) -> list[str]:
    """Give a line to each standing, best first, with the labels that have it."""
    titles = list(_TITLES.values())
    titles[2:2] = _TITLES_OF_PARAMETERS.values()
    labels: dict[str, list[str]] = {title: [] for title in titles}
    for entry in entries:
        verdict, predictions_hold, *_ = standing(entry)
        is_of_parameters = entry.posterior and entry.posterior.diagnose()._of_parameters
        title = _TITLES_OF_PARAMETERS.get(verdict) if is_of_parameters else None
        labels[title or _TITLES[verdict, predictions_hold]].append(entry.label)
    return [f"{title}: {', '.join(own)}." for title, own in labels.items() if own]


def distrusted(entries: Sequence[Entry]) -> list[str]:
    """Return the labels that failed, or whose predictions are unreliable."""
    return [
        e.label for e in entries if standing(e)[:2] in (("failed", False), ("unreliable", False))
    ]


def failed_checks(entry: Entry) -> list[str]:
    if entry.posterior is None:
        return []
    checks = entry.posterior.diagnose().checks
    return checks.index[~checks["passed"]].tolist()


def shared_failures(entries: Sequence[Entry]) -> list[str]:
    """Name the predictive checks that every fit fails, which points to the model."""
    each = [failed_checks(entry) for entry in entries if entry.posterior and not entry.error]
    return [name for name in each[0] if all(name in own for own in each)] if each else []


def findings_on(entry: Entry, checks: Sequence[str]) -> list[Finding]:
    """Return the findings of the entry's diagnosis that come from these predictive checks."""
    faults = entry.posterior.diagnose().faults if entry.posterior else []
    return [each for each in faults if each.figures.get("check") in checks]


def _diagnosed(diagnosis: Diagnosis) -> Iterator[Fault]:
    verdict = diagnosis.verdict
    if verdict in ("rough", "unreliable"):
        in_doubt = not diagnosis.only_bands_in_doubt
        brief = f"has {verdict} {'predictions' if in_doubt else 'bands'} by its own diagnosis"
        if not diagnosis.checks["passed"].all():
            brief = "fails a predictive check"
        yield Fault(verdict, brief, diagnosis.headline, in_doubt)
        yield from (Fault(verdict, brief, each.text, in_doubt, each) for each in diagnosis.faults)


def _on_the_test_rows(entry: Entry) -> Iterator[Fault]:
    for task, scores in entry.figures.scores.items():
        if scores.overconfidence_p < _SIGNIFICANCE and scores.coverage is not None:
            text = f"only {scores.coverage:.0%} of the test rows"
            sentence = f"Its {LEVEL:.0%} intervals{suffix(task)} cover {text}."
            yield Fault("too narrow", f"covers {text}", sentence, True)
        elif scores.overconfidence_p < _SIGNIFICANCE:
            text = f"makes more mistakes than its probabilities{suffix(task)} allow"
            yield Fault("too narrow", text, f"It {text}.", True)


def _of_the_bands(entry: Entry) -> Iterator[Fault]:
    figures = entry.figures
    if figures.draws == 1:
        sentence = "As a single point, it has no epistemic uncertainty."
        yield Fault("too narrow", "has no epistemic uncertainty", sentence)
        return
    held, error = figures.truth_coverage, figures.truth_coverage_se
    if (
        held is not None
        and error is not None
        and verdict_of(held, error) in ("rough", "unreliable")
    ):
        text = f"a known truth at only {held:.0%} of rows"
        yield Fault("too narrow", f"holds {text}", f"Its {LEVEL:.0%} bands held {text}.")
    if entry.reference is None:
        return
    # Only a reference that passed can show a modest difference to be this fit's fault.
    least = ALIKE if _has_sound_reference(entry) else _NARROW
    for task, own in figures.distances.items():
        if own.shift is not None and own.shift > _LARGEST_SHIFT * (1 if least == ALIKE else 3):
            text = f"{own.shift:.2g} sds from the reference's"
            verdict = "unreliable" if own.shift > 1.5 else "rough"
            yield Fault(verdict, f"has a mean {text}", f"A parameter's mean is {text}.", True)
        if own.spread < least or own.spread > 1 / least:
            yield _of_spread(own.spread, suffix(task))
    for task, own in figures.distances.items():
        if own.spread_far < _NARROW:
            yield _of_spread(own.spread_far, f"{suffix(task)} away from the data")


def _of_spread(spread: float, where: str) -> Fault:
    ratio = f"{spread:.{2 if spread < 1 else 1}f} times the reference's"
    verdict = "too narrow" if spread < _NARROW else "rough"
    sentence = f"Its epistemic sd{where} is {'only ' if spread < 1 else ''}{ratio}."
    return Fault(verdict, f"has {ratio} epistemic sd{where}", sentence)


def _evidence(entry: Entry) -> Iterator[str]:
    figures = entry.figures
    if entry.diagnosed == "good":
        yield "it passes its diagnostics"
    if (figures.truth_coverage or 0) >= GOOD_COVERAGE:
        yield f"its bands held a known truth at {figures.truth_coverage:.0%} of rows"
    if _has_sound_reference(entry) and figures.distances:
        yield "its epistemic sd is close to the reference's"


def _has_sound_reference(entry: Entry) -> bool:
    reference = entry.reference
    return (
        reference is not None
        and not reference.is_tempered
        and standing(reference).verdict == "good"
    )
