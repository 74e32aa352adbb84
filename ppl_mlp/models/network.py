"""A plain torch module as a Bayesian network."""

import copy
import math
from collections.abc import Collection, Mapping
from dataclasses import field, replace
from functools import cached_property
from typing import Annotated, Any, Self

import pandas as pd
import pydantic
import torch
from torch import Tensor, nn

from ppl_mlp._internal.batching import over_draws
from ppl_mlp._internal.handlers import unvalidated
from ppl_mlp._internal.settings import Auto, Count, settings
from ppl_mlp.data.checks import Floats, as_examples
from ppl_mlp.data.rows import RowValues
from ppl_mlp.models import defaults
from ppl_mlp.models.choice import choose, distinct_rows
from ppl_mlp.models.layers import ForwardPass, WeightBlock
from ppl_mlp.models.likelihoods import Bernoulli, Likelihood, Tasks, parse_likelihood
from ppl_mlp.models.pilot import Pilot
from ppl_mlp.models.priors import PRIORS, Hierarchical, Prior
from ppl_mlp.models.resolved import NeuralModel, ResolvedMLP

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_ALPHA_DROPOUTS = (nn.AlphaDropout, nn.FeatureAlphaDropout)


@settings
class Network(NeuralModel):
    """A `torch.nn.Module` with a prior on every parameter, as a Pyro ``model(x, y=None)``.

    Args:
        module: Maps ``(rows, inputs)`` to ``(rows, heads)``: one column for each target or class,
            and for `Heteroscedastic` as many again. Two classes take one or two. It is copied, and
            never changed.
        prior: As for `MLP`. A matrix's fan-in is its size beyond the first dimension.
        likelihood: As for an `MLP` whose layers are given.
        outputs: The number of target columns, which `resolve` fills.
    """

    module: nn.Module = field(kw_only=False)
    prior: Annotated[Prior | str, pydantic.BeforeValidator(PRIORS.parse)] = Hierarchical()
    likelihood: Annotated[
        Likelihood | str | Mapping[Any, Any], pydantic.BeforeValidator(parse_likelihood)
    ] = "auto"
    outputs: Count | Auto = "auto"

    def __post_init__(self) -> None:
        if any(getattr(each, "_pyro_samples", None) for each in self.module.modules()):
            raise ValueError("The module has priors of its own. Fit it directly, without Network.")
        if not list(self.module.parameters()):
            raise ValueError("The module has no parameters to put a prior on.")

    @property
    def _dtype(self) -> torch.dtype:
        double = any(each.dtype == torch.float64 for each in self.module.parameters())
        return torch.float64 if double else torch.float32

    def resolve(self, X: Any, y: Any) -> Self:
        """Return this model with its likelihood filled from the data, as `MLP.resolve` does."""
        (_, targets, _), _ = as_examples(X, y, gaps=isinstance(self.likelihood, Tasks))
        likelihood = defaults.likelihood(self.likelihood, targets, chose_layers=False)
        return replace(self, likelihood=likelihood, outputs=targets.shape[1])

    def _resolve(
        self, x: Floats, targets: pd.DataFrame, rows: RowValues, options: Collection[str]
    ) -> tuple[Self, tuple[str, ...]]:
        """Resolve the model for the encoded rows `x`, and give the reasons for its likelihood."""
        x, targets, rows = distinct_rows(x, targets, rows)
        evidence = Pilot(x, rows.weight), targets, rows, options
        choice = choose(self.likelihood, *evidence, chose_layers=False, fixed_heads=True)
        return replace(self, likelihood=choice.likelihood, outputs=targets.shape[1]), choice.reasons

    @cached_property
    def _copy(self) -> nn.Module:
        refuse_training_mode(self.module)
        return copy.deepcopy(self.module).to("cpu", self._dtype)

    def _network(self, inputs: int) -> ResolvedMLP:
        likelihood, outputs = self._resolved_likelihood()
        layers = ModuleLayers(self._copy, likelihood, outputs)
        return ResolvedMLP(layers, PRIORS.parse(self.prior), None, likelihood, outputs)


class ModuleLayers:
    """Gives a module the interface of `Layers`, with each parameter flattened to a matrix."""

    def __init__(self, module: nn.Module, likelihood: Likelihood, outputs: int) -> None:
        self.heads, self._module, self._likelihood = likelihood.heads(outputs), module, likelihood
        self._binary = isinstance(likelihood, Bernoulli)
        self.given = {name: value.detach() for name, value in module.named_parameters()}
        self.blocks = tuple(
            WeightBlock(name, name, f"{name}_input", len(value), value[0].numel())
            if value.dim() > 1
            else WeightBlock(name, name, None, value.numel(), 1)
            for name, value in self.given.items()
        )

    def forward(self, weights: Mapping[str, Tensor], x: Tensor) -> ForwardPass:
        """Run rows `x` through the module. Weights may share leading batch dimensions."""
        first = self.blocks[0]
        leading = weights[first.name].shape[: -len(first.shape)]
        if not leading:
            return ForwardPass(self.run(weights, x), {}, {})
        flat = [weights[name].reshape(math.prod(leading), -1) for name in self.given]
        sizes = [each.shape[1] for each in flat]
        heads = over_draws(
            lambda one: self.run(dict(zip(self.given, one.split(sizes), strict=True)), x),
            torch.cat(flat, 1),
        )
        return ForwardPass(heads.unflatten(0, leading), {}, {})

    def run(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """Return the heads under one set of weights, as ``(rows, heads)``."""
        values = {name: weights[name].reshape(given.shape) for name, given in self.given.items()}
        values |= {name: each.to(x.device) for name, each in self._module.named_buffers()}
        with unvalidated():  # Its lock keeps threads from swapping parameters at once.
            found = torch.func.functional_call(self._module, values, (x,))
        count = sum(self.heads.values())
        got = type(found).__name__
        if isinstance(found, Tensor):
            if found.shape == (len(x), 2) and self._binary and count == 1:
                return found[:, 1:] - found[:, :1]
            if found.shape[:1] == (len(x),) and found.numel() == len(x) * count:
                return found.reshape(len(x), count)
            got = f"shape {tuple(found.shape)}"
        raise ValueError(
            f"The module returns {got} for {len(x)} rows, and the likelihood needs "
            f"({len(x)}, {count}): it is {self._likelihood!r}. Change its last layer, or "
            "`likelihood`."
        )


def refuse_training_mode(module: nn.Module) -> None:
    """Refuse the layers that are known to be random, or to mix rows, in training mode."""
    for name, layer in module.named_modules():
        where = f"The {type(layer).__name__} layer {name!r}"
        if isinstance(layer, _BATCH_NORMS) and (layer.training or layer.running_mean is None):
            raise ValueError(
                f"{where} normalises by the batch, so a row's prediction would depend on the other "
                "rows. Use LayerNorm, or call eval() to keep its running statistics."
            )
        if isinstance(layer, (*_DROPOUTS, *_ALPHA_DROPOUTS)) and layer.training and layer.p:
            raise ValueError(
                f"{where} is in training mode, so the model is random, and not a fixed function of "
                "its parameters. Call eval() on the module."
            )
