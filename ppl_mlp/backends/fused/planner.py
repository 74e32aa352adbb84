"""A network, its priors and its likelihood, as the kernel's tables."""

from typing import Any, TypeGuard

import numpy as np

from ppl_mlp.backends.fused import plan
from ppl_mlp.backends.fused.activations import ACTIVATIONS, IN_REGISTERS
from ppl_mlp.backends.fused.columns import Columns
from ppl_mlp.backends.fused.plan import ABSENT, Plan
from ppl_mlp.backends.fused.priors import PRIORS
from ppl_mlp.backends.native.arrays import Floats, Table, runs
from ppl_mlp.backends.native.simd import PARTS, TILE
from ppl_mlp.density import MLPProgram, Program
from ppl_mlp.models.layers import EMBEDDING, INPUT, WeightBlock
from ppl_mlp.models.mlp import MLP
from ppl_mlp.models.priors import LearnedScales, scale_site

_BLOCK_BYTES = 2**17

Places = dict[Any, int]
"""Maps each layer, and each kind of column, to its first unit in the kernel's stack."""


def supports(program: Program) -> TypeGuard[MLPProgram]:
    """Say whether the kernel knows the layers and priors, by exact type: a subclass may differ."""
    if type(program.model) is not MLP or program.network is None:
        return False
    network = program.network.resolved
    has_slab = any(isinstance(p, LearnedScales) and p.slab < np.inf for p in network.priors)
    if network.layers.signs and has_slab:
        return False  # The slab's gradient reads multipliers that a sign of 0 would have cleared.
    priors = [*network.priors, *network.likelihood.priors().values()]
    return (
        all(type(prior) in PRIORS.rows for prior in priors)
        and network.layers.activation in IN_REGISTERS | ACTIVATIONS.rows
    )


def make_plan(program: MLPProgram, columns: Columns, observed: int = 0) -> Plan:
    """Plan a stack with room for the inputs' `columns`, and for so many `observed` ones."""
    layers, first = program.network.layers, dict(columns.first)
    top = packed = first["observed"] + observed
    for layer, units in list(layers.units.items())[1:]:
        first[layer], top = top, top + units
    deltas = top - packed
    stride = (top + deltas + PARTS) * TILE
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
        np.array(products, plan.PRODUCT),
        np.concatenate(list(panels.values())),
        blocks,
        _priors(program),
        blocks[blocks["is_lookup"] == 1],
        scale_of,
        _signs(program),
        np.array(embedded, plan.EMBEDDED),
        np.array(fed, plan.FED),
        columns.levels,
        first["gathered"] + np.arange(len(columns.spans)),
        program.dim,
        first["observed"],
        top - program.network.heads,
        packed,
        deltas,
        stride,
        tiles=max(4, _BLOCK_BYTES // (4 * stride)),
    )


def _signs(program: MLPProgram) -> Floats:
    layers = program.network.layers
    signs = np.full(program.dim if layers.signs else 0, np.nan, np.float32)
    for block in (block for block in layers.blocks if block.name in layers.signs):
        signs[program.network.span(block)] = np.ravel(layers.signs[block.name])
    return signs


def _panels(program: MLPProgram, columns: Columns, first: Places, deltas: int) -> dict[str, Table]:
    """Return the rows of PANEL that feed each layer."""
    rows: dict[str, list[tuple[int, ...]]] = {}
    for block in program.network.layers.blocks:
        if not block.is_lookup and block.layer != EMBEDDING:
            offset, delta = program.network.span(block).start, first[block.layer] + deltas
            dense = np.array(columns.dense if block.source == INPUT else range(block.fan_in))
            rows.setdefault(block.layer, []).extend(
                (offset + start, block.fan_in, delta, block.units, first[block.source] + i, count)
                for i, start, count in runs(dense)
            )
    return {layer: np.array(each, plan.PANEL) for layer, each in rows.items()}


def _backward(
    program: MLPProgram, block: WeightBlock, first: Places, deltas: int, column: int = 0
) -> tuple[int, ...]:
    """Return the PRODUCT that carries a layer's deltas back to its sources from `column` on."""
    offset = program.network.span(block).start + column
    return offset, 1, block.fan_in, first[block.layer] + deltas, block.units


def _passes(
    program: MLPProgram, panels: dict[str, Table], first: Places, deltas: int, *, seeded: bool
) -> tuple[Table, list[tuple[int, ...]]]:
    layers = program.network.layers
    rows, hidden = [], _activation(layers.activation)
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
        activation = (plan.LINEAR, ABSENT) if layer in layers.heads else hidden
        fed = seeded and any(b.layer == layer and b.source == INPUT for b in layers.blocks)
        rows.append((first[layer], units, *activation, incoming, outgoing, len(products), fed))
    return np.array(rows, plan.LAYER), products


def _activation(name: str) -> tuple[int, int]:
    if name in IN_REGISTERS:
        return IN_REGISTERS[name], ABSENT
    return plan.OWN_PASS, ACTIVATIONS.rows[name].index


def _start(program: MLPProgram, site: str) -> int:
    return program.sites[site].start if site in program.sites else ABSENT


def _blocks(program: MLPProgram, first: Places, deltas: int) -> tuple[Table, Table]:
    rows: list[tuple[float, ...]] = []
    scale_of: list[int] = []
    for block in program.network.layers.blocks:
        scaling = (ABSENT, ABSENT, 1.0, 0.0)
        if isinstance(prior := program.network.resolved.prior_of(block), LearnedScales):
            units = _start(program, scale_site(block.source)) if block.source else ABSENT
            layer = _start(program, scale_site(block.name))
            scaling = (layer, units, block.gain, prior.slab**-2)
        place = (program.network.span(block).start, first.get(block.layer, 0) + deltas, block.units)
        flags = len(scale_of) if block.scale_of else ABSENT, block.is_lookup
        source = first.get(block.source, ABSENT)
        rows.append((*place, source, block.fan_in, *scaling[:2], *flags, *scaling[2:]))
        scale_of += block.scale_of or ()
    return np.array(rows, plan.WEIGHT_BLOCK), np.array(scale_of, np.int64)


def _priors(program: MLPProgram) -> Table:
    network, table = program.network.resolved, np.zeros(len(program.sites), plan.PRIOR)
    priors: dict[str, Any] = {site: (p, None) for site, p in network.likelihood.priors().items()}
    for block in program.network.layers.blocks:
        prior = network.prior_of(block)
        priors[prior.site(block)] = prior, block
        if isinstance(prior, LearnedScales):
            if own := prior.layer_prior(block):
                priors[scale_site(block.name)] = own, None
            if block.source:
                priors[scale_site(block.source)] = prior.unit_prior, None
    for line, (name, site) in zip(table, program.sites.items(), strict=True):
        row = PRIORS.rows[type(priors[name][0])]
        line["kind"], line["start"], line["stop"] = row.index, site.span.start, site.span.stop
        for field, value in row.constants(*priors[name]).items():
            line[field] = value
    return table
