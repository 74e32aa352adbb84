"""The words of every finding: what was seen, its likeliest cause, and a remedy.

Each is a `str.format` template. A field is one of the finding's figures or, failing that, one of
the `_PHRASES` at the end. Saved fits hold codes and figures, so renaming either takes a migration.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

Scope = Literal["method", "model", "data"]
"""What is most likely at fault."""
Affects = Literal["away", "bands", "predictions"]
"""The function's bands away from the data, those near the data too, or predictions as well."""


class Description(NamedTuple):
    scope: Scope
    affects: Affects
    template: str


CATALOGUE: dict[str, Description] = {}


def _describe(scope: Scope, affects: Affects, /, **templates: str) -> None:
    CATALOGUE.update({code: Description(scope, affects, text) for code, text in templates.items()})


_SEED_EFFECTS = (
    "Near the data, another seed would move a prediction by about {shift:.2f} of its epistemic sd, "
    "and that sd by about {stretch:.0%}. In gaps and beyond the data, expect {shift_away:.2f} and "
    "{stretch_away:.0%}, or more if every chain missed a mode."
)
_DIVERGED = ", so part of the posterior may be missed. Take smaller steps{with_setting}."
_FUNNEL = " In a hierarchical model, a non-centred parametrisation usually cures this."
_NOT_FINITE = "Some predictions are not finite. Check the data's scale, "
_COLLAPSED = "The fit has collapsed to a near constant. "
_STRUCTURE = (
    "The residuals have structure {where}: about {share:.0%} of what the fit calls noise can be "
    "predicted (p {p_value}). "
)
_FAILED = (
    "A predictive check failed ({check}): the rows give {observed:{form}}, and the fit expects "
    "{expected:z{form}}. "
)
_WEIGHTS_REPEAT = _FAILED + (
    "A weight counts as that many identical rows, each of them new evidence. So the bands are too "
    "narrow, and a network interpolates. "
)
_EXPOSURE = _FAILED + "The targets do not follow the exposure or offset as assumed. "
_LENGTH = "after {segments} times the sampler's usual draws"

# The chains of a fit of X and y, judged in function space.
_describe(
    "method",
    "predictions",
    too_short="The chains are too short to check, or never moved.",
    stuck="{chains_are} stuck in a worse mode, up to {shortfall:.2f} nats a row below chain "
    "{best}. Go on from the other chains, with fit(..., start=posterior).",
    converging="The chains have not mixed, and are still converging: R-hat is {r_hat:.2f} at the "
    "data, and their second halves fit better by {gain:.2f} nats a row. Intervals are then usually "
    "too wide, and predictions less sharp than they could be. {more_warmup}",
)
_describe(
    "method",
    "bands",
    few_chains="The chains have not mixed (R-hat {r_hat:.2f} at the data), and are too few to span "
    "the modes, so the bands may be too narrow. {more_chains}",
    several_modes="The chains have settled in different modes (R-hat {r_hat:.2f} at the data). "
    "That needs no remedy: with known truths, such a mixture's intervals and its bands near the "
    "data held their level.",
    unmixed="The chains have not mixed: R-hat {r_hat:.2f} (at worst {worst:.2f}), ESS {ess:.0f}. "
    + _SEED_EFFECTS
    + " {more_draws_or_narrower_prior}",
    chains_differ="The chains differ somewhat. " + _SEED_EFFECTS,
    seed_effects=_SEED_EFFECTS,
    interpolating="{chains_are} close to interpolating the training rows, unlike the rest. That "
    "may be fitted noise; the predictions allow for both readings.",
    divergences="{share:.0%} of the draws met a divergence" + _DIVERGED,
    steps_undone="{share:.1%} of the steps diverged and were undone" + _DIVERGED,
)
_describe(
    "method",
    "away",
    apart_away="Away from the data the chains disagree (R-hat {r_hat:.2f}), so the bands there "
    "depend on the seed, and often miss the truth.",
)

# The parameters of a fit of model(**data).
_describe(
    "method",
    "predictions",
    draws_not_finite="Some draws are not finite. Check the priors' scales.",
    parameters_unmixed="The chains have not mixed: {signs_of_poor_mixing}. {more_draws}",
    parameters_unidentified="The chains have not mixed: {signs_of_poor_mixing}. {more_draws} If "
    "that does not help, the posterior has a funnel or several modes, or its parameters are not "
    "identified, as a network's weights and a mixture's labels are not. fit(model, X, y) judges "
    "such a model by its predictions.",
    parameters_diverged="{count} of {draws} draws met a divergence" + _DIVERGED + _FUNNEL,
    low_bfmi="The energy changes too slowly (E-BFMI {bfmi:.2f}, under {bound}), so the tails may "
    "be missed." + _FUNNEL,
    unstable_steps="{share:.1%} of the steps were far too long for where they were taken, as in "
    "the neck of a funnel. Without a Metropolis correction, the chains then visit such a region "
    "too seldom, even if they agree." + _FUNNEL,
    no_mode="The optimiser did not end at a mode. A hierarchical model often has none, since its "
    "density grows without bound as a scale falls to 0. Use NUTS.",
    poor_approximation="The approximation is far from the posterior: its importance ratios have a "
    "Pareto k of {k:.2f}, over {bound:.1f}. Use NUTS.",
)

# An optimiser of the ELBO.
_describe(
    "method",
    "predictions",
    not_converged="The fit has not converged: after {steps:,} steps the ELBO still has a slope of "
    "{slope:.2f} nats for each sd, so its means and sds may be far off. Take steps={more}.",
)

# How the method was run, and what was done to its draws.
_describe(
    "method",
    "bands",
    verbatim="{text}",  # A method's own `notes` and `problems`.
    tempered="The {option} is {value:g}, so this posterior is tempered.",
    prior="These are draws from the prior: nothing was learned from the data.",
    goal_reached=f"The goal was reached {_LENGTH}.",
    goal_missed="The budget of {seconds:g} s ended " + _LENGTH + ": {unmet_goals}.",
    budget_spent=f"The budget ended {_LENGTH}.",
    thinned="Thinned to {draws:,} draws, which adds an error of about {error:.2f} epistemic sds to "
    "a mean, and as much to that sd. The figures are of all the draws.",
    few_draws="Fewer than {enough} draws may well understate the function's uncertainty, and fewer "
    "than {for_new_levels} leave out that of an unseen level. Keep more.",
)

# The fitted function.
_describe(
    "method",
    "predictions",
    optimiser_diverged=_NOT_FINITE + "or lower the learning rate.",
    collapsed=_COLLAPSED + "Either the inputs say nothing about the target, or the method missed "
    "it: compare with a sampler.",
    tempered_misfit="The fit does not reproduce the rows, most likely because it is tempered "
    "({tempering}). To check the model itself, fit it without tempering.",
    underfitted=_STRUCTURE + "The method has most likely underfitted: compare with a sampler.",
)
_describe(
    "model",
    "predictions",
    undefined=_NOT_FINITE + "and that the model is defined over the whole range of the inputs.",
    outside_support="Under {share:.0%} of the draws, site {site!r} observes a value outside its "
    "support, where torch's log_prob is not -inf. Correct the value or, if the support depends on "
    "a parameter, bound that parameter's prior so that every observation is possible.",
    missing_term=_STRUCTURE + "Your model most likely lacks {term}, or else the fit has missed a "
    "mode.",
    nonlinear=_STRUCTURE + "A linear model cannot follow it. Add a hidden layer, or {features} as "
    "columns.",
    against_monotone="The rows go against `monotone`: the target {trend} along {column!r}, by "
    "{z:.0f} standard errors, where the model may not. Check the sign, or lift the constraint.",
    missed_pattern=_STRUCTURE + "Most chains have missed it. Give the model {features} as further "
    "columns.",
)
_describe(
    "model", "bands", hinge="The hinge is a pseudo-likelihood: its scores are not probabilities."
)
_describe(
    "data",
    "predictions",
    no_signal=_COLLAPSED + "The inputs most likely say too little about the target for this model "
    "to find. Check that the rows of X and y are paired, and that the prior allows a large enough "
    "effect.",
)
_describe(
    "data",
    "bands",
    weak_signal="The signal is weak: the {rows} rows determine only about {parameters:.0f} "
    "parameters, so the network is hardly more flexible than a linear model. Its bands are too "
    "narrow if the truth has curves or interactions that the noise hides. Only more rows can show "
    "them.",
)

# Failed predictive checks. Each has the check's name among its figures, as `check`.
_describe(
    "model",
    "predictions",
    wrong_likelihood=_FAILED + "The likelihood does not suit these targets. {other_likelihoods}",
    likelihood_or_method=_FAILED + "Unless the method stopped short, the likelihood is to blame. "
    "{other_likelihoods}",
    piled_at_bound=_FAILED + "The targets pile up at {bound:g}. If that is the limit of what could "
    "be measured, pass censored={side} * (y == {bound:g}).",
    percentages=_FAILED + "The targets look like percentages that pile up near 100. Divide them by "
    '100, keep them strictly between 0 and 1, and use likelihood="beta" (likelihoods.Beta).',
    varying_effects=_FAILED + "Rows of one level of {group!r} err together, though it is an input, "
    "so the bands are too narrow. The other inputs' effects most likely differ between its levels: "
    "take them out of `linear`, and give the model a hidden layer. If the rows are a time series, "
    "add the previous row's target as an input.",
    stiff_mean=_FAILED + "The model's mean cannot follow the rows: {more_flexible}, or widen its "
    "prior. {other_likelihoods}",
    exposure=_EXPOSURE + "Add the offset, or the exposure's logarithm, to X as an input too.",
    exposure_of_zeros=_EXPOSURE + 'With likelihood=likelihoods.Hurdle("gamma", link="poisson"), '
    "it acts on the zeros too.",
    correlated_targets=_FAILED + "The model takes their noise as independent, so joint samples and "
    "sums of the targets are wrong, though each one's own intervals may hold. For Gaussian noise, "
    'use likelihood="multivariate_gaussian". Otherwise fit the sum that you need as a target, or '
    "fit one target with the other as an input.",
    non_gaussian_targets=_FAILED + "Unless the method stopped short of their correlation, their "
    "noise is far from Gaussian. Use a sampler, or transform the targets.",
)
_describe(
    "data",
    "predictions",
    serial_correlation=_FAILED + "Neighbouring rows err together, as in a time series or within "
    "groups, so they say less than independent rows would. The bands are too narrow, most of all "
    "in a forecast. Add the previous row's target, or the group, as an input. If the rows were "
    "merely sorted by something that involves the target, shuffle them.",
    duplicates=_FAILED + "The table holds duplicate rows. Each counts as new evidence, so the "
    "bands are too narrow, and a network interpolates. Drop them, as by drop_duplicates().",
    weights_repeat=_WEIGHTS_REPEAT + 'For survey weights, pass weight_type="sampling", and for '
    'inverse variances "precision". For rates, fit totals with `exposure`.',
    weights_are_trials=_WEIGHTS_REPEAT + "For proportions that are weighted by their trials, fit "
    'the successes with `trials`, or use likelihood="bernoulli". For survey weights, pass '
    'weight_type="sampling".',
)

# A network's training health.
_describe(
    "method",
    "predictions",
    saturated="{share:.0%} of {layer} is saturated, and barely learns. {any_remedy}",
    large_preactivations="The pre-activations of {layer} are large, {size:.3g} each. {any_remedy}",
    dead="{share:.0%} of {layer} is dead, which matters only if the fit is poor. {any_remedy}",
    fading="The {signal}s fade in {layer}, to under 1/{factor:g} of their variance in {largest}. "
    "{any_remedy}",
    steep="The density is so steep that gradient steps must stay below {step:.1g}. {any_remedy}",
    ill_conditioned="The curvature is ill conditioned, so first-order steps crawl. {any_remedy}",
)
_HEALTH_REMEDIES = {
    "standardise": "standardise the inputs, with standardize=True",
    "whiten": "pass whiten=True",
    "noise": "check that a fixed noise is not too small",
    "narrow": "narrow the prior",
    "widen": "widen the prior",
    "slower": "lower the learning rate",
    "tanh": "try tanh",
    "sampler": "compare with a sampler",
    "shallower": "use fewer layers",
    "skip": 'pass skip="all"',
}

# Conclusions and forecasts. These are raised as warnings, and are no part of a diagnosis.
_describe(
    "model",
    "predictions",
    forecast="{later:,} of the {rows:,} rows to predict come after the training rows in "
    "{column!r}, and this forecast's intervals are probably too narrow. The targets are serially "
    "correlated, so errors persist, but the model takes them as independent. Fit the change from "
    "one row to the next and add up samples of it, or use a time-series model. To measure the real "
    "error, compare with shuffle=False.",
    unobserved_tail="This result rests on the unobserved tail. The censored rows say little of "
    "targets {side} {end:.4g}, so the likelihood's shape decides it, and another likelihood may "
    "disagree. Use above=t for the probability of exceeding t{or_cap}, with t between {low:.4g} "
    "and {high:.4g}.",
    shrunk_effect="The prior learns how much {column!r} matters, so it may have shrunk this effect "
    "towards none, and its interval with it. That helps predictions, but biases an estimate. For "
    "an unshrunk one, fit with MLP(linear=[{column!r}]){not_monotone}.",
    shrunk_among_groups="The prior learns how much {column!r} matters, so it may have shrunk this "
    "effect a little towards none. Its interval allows for the effect differing between the levels "
    "of {group!r}, which that of a `linear` column would not.",
    heaped_column="{share:.0%} of the rows have {column!r} at {value:g}. Such rows fix the "
    "network's value there, but not its derivative, so this slope may differ from the change "
    "between two values. Use `contrast` for that.",
    warped_coefficients="The likelihood is Warped, so these coefficients are of log(y - low + "
    "width), and not of y. For the target's own units, use `slope` or `contrast`, or fit with "
    'likelihood="gaussian".',
)
_describe(
    "data",
    "predictions",
    precisions_absent="`{option}` depends on each row's noise, and X has no precision weights, so "
    "every row gets a weight of {weight:.3g}. To use their own, fit with weights= as the name of a "
    "column, and keep that column in X.",
)

# Files before format 4 hold only the words.
_describe("method", "away", saved_away="{text}")
_describe("method", "predictions", saved_method="{text}")
_describe("model", "predictions", saved_model="{text}")


def in_words(code: str, figures: Mapping[str, Any]) -> str:
    return CATALOGUE[code].template.format_map(_Fields(figures)).strip()


class _Fields(dict[str, Any]):
    def __missing__(self, name: str) -> str:
        return _PHRASES[name](self)


def _chains_are(chains: Sequence[int]) -> str:
    names = ", ".join(map(str, chains))
    return f"Chains {names} are" if len(chains) > 1 else f"Chain {names} is"


def _signs_of_poor_mixing(signs: Sequence[tuple[str, str, float, float]]) -> str:
    templates = {
        "r_hat": "R-hat is {1:.3f} for {0}, over {2}",
        "ess": "the bulk ESS is {1:.0f} for {0}, under {2}",
        "ess_tail": "the tail ESS is {1:.0f} for {0}, under {2}",
    }
    return "; ".join(templates[statistic].format(*rest) for statistic, *rest in signs)


def _features(figures: _Fields) -> str:
    if figures["input"] is None:
        return "products of inputs"
    if figures["is_indicator"]:
        return "indicators of that input's levels (pandas.get_dummies)"
    return "splines of that input (scikit-learn's SplineTransformer)"


def _other_likelihoods(figures: _Fields) -> str:
    options, hints = figures["options"], figures["hints"]
    if "dependent trials" in hints:
        return (
            "A row's trials may not be independent, or share one probability. Add the group that "
            "they have in common as an input; or fit the share of successes with "
            'likelihood="beta"; or, if they are rare, "negative_binomial" with the trials as '
            "`exposure`."
        )
    if not options:
        return ""
    if "own model" in hints:
        kinds = " or ".join(options).replace("_", " ")
        return f"Try another distribution at the observed site, such as {kinds}."
    if (target := figures["target"]) is not None:
        return f"In a dict of likelihoods by column, for {target!r}, try {' or '.join(options)}."
    further = {
        "exposure": " If the offset is the log of an exposure, pass `exposure` instead.",
        "trials": ' For successes out of a known number, pass `trials`, for "binomial".',
    }
    listed = " or ".join(f"likelihood={option}" for option in options)
    return f"Try {listed}." + "".join(further[hint] for hint in hints)


def _any_remedy(names: Sequence[str]) -> str:
    advice = ", or ".join(_HEALTH_REMEDIES[name] for name in names)
    return f"{advice[0].upper()}{advice[1:]}."


def _remedy_or(general: str) -> Callable[[_Fields], str]:
    """Prefer the method's own advice on mixing, which is the figure `remedy`."""
    return lambda f: f["remedy"] or general.format_map(f)


_PHRASES: dict[str, Callable[[_Fields], str]] = {
    "chains_are": lambda f: _chains_are(f["chains"]),
    "with_setting": lambda f: f", with {f['setting']}" if f["setting"] else "",
    "more_warmup": _remedy_or("Take several times the `warmup`."),
    "more_chains": _remedy_or("Run more chains, as in chains={enough}."),
    "more_draws": _remedy_or("Take more `warmup` and `draws`."),
    "more_draws_or_narrower_prior": _remedy_or(
        "Take more `warmup` and `draws`. If R-hat stays high, the posterior has several modes, and "
        "a narrower prior can rule some out."
    ),
    "signs_of_poor_mixing": lambda f: _signs_of_poor_mixing(f["signs"]),
    "unmet_goals": lambda f: "; ".join("{} is {:.4g}, not {:g}".format(*g) for g in f["unmet"]),
    "where": lambda f: (
        "among neighbouring rows" if f["input"] is None else f"along the input {f['input']!r}"
    ),
    "p_value": lambda f: "< 0.001" if f["p"] < 0.001 else f"= {f['p']:.1g}",
    "term": lambda f: "an interaction" if f["input"] is None else "a term in that input",
    "features": _features,
    "more_flexible": lambda f: "add a hidden layer" if f["is_linear"] else "make it more flexible",
    "other_likelihoods": _other_likelihoods,
    "any_remedy": lambda f: _any_remedy(f["remedies"]),
    "or_cap": lambda f: ", or cap=t for the restricted mean" if f["side"] == "above" else "",
    "not_monotone": lambda f: ", in place of `monotone`" if f["is_monotone"] else "",
}
