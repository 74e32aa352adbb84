"""How well a network trained: the state of its layers, and of its curvature.

The checks are those of LeCun, Bottou, Orr and Mueller 1998 and of Glorot and Bengio 2010.
"""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from ppl_mlp.data.batch import Batch
from ppl_mlp.density import Target
from ppl_mlp.density.weights import MLPWeights
from ppl_mlp.inference.curvature.gauss_newton import Curvature
from ppl_mlp.inference.curvature.spectrum import largest_eigenvalue
from ppl_mlp.models.activations import ACTIVATIONS
from ppl_mlp.prediction.state import FitState

# These are heuristics. The two sizes trade precision for time, and the five thresholds trade
# missed faults against false alarms.
_ROWS = 1000
_LARGEST_DENSE = 2000
"""Up to this many weights, the curvature is formed densely, at cubic cost."""
_LARGE_SUM = 10.0
"""Pre-activations are large at 1.5 times this, or 1.5 times any lower point of saturation."""
_UNEVEN = 300.0
"""Activations or gradients vanish if their variance differs by this factor between layers."""
_ILL_CONDITIONED = 1e8
"""A larger condition number is reported. It is about the reciprocal of float32's precision."""
_STEEP = 1e6
"""A Hessian eigenvalue above this, for one row, is reported."""
_LARGE_INPUT = 3.0
"""An input needs standardising if its root mean square is above this."""

_REMEDIES = {
    "standardise": "standardise the inputs, with standardize=True",
    "whiten": "pass whiten=True",
    "noise": "check that a fixed noise is not too small",
    "narrow": "narrow the prior",
    "widen": "widen the prior",
    "slower": "lower the learning rate",
    "tanh": "try tanh",
    "sampler": "compare with a sampler",
    "shallower": "use fewer layers",
    "skip": 'pass skip="all"',
}
_Fault = tuple[str, tuple[str, ...]]
"""A sentence, and the names of the remedies that could help."""


@dataclass(frozen=True, eq=False)
class Health:
    """Describes a network at its mode, its mean or the first chain's last draw.

    It is measured on up to 1,000 rows.

    Attributes:
        layers: For each hidden layer: the shares of units that are ``saturated`` on nine rows in
            ten and that are ``dead`` (constant over the rows), the mean absolute
            pre-activation (``mean_abs_sum``), and the variances over rows of the activations and
            of the log likelihood's gradient with respect to the pre-activations.
        largest_eigenvalue: The largest eigenvalue of the negative log density's Hessian in the
            weights, per row. Gradient descent is stable at learning rates below 2 over this.
        condition_number: Its ratio to the smallest eigenvalue of the Gauss-Newton curvature or,
            beyond 2,000 weights, of the prior's.
        findings: What is bad and has a remedy that this fit has not had.
    """

    layers: pd.DataFrame
    largest_eigenvalue: float
    condition_number: float
    findings: tuple[str, ...]

    def __repr__(self) -> str:
        table = [self.layers.to_string(float_format="{:.2g}".format)] if len(self.layers) else []
        curvature = (
            f"Curvature: largest eigenvalue {self.largest_eigenvalue:.3g}, "
            f"condition number {self.condition_number:.2g}."
        )
        return "\n".join([*table, curvature, *map(bullet, self.findings)])


def bullet(text: str) -> str:
    return textwrap.fill(text, 96, initial_indent="- ", subsequent_indent="  ")


def training_health(state: FitState) -> Health | None:
    position = state.approximation.typical()[0].double()
    program, network = state.program, state.program.network
    if not isinstance(network, MLPWeights) or not position.isfinite().all():
        return None
    rows = state.some_rows(_ROWS)
    target = Target(program, state.data)
    batch = state.data.take(rows).to(position)
    layers = _layers(network, position, batch)
    largest = largest_eigenvalue(target, position, program.linear, rows)
    if len(program.linear) <= _LARGEST_DENSE:
        root = Curvature(target, position, rows).dense(len(program.linear)).root
        smallest = torch.linalg.svdvals(root)[-1] ** 2
    else:
        smallest = program.prior_precision(position).min()
    condition = max(1.0, largest * target.rows / float(smallest))
    faults = [
        *_layer_faults(layers, network.layers.activation),
        *_curvature_faults(largest, condition),
    ]
    findings = tuple(_advised(faults, _remedies(state, network, batch.x)))
    return Health(layers, largest, condition, findings)


def _layers(network: MLPWeights, position: Tensor, batch: Batch) -> pd.DataFrame:
    with torch.enable_grad():
        run = network.layers.forward(network.weights(position.clone().requires_grad_()), batch.x)
        log_likelihood = network.log_likelihood(run.outputs, position, batch)
        slopes = torch.autograd.grad(log_likelihood, list(run.preactivations.values()))
    flat_beyond = ACTIVATIONS[network.layers.activation].saturates_beyond
    figures = {}
    for (layer, preactivations), slope in zip(run.preactivations.items(), slopes, strict=True):
        if layer in run.activations:
            variances = run.activations[layer].detach().var(0, correction=0)
            saturated = (preactivations.abs() > flat_beyond).double().mean(0) >= 0.9
            dead = (variances < 1e-8) & ~saturated
            sizes = preactivations.detach().abs()
            each = saturated, dead, sizes, variances, slope.var(0, correction=0)
            figures[layer] = [float(values.double().mean()) for values in each]
    columns = ["saturated", "dead", "mean_abs_sum", "activation_variance", "gradient_variance"]
    return pd.DataFrame.from_dict(figures, orient="index", columns=columns)


def _remedies(state: FitState, network: MLPWeights, x: Tensor) -> dict[str, str]:
    """List the remedies that this fit has not had, and that its method and prior would heed."""
    layers, scaling = network.layers, state.encoding.inputs.scaling
    # A sampler's draw is as saturated or as sparse as the posterior is, which is no fault.
    is_trained = state.approximation.scales != "sampled"
    is_rectifier = math.isinf(ACTIVATIONS[layers.activation].saturates_beyond)
    fixed_prior = is_trained and not network.learns_prior
    applies = {
        "standardise": bool(layers.dense(x).square().mean(0).max() > _LARGE_INPUT**2),
        "whiten": scaling.whitener is None and layers.inputs > 1,
        "noise": not len(network.likelihood_coordinates),
        "narrow": fixed_prior,
        "widen": fixed_prior,
        "slower": is_trained and is_rectifier,
        "tanh": is_trained and layers.activation != "tanh",
        "sampler": is_trained,
        "shallower": is_trained,
        "skip": is_trained and len(layers.skips) < math.comb(network.depth + 1, 2),
    }
    return {name: text for name, text in _REMEDIES.items() if applies[name]}


def _layer_faults(layers: pd.DataFrame, activation: str) -> Iterator[_Fault]:
    large = 1.5 * min(ACTIVATIONS[activation].saturates_beyond, _LARGE_SUM)
    rescale = ("standardise", "narrow")
    for name, layer in layers.iterrows():
        if layer["saturated"] > 0.25:
            yield f"{layer['saturated']:.0%} of {name} is saturated, and barely learns.", rescale
        elif (size := layer["mean_abs_sum"]) > large:
            yield f"The pre-activations of {name} are large, {size:.3g} each.", rescale
        if layer["dead"] > 0.5:
            text = f"{layer['dead']:.0%} of {name} is dead, which matters only if the fit is poor."
            yield text, ("widen", "slower", "tanh", "sampler")
    if (layers["dead"] == 1).any():  # Nothing passes through such a layer, at any depth.
        return
    for kind in ("activation", "gradient"):
        variances = layers[f"{kind}_variance"]
        if variances.max() > _UNEVEN * variances.min():
            text = (
                f"The {kind}s fade in {variances.idxmin()}, to under 1/{_UNEVEN:g} of their "
                f"variance in {variances.idxmax()}."
            )
            yield text, ("shallower", "skip", "tanh")


def _curvature_faults(largest: float, condition: float) -> Iterator[_Fault]:
    if largest > _STEEP:
        text = f"The density is so steep that gradient steps must stay below {2 / largest:.1g}."
        yield text, ("standardise", "noise")
    if condition > _ILL_CONDITIONED:
        text = "The curvature is ill conditioned, so first-order steps crawl."
        yield text, ("standardise", "whiten", "narrow")


def _advised(faults: Iterable[_Fault], remedies: Mapping[str, str]) -> Iterator[str]:
    """Give each fault its remedies. One that has none left is no finding."""
    for text, names in faults:
        if advice := ", or ".join(remedies[name] for name in names if name in remedies):
            yield f"{text} {advice[0].upper()}{advice[1:]}."
