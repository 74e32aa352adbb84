"""What a failed predictive check most likely means, and what to do about it."""

from typing import Any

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


def likeliest_cause(cause: Cause, column: Column, state: FitState) -> tuple[str, dict[str, Any]]:
    """Return the code of the finding on a failed check, and the figures that its remedy needs."""
    y, own, network = column.observed, _own_likelihood(column, state), state.program.network
    match cause:
        case "repeats" if (
            state.data.weight is None or state.encoding.rows.weight_type != "frequency"
        ):
            return "duplicates", {}
        case "repeats":
            are_shares = column.kind == "number" and y.min() >= 0 and y.max() <= 1
            return "weights_are_trials" if are_shares else "weights_repeat", {}
        case "likelihood":
            is_sampled = state.approximation.kind == "chains"
            code = "wrong_likelihood" if is_sampled else "likelihood_or_method"
            return code, _other_likelihoods(column, own)
        case "exposure":
            spares_zeros = (
                isinstance(own, Hurdle) and own.link == "logit" and not _are_whole(column)
            )
            return "exposure_of_zeros" if spares_zeros else "exposure", {}
        case "time":
            return "serial_correlation", {}
        case "targets":
            is_modelled = isinstance(state.likelihood, MultivariateGaussian)
            return "non_gaussian_targets" if is_modelled else "correlated_targets", {}
    others = _other_likelihoods(column, own) if column.kind == "number" else {}
    is_linear = network is not None and not network.depth
    return "stiff_mean", {"options": (), "hints": (), "is_linear": is_linear} | others


def _other_likelihoods(column: Column, own: Likelihood | None) -> dict[str, Any]:
    """List the likelihoods that suit the observed values, apart from the one that failed."""
    y = column.observed
    if isinstance(own, Binomial):
        return {"options": (), "hints": ("dependent trials",)}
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
        return {"options": names, "hints": ("own model",)}
    options = [f'"{name}"' for name in names if name != LIKELIHOODS.name_of(own)]
    if "negative_binomial" in names:
        options = [each.replace('"hurdle"', _hurdle("negative_binomial")) for each in options]
    if isinstance(own, Hurdle) and not options:
        options = [_hurdle("log_normal" if isinstance(own.base, Gamma) else "gamma", own.link)]
    has_offset = column.rows.batch.offset is not None
    hints = ["exposure"] if isinstance(own, LocationScale) and has_offset and y.min() >= 0 else []
    hints += ["trials"] if "negative_binomial" in names else []
    return {"options": options, "hints": hints, "target": column.name}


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
