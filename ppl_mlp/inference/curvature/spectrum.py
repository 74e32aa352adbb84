"""The largest eigenvalue of the Hessian, by Lanczos iteration on Hessian-vector products."""

import numpy as np
import scipy  # It imports each subpackage when that is first used.
import torch
from torch import Tensor

from ppl_mlp.density import Target
from ppl_mlp.inference.optim.quasi_newton import one_blas_thread
from ppl_mlp.rows.frames import Floats


def largest_eigenvalue(
    target: Target, position: Tensor, moving: Tensor, rows: Tensor | None = None
) -> float:
    """Return lambda_max of the Hessian of ``-log density / rows`` in the coordinates `moving`.

    Given the indices `rows`, the likelihood's part is estimated from those. The products go through
    Pyro, since the fused gradient cannot be differentiated.
    """
    rows = None if target.program.needs_all_rows else rows
    with torch.enable_grad():
        at = position.detach().to(target.program.output_dtype, copy=True).requires_grad_()
        log_prior, by_row = target.program.densities(at, target.data.take(rows).to(at))
        (gradient,) = torch.autograd.grad(
            -log_prior / target.rows - by_row.mean(), at, create_graph=True
        )
    if not gradient.requires_grad:
        return 0.0

    def product(vector: Floats) -> Floats:
        direction = torch.zeros_like(at).index_copy(0, moving, torch.tensor(vector).ravel().to(at))
        (found,) = torch.autograd.grad(gradient, at, direction, retain_graph=True)
        return found[moving].double().numpy(force=True)

    start = np.random.default_rng(0).standard_normal(len(moving))
    first = product(start)
    if len(moving) == 1 or not first.any() or not np.isfinite(first).all():
        return float(first[0] / start[0])
    hessian = scipy.sparse.linalg.LinearOperator((len(moving),) * 2, product, dtype=float)
    with one_blas_thread():
        # These are heuristics that trade digits for fewer Hessian-vector products.
        lanczos = {"ncv": min(10, len(moving)), "tol": 1e-4, "return_eigenvectors": False}
        return float(scipy.sparse.linalg.eigsh(hessian, 1, which="LA", v0=start, **lanczos)[0])
