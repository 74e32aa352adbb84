"""A network, its priors and its rows, as the tables that the kernel reads.

Rows travel in tiles of `TILE`. The *stack* holds, for each tile of a block, one vector per unit:

    ones | inputs | targets | present | hidden units and heads | their deltas | padding

A delta is the gradient of the log likelihood by a unit's sum. `present` is 0 in the rows that
pad the last tile. Weights keep the layout of the flat position; fixed parameters follow them.
"""

import math
from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ppl_mlp.fused.simd import PARTS, TILE
from ppl_mlp.models import likelihoods, priors, scale_priors
from ppl_mlp.models.layers import INPUT
from ppl_mlp.models.mlp import MLP
from ppl_mlp.target import NetworkProgram

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Table = NDArray[Any]

ABSENT = -1
LINEAR, TANH, RELU = range(3)
NORMAL, LOG_HALF_NORMAL, LOG_HALF_CAUCHY = range(3)
LOCATION_SCALE, BERNOULLI, CATEGORICAL = range(3)

_ACTIVATIONS = {"tanh": TANH, "relu": RELU}
_PRIORS = (priors.Normal, priors.Hierarchical)
_SCALE_PRIORS: dict[type, int] = {
    scale_priors.LogNormal: NORMAL,
    scale_priors.HalfNormal: LOG_HALF_NORMAL,
    scale_priors.HalfCauchy: LOG_HALF_CAUCHY,
}
_LIKELIHOODS = {
    likelihoods.Gaussian: LOCATION_SCALE,
    likelihoods.StudentT: LOCATION_SCALE,
    likelihoods.Heteroscedastic: LOCATION_SCALE,
    likelihoods.Bernoulli: BERNOULLI,
    likelihoods.Categorical: CATEGORICAL,
}

_BLOCK_BYTES = 2**19


def _record(whole: str, real: str = "") -> np.dtype[Any]:
    return np.dtype(
        [(n, np.int64) for n in whole.split()] + [(n, np.float64) for n in real.split()]
    )


# A layer's `incoming` and `outgoing` rows of PRODUCT end where the next kind begins.
LAYER = _record("first units activation incoming outgoing end")
# Adds weights[offset + unit * per_unit + k * per_term] * stack[source + k] over k < terms.
PRODUCT = _record("offset per_unit per_term source terms")
# A matrix of weights. `scale` and `relevance` locate the logs of its learned scales.
LINK = _record("offset delta units source fan_in scale relevance", "multiplier")
PRIOR = _record("kind start stop", "loc scale")
# One target column. `noise` and `df` locate logs: of the scale, and of df less `min_df`.
TERM = _record("kind target head units shift noise df", "bound min_df min_variance")


class Plan(NamedTuple):
    layers: Table
    products: Table
    links: Table
    priors: Table
    terms: Table
    constants: Floats
    columns: int
    """The leading units of the stack, which are copied from the data."""
    deltas: int
    """How far each delta lies beyond its unit."""
    stride: int
    """The floats in one tile of the stack."""
    block: int
    """The tiles in the stack."""


class Scratch(NamedTuple):
    """One thread's working memory."""

    stack: Floats
    weights: Floats
    factors: Floats
    """Each weight divided by its coordinate."""
    slopes: Floats
    """The gradient of the log likelihood by `weights`."""


class Problem(NamedTuple):
    """All that a gradient needs besides the position."""

    plan: Plan
    scratch: Scratch
    data: Floats


def supports(program: NetworkProgram) -> bool:
    """Exact types only: a subclass may have changed the density."""
    network = program.network
    return (
        type(program.model) is MLP
        and type(network.prior) in _PRIORS
        and type(network.likelihood) in _LIKELIHOODS
        and all(type(prior) in _SCALE_PRIORS for prior in network.likelihood.priors().values())
        and network.layers.activation in _ACTIVATIONS
    )


def make_plan(program: NetworkProgram) -> Plan:
    layers = program.layers
    columns = 1 + layers.inputs + program.network.outputs + 1
    first: dict[str | None, int] = {None: 0, INPUT: 1}
    top = columns
    for layer, units in list(layers.units.items())[1:]:
        first[layer], top = top, top + units
    deltas = top - columns
    stride = (top + deltas + PARTS) * TILE
    terms, constants = _terms(program, first)
    return Plan(
        *_passes(program, first, deltas),
        _links(program, first, deltas),
        _priors(program),
        terms,
        constants,
        columns,
        deltas,
        stride,
        block=max(4, _BLOCK_BYTES // (4 * stride)),
    )


def _passes(
    program: NetworkProgram, first: dict[str | None, int], deltas: int
) -> tuple[Table, Table]:
    layers = program.layers
    rows = []
    products: list[tuple[int, ...]] = []
    for layer, units in list(layers.units.items())[1:]:
        incoming = len(products)
        for link in layers.links:
            if link.layer == layer:
                products.append(
                    (program.span(link).start, link.fan_in, 1, first[link.source], link.fan_in)
                )
        outgoing = len(products)
        for link in layers.links:
            if link.source == layer:
                products.append(
                    (
                        program.span(link).start,
                        1,
                        link.fan_in,
                        first[link.layer] + deltas,
                        link.units,
                    )
                )
        activation = LINEAR if layer in layers.heads else _ACTIVATIONS[layers.activation]
        rows.append((first[layer], units, activation, incoming, outgoing, len(products)))
    return np.array(rows, LAYER), np.array(products, PRODUCT)


def _start(program: NetworkProgram, site: str) -> int:
    return program.sites[site].start if site in program.sites else ABSENT


def _links(program: NetworkProgram, first: dict[str | None, int], deltas: int) -> Table:
    prior, rows = program.network.prior, []
    for link in program.layers.links:
        scaling: tuple[int, int, float] = (ABSENT, ABSENT, 1.0)
        if isinstance(prior, priors.Hierarchical):
            relevance = _start(program, priors.INPUT_SCALE) if link.source == INPUT else ABSENT
            scaling = (_start(program, prior.scale_site(link)), relevance, link.fan_in**-0.5)
        place = (program.span(link).start, first[link.layer] + deltas, link.units)
        rows.append((*place, first[link.source], link.fan_in, *scaling))
    return np.array(rows, LINK)


def _priors(program: NetworkProgram) -> Table:
    # Hierarchical's coordinates, and the logs of its scales, are all standard normal.
    laws = dict.fromkeys(program.sites, (NORMAL, 0.0, 1.0))
    prior = program.network.prior
    if isinstance(prior, priors.Normal):
        laws |= {link.name: (NORMAL, 0.0, prior.sd(link)) for link in program.layers.links}
    own: Any
    for site, own in program.network.likelihood.priors().items():
        loc, scale = (0.0, *astuple(own))[-2:]
        laws[site] = (_SCALE_PRIORS[type(own)], loc, scale)
    spans = (site.span for site in program.sites.values())
    rows = zip(spans, laws.values(), strict=True)
    return np.array([(kind, span.start, span.stop, *law) for span, (kind, *law) in rows], PRIOR)


def _terms(program: NetworkProgram, first: dict[str | None, int]) -> tuple[Table, Floats]:
    likelihood, outputs = program.network.likelihood, program.network.outputs
    each = np.arange(outputs)
    terms = np.full(outputs, ABSENT, TERM)
    terms["min_variance"] = np.square(getattr(likelihood, "rounding", 0.0)) / 12
    terms["kind"] = _LIKELIHOODS[type(likelihood)]
    terms["target"] = 1 + program.layers.inputs + each
    terms["head"] = first[likelihoods.OUTPUT] + each
    terms["units"] = program.layers.heads[likelihoods.OUTPUT] // outputs
    constants: list[float] = []

    def locate(site: str, fixed: Any) -> Table:
        if site in program.sites:
            return program.sites[site].start + each
        constants.extend(np.log(np.broadcast_to(fixed, outputs)))
        return program.dim + len(constants) - outputs + each

    if isinstance(likelihood, likelihoods.LocationScale):
        terms["noise"] = locate(likelihoods.NOISE, likelihood.noise)
        if likelihood.tails is not None:
            terms["df"] = locate(likelihoods.EXCESS_DF, likelihood.tails)
            terms["min_df"] = likelihoods.MIN_DF * (likelihoods.EXCESS_DF in program.sites)
    if isinstance(likelihood, likelihoods.Heteroscedastic):
        terms["shift"] = first[likelihoods.NOISE_HEAD] + each
        terms["bound"] = likelihood.bound
    return terms, np.array(constants, np.float32)


def _aligned_zeros(*shape: int) -> Floats:
    """Torch aligns to a cache line; NumPy does not."""
    zeros = torch.empty(shape, dtype=torch.float32).numpy()
    zeros.fill(0)
    return zeros


def make_scratch(plan: Plan, dim: int) -> Scratch:
    size = dim + len(plan.constants)
    scratch = Scratch(
        _aligned_zeros(plan.block * plan.stride), *(_aligned_zeros(size) for _ in range(3))
    )
    scratch.weights[dim:] = plan.constants
    return scratch


def pack(x: torch.Tensor, y: torch.Tensor) -> Floats:
    """The rows as ``(tiles, columns, TILE)``."""
    rows, targets = len(x), y.reshape(len(x), -1)
    data = _aligned_zeros(math.ceil(rows / TILE), x.shape[1] + targets.shape[1] + 2, TILE)
    whole, rest = divmod(rows, TILE)
    ones, column = np.ones((rows, 1), np.float32), 0
    for values in (ones, x.numpy(), targets.numpy(), ones):
        width = values.shape[1]
        by_row = data[:, column : column + width].transpose(0, 2, 1)
        by_row[:whole] = values[: whole * TILE].reshape(whole, TILE, width)
        by_row[whole:, :rest] = values[whole * TILE :]
        column += width
    return data
