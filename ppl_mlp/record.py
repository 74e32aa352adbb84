"""What a fit found, and how to predict from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_mlp.batching import chunks
from ppl_mlp.data.encoding import Encoding
from ppl_mlp.handlers import unvalidated
from ppl_mlp.inference.results import Approximation, Linearized
from ppl_mlp.prediction import Prediction, prediction_of
from ppl_mlp.prediction.base import log_likelihoods
from ppl_mlp.target import Program


@dataclass(frozen=True, eq=False)
class Record:
    """An approximation, the program and encoding that give it meaning, and the training rows."""

    program: Program
    encoding: Encoding
    approximation: Approximation
    x: Tensor
    y: Tensor

    @cached_property
    def chains(self) -> Tensor:
        """The positions, as ``(chains, draws, dim)``."""
        return self.approximation.sample().detach().to(self.program.output_dtype)

    @property
    def positions(self) -> Tensor:
        return self.chains.flatten(0, 1)

    @property
    def draws(self) -> int:
        return len(self.positions)

    @property
    def columns(self) -> int:
        return self.program.columns

    def predict(self, X: Any) -> Prediction:
        x = torch.from_numpy(self.encoding.inputs.encode(X))
        if len(x) == 0:
            raise ValueError("X has no rows; give at least one row to predict.")
        return self.predict_encoded(x)

    def predict_encoded(self, x: Tensor) -> Prediction:
        return prediction_of(self, x, self.encoding.targets)

    def components(
        self, x: Tensor, draws: Tensor | None = None, *, linearize: bool = True
    ) -> Distribution:
        """The distribution of y under each draw, with batch shape ``(draws, rows, ...)``."""
        positions = self.positions if draws is None else self.positions[draws]
        x = x.to(positions)
        with torch.no_grad():
            if linearize and isinstance(self.approximation, Linearized):
                outputs = self._linearized(self.approximation, positions, x)
            else:
                outputs = self.program.outputs(positions, x)
            return self.program.distribution(outputs.double())

    def log_likelihoods(self, rows: Tensor, *, linearize: bool = True) -> Tensor:
        """Of the listed training rows under each draw, in the user's units: ``(draws, rows)``."""
        parts = []
        for part in chunks(len(rows), self.draws * self.columns):
            components = self.components(self.x[rows[part]], linearize=linearize)
            with unvalidated():
                parts.append(log_likelihoods(components, self.y[rows[part]].double()))
        gains = self.encoding.targets.log_jacobian(self.y[rows].numpy())
        return torch.cat(parts, dim=1) + torch.from_numpy(gains)

    def some_rows(self, most: int) -> Tensor:
        """The indices of a fixed random choice of training rows."""
        return torch.randperm(len(self.x), generator=torch.Generator().manual_seed(0))[:most]

    def _linearized(self, gaussian: Linearized, positions: Tensor, x: Tensor) -> Tensor:
        mean = gaussian.mean.to(positions)
        offsets = (positions - mean)[:, gaussian.varying]
        outputs = self.program.outputs(mean[None], x).repeat(len(positions), 1, 1)
        for rows in chunks(len(x), self.program.jacobian_width):
            jacobian = self.program.jacobian(mean, x[rows])
            outputs[:, rows, : jacobian.shape[1]] += torch.einsum("sd,rkd->srk", offsets, jacobian)
        return outputs
