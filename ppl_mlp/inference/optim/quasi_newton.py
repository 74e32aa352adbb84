"""SciPy's L-BFGS and conjugate gradients, applied to some coordinates of a torch vector."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import scipy  # It imports each subpackage when that is first used.
import threadpoolctl
import torch
from torch import Tensor

from ppl_mlp.inference.optim.config import OptimizerConfig, one_at_a_time
from ppl_mlp.inference.traits import lasso_rates
from ppl_mlp.rows.frames import Floats

Objective = Callable[[Tensor], tuple[Tensor, Tensor]]
"""An objective maps a ``(dim,)`` position to its value and its gradient."""


def one_blas_thread() -> Any:
    """Return a context in which SciPy's idle BLAS threads do not spin against the gradient's."""
    return _thread_pools().limit(limits=1, user_api="blas")


# Finding the pools takes milliseconds. SciPy has loaded its BLAS before a solver is called.
_thread_pools = cache(threadpoolctl.ThreadpoolController)


def maximize(
    objective: Objective,
    position: Tensor,
    moving: Tensor,
    steps: int,
    *,
    bounds: tuple[Any, Any] | None = None,
    tolerance: float = 1e-6,
    method: str = "L-BFGS-B",
    stops: Callable[[Tensor, float], bool] | None = None,
) -> Tensor:
    """Return `position` with `objective` maximised over the coordinate indices `moving`.

    It stops once no slope exceeds `tolerance`. `stops` is called with the position and the value
    after each iteration, and returns True to stop sooner.
    """

    def placed(values: Floats) -> Tensor:
        return position.index_copy(0, moving, torch.from_numpy(values).to(position))

    def loss(values: Floats) -> tuple[float, Floats]:
        value, gradient = objective(placed(values))
        moving_gradient = gradient[moving].double().numpy(force=True)
        if not (np.isfinite(value.item()) and np.isfinite(moving_gradient).all()):
            # A huge finite loss makes the line search backtrack.
            return 1e30, np.zeros_like(moving_gradient)
        return -value.item(), -moving_gradient

    def callback(intermediate_result: Any) -> None:
        if stops and stops(placed(intermediate_result.x), -intermediate_result.fun):
            raise StopIteration

    options = {"maxiter": steps, "gtol": tolerance}
    if method == "L-BFGS-B":
        options |= {"maxfun": 2 * steps, "ftol": 0}
    with one_blas_thread():
        found = scipy.optimize.minimize(
            loss,
            position[moving].double().numpy(force=True),
            jac=True,
            method=method,
            bounds=bounds and scipy.optimize.Bounds(*bounds),
            options=options,
            callback=callback,
        )
    return placed(found.x)


def _optimize(
    config: OptimizerConfig, position: Tensor, method: str = "L-BFGS-B", precise: bool = False
) -> tuple[Tensor, list[float]]:
    """Maximise the log density from one position, and return the optimum and the history.

    A weight under a Laplace prior is split into a positive part and a negative one. The density is
    smooth in those, and their bounds at 0 let the weight be exactly 0.
    """
    target, dim = config.target, len(position)
    density = target.precise_value_and_grad if precise else target.one_value_and_grad
    position = position.to(target.program.output_dtype if precise else target.x.dtype)
    history = [float(density(position)[0])]
    rates = lasso_rates(target.program).to(position)
    kinked = rates.nonzero()[:, 0]
    rates = rates[kinked]

    def joined(parts: Tensor) -> Tensor:
        return parts[:dim].index_add(0, kinked, parts[dim:], alpha=-1)

    def split_density(parts: Tensor) -> tuple[Tensor, Tensor]:
        at = joined(parts)
        value, gradient = density(at)
        smooth = gradient[kinked] + rates * at[kinked].sign()
        overlap = 2 * (rates * parts[kinked].minimum(parts[dim:])).sum()
        by_positive = gradient.index_copy(0, kinked, smooth - rates)
        return value - overlap, torch.cat([by_positive, -smooth - rates])

    def stops(parts: Tensor, value: float) -> bool:
        history.append(value)
        return config.stops(joined(parts)[None], len(history) - 1)

    if not len(kinked):
        best = maximize(density, position, config.moving, config.steps, method=method, stops=stops)
        return best, history
    weights = position[kinked]
    parts = torch.cat([position.index_copy(0, kinked, weights.relu()), (-weights).relu()])
    moving = torch.cat([config.moving, dim + torch.arange(len(kinked))])
    lower = torch.where(torch.isin(moving, kinked) | (moving >= dim), 0.0, -torch.inf)
    bounds = lower.numpy(force=True), np.inf
    parts = maximize(split_density, parts, moving, config.steps, bounds=bounds, stops=stops)
    return joined(parts), history


lbfgs = one_at_a_time(_optimize)
precise_lbfgs = one_at_a_time(partial(_optimize, precise=True))
conjugate_gradients = one_at_a_time(partial(_optimize, method="CG"))
