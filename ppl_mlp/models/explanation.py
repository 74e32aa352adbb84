"""Telling the user which likelihood was chosen for a target that is never negative, and why."""

from collections.abc import Mapping

from ppl_mlp.models.likelihoods import LIKELIHOODS, Hurdle, Likelihood, LocationScale, Warped
from ppl_mlp.models.screening import Score

_WORDS = {
    "gamma": "gamma",
    "log_normal": "log-normal",
    "weibull": "Weibull",
    "negative_binomial": "negative binomial",
}
_NOTABLE_BIAS, _NOTABLE_NEGATIVES = 0.03, 0.01


def explain(best: Likelihood, usual: Likelihood, scores: Mapping[Likelihood, Score]) -> str:
    sentences = [f"{_described(best)}."]
    if others := [each for each in scores if each != best]:
        rivals = " or ".join(_name(each) + _fault(scores[each]) for each in others)
        sentences.append(f"On the training rows, it suits the target better than {rivals}.")
    if isinstance(best, LocationScale | Warped):
        sentences.append("No training target is negative, so predictions stop at 0.")
    if best.floored or best != usual:
        sentences.append('To allow negative values: likelihood="heteroscedastic".')
    return " ".join(sentences)


def _name(likelihood: Likelihood) -> str:
    if isinstance(likelihood, Hurdle):
        return f"zeros plus {_name(likelihood._base)}"
    if isinstance(likelihood, Warped):
        return "symmetric noise on a log scale"
    return _WORDS.get(LIKELIHOODS.name_of(likelihood), "symmetric noise")


def _described(likelihood: Likelihood) -> str:
    if not isinstance(likelihood, Hurdle):
        return _name(likelihood)
    falls = " that falls with the exposure" if likelihood.link == "poisson" else ""
    return f"a hurdle, with a chance of exactly 0{falls}, and {_name(likelihood._base)} above 0"


def _fault(score: Score) -> str:
    faults = []
    if abs(bias := score.total - 1) > _NOTABLE_BIAS:
        faults.append(f"total {abs(bias):.0%} too {'high' if bias > 0 else 'low'}")
    if score.negative > _NOTABLE_NEGATIVES:
        faults.append(f"{score.negative:.0%} below 0")
    return f" ({', '.join(faults)})" if faults else ""
