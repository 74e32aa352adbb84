"""SciPy's L-BFGS, climbing a function of some coordinates of a torch vector."""

from collections.abc import Callable

import numpy as np
import scipy.optimize
import threadpoolctl
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppl_mlp.target import Target


def maximize(
    value_and_grad: Callable[[Tensor], tuple[Tensor, Tensor]],
    position: Tensor,
    moving: Tensor,
    steps: int,
    reach: float | None = None,
) -> Tensor:
    """`position` with the coordinates in `moving` optimised, each moved by at most `reach`."""

    def placed(values: NDArray[np.float64]) -> Tensor:
        return position.index_copy(0, moving, torch.from_numpy(values).to(position))

    def loss(values: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        value, gradient = value_and_grad(placed(values))
        slope = gradient[moving].double().numpy()
        if not (np.isfinite(value.item()) and np.isfinite(slope).all()):
            return 1e30, np.zeros_like(slope)
        return -value.item(), -slope

    start = position[moving].double().numpy()
    bounds = None if reach is None else scipy.optimize.Bounds(start - reach, start + reach)
    options = {"maxiter": steps, "maxfun": 2 * steps, "ftol": 0, "gtol": 1e-6}
    # SciPy's idle BLAS threads would spin against those that compute the gradient.
    with threadpoolctl.threadpool_limits(1, "blas"):
        found = scipy.optimize.minimize(
            loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
    return placed(found.x)


def maximize_density(target: Target, position: Tensor, moving: Tensor, steps: int) -> Tensor:
    def value_and_grad(at: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = target.value_and_grad(at[None])
        return value[0], gradient[0]

    return maximize(value_and_grad, position, moving, steps)
