"""A fully specified network, and its Pyro statements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import pyro
import torch
from torch import Tensor
from torch.nn.functional import pad

from ppl_mlp._internal.settings import Auto
from ppl_mlp.encoding.options import RowEncoding
from ppl_mlp.likelihoods import Likelihood, Task, by_task
from ppl_mlp.models.layers import LINEAR, OUTPUT, WeightBlock
from ppl_mlp.models.priors import Hierarchical, Prior, latent
from ppl_mlp.rows import Rows


def shifted(outputs: Tensor, offset: Tensor | None) -> Tensor:
    """Add each row's `offset` to the first column of ``(..., rows, columns)``."""
    if offset is None:
        return outputs
    return outputs + pad(offset.to(outputs)[:, None], (0, outputs.shape[-1] - 1))


@dataclass(frozen=True)
class ResolvedMLP:
    """A network whose number of inputs is known, with nothing left ``"auto"``."""

    layers: Any
    """An MLP's `Layers`, or a module's `ModuleLayers`."""
    prior: Prior
    bias_prior: Prior | None
    likelihood: Likelihood
    outputs: int
    linear_prior: Prior | None = None

    @cached_property
    def tasks(self) -> list[Task]:
        return self.likelihood.tasks(self.outputs)

    def prior_of(self, block: WeightBlock) -> Prior:
        # Shrinking the intercept beside a linear term would move that term.
        is_intercept = block.source is None and block.layer.endswith(OUTPUT) and not self.bias_prior
        if self.linear_prior and (block.source == LINEAR or is_intercept):
            return self.linear_prior
        if block.is_lookup:
            return Hierarchical(ard=False)
        return self.bias_prior if self.bias_prior and block.source is None else self.prior

    @cached_property
    def priors(self) -> dict[Prior, list[WeightBlock]]:
        """Group the weight blocks by their prior."""
        groups: dict[Prior, list[WeightBlock]] = {}
        for block in self.layers.blocks:
            groups.setdefault(self.prior_of(block), []).append(block)
        return groups

    def __call__(self, x: Tensor, y: Tensor | None = None, offset: Tensor | None = None) -> Tensor:
        weights, parameters = self.sample_parameters(x)
        heads = shifted(self.layers.forward(weights, x).outputs, offset)
        likelihood = self.likelihood.given(heads, parameters)
        likelihood = likelihood.to_event(len(likelihood.batch_shape) + 1 - heads.dim())
        if y is not None:
            y = y.to(x.dtype).reshape(len(x), *likelihood.event_shape)
        with pyro.plate("rows", len(x)):
            return pyro.sample("y", likelihood, obs=y)

    def sample_parameters(self, like: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Run the priors' statements.

        Returns the weights in the blocks' order, and the likelihood's parameters as
        ``(..., 1, columns)``.
        """
        weights: dict[str, Tensor] = {}
        for prior, blocks in self.priors.items():
            weights |= prior.sample(blocks, like)
        parameters = {
            prefix + site: latent(
                prefix + site,
                own.distribution(like).expand([likelihood.size_of(site, len(columns))]),
            )
            for likelihood, columns, prefix in self.tasks
            for site, own in likelihood.priors().items()
        }
        ordered = {block.name: weights[block.name] for block in self.layers.blocks}
        return ordered, {site: value.unsqueeze(-2) for site, value in parameters.items()}


class NeuralModel(ABC):
    """An `MLP` or a `Network`: weights under a prior, and a likelihood that encodes the targets."""

    likelihood: Any
    outputs: int | Auto

    def __call__(
        self, x: Tensor, y: Tensor | None = None, *, offset: Tensor | None = None
    ) -> Tensor:
        """Run as a Pyro model on rows `x`. The observed site is ``"y"``; classes are 0, 1, ...

        An `offset` adds to each row's first output.
        """
        x = x.reshape(len(x), -1)
        return self._network(x.shape[1])(x, y, offset)

    @abstractmethod
    def resolve(self, X: Any, y: Any) -> Self:
        """Return this model with each ``"auto"`` field filled from the data."""

    @abstractmethod
    def _network(self, inputs: int) -> ResolvedMLP:
        """Build the resolved network for rows of `inputs` columns."""

    def _replace(self, **options: Any) -> Self:
        """Return this model with other `options`, and with what it has learned of its inputs."""
        return replace(self, **options)  # type: ignore[type-var]

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float32

    def _usable_rows(self, X: Any, y: Any) -> Rows:
        plain = RowEncoding()
        return plain.usable(plain.labelled(X, y, {}), gaps=bool(by_task(self.likelihood)))

    def _resolved_likelihood(self, ready: bool = True) -> tuple[Likelihood, int]:
        """Return the likelihood and the number of targets, unless any field is still open."""
        likelihood = self.likelihood
        if not (ready and isinstance(likelihood, Likelihood) and likelihood.is_resolved):
            raise ValueError(
                f"This {type(self).__name__} still has fields that depend on the data. "
                "Call model.resolve(X, y) before running it as a Pyro model."
            )
        outputs = 1 if self.outputs == "auto" else self.outputs
        outputs = len(by_task(likelihood)) or outputs
        return likelihood.for_outputs(outputs), outputs
