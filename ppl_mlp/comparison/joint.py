"""Comparing methods on ``model(**data)``: by LOO, and by their distance to the reference."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ppl_mlp.comparison import scoring, verdict
from ppl_mlp.comparison.figures import Distances, Figures
from ppl_mlp.comparison.recommendation import use
from ppl_mlp.comparison.result import Comparison, WriteUp
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.comparison.standing import distrusted, grouped, standing
from ppl_mlp.comparison.table import printed, tabulate
from ppl_mlp.diagnostics import joint_loo
from ppl_mlp.diagnostics.loo import MOST_HIGH
from ppl_mlp.diagnostics.parameters import scalars
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction.scores import standard_error

_LEVELS = (np.arange(100) + 0.5) / 100


def comparison_of(
    entries: Sequence[Entry], account: str, asked: Mapping[str, object]
) -> Comparison:
    ranked = _ranked(entries)
    about = pd.DataFrame(
        {"label": e.label, "method": repr(e.method), "seed": asked["seed"], "error": e.error}
        | {"file": e.file, "reused": e.reused}
        for e in entries
    )
    told = WriteUp(
        recommendation=_recommendation(ranked),
        opening=" ".join(_ranking(ranked)),
        standing=grouped(ranked),
        distrusted=distrusted(ranked),
        remarks=list(verdict.remarks(ranked)),
        cells=printed(ranked),
        leading=printed(ranked, leading=True),
        split=None,
        account=account,
        asked={name: asked[name] for name in ("reference", "seed", "until")},
    )
    posteriors = {e.label: e.posterior for e in entries if e.posterior is not None}
    runs = about.join(tabulate(entries).reset_index(drop=True))
    return Comparison(tabulate(ranked), runs, posteriors, told)


def score(label: str, posterior: Posterior) -> Entry:
    entry = Entry(label, posterior.method, posterior, figures=(figures := Figures(loo=math.nan)))
    scoring.add_own_figures(figures, posterior)
    if (found := joint_loo.psis_loo(posterior._state)) is not None:
        figures.loo, figures.pareto_k, figures.high_k = found.summary()
        if not math.isnan(figures.loo):
            entry.log_probs, figures.loo_se = found.by_row, standard_error(found.by_row)
    return entry


def add_distances(entries: Sequence[Entry], reference: Entry) -> None:
    """The reference's own row gets the distance between two halves of its chains."""
    reference.is_reference = True
    if reference.posterior is None or len(theirs := scalars(reference.posterior._state)) < 4:
        return
    theirs = theirs.loc[:, theirs.std() > 0]
    half = len(theirs) // 2
    reference.figures.distances = {None: _distances(theirs[:half], theirs[half:])}
    for entry in entries:
        if entry.posterior is not None and entry is not reference:
            ours = scalars(entry.posterior._state)[theirs.columns]
            entry.figures.distances, entry.reference = {None: _distances(ours, theirs)}, reference


def _distances(ours: pd.DataFrame, theirs: pd.DataFrame) -> Distances:
    """Take each figure at its worst parameter, in the reference's sds."""
    sd = theirs.std(ddof=0)
    wasserstein = (ours.quantile(_LEVELS) - theirs.quantile(_LEVELS)).abs().mean() / sd
    ratios = (ours.std(ddof=0) / sd).to_numpy()
    return Distances(
        distance=float(wasserstein.max()),
        shift=float(((ours.mean() - theirs.mean()).abs() / sd).max()),
        spread=float(ratios[np.abs(np.log(ratios + 1e-300)).argmax()]),
    )


def _ranked(entries: Sequence[Entry]) -> list[Entry]:
    """Rank by LOO, and the fits that have none by their distance."""
    if len({len(entry.log_probs) for entry in entries} - {0}) > 1:  # The means do not compare.
        entries = [replace(entry, log_probs=np.empty(0)) for entry in entries]

    def key(entry: Entry) -> tuple[bool, float, float]:
        own = entry.figures.distances.get(None)
        distance = 0.0 if entry.is_reference else own.distance if own else None
        loo = -entry.log_probs.mean() if len(entry.log_probs) else math.inf
        return bool(entry.error), loo, math.inf if distance is None else distance

    best, *_ = ranked = sorted(entries, key=key)
    for entry in ranked:
        if len(entry.log_probs) == len(best.log_probs) > 0:
            gaps, figures = entry.log_probs - best.log_probs, entry.figures
            figures.loo_diff, figures.loo_diff_se = float(gaps.mean()), standard_error(gaps)
            figures.within_noise = -figures.loo_diff <= 2 * figures.loo_diff_se
    return ranked


def _ranking(ranked: Sequence[Entry]) -> Iterator[str]:
    scored = [entry for entry in ranked if len(entry.log_probs)]
    if not scored:
        yield (
            "The fits are ranked by distance, which says nothing of which model is better. LOO "
            "needs a pointwise likelihood, with the same observations in every model."
        )
    else:
        yield f"{scored[0].label} has the best PSIS-LOO log density."
        for within, text in ((False, "beyond noise"), (True, "within noise")):
            paired = [e for e in scored[1:] if e.figures.loo_diff is not None]
            if labels := [e.label for e in paired if e.figures.within_noise == within]:
                yield f"Its lead over {verdict.listed(labels)} is {text}."
        if (scored[0].figures.high_k or 0) > MOST_HIGH:
            yield "Too many of its observations have a high Pareto k to rely on that."
        yield "LOO can tell models apart, but seldom a right posterior from a wrong one."
    yield "Distances are those of the worst parameter, in the reference's posterior sds."


def _recommendation(ranked: Sequence[Entry]) -> list[str]:
    sound = [entry for entry in ranked if standing(entry).verdict == "good"]
    if not sound:
        return ["No method holds up here; the remarks below say what to try."]
    leaders = [entry for entry in sound if entry.figures.within_noise] or sound
    best = min(leaders, key=lambda entry: (entry.is_tempered, not entry.is_reference))
    told = use(best, standing(best).evidence)
    if others := [entry.label for entry in leaders if entry is not best]:
        told.append(f"Also sound: {verdict.listed(others)}.")
    return told
