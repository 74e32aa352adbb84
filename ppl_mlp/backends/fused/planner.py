"""A network, its priors and its likelihood, as the kernel's tables."""

from typing import Any, TypeGuard

import numpy as np

from ppl_mlp.backends.fused.activations import ACTIVATIONS, IN_REGISTERS
from ppl_mlp.backends.fused.columns import Columns
from ppl_mlp.backends.fused.likelihoods import LIKELIHOODS, takes_censoring
from ppl_mlp.backends.fused.plan import (
    ABSENT,
    EMBEDDED,
    FED,
    LAYER,
    LINEAR,
    OWN_PASS,
    PANEL,
    PRIOR,
    PRODUCT,
    TERM,
    WEIGHT_BLOCK,
    Plan,
)
from ppl_mlp.backends.fused.priors import PRIORS
from ppl_mlp.backends.native.arrays import Floats, Table
from ppl_mlp.backends.native.simd import PARTS, TILE
from ppl_mlp.data.rows import Rows
from ppl_mlp.density import NetworkProgram, Program
from ppl_mlp.models import likelihoods
from ppl_mlp.models.layers import EMBEDDING, INPUT, WeightBlock
from ppl_mlp.models.likelihoods import Likelihood
from ppl_mlp.models.likelihoods.hurdle import SIZE_HEAD, ZERO_HEAD
from ppl_mlp.models.likelihoods.links import log_range
from ppl_mlp.models.mlp import MLP
from ppl_mlp.models.priors import LearnedScales, scale_site

_BLOCK_BYTES = 2**19

Places = dict[Any, int]
"""Maps each layer, and each kind of column, to its first unit in the kernel's stack."""


def supports(program: Program, data: Rows) -> TypeGuard[NetworkProgram]:
    """Say whether the kernel knows every part. Types must match: a subclass may differ."""
    if type(program.model) is not MLP or program.network is None:
        return False
    network, given = program.network.resolved, program.model.likelihood
    each = network.tasks + (given.tasks(network.outputs) if isinstance(given, Likelihood) else [])
    if len(network.tasks) > 1 and any(type(t.likelihood) is likelihoods.Warped for t in each):
        return False
    if network.layers.signs and any(getattr(p, "widest", np.inf) < np.inf for p in network.priors):
        return False  # The slab's gradient reads multipliers that a sign of 0 would have cleared.
    priors = [*network.priors, *network.likelihood.priors().values()]
    return (
        all(type(prior) in PRIORS.rows for prior in priors)
        and all(type(_base(task.likelihood)) in LIKELIHOODS.rows for task in each)
        and (data.censored is None or takes_censoring(network.likelihood))
        and network.layers.activation in IN_REGISTERS | ACTIVATIONS.rows
    )


def _base(likelihood: Any) -> Any:
    wraps = type(likelihood) in (likelihoods.Hurdle, likelihoods.Warped)
    return likelihood.base if wraps else likelihood


def make_plan(program: NetworkProgram, columns: Columns) -> Plan:
    layers, first = program.network.layers, dict(columns.first)
    top = packed = first["weight"] + 1
    for layer, units in list(layers.units.items())[1:]:
        first[layer], top = top, top + units
    deltas = top - packed
    stride = (top + deltas + PARTS) * TILE
    terms, constants = _terms(program, first)
    blocks, scale_of = _blocks(program, first, deltas)
    panels = _panels(program, columns, first, deltas)
    passes, products = _passes(program, panels, first, deltas, seeded=bool(columns.spans))
    from_inputs = [block for block in layers.blocks if block.source == INPUT]
    embedded = []
    for j, i in enumerate(layers.embedding.inputs):
        outgoing, count = len(products), layers.embedding.frequencies
        products += [_backward(program, block, first, deltas, i) for block in from_inputs]
        place = 1 + columns.dense.index(i), first["cosines"] + j
        offset = program.network.span(layers.blocks[0]).start + j * count
        embedded.append((*place, offset, count, outgoing, len(products)))
    fed = [
        (first[block.layer] + unit, program.network.span(block).start + unit * block.fan_in)
        for block in from_inputs
        for unit in range(block.units)
    ]
    return Plan(
        passes,
        np.array(products, PRODUCT),
        np.concatenate(list(panels.values())),
        blocks,
        _priors(program),
        terms,
        constants,
        blocks[blocks["is_lookup"] == 1],
        scale_of,
        _signs(program),
        np.array(embedded, EMBEDDED),
        np.array(fed, FED),
        columns.levels,
        first["gathered"] + np.arange(len(columns.spans)),
        first.get("log_slope", ABSENT),
        packed,
        deltas,
        stride,
        tiles=max(4, _BLOCK_BYTES // (4 * stride)),
    )


def _signs(program: NetworkProgram) -> Floats:
    layers = program.network.layers
    signs = np.full(program.dim if layers.signs else 0, np.nan, np.float32)
    for block in (block for block in layers.blocks if block.name in layers.signs):
        signs[program.network.span(block)] = np.ravel(layers.signs[block.name])
    return signs


def _panels(
    program: NetworkProgram, columns: Columns, first: Places, deltas: int
) -> dict[str, Table]:
    """Return the rows of PANEL that feed each layer."""
    rows: dict[str, list[tuple[int, ...]]] = {}
    for block in program.network.layers.blocks:
        if not block.is_lookup and block.layer != EMBEDDING:
            offset, delta = program.network.span(block).start, first[block.layer] + deltas
            whole = [(0, block.fan_in, first[block.source])]
            rows.setdefault(block.layer, []).extend(
                (offset + start, block.fan_in, delta, block.units, place, count)
                for start, count, place in (columns.runs() if block.source == INPUT else whole)
            )
    return {layer: np.array(each, PANEL) for layer, each in rows.items()}


def _backward(
    program: NetworkProgram, block: WeightBlock, first: Places, deltas: int, column: int = 0
) -> tuple[int, ...]:
    """Return the PRODUCT that carries a layer's deltas back to its sources from `column` on."""
    offset = program.network.span(block).start + column
    return offset, 1, block.fan_in, first[block.layer] + deltas, block.units


def _passes(
    program: NetworkProgram, panels: dict[str, Table], first: Places, deltas: int, *, seeded: bool
) -> tuple[Table, list[tuple[int, ...]]]:
    layers = program.network.layers
    rows = []
    products: list[tuple[int, ...]] = []
    for layer, units in list(layers.units.items())[1:]:
        incoming = len(products)
        products += [
            (p["offset"], p["per_unit"], 1, p["source"], p["columns"]) for p in panels[layer]
        ]
        outgoing = len(products)
        products += [
            _backward(program, b, first, deltas) for b in layers.blocks if b.source == layer
        ]
        activation = (LINEAR, ABSENT) if layer in layers.heads else _activation(layers.activation)
        fed = seeded and any(b.layer == layer and b.source == INPUT for b in layers.blocks)
        rows.append((first[layer], units, *activation, incoming, outgoing, len(products), fed))
    return np.array(rows, LAYER), products


def _activation(name: str) -> tuple[int, int]:
    if name in IN_REGISTERS:
        return IN_REGISTERS[name], ABSENT
    return OWN_PASS, ACTIVATIONS.rows[name].index


def _start(program: NetworkProgram, site: str) -> int:
    return program.sites[site].start if site in program.sites else ABSENT


def _blocks(program: NetworkProgram, first: Places, deltas: int) -> tuple[Table, Table]:
    rows: list[tuple[float, ...]] = []
    scale_of: list[int] = []
    for block in program.network.layers.blocks:
        scaling = (ABSENT, ABSENT, 1.0, 0.0)
        if isinstance(prior := program.network.resolved.prior_of(block), LearnedScales):
            units = _start(program, scale_site(block.source)) if block.source else ABSENT
            layer = _start(program, scale_site(block.name))
            scaling = (layer, units, block.gain, prior.widest**-2)
        place = (program.network.span(block).start, first.get(block.layer, 0) + deltas, block.units)
        flags = len(scale_of) if block.scale_of else ABSENT, block.is_lookup
        source = first.get(block.source, ABSENT)
        rows.append((*place, source, block.fan_in, *scaling[:2], *flags, *scaling[2:]))
        scale_of += block.scale_of or ()
    return np.array(rows, WEIGHT_BLOCK), np.array(scale_of, np.int64)


def _priors(program: NetworkProgram) -> Table:
    network = program.network.resolved
    priors = {site: _prior(prior) for site, prior in network.likelihood.priors().items()}
    for block in program.network.layers.blocks:
        prior = network.prior_of(block)
        priors[prior.site(block)] = _prior(prior, block)
        if isinstance(prior, LearnedScales):
            if own := prior.layer_prior(block):
                priors[scale_site(block.name)] = _prior(own)
            if block.source:
                priors[scale_site(block.source)] = _prior(prior.unit_prior)
    rows = [
        (priors[n][0], s.span.start, s.span.stop, *priors[n][1:]) for n, s in program.sites.items()
    ]
    return np.array(rows, PRIOR)


def _prior(prior: Any, block: WeightBlock | None = None) -> tuple[float, ...]:
    """Return the fields of PRIOR, less the span."""
    row = PRIORS.rows[type(prior)]
    return (row.index, *row.constants(prior, block), 0.0, 0.0, 0.0)[:4]


def _terms(program: NetworkProgram, first: Places) -> tuple[Table, Floats]:
    fixed: list[float] = []
    terms = [_task_terms(program, task, first, fixed) for task in program.network.resolved.tasks]
    return np.concatenate(terms), np.array(fixed, np.float32)


def _task_terms(
    program: NetworkProgram, task: likelihoods.Task, first: Places, fixed: list[float]
) -> Table:
    """Make the task's rows of TERM, and append the logs of its fixed parameters to `fixed`."""
    likelihood, columns, prefix = task
    rate, likelihood = getattr(likelihood, "rate", None), _base(likelihood)
    row, heads = LIKELIHOODS.rows[type(likelihood)], likelihood.heads(len(columns))
    count = 1 if isinstance(likelihood, likelihoods.AmongClasses) else len(columns)
    each, terms = np.arange(count), np.full(count, ABSENT, TERM)
    terms["kind"], terms["units"] = row.index, heads[likelihoods.OUTPUT] // count
    terms["target"] = first["targets"] + columns.start + each
    terms["offset"] = first.get("offset", ABSENT)
    terms["censored"] = first.get("censored", ABSENT)
    terms["hurdle"] = first.get(prefix + ZERO_HEAD, ABSENT)
    for field, head in zip(("head", "second_head"), heads, strict=False):
        terms[field] = first[prefix + head] + each
    if prefix + SIZE_HEAD in first:
        terms["events"], terms["head"] = terms["head"], first[prefix + SIZE_HEAD]
    terms["log_rate"], terms["spread"] = np.log(rate or 1.0), getattr(likelihood, "spread", 1) or 1
    terms["low"], terms["high"] = log_range(getattr(likelihood, "high", None))
    parameters = likelihood.parameters().items()
    for field, (site, value) in zip(("parameter", "second_parameter"), parameters, strict=False):
        if prefix + site in program.sites:
            terms[field] = program.sites[prefix + site].start + each
        else:
            terms[field] = program.dim + len(fixed) + each
            fixed.extend(np.log(np.broadcast_to(value, count)))
    constants = (*row.constants(likelihood), 0.0, 0.0, 0.0, 0.0)
    terms["first"], terms["second"], terms["third"], terms["fourth"] = constants[:4]
    return terms
