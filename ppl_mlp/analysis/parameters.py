"""Whether to trust a fit of ``model(**data)``, judged on its parameters.

The bounds are Stan's (Vehtari et al. 2021, Betancourt 2016).
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_mlp.analysis import arviz_compat
from ppl_mlp.analysis.diagnosis import Diagnosis, remedies_of, stats_of
from ppl_mlp.analysis.loo import highest_k
from ppl_mlp.data.checks import Floats
from ppl_mlp.density import Target
from ppl_mlp.density.joint_program import JointProgram
from ppl_mlp.findings import Finding
from ppl_mlp.inference.curvature.gauss_newton import negative_hessian
from ppl_mlp.inference.method import Method, Remedies
from ppl_mlp.inference.results import Linearized, LowRank
from ppl_mlp.prediction.state import FitState

_GOOD_R_HAT, _USABLE_R_HAT = 1.01, 1.1
_GOOD_ESS, _USABLE_ESS = 400, 50
_GOOD_BFMI, _USABLE_DIVERGENCES = 0.3, 0.01
_FEWEST_DRAWS, _MOST_OF_A_SITE, _LARGEST_HESSIAN = 8, 1000, 300
"""The last two bound the time: the values of one site that are judged, and a matrix's side."""
_CHECKED_DRAWS = 100
_MOST_UNSTABLE = 1e-3
"""This bound is ours. MCLMC's share of unstable steps is about 4e-3 on the centred eight schools,
where it misses half of the neck, and 2e-4 on the non-centred ones, where it is right.
"""
_NEAR_A_MODE = 0.5
"""A Newton step from a mode gains less than this many nats, which is a move of one sd."""


def diagnose_parameters(state: FitState, method: Method | None) -> Diagnosis:
    approximation, program = state.approximation, cast(JointProgram, state.program)
    stats, found = stats_of(approximation), list[Finding]()
    each = None
    figures: Any = {}
    if not all(values.isfinite().all() for values in state.parameters.values()):
        found.append(Finding.fault("draws_not_finite", grave=True))
    elif approximation.kind == "chains":
        each = by_parameter(state)
        found += _of_divergences(stats, remedies_of(method))
        found += _of_mixing(each, remedies_of(method))
        found += _of_energy(stats)
        found += _of_unstable_steps(stats)
    elif approximation.kind != "prior":
        target = Target(program, program.data)
        if approximation.kind == "points" or isinstance(approximation, Linearized | LowRank):
            # SWAG's mean is only near the mode, as a draw would be.
            slack = program.dim if isinstance(approximation, LowRank) else 0
            with target.tempered(approximation.temperature):
                found += _of_the_mode(target, approximation.typical()[0], _NEAR_A_MODE + slack)
        if not (found or approximation.problems) and (log_q := approximation.log_q()) is not None:
            with target.tempered(approximation.temperature):
                found += _of_the_approximation(target, program, state.positions, log_q.flatten())
    if approximation.kind != "prior":
        some = state.positions[:: math.ceil(state.draws / _CHECKED_DRAWS)]
        found[:0] = [
            Finding.fault("outside_support", grave=True, site=name, share=share)
            for name, share in program.impossible(some).items()
        ][:1]
    if each is not None and len(each):
        figures = _summary(each).to_dict()
        del figures["ess_tail"]
        by_site = each.groupby(level="site", sort=False)
        figures["table"] = pd.DataFrame({site: _summary(own) for site, own in by_site}).T
    return Diagnosis.of(approximation, found, _of_parameters=True, **figures)


def scalars(state: FitState) -> pd.DataFrame:
    """Tabulate the draws, with a column for each parameter, under its site and its own name."""
    columns = {}
    for site, values in state.parameters.items():
        flat, indices = (
            values.reshape(len(values), -1).double().numpy(),
            np.ndindex(values.shape[1:]),
        )
        for i, index in enumerate(indices):
            if i % math.ceil(flat.shape[1] / _MOST_OF_A_SITE) == 0:
                columns[site, f"{site}{list(index) or ''}"] = flat[:, i]
    return pd.DataFrame(columns).rename_axis(columns=["site", "parameter"])


def by_parameter(state: FitState) -> pd.DataFrame:
    """Tabulate R-hat and the bulk and tail ESS of each parameter that varies."""
    draws, shape = scalars(state), state.approximation.shape
    draws = draws.loc[:, (draws.max() > draws.min()) & (shape[1] >= _FEWEST_DRAWS)]
    if draws.empty:
        return pd.DataFrame()
    traces: Floats = draws.to_numpy().T.reshape(-1, *shape)
    r_hat, bulk = arviz_compat.r_hat_and_ess(traces)
    ess = {"ess": bulk, "ess_tail": arviz_compat.tail_ess(traces)}
    table = pd.DataFrame(ess, draws.columns).fillna(0.0)
    return table.assign(r_hat=np.nan_to_num(r_hat, nan=99, posinf=99))


def _summary(each: pd.DataFrame) -> pd.Series:
    r_hat, ess = each["r_hat"], each["ess"]
    return pd.Series(
        [r_hat.median(), r_hat.max(), ess.median(), ess.min(), each["ess_tail"].min()],
        ["r_hat", "r_hat_worst", "ess", "ess_worst", "ess_tail"],
    )


def _of_mixing(each: pd.DataFrame, remedies: Remedies) -> Iterator[Finding]:
    if each.empty:
        yield Finding.fault("too_short", grave=True)
        return
    each, signs = each.droplevel("site"), []
    if (r_hat := each["r_hat"].max()) > _GOOD_R_HAT:
        signs.append(("r_hat", each["r_hat"].idxmax(), r_hat, _GOOD_R_HAT))
    for column in ("ess", "ess_tail"):
        if (ess := each[column].min()) < _GOOD_ESS:
            signs.append((column, each[column].idxmin(), ess, _GOOD_ESS))
    if signs:
        grave = r_hat > _USABLE_R_HAT or each[["ess", "ess_tail"]].min().min() < _USABLE_ESS
        code = "parameters_unidentified" if grave else "parameters_unmixed"
        yield Finding.fault(code, grave=grave, signs=signs, remedy=remedies.more_mixing)


def _of_divergences(stats: Mapping[str, Tensor], remedies: Remedies) -> Iterator[Finding]:
    diverging = stats.get("diverging", torch.zeros(1)).bool()
    if count := int(diverging.sum()):
        draws, setting = diverging.numel(), remedies.smaller_steps
        grave = count > _USABLE_DIVERGENCES * draws
        yield Finding.fault(
            "parameters_diverged", grave=grave, count=count, draws=draws, setting=setting
        )


def _of_energy(stats: Mapping[str, Tensor]) -> Iterator[Finding]:
    energy = stats.get("energy", torch.zeros(1, 1)).double()
    if energy.shape[1] < _FEWEST_DRAWS:
        return
    if (bfmi := float((energy.diff().square().mean(1) / energy.var(1)).min())) < _GOOD_BFMI:
        yield Finding.fault("low_bfmi", bfmi=bfmi, bound=_GOOD_BFMI)


def _of_unstable_steps(stats: Mapping[str, Tensor]) -> Iterator[Finding]:
    """Look for a region that is too stiff for the step size of an unadjusted sampler.

    There NUTS diverges. MCLMC gains energy and is thrown back out, usually with an error too small
    to count as a divergence. Every chain is turned back alike, so R-hat and ESS look sound.
    """
    if (share := float(stats.get("unstable_share", torch.zeros(1)).mean())) > _MOST_UNSTABLE:
        yield Finding.fault("unstable_steps", share=share)


def _of_the_mode(target: Target, position: Tensor, gain: float) -> Iterator[Finding]:
    if target.dim > _LARGEST_HESSIAN:
        return
    position = position.to(target.program.output_dtype)
    gradient = target.precise_value_and_grad(position)[1].double()
    root, failed = torch.linalg.cholesky_ex(negative_hessian(target, position))
    if failed or not gradient @ torch.cholesky_solve(gradient[:, None], root) / 2 < gain:
        yield Finding.fault("no_mode", grave=True)


def _of_the_approximation(
    target: Target, program: JointProgram, positions: Tensor, log_q: Tensor
) -> Iterator[Finding]:
    """Judge by the tail of the importance ratios (Yao et al. 2018)."""
    if len(positions) < 100:
        return
    log_prior, log_likelihood = program.log_densities(positions)
    log_ratios = (log_prior + log_likelihood / target.temperature - log_q).nan_to_num(-1e30).numpy()
    if log_ratios.std() < 0.1:  # It is all but exact, and there is no tail to fit.
        return
    k = float(np.nan_to_num(arviz_compat.smoothed_log_weights(log_ratios[None], 1.0)[1][0], nan=99))
    if k > (bound := highest_k(len(positions))):
        # From a k of 1 the ratios have no mean.
        yield Finding.fault("poor_approximation", grave=k > 1, k=k, bound=bound)
