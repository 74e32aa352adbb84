"""The multilayer perceptron that users describe."""

from dataclasses import field, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from torch import Tensor

from ppl_mlp.data.checks import as_examples
from ppl_mlp.models import defaults
from ppl_mlp.models.layers import ACTIVATIONS, INPUT, Layers
from ppl_mlp.models.likelihoods import LIKELIHOODS, Categorical, Likelihood
from ppl_mlp.models.network import Network
from ppl_mlp.models.priors import PRIORS, Hierarchical, Prior
from ppl_mlp.settings import Catalogue, Count, settings, unknown

Auto = Literal["auto"]


def _widths(value: Any) -> Any:
    return (value,) if isinstance(value, int | np.integer) else value


def _activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise ValueError(unknown("activation", name, ACTIVATIONS))
    return name


def _likelihood(value: Any) -> Any:
    return value if value == "auto" else LIKELIHOODS.parse(value)


@settings
class MLP:
    """A multilayer perceptron with priors on its weights, and a Pyro model ``model(x, y=None)``.

    Args:
        hidden: The width of each hidden layer. ``()`` is linear or logistic regression.
        activation: The name of the hidden layers' activation.
        prior: Settings from `ppl_mlp.priors`, or their name.
        likelihood: Settings from `ppl_mlp.likelihoods`, or their name.
        outputs: The number of target columns.
        bias: Whether layers have biases.
        skip: Whether the inputs also feed the output layer directly.

    `resolve` fills each field that is left ``"auto"``.
    """

    hidden: Annotated[tuple[Count, ...] | Auto, pydantic.BeforeValidator(_widths)] = field(
        default="auto", kw_only=False
    )
    activation: Annotated[str, pydantic.AfterValidator(_activation)] = "tanh"
    prior: Annotated[Prior | str, pydantic.BeforeValidator(PRIORS.parse)] = Hierarchical()
    likelihood: Annotated[Likelihood | str, pydantic.BeforeValidator(_likelihood)] = "auto"
    outputs: Count | Auto = "auto"
    bias: bool = True
    skip: bool | Auto = "auto"

    def __call__(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """Run as a Pyro model on rows `x`. The observed site is ``"y"``; classes are 0, 1, ..."""
        x = x.reshape(len(x), -1)
        return self._network(x.shape[1])(x, y)

    def resolve(self, X: Any, y: Any) -> Self:
        """This model with each ``"auto"`` field filled from the data; other fields are kept.

        The target is taken as classes if it is text, boolean or categorical, if it has just
        two values, or if it has an integer dtype and its values are exactly 0 to K - 1 or 1 to K
        for some K up to 20. Anything else is regression. Set `likelihood` to overrule that.
        The docs on models give the remaining rules.
        """
        inputs, targets = as_examples(X, y)
        outputs = targets.shape[1]
        if self.outputs not in ("auto", outputs):
            raise ValueError(
                f"The model has outputs={self.outputs}, but y has {outputs} columns. "
                "`outputs` counts target columns, not classes; leave it out to follow the data."
            )
        hidden = defaults.hidden(inputs) if self.hidden == "auto" else self.hidden
        likelihood = self.likelihood
        if not isinstance(likelihood, Likelihood):
            likelihood = defaults.likelihood(targets, chose_layers=self.hidden == "auto")
        if isinstance(likelihood, Categorical) and likelihood.classes == "auto":
            likelihood = replace(likelihood, classes=defaults.class_count(targets))
        for option in ("noise", "rounding"):
            values = getattr(likelihood, option, None)
            if isinstance(values, tuple) and len(values) != outputs:
                raise ValueError(f"Got {len(values)} {option} levels for {outputs} target columns.")
        skip = self.hidden == "auto" if self.skip == "auto" else self.skip
        return replace(self, hidden=hidden, likelihood=likelihood, outputs=outputs, skip=skip)

    def _network(self, inputs: int) -> Network:
        """The network for rows of `inputs` columns."""
        likelihood = self.likelihood
        if (
            self.hidden == "auto"
            or not isinstance(likelihood, Likelihood)
            or likelihood == Categorical("auto")
        ):
            raise ValueError(
                "This MLP still has fields that depend on the data. "
                "Call model.resolve(X, y) before running it as a Pyro model."
            )
        outputs = 1 if self.outputs == "auto" else self.outputs
        heads = likelihood.heads(outputs)
        layers = Layers(inputs, self.hidden, heads, self.activation, self.bias, self.skip is True)
        return Network(layers, PRIORS.parse(self.prior), likelihood, outputs)

    def __str__(self) -> str:
        widths = ["auto"] if self.hidden == "auto" else self.hidden
        path = [INPUT, *(f"{width} {self.activation}" for width in widths), "output"]
        notes = ", plus input -> output" * (self.skip is True) + ", no biases" * (not self.bias)
        return (
            f"MLP\n  layers:     {' -> '.join(path)}{notes}\n"
            f"  prior:      {self.prior}\n  likelihood: {self.likelihood}"
        )


MODELS: Catalogue[MLP] = Catalogue("model", MLP, {"mlp": MLP})
