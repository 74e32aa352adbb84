"""The multilayer perceptron that users describe."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import field, replace
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import pydantic

from ppl_mlp._internal import limits
from ppl_mlp._internal.settings import Auto, Count, CountOrZero, Registry, settings, unknown
from ppl_mlp.encoding.inputs import Inputs
from ppl_mlp.likelihoods import Likelihood, parse_likelihood
from ppl_mlp.models.activations import ACTIVATIONS
from ppl_mlp.models.auto import rules
from ppl_mlp.models.auto.choice import choose, distinct_rows
from ppl_mlp.models.auto.pilot import Pilot
from ppl_mlp.models.embedding import Embedding, Knots, embeddable, knots_of
from ppl_mlp.models.layers import INPUT, OUTPUT, Categories, Layers, Skips, layer_names
from ppl_mlp.models.priors import PRIORS, Hierarchical, Normal, Prior
from ppl_mlp.models.resolved import NeuralModel, ResolvedMLP
from ppl_mlp.models.roles import Roles, roles_of
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats, scalar

WIDE_SCALE = 10.0
"""The prior sd of a linear term, in sds of the target for each sd of its column."""


class ModelInputs(NamedTuple):
    """What an `MLP` has learned of its encoded inputs. It is no option, so `fit` fills it."""

    roles: Roles = ()
    """What `linear` and `monotone` mean for each input."""
    linear_scale: float = WIDE_SCALE
    """The prior sd of a linear term."""
    categories: Categories = ()
    """Which inputs are categories, whose levels then share a scale."""
    knots: Knots = ()
    """How the embedded inputs are ranked."""

    @property
    def indices(self) -> list[int]:
        return [first for first, _, is_index in self.categories if is_index]

    def embeddable(self, x: Floats) -> list[int]:
        """An embedding would bend a linear input, and could turn a monotone one back."""
        constrained = [i for i, role in enumerate(self.roles) if role != "free"]
        return embeddable(x, [*self.indices, *constrained])


def widths(value: object) -> object:
    return (value,) if isinstance(value, int | np.integer) else value


def _activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise ValueError(unknown("activation", name, ACTIVATIONS))
    return name


def _prior_or_none(value: object) -> Prior | None:
    return None if value is None else PRIORS.parse(value)


def _columns(value: Any) -> object:
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(dict.fromkeys(map(scalar, value if is_list else [value])))


def _pairs(value: Any) -> object:
    if not isinstance(value, Mapping):
        return value
    return tuple((scalar(column), scalar(sign)) for column, sign in value.items())


_Signs = Annotated[
    tuple[tuple[Any, Literal[1, -1]], ...] | Mapping[Any, Literal[1, -1]],
    pydantic.BeforeValidator(_pairs),
]
_Widths = Annotated[tuple[Count, ...] | Auto, pydantic.BeforeValidator(widths)]
_Likelihoods = Likelihood | str | Mapping[Any, Any]


@settings
class MLP(NeuralModel):
    """This multilayer perceptron with priors on its weights is a Pyro ``model(x, y=None)``.

    Args:
        hidden: The width of each hidden layer. ``()`` is linear or logistic regression.
        activation: The name of the hidden layers' activation.
        prior: Settings from `ppl_mlp.priors`, or their name.
        bias_prior: Another prior for the biases alone. ``"flat"`` is none at all.
        likelihood: Settings from `ppl_mlp.likelihoods`, or their name. ``"regression"`` and
            ``"classification"`` leave the rest to the data. ``{column: likelihood}`` makes each
            target column a task of its own, whose targets may be missing.
        outputs: The number of target columns.
        bias: Whether layers have biases.
        skip: True adds a skip connection from the inputs to the output, and ``"all"`` one from
            every layer to every higher one. Or list them, as in
            ``[("input", "hidden2"), ("hidden1", "output")]``.
        init: With ``"linear"``, the network starts as the least-squares fit, held in its
            input-to-output skip connection.
        frequencies: The terms in each numeric input's periodic embedding, which lets the network
            learn steps and ripples. ``"auto"`` is 0 unless `hidden` is ``"auto"`` too.
        channels: The embeddings of each numeric input. Further ones start from its rank.
            ``"auto"`` is 1 unless `frequencies` is ``"auto"`` too.
        linear: Columns that skip the hidden layers. Each gets one coefficient, under a wide prior
            that is not learned; a category gets one for each level but its first.
        monotone: ``{column: 1}`` for a prediction that never falls along that column, under any
            draw, and -1 for one that never rises.

    `resolve` fills each field that is left ``"auto"``.
    """

    hidden: _Widths = field(default="auto", kw_only=False)
    activation: Annotated[str, pydantic.AfterValidator(_activation)] = "tanh"
    prior: Annotated[Prior | str, pydantic.BeforeValidator(PRIORS.parse)] = Hierarchical()
    bias_prior: Annotated[Prior | str | None, pydantic.BeforeValidator(_prior_or_none)] = None
    likelihood: Annotated[_Likelihoods, pydantic.BeforeValidator(parse_likelihood)] = "auto"
    outputs: Count | Auto = "auto"
    bias: bool = True
    skip: bool | Literal["auto", "all"] | Skips = "auto"
    init: Literal["glorot", "linear"] = "glorot"
    frequencies: CountOrZero | Auto = "auto"
    channels: Count | Auto = "auto"
    linear: Annotated[Sequence[Any], pydantic.BeforeValidator(_columns)] = ()
    monotone: _Signs = ()

    _inputs = ModelInputs()

    def __post_init__(self) -> None:
        for column in (column for column in dict(self.monotone) if column in self.linear):
            raise ValueError(f"Got {column!r} as both linear and monotone; choose one of them.")
        if self.monotone and not ACTIVATIONS[self.activation].is_monotone:
            raise ValueError(
                'monotone needs an activation that never falls, such as "tanh"; got '
                f"{self.activation!r}."
            )

    def resolve(self, X: Any, y: Any) -> Self:
        """Return this model with each ``"auto"`` field filled from the data, and the rest kept.

        The target is taken as classes if it is text, boolean or categorical, if it has just
        two values, or if it has an integer dtype and its values are exactly 0 to K - 1 or 1 to K
        for some K up to 20. Anything else is regression. Set `likelihood` to overrule that.
        The docs on models outline the remaining rules.
        """
        inputs, targets, *_ = self._usable_rows(X, y)
        encoder, unscaled, _ = Inputs.learn(
            inputs,
            targets=targets,
            standardize=True,
            whiten=False,
            squash=False,
            bends=self.hidden != (),
        )
        known = self._inputs._replace(roles=roles_of(encoder, self.linear, dict(self.monotone)))
        resolved, _ = self._resolve(encoder.scaled(unscaled), targets, known)
        return resolved._with_knots(unscaled, known)

    def _with(self, inputs: ModelInputs) -> Self:
        object.__setattr__(found := copy.copy(self), "_inputs", inputs)
        return found

    def _replace(self, **options: Any) -> Self:
        return replace(self, **options)._with(self._inputs)

    def _resolve(
        self,
        x: Floats,
        targets: pd.DataFrame,
        known: ModelInputs,
        rows: Rows = Rows(),
        options: Collection[str] = (),
    ) -> tuple[Self, tuple[str, ...]]:
        """Resolve the model for the encoded rows `x`, and give the reasons for its likelihood.

        Sizes follow the number of distinct rows. `options` names the fit's per-row options.
        """
        x, targets, rows = distinct_rows(x, targets, rows)
        outputs = targets.shape[1]
        if self.outputs not in ("auto", outputs):
            raise ValueError(
                f"The model has outputs={self.outputs}, but y has {outputs} columns. "
                "`outputs` counts target columns, not classes; leave it out to follow the data."
            )
        chose_layers, indices = self.hidden == "auto", known.indices
        pilot = Pilot(np.delete(x, indices, axis=1) if indices else x, rows.weight)
        likelihood, usual, reasons = choose(
            self.likelihood, pilot, targets, rows, options, chose_layers=chose_layers
        )
        frequencies, channels = self.frequencies, 1
        if frequencies == "auto":
            shrinks = chose_layers and self.prior == Hierarchical()
            embedded = len(known.embeddable(x)) if shrinks else 0
            frequencies, channels = rules.embedding(len(x), embedded)
        channels = channels if self.channels == "auto" else self.channels
        hidden = self.hidden
        if chose_layers:
            hidden = rules.hidden(pilot, len(x), targets, usual)
        skip = (chose_layers or self.init == "linear") if self.skip == "auto" else self.skip
        resolved = replace(self, hidden=hidden, skip=skip, frequencies=frequencies, outputs=outputs)
        resolved = replace(resolved, likelihood=likelihood, channels=channels)._with_knots(x, known)
        resolved._network(x.shape[1])  # This refuses options that do not go together.
        return resolved, reasons

    def _with_knots(self, x: Floats, known: ModelInputs) -> Self:
        knots = knots_of(x, known.embeddable(x)) if self.frequencies else ()
        return self._with(known._replace(knots=knots))

    def _network(self, inputs: int) -> ResolvedMLP:
        roles, linear_scale, categories, knots = self._inputs
        likelihood, outputs = self._resolved_likelihood(
            ready=self.hidden != "auto" and bool(roles) == bool(self.linear or self.monotone)
        )
        assert self.hidden != "auto"
        skips = self._skips(len(self.hidden))
        if self.init == "linear" and self.hidden and (INPUT, OUTPUT) not in skips:
            raise ValueError('init="linear" starts the input-to-output skip; set skip=True.')
        heads = likelihood.heads(outputs)
        frequencies = 0 if self.frequencies == "auto" else self.frequencies
        embedding = Embedding(
            knots, frequencies, 1 if self.channels == "auto" else self.channels, inputs
        )
        shape = inputs, self.hidden, heads, self.activation, self.bias
        signs = likelihood.head_signs(outputs) if self.monotone else {}
        layers = Layers(*shape, skips, categories, embedding, roles, signs)
        limits.check_weights(sum(block.units * block.fan_in for block in layers.blocks))
        bias_prior = None if self.bias_prior is None else PRIORS.parse(self.bias_prior)
        prior, wide = PRIORS.parse(self.prior), Normal(linear_scale, fan_in=False)
        return ResolvedMLP(
            layers, prior, bias_prior, likelihood, outputs, wide if layers.linear else None
        )

    def _skips(self, depth: int) -> Skips:
        names = layer_names(depth)
        possible = tuple((low, high) for i, low in enumerate(names) for high in names[i + 2 :])
        if isinstance(self.skip, tuple):
            for pair in set(self.skip) - set(possible):
                raise ValueError(
                    f"Got the skip {pair}; a skip leads from a layer to one at least two above it, "
                    f"and the layers are {', '.join(names)}."
                )
            return tuple(pair for pair in possible if pair in self.skip)
        if self.skip is True:
            return ((INPUT, OUTPUT),) if depth else ()
        return possible if self.skip == "all" else ()

    def __str__(self) -> str:
        widths = ["auto"] if self.hidden == "auto" else self.hidden
        path = " -> ".join([INPUT, *(f"{width} {self.activation}" for width in widths), OUTPUT])
        skips = self.skip if isinstance(self.skip, tuple) else self._skips(len(widths))
        notes = [f"plus {low} -> {high}" for low, high in skips]
        if not self.bias:
            notes.append("no biases")
        if self._inputs.knots:
            channels = "" if self.channels in ("auto", 1) else f" in {self.channels} channels"
            notes.append(f"embeddings of {self.frequencies} frequencies{channels}")
        lines = {
            "layers": ", ".join([path, *notes]),
            "prior": self.prior,
            "bias prior": self.bias_prior,
            "likelihood": self.likelihood,
            "linear": ", ".join(map(str, self.linear)),
            "monotone": dict(self.monotone),
        }
        return "\n".join(["MLP", *(f"  {k + ':':12}{v}" for k, v in lines.items() if v)])


MODELS: Registry[MLP] = Registry("model", MLP, {"mlp": MLP})
