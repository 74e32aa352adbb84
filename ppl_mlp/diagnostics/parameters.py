"""Whether to trust a fit of ``model(**data)``, judged on its parameters.

The bounds are Stan's (Vehtari et al. 2021, Betancourt 2016).
"""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_mlp.density import Target
from ppl_mlp.density.functions.joint import JointProgram
from ppl_mlp.diagnostics import arviz_compat
from ppl_mlp.diagnostics.diagnosis import Diagnosis, remedies_of, stats_of
from ppl_mlp.diagnostics.loo import highest_k
from ppl_mlp.findings import Finding
from ppl_mlp.inference.curvature.gauss_newton import negative_hessian
from ppl_mlp.inference.method import Method, Remedies
from ppl_mlp.inference.results import Approximation, Linearized, LowRank
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows.frames import Floats

_GOOD_R_HAT, _USABLE_R_HAT = 1.01, 1.1
_GOOD_ESS, _USABLE_ESS = 400, 50
_GOOD_BFMI, _USABLE_DIVERGENCES = 0.3, 0.01
_FEWEST_DRAWS, _MOST_OF_A_SITE, _LARGEST_HESSIAN = 8, 1000, 300
"""The last two bound the time: the values of one site that are judged, and a matrix's side."""
_CHECKED_DRAWS = 100
_MOST_UNSTABLE = 1e-3
"""This bound is ours. MCLMC's share of unstable steps is 3e-3 to 6e-3 on the centred eight
schools, where it misses half of the neck, and under 7e-4 on the non-centred ones.
"""
_NEAR_A_MODE = 0.5
"""A Newton step from a mode gains less than this many nats, which is a move of one sd."""


def diagnose_parameters(state: FitState, method: Method | None) -> Diagnosis:
    approximation, program = state.approximation, cast(JointProgram, state.program)
    stats, remedies, found = stats_of(approximation), remedies_of(method), list[Finding]()
    figures: Any = {}
    if approximation.kind != "prior":
        some = state.positions[:: math.ceil(state.draws / _CHECKED_DRAWS)]
        for name, share in islice(program.impossible(some).items(), 1):
            found.append(Finding.fault("outside_support", grave=True, site=name, share=share))
    if not all(values.isfinite().all() for values in state.parameters.values()):
        found.append(Finding.fault("draws_not_finite", grave=True))
    elif approximation.kind == "chains":
        each = by_parameter(state)
        found += [*_of_divergences(stats, remedies), *_of_mixing(each, remedies)]
        found += [*_of_energy(stats), *_of_unstable_steps(stats)]
        if len(each):
            figures = _summary(each).drop("ess_tail").to_dict()
            by_site = each.groupby(level="site", sort=False)
            figures["table"] = pd.DataFrame({site: _summary(own) for site, own in by_site}).T
    elif approximation.kind != "prior":
        target = Target(program, program.data)
        with target.tempered(approximation.temperature):
            found += list(_of_the_mode(target, approximation)) or _of_the_ratios(target, state)
    return Diagnosis.of(approximation, found, _of_parameters=True, **figures)


def scalars(state: FitState) -> pd.DataFrame:
    """Tabulate the draws, with a column for each parameter, under its site and its own name."""
    columns = {}
    for site, values in state.parameters.items():
        flat = values.reshape(len(values), -1).double().numpy()
        for i, index in enumerate(np.ndindex(values.shape[1:])):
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
        figures = {"count": count, "draws": diverging.numel(), "setting": remedies.smaller_steps}
        grave = count > _USABLE_DIVERGENCES * diverging.numel()
        yield Finding.fault("parameters_diverged", grave=grave, **figures)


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


def _of_the_mode(target: Target, found: Approximation) -> Iterator[Finding]:
    """Test that a method which is centred on a mode has found one."""
    is_at_a_mode = found.kind == "points" or isinstance(found, Linearized | LowRank)
    if not is_at_a_mode or target.dim > _LARGEST_HESSIAN:
        return
    # SWAG's mean is only near the mode, as a draw would be.
    gain = _NEAR_A_MODE + (target.dim if isinstance(found, LowRank) else 0)
    position = found.typical()[0].to(target.program.output_dtype)
    gradient = target.precise_value_and_grad(position)[1].double()
    root, failed = torch.linalg.cholesky_ex(negative_hessian(target, position))
    if failed or not gradient @ torch.cholesky_solve(gradient[:, None], root) / 2 < gain:
        yield Finding.fault("no_mode", grave=True)


def _of_the_ratios(target: Target, state: FitState) -> Iterator[Finding]:
    """Judge an approximation by the tail of its importance ratios (Yao et al. 2018)."""
    positions, log_q = state.positions, state.approximation.log_q()
    if log_q is None or state.approximation.problems or len(positions) < 100:
        return
    log_prior, log_likelihood = cast(JointProgram, state.program).log_densities(positions)
    log_q = log_q.flatten()
    log_ratios = (log_prior + log_likelihood / target.temperature - log_q).nan_to_num(-1e30).numpy()
    if log_ratios.std() < 0.1:  # It is all but exact, and there is no tail to fit.
        return
    k = float(np.nan_to_num(arviz_compat.smoothed_log_weights(log_ratios[None], 1.0)[1][0], nan=99))
    if k > (bound := highest_k(len(positions))):
        # From a k of 1 the ratios have no mean.
        yield Finding.fault("poor_approximation", grave=k > 1, k=k, bound=bound)
