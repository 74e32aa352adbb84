"""The only imports of ArviZ. They are slow, so each waits until it is needed.

Statistics come from `arviz_stats`, whose array interface is the same beside ArviZ 0.23 and 1.x
and loads faster.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppl_mlp.rows.frames import Floats

UNSAMPLED = {"observed_data", "constant_data"}
"""These groups have no chains and no draws."""

_ROWS_FOR_EFFICIENCY = 100


def r_hat_and_ess(traces: Floats) -> tuple[Floats, Floats]:
    """Compute rank-normalised split R-hat and bulk ESS from ``(quantities, chains, draws)``."""
    from arviz_stats.base import array_stats

    halves = traces
    if traces.shape[1] == 1:  # ArviZ wants two chains, so one is compared with itself.
        middle = traces.shape[2] // 2
        halves = np.concatenate([traces[..., :middle], traces[..., -middle:]], axis=1)
    with np.errstate(all="ignore"):
        return array_stats.rhat(halves), array_stats.ess(traces)


def tail_ess(traces: Floats) -> Floats:
    """Compute the lesser ESS of the 5% and 95% quantiles, from ``(quantities, chains, draws)``."""
    from arviz_stats.base import array_stats

    with np.errstate(all="ignore"):
        return array_stats.ess(traces, method="tail", prob=(0.05, 0.95))


def relative_efficiency(log_likelihoods: Floats) -> float:
    """Return PSIS's ``r_eff``: the mean ESS for each draw, of ``(rows, chains, draws)``.

    It is that of the likelihoods, as in the loo package, since a network's weights never mix.
    """
    from arviz_stats.base import array_stats

    some = log_likelihoods[:: max(1, len(log_likelihoods) // _ROWS_FOR_EFFICIENCY)]
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        sizes = array_stats.ess(np.exp(some - some.max((1, 2), keepdims=True)), method="mean")
        return float(np.nan_to_num(np.nanmean(sizes) / some[0].size, nan=1.0))


def smoothed_log_weights(log_ratios: Floats, r_eff: float) -> tuple[Floats, Floats]:
    """Return normalised PSIS log weights, as ``(rows, draws)``, and each row's Pareto k."""
    from arviz_stats.base import array_stats

    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        # It is written for log likelihoods, and negates its argument.
        return array_stats.psislw(-log_ratios, r_eff=r_eff)


def inference_data(
    groups: Mapping[str, Mapping[str, Any]],
    dims: Mapping[str, Mapping[str, list[str]]],
    coords: Mapping[str, Any],
    attrs: Mapping[str, str | int | float],
) -> Any:
    """Build an `InferenceData` under ArviZ 0.23, or a `DataTree` under 1.x.

    `dims` has an entry for each group. A coordinate that is given as ``(dimension, values)``
    annotates the observed data.
    """
    marks = {name: each for name, each in coords.items() if isinstance(each, tuple)}
    coords = {name: each for name, each in coords.items() if name not in marks}
    # 0.23 announces 1.x on import, and both question data with more chains than draws.
    with warnings.catch_warnings(action="ignore"):
        import arviz
        import xarray

        api: Any = arviz
        old = api.__version__.startswith("0.")
        unsampled: dict[str, Any] = {"default_dims" if old else "sample_dims": []}
        datasets = {
            name: api.dict_to_dataset(
                dict(group),
                dims=dict(dims.get(name, {})),
                coords=coords,
                attrs=dict(attrs),
                skip_event_dims=name == "log_likelihood",
                **(unsampled if name in UNSAMPLED else {}),
            )
            for name, group in groups.items()
        }
    if marks:
        datasets["observed_data"] = datasets["observed_data"].assign_coords(marks)
    return api.InferenceData(**datasets) if old else xarray.DataTree.from_dict(datasets)
