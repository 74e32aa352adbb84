"""What a failed predictive check most likely means, and what to do about it."""

import numpy as np

from ppl_mlp.analysis.checks.replicates import Column
from ppl_mlp.analysis.checks.statistics import Cause
from ppl_mlp.models.likelihoods import (
    LIKELIHOODS,
    Binomial,
    Gamma,
    Hurdle,
    Likelihood,
    LocationScale,
    MultivariateGaussian,
    Tasks,
)
from ppl_mlp.prediction.state import FitState


def explain(cause: Cause, column: Column, state: FitState) -> str:
    match cause:
        case "repeats":
            return _repeats(column, state)
        case "likelihood":
            advice = _other_likelihoods(column, state)
            if state.approximation.kind == "chains":
                return f"The likelihood does not suit these targets. {advice}"
            return f"Unless the method stopped short, the likelihood is to blame. {advice}"
        case "exposure":
            remedy = "Add the offset, or the exposure's logarithm, to X as an input too."
            own = _own_likelihood(column, state)
            if isinstance(own, Hurdle) and own.link == "logit" and not _are_whole(column):
                remedy = f"With likelihood={_hurdle('gamma', 'poisson')}, it acts on the zeros too."
            return f"The targets do not follow the exposure or offset as assumed. {remedy}"
        case "time":
            return (
                "Neighbouring rows err together, as in a time series or within groups, so they say "
                "less than independent rows would. The bands are too narrow, most of all in a "
                "forecast. Add the previous row's target, or the group, as an input. If the rows "
                "were merely sorted by something that involves the target, shuffle them."
            )
        case "targets" if isinstance(state.likelihood, MultivariateGaussian):
            return (
                "Unless the method stopped short of their correlation, their noise is far from "
                "Gaussian. Use a sampler, or transform the targets."
            )
        case "targets":
            return (
                "The model takes their noise as independent, so joint samples and sums of the "
                "targets are wrong, though each one's own intervals may hold. For Gaussian noise, "
                'use likelihood="multivariate_gaussian". Otherwise fit the sum that you need as a '
                "target, or fit one target with the other as an input."
            )
    network = state.program.network
    flexible = "add a hidden layer" if network and not network.depth else "make it more flexible"
    others = f" {_other_likelihoods(column, state)}" if column.kind == "number" else ""
    return f"The model's mean cannot follow the rows: {flexible}, or widen its prior.{others}"


def _repeats(column: Column, state: FitState) -> str:
    if state.data.weight is None or state.encoding.rows.weight_type != "frequency":
        return (
            "The table holds duplicate rows. Each counts as new evidence, so the bands are too "
            "narrow, and a network interpolates. Drop them, as by drop_duplicates()."
        )
    remedy = (
        'For survey weights, pass weight_type="sampling", and for inverse variances "precision". '
        "For rates, fit totals with `exposure`."
    )
    if column.kind == "number" and column.observed.min() >= 0 and column.observed.max() <= 1:
        remedy = (
            "For proportions that are weighted by their trials, fit the successes with `trials`, "
            'or use likelihood="bernoulli". For survey weights, pass weight_type="sampling".'
        )
    return (
        "A weight counts as that many identical rows, each of them new evidence. So the bands are "
        f"too narrow, and a network interpolates. {remedy}"
    )


def _other_likelihoods(column: Column, state: FitState) -> str:
    """Name the likelihoods that suit the observed values, apart from the one that failed."""
    y, own = column.observed, _own_likelihood(column, state)
    if isinstance(own, Binomial):
        return (
            "A row's trials may not be independent, or share one probability. Add the group that "
            "they have in common as an input; or fit the share of successes with "
            'likelihood="beta"; or, if they are rare, "negative_binomial" with the trials as '
            "`exposure`."
        )
    has_precision = column.rows.batch.precision is not None
    if y.min() < 0 or (column.rows.censored < 0).any() or has_precision:
        names = ["student_t", "heteroscedastic"]
    elif column.rows.censored.any() and y.min() > 0:
        names = ["weibull", "log_normal"]
    elif _are_whole(column):
        names = ["negative_binomial", "hurdle" if y.min() == 0 else "log_normal"]
    elif y.min() == 0:
        names = ["hurdle"]
    elif column.sd > 0.3 * y.mean():
        names = ["gamma", "log_normal"]
    else:
        names = ["student_t", "heteroscedastic"]
    if y.min() > 0 and y.max() < 1 and not has_precision:
        names = ["beta", *names]
    if own is None:
        names = [names[0], "beta-binomial"] if names[0] == "negative_binomial" else names
        kinds = " or ".join(name.replace("_", " ") for name in names)
        return f"Try another distribution at the observed site, such as {kinds}."
    options = [f'"{name}"' for name in names if name != LIKELIHOODS.name_of(own)]
    if "negative_binomial" in names:
        options = [each.replace('"hurdle"', _hurdle("negative_binomial")) for each in options]
    if isinstance(own, Hurdle) and not options:
        options = [_hurdle("log_normal" if isinstance(own.base, Gamma) else "gamma", own.link)]
    if column.name is not None:
        return (
            f"In a dict of likelihoods by column, for {column.name!r}, try {' or '.join(options)}."
        )
    if isinstance(own, LocationScale) and column.rows.batch.offset is not None and y.min() >= 0:
        options[-1] += ". If the offset is the log of an exposure, pass `exposure` instead"
    if "negative_binomial" in names:
        options[-1] += '. For successes out of a known number, pass `trials`, for "binomial"'
    return f"Try {' or '.join(f'likelihood={each}' for each in options)}."


def _hurdle(base: str, link: str = "logit") -> str:
    return f'likelihoods.Hurdle("{base}"' + (")" if link == "logit" else f', link="{link}")')


def _are_whole(column: Column) -> bool:
    return np.allclose(column.observed, column.observed.round(), rtol=0, atol=1e-3)


def _own_likelihood(column: Column, state: FitState) -> Likelihood | None:
    """Return the likelihood of this column, or None for a user's function."""
    if state.program.network is None:
        return None
    own = state.program.network.resolved.likelihood
    if isinstance(own, Tasks):
        return LIKELIHOODS.parse(
            own.likelihoods[list(map(str, own.columns)).index(str(column.name))]
        )
    return own
