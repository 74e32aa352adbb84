"""A plain torch module as a Bayesian network."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property
from typing import Annotated, Any, Self

import pandas as pd
import pydantic
import torch
from torch import Tensor, nn

from ppl_mlp._internal.batching import over_draws
from ppl_mlp._internal.settings import Auto, Count, settings
from ppl_mlp.encoding.shaped import flattened
from ppl_mlp.likelihoods import Likelihood, parse_likelihood
from ppl_mlp.models.auto import rules
from ppl_mlp.models.auto.choice import choose, distinct_rows
from ppl_mlp.models.auto.pilot import Pilot
from ppl_mlp.models.layers import ForwardPass, WeightBlock
from ppl_mlp.models.modules.copying import owned_copy
from ppl_mlp.models.modules.flat import FlatModule, Reading, precision_of
from ppl_mlp.models.priors import PRIORS, Hierarchical, Prior
from ppl_mlp.models.resolved import NeuralModel, ResolvedMLP
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_ALPHA_DROPOUTS = (nn.AlphaDropout, nn.FeatureAlphaDropout)


@settings
class Network(NeuralModel):
    """A `torch.nn.Module` with a prior on its parameters, as a Pyro ``model(x, y=None)``.

    A parameter with ``requires_grad=False`` stays fixed, and what depends on such parameters alone
    is computed once for each row.

    Args:
        module: Maps ``(rows, inputs)`` to ``(rows, heads)``: one column for each target or class,
            and for `Heteroscedastic` as many again. Two classes take one or two. It returns logits,
            not probabilities. It is copied, and never changed.
        prior: As for `MLP`. A matrix's fan-in is its size beyond the first dimension.
        likelihood: As for an `MLP` whose layers are given.
        outputs: The number of target columns, which `resolve` fills.
        pretrained: Start every method from the module's weights. Inputs, which may then have any
            shape, and targets are not rescaled or encoded. The prior stays centred on 0.
    """

    module: nn.Module = field(kw_only=False)
    prior: Annotated[Prior | str, pydantic.BeforeValidator(PRIORS.parse)] = Hierarchical()
    likelihood: Annotated[
        Likelihood | str | Mapping[Any, Any], pydantic.BeforeValidator(parse_likelihood)
    ] = "auto"
    outputs: Count | Auto = "auto"
    pretrained: bool = False

    def __post_init__(self) -> None:
        if any(getattr(each, "_pyro_samples", None) for each in self.module.modules()):
            raise ValueError("The module has priors of its own. Fit it directly, without Network.")
        if any(isinstance(each, torch.jit.ScriptModule) for each in self.module.modules()):
            raise ValueError(
                "A TorchScript module's weights cannot be replaced; give the original."
            )
        if not list(self.module.parameters()):
            raise ValueError("The module has no parameters to put a prior on.")

    @property
    def _dtype(self) -> torch.dtype:
        return precision_of(self.module)

    def __call__(
        self, x: Tensor, y: Tensor | None = None, *, offset: Tensor | None = None
    ) -> Tensor:
        if not self.pretrained or isinstance(self.module, FlatModule):
            return super().__call__(x, y, offset=offset)
        integers = None if x.is_floating_point() else str(x.dtype).removeprefix("torch.")
        flat = FlatModule(self._copy, self._flat.given, Reading(x.shape[1:] or (1,), integers))
        return replace(self, module=flat)(x.to(self._dtype), y, offset=offset)

    def resolve(self, X: Any, y: Any) -> Self:
        """Return this model with its likelihood filled from the data, as `MLP.resolve` does."""
        X = flattened(X) if self.pretrained else X
        targets = self._usable_rows(X, y).y
        likelihood = rules.likelihood(self.likelihood, targets, chose_layers=False)
        return replace(self, likelihood=likelihood, outputs=targets.shape[1])

    def _resolve(
        self, x: Floats, targets: pd.DataFrame, rows: Rows, options: Collection[str]
    ) -> tuple[Self, tuple[str, ...]]:
        """Resolve the model for the encoded rows `x`, and give the reasons for its likelihood."""
        x, targets, rows = distinct_rows(x, targets, rows)
        evidence = Pilot(x, rows.weight), targets, rows, options
        choice = choose(self.likelihood, *evidence, chose_layers=False, fixed_heads=True)
        return replace(self, likelihood=choice.likelihood, outputs=targets.shape[1]), choice.reasons

    @cached_property
    def _copy(self) -> nn.Module:
        if isinstance(self.module, FlatModule):
            return self.module.module
        refuse_training_mode(self.module)
        return owned_copy(self.module).to("cpu", self._dtype)

    @cached_property
    def _flat(self) -> FlatModule:
        """Return the module as a program runs it. A fit puts its own in place of `module`."""
        if isinstance(self.module, FlatModule):
            return self.module
        if not (inferred := unfrozen(self.module)):
            raise ValueError(
                "Every parameter of the module is frozen, so there is nothing to infer. Call "
                "requires_grad_() on the layers that should be uncertain."
            )
        return FlatModule(self._copy, inferred)

    def _network(self, inputs: int) -> ResolvedMLP:
        likelihood, outputs = self._resolved_likelihood()
        layers = ModuleLayers(self._flat, likelihood, outputs)
        return ResolvedMLP(layers, PRIORS.parse(self.prior), None, likelihood, outputs)


def unfrozen(module: nn.Module) -> list[str]:
    return [name for name, value in module.named_parameters() if value.requires_grad]


class ModuleLayers:
    """Gives a module the interface of `Layers`, with each parameter flattened to a matrix."""

    def __init__(self, module: FlatModule, likelihood: Likelihood, outputs: int) -> None:
        self.heads, self.module, self._likelihood = likelihood.heads(outputs), module, likelihood
        self.given = module.given
        self.blocks = tuple(
            WeightBlock(name, name, f"{name}_input", len(value), value[0].numel())
            if value.dim() > 1
            else WeightBlock(name, name, None, value.numel(), 1)
            for name, value in self.given.items()
        )

    def forward(self, weights: Mapping[str, Tensor], x: Tensor) -> ForwardPass:
        """Run rows `x` through the module. Weights may share leading batch dimensions."""

        def run(matrices: Sequence[Tensor]) -> Tensor:
            pairs = zip(self.given.items(), matrices, strict=True)
            return self.heads_under({name: w.reshape(like.shape) for (name, like), w in pairs}, x)

        matrices = [weights[name] for name in self.given]
        if not (leading := matrices[0].shape[: -len(self.blocks[0].shape)]):
            return ForwardPass(run(matrices), {}, {})
        flat = [each.reshape(math.prod(leading), -1) for each in matrices]
        sizes = [each.shape[1] for each in flat]
        heads = over_draws(lambda one: run(one.split(sizes)), torch.cat(flat, 1))
        return ForwardPass(heads.unflatten(0, leading), {}, {})

    def heads_under(self, values: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """Return ``(rows, heads)``, for `values` in the shapes of the module's parameters."""
        found = self.module.run(values, x)
        count = sum(self.heads.values())
        got = type(found).__name__
        if isinstance(found, Tensor):
            if found.shape == (len(x), 2) and self._likelihood.is_binary and count == 1:
                return found[:, 1:] - found[:, :1]
            if found.shape[:1] == (len(x),) and found.numel() == len(x) * count:
                return found.reshape(len(x), count)
            got = f"shape {tuple(found.shape)}"
        raise ValueError(
            f"The module returns {got} for {len(x)} rows, and the likelihood needs "
            f"({len(x)}, {count}): it is {self._likelihood!r}. Change its last layer, or "
            "`likelihood`."
        )


def refuse_training_mode(model: object) -> None:
    """Refuse the layers that are known to be random, or to mix rows, in training mode."""
    for name, layer in model.named_modules() if isinstance(model, nn.Module) else ():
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
