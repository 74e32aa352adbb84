"""A comparison in a few sentences: which method to use, and the answers behind that advice."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from ppl_mlp.comparison.pooling import Pool
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.comparison.standing import Standing, is_usable, is_vouched_for, standing
from ppl_mlp.diagnostics.equivalence import SHIFT, SPREAD
from ppl_mlp.diagnostics.loo import MOST_HIGH
from ppl_mlp.inference.mclmc import MCLMC
from ppl_mlp.inference.sghmc import SGHMC


def recommended(
    ranked: Sequence[Entry], pool: Pool, doubted: Collection[str] = ()
) -> tuple[Entry | None, str]:
    """Choose the quickest of the faithful methods that tie with the best of them.

    Among ties, the fits of `doubted` models come last.
    """
    fits = [entry for entry in ranked if entry.posterior is not None]
    if not fits:
        return None, "No method finished, so none can be recommended."
    if faithful := [entry for entry in fits if standing(entry).verdict == "good"]:
        best = faithful[0]
        # Without test rows, a faithful fit may have no score. It then ties with its own model's.
        alike = (e for e in faithful if pool.kind(e) == pool.kind(best) or e.model == best.model)
        tied = [entry for entry in alike if pool.gap(entry, best).sign >= 0]
        chosen = min(tied, key=lambda entry: (entry.model in doubted, entry.figures.seconds))
        which = "quickest best-scoring" if len(tied) < len(faithful) else "quickest"
        which = "only" if len(faithful) == 1 else which
        deed = "is shown to give the posterior"
        if not is_vouched_for(chosen):
            deed = "passes the known-truth check, which is weaker evidence than a sound reference"
        seconds = chosen.figures.seconds
        told = f"Use {chosen.label} ({seconds:.1f} s): it is the {which} method that {deed}"
        if chosen.model in doubted:
            return chosen, f"{told}. But the model itself is faulted below."
        if any(entry.model in doubted for entry in tied):
            told += ", under a model that is not faulted"
        return chosen, f"{told}."
    usable = [entry for entry in fits if standing(entry).verdict != "unreliable"]
    told = "No method is shown to give the posterior."
    if not usable:
        return None, f"{told} None is fit to use."
    tied = [entry for entry in usable if pool.gap(entry, usable[0]).sign >= 0]
    chosen = min(
        tied,
        key=lambda e: (e.model in doubted, standing(e).verdict != "unchecked", not e.is_reference),
    )
    references = [entry for entry in fits if entry.is_reference and is_usable(entry)]
    step = f"run {references[0].label} longer" if references else "use NUTS as the reference"
    if chosen.figures.truth_coverage is None and chosen.figures.scores:
        step += ", or pass check=True"
    return chosen, f"{told} For predictions alone, use {chosen.label}. To learn more, {step}."


def on_methods(ranked: Sequence[Entry], chosen: Entry | None, pool: Pool) -> Iterator[str]:
    """Say which methods give the posterior, and what each of the others gives up."""
    fits = [entry for entry in ranked if entry.posterior is not None or entry.error]
    groups: dict[str, list[str]] = {}
    for entry in sorted(fits, key=lambda entry: standing(entry).verdict != "good"):
        verdict, reason = standing(entry)
        if verdict == "good" and reason == "gives the posterior":
            if entry.reference is not None:
                reason = f"is within {SHIFT} sd and {SPREAD - 1:.0%} of {entry.reference.label}"
            elif entry.is_reference:
                reason = "is the reference, and is sound"
        elif entry.is_reference:
            reason = f"is the reference, and {reason}"
        gap = pool.gap(entry, chosen) if chosen and not entry.error else None
        if chosen and gap and gap.sign and verdict != "good":
            how = "better" if gap.sign > 0 else "worse"
            reason += f". It predicts {how} than {chosen.label}, by {abs(gap.mean):.2g}"
        groups.setdefault(reason, []).append(entry.label)
    for reason, labels in groups.items():
        yield f"{'Each of ' if len(labels) > 1 else ''}{joined(labels)} {reason}."
    if unadjusted := [e.label for e in fits if isinstance(e.method, MCLMC | SGHMC)]:
        yield f"There is no Metropolis correction in {joined(unadjusted)}."


def on_models(models: Mapping[str, tuple[Entry | None, Standing]]) -> Iterator[str]:
    answers = {"good": "suits the rows", "unchecked": "is unchecked", "rough": "is in doubt"}
    for name, (fit, (verdict, finding)) in models.items():
        answer = answers.get(verdict, "does not suit the rows")
        judged = f", judged by the fit of {fit.label}" if fit else ""
        yield f"The model {name + ' ' if name else ''}{answer}{judged}. {finding}"


def on_scores(ranked: Sequence[Entry], pool: Pool) -> Iterator[str]:
    """Say which fits predict best, with ties as ties."""
    scored = [entry for entry in ranked if len(entry.log_probs) and not entry.error]
    groups = [list(each) for _, each in itertools.groupby(scored, pool.kind)]
    for best, *rest in groups:
        score = "PSIS-LOO" if pool.score == "loo" else "held-out"
        score += " log pseudo-likelihood" if "hinge" in best.figures.measure else " log density"
        tied = [best.label, *(entry.label for entry in rest if entry.figures.within_noise)]
        told = f"{joined(tied)} tie for the best {score}, within noise."
        if len(tied) == 1:
            told = f"{best.label} has {'the best' if rest else 'the only'} {score}."
        if behind := [entry.label for entry in rest if entry.label not in tied]:
            told += f" The lead of {best.label} over {joined(behind)} is beyond noise."
        if pool.score == "loo" and (best.figures.high_k or 0) > MOST_HIGH:
            told += " Too many of its observations have a high Pareto k to rely on that."
        yield told
    if pool.score == "loo" and len(groups) != 1:
        yield "LOO needs a pointwise likelihood, with the same observations in every model."
    elif len(groups) > 1:
        yield "Densities, probability masses and pseudo-likelihoods are ranked apart."


def on_baselines(ranked: Sequence[Entry], chosen: Entry | None, pool: Pool) -> Iterator[str]:
    """Say what the `chosen` fit wins and loses on against each baseline, by paired tests."""
    baselines = [entry for entry in ranked if entry.posterior is None and not entry.error]
    if chosen is None or not baselines:
        return
    signs = {e.label: {k: gap.sign for k, gap in pool.gaps(chosen, e).items()} for e in baselines}
    if not all(signs.values()):
        yield f"No score of {chosen.label} compares with the baselines'."
        return
    if any(own.get("log density", max(own.values())) <= 0 for own in signs.values()):
        told = ["A baseline may serve as well as this model."]
    elif any(-1 in own.values() for own in signs.values()):
        told = ["Whether the model is worth having depends on the score."]
    else:
        told = ["The model is worth having."]
    for label, own in signs.items():
        outcomes = [
            f"{verb} on {joined(names)}"
            for sign, verb in ((1, "wins"), (-1, "loses"), (0, "ties"))
            if (names := [name for name in own if own[name] == sign])
        ]
        told.append(f"Against {label}, {chosen.label} {'; '.join(outcomes)}.")
    yield " ".join(told)


def remarks(ranked: Iterable[Entry]) -> Iterator[str]:
    """Yield all that each method's own diagnosis says of it, for the report."""
    for entry in ranked:
        own = [each.text for each in entry.faults]
        if entry.posterior is not None:
            diagnosis = entry.posterior.diagnose()
            own += diagnosis.notes
            if (entry.figures.high_k or 0) > MOST_HIGH and diagnosis.r_hat is not None:
                own.append("Too many rows have a high Pareto k to rely on its LOO.")
        if failure := entry.figures.check_error:
            own.append(f"The known-truth check could not run: {failure}")
        if own:
            yield f"{entry.label}: {' '.join(own)}"


def joined(labels: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))
