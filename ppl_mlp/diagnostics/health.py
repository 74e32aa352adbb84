"""How well a network trained: the state of its layers, and of its curvature.

The checks are those of LeCun, Bottou, Orr and Mueller 1998 and of Glorot and Bengio 2010.
"""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ppl_mlp.density import Target
from ppl_mlp.density.networks.weights import MLPWeights
from ppl_mlp.findings import Finding
from ppl_mlp.inference.curvature.gauss_newton import Curvature
from ppl_mlp.inference.curvature.spectrum import largest_eigenvalue
from ppl_mlp.models.activations import ACTIVATIONS
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows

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
        records: The `findings` as data.
    """

    layers: pd.DataFrame
    largest_eigenvalue: float
    condition_number: float
    records: tuple[Finding, ...]

    @property
    def findings(self) -> tuple[str, ...]:
        """What is wrong, and has a remedy that this fit has not tried."""
        return tuple(each.text for each in self.records)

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
    untried, records = _untried_remedies(state, network, batch.x), []
    for code, remedies, figures in _faults(layers, network.layers.activation, largest, condition):
        if left := tuple(name for name in remedies if untried[name]):
            records.append(Finding.fault(code, remedies=left, **figures))
    return Health(layers, largest, condition, tuple(records))


def _layers(network: MLPWeights, position: Tensor, batch: Rows) -> pd.DataFrame:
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


def _untried_remedies(state: FitState, network: MLPWeights, x: Tensor) -> dict[str, bool]:
    """Mark the remedies that this fit has not tried, and that its method and prior would heed."""
    layers, scaling = network.layers, state.encoding.inputs.scaling
    # A sampler's draw is as saturated or as sparse as the posterior is, which is no fault.
    is_trained = state.approximation.scales != "sampled"
    is_rectifier = math.isinf(ACTIVATIONS[layers.activation].saturates_beyond)
    fixed_prior = is_trained and not network.learns_prior
    return {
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


def _faults(
    layers: pd.DataFrame, activation: str, largest: float, condition: float
) -> Iterator[tuple[str, tuple[str, ...], dict[str, Any]]]:
    """Yield each fault's code, the remedies that could help, and its figures."""
    large = 1.5 * min(ACTIVATIONS[activation].saturates_beyond, _LARGE_SUM)
    rescale, revive = ("standardise", "narrow"), ("widen", "slower", "tanh", "sampler")
    shorten = "shallower", "skip", "tanh"
    for name, layer in layers.iterrows():
        if layer["saturated"] > 0.25:
            yield "saturated", rescale, {"layer": name, "share": layer["saturated"]}
        elif layer["mean_abs_sum"] > large:
            yield "large_preactivations", rescale, {"layer": name, "size": layer["mean_abs_sum"]}
        if layer["dead"] > 0.5:
            yield "dead", revive, {"layer": name, "share": layer["dead"]}
    for signal in ("activation", "gradient"):
        variances = layers[f"{signal}_variance"]
        # Nothing passes through a layer that is wholly dead, at any depth.
        if variances.max() > _UNEVEN * variances.min() and (layers["dead"] != 1).all():
            ends = {"layer": variances.idxmin(), "largest": variances.idxmax()}
            yield "fading", shorten, ends | {"signal": signal, "factor": _UNEVEN}
    if largest > _STEEP:
        yield "steep", ("standardise", "noise"), {"step": 2 / largest}
    if condition > _ILL_CONDITIONED:
        yield "ill_conditioned", ("standardise", "whiten", "narrow"), {}
