"""The Gauss-Newton curvature of a log posterior.

The true Hessian of a network is indefinite away from an exact mode. Its Gauss-Newton part,
``sum of J' F J over rows`` for the Jacobian J of the outputs and the likelihood's Fisher
information F, never is (Martens 2020). With the prior's curvature it is a valid precision.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ppl_mlp.batching import chunks
from ppl_mlp.inference.fisher import information
from ppl_mlp.target import NetworkProgram, Target

LARGEST_FULL = 5000
"""With more coordinates than this, only diagonal blocks are kept."""
_BLOCK = 500


class Curvature:
    """The precision of the program's `linear` coordinates at `position`, in float64.

    Given the indices `rows`, the likelihood's part is estimated from those. `damping` is added to
    the diagonal.
    """

    def __init__(
        self, target: Target, position: Tensor, rows: Tensor | None = None, damping: float = 0.0
    ) -> None:
        self.program = program = target.program
        self.position = position.to(program.output_dtype)
        self._x = (target.x if rows is None else target.x[rows]).to(self.position)
        self._observed = program.observed(target.y if rows is None else target.y[rows])
        self._weight = target.rows / len(self._x)
        size = len(program.linear)
        self._block = size if size <= LARGEST_FULL else _BLOCK
        blocks = self._prior_blocks()
        self.prior_precision = torch.cat([block.diagonal() for block in blocks])
        for x, jacobian in self._jacobians():
            weighted = self._information(self.position, x, jacobian.shape[1]) @ jacobian
            for block, left, right in zip(
                blocks, self._split(jacobian), self._split(weighted), strict=True
            ):
                block.addmm_(left.T, right)
        self.roots = tuple(_cholesky(block, damping) for block in blocks)

    def log_determinant(self) -> float:
        return sum(2 * float(root.diagonal().log().sum()) for root in self.roots)

    def solve(self, vector: Tensor) -> Tensor:
        """The covariance times `vector`."""
        pieces = zip(vector.double()[:, None].split(self._block), self.roots, strict=True)
        return torch.cat([torch.cholesky_solve(piece, root) for piece, root in pieces])[:, 0]

    def variances(self) -> Tensor:
        return torch.cat([torch.cholesky_inverse(root).diagonal() for root in self.roots])

    def slope_through_information(self) -> Tensor:
        """The gradient of the log determinant by the position, with the Jacobian held fixed."""
        position = self.position.clone().requires_grad_()
        slope = torch.zeros_like(self.position)
        for x, jacobian in self._jacobians():
            pieces = zip(self.roots, self._split(jacobian), strict=True)
            solved = [
                torch.linalg.solve_triangular(root.T, piece, upper=True, left=False)
                for root, piece in pieces
            ]
            whitened = torch.cat(solved, dim=1).reshape(jacobian.shape)
            with torch.enable_grad():
                fisher = self._information(position, x, jacobian.shape[1])
                slope += torch.autograd.grad((fisher * (whitened @ whitened.mT)).sum(), position)[0]
        return slope

    def _split(self, jacobian: Tensor) -> tuple[Tensor, ...]:
        return jacobian.flatten(0, 1).split(self._block, dim=1)

    def _jacobians(self) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in chunks(len(self._x), self.program.jacobian_width, budget=2**23):
            jacobian = self.program.jacobian(self.position, self._x[rows]).double()
            yield self._x[rows], jacobian.mul_(self._observed[rows, :, None])

    def _information(self, position: Tensor, x: Tensor, columns: int) -> Tensor:
        outputs = self.program.outputs(position[None], x)[0].double()
        return self._weight * information(self.program, outputs, columns)

    def _prior_blocks(self) -> list[Tensor]:
        program, position = self.program, self.position
        if isinstance(program, NetworkProgram):
            return [part.diag() for part in program.prior_precision(position).split(self._block)]
        hessian = torch.autograd.functional.hessian(program.log_prior, position)
        parts = torch.arange(program.dim).split(self._block)
        return [-hessian[part][:, part].double() for part in parts]


def _cholesky(matrix: Tensor, damping: float) -> Tensor:
    matrix.diagonal().add_(damping)
    if not matrix.isfinite().all():
        raise RuntimeError(
            "The curvature at the mode is not finite. Check that the model has a mode: a joint "
            "mode of weights and their scales often does not. A sampler or SVI needs none."
        )
    root, failed = torch.linalg.cholesky_ex(matrix)
    if failed:
        # A user's prior may curve the wrong way, and rounding can swamp a weak one.
        values, vectors = torch.linalg.eigh(matrix)
        values = values.abs().clamp(min=1e-12 * float(values.abs().max()))
        root = torch.linalg.cholesky((vectors * values) @ vectors.T)
    return root
