"""The tables and the memory that the kernel reads. `planner` fills the tables.

Rows travel in tiles of `TILE`. The *stack* holds, for each tile of a block, one vector per unit:

    ones | inputs | indices, cosines, ... | observed | units | deltas | padding

The inputs leave out the one-hot columns of a gathered category, which has an index instead. The
observed columns are whatever the likelihood's step reads: targets, weights and other row options.

A delta is the gradient of the log likelihood by a unit's sum. A row's weight is 0 if it
pads the last tile. Weights keep the layout of the flat position; fixed parameters follow them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl_mlp.backends.native.arrays import Floats, Table, aligned_zeros, record
from ppl_mlp.backends.native.simd import LANES, TILE

ABSENT = -1
LINEAR, TANH, RELU, OWN_PASS = range(4)
"""How a layer is activated: not at all, in registers, or by a function of `activations`."""


# A layer's forward products are rows `incoming` to `outgoing` of PRODUCT, and its backward ones
# run from there to `end`. A `seeded` layer adds its products to what a gather left in its units.
LAYER = record("first units activation function incoming outgoing end seeded")
# Adds weights[offset + unit * per_unit + k * per_term] * stack[source + k] over k < terms.
PRODUCT = record("offset per_unit per_term source terms")
# Some consecutive columns of a matrix of weights, whose rows are `per_unit` apart.
PANEL = record("offset per_unit delta units source columns")
# A matrix of weights. `scale` and `relevance` locate the logs of its layer and unit scales, and
# if inputs share unit scales, `Plan.scale_of[shared:]` says which. A lookup's `source` has indices.
WEIGHT_BLOCK = record(
    "offset delta units source fan_in scale relevance shared is_lookup", "multiplier slab_precision"
)
# An embedded input, its cosine, its weights, and its `outgoing` rows of PRODUCT up to `end`.
EMBEDDED = record("input cosine offset frequencies outgoing end")
# A unit that the inputs feed, and where its weights from them begin.
FED = record("unit offset")
# A gathered one-hot column, which is `low` plus `height` in the rows of its level.
LEVEL = np.dtype([("input", "i8"), ("low", "f4"), ("height", "f4")])
# `kind` selects a function of `priors`, which reads some of the constants.
PRIOR = record("kind start stop", "loc scale df pi other_scale")


class Plan(NamedTuple):
    layers: Table
    products: Table
    panels: Table
    blocks: Table
    priors: Table
    lookups: Table
    """These are the rows of `blocks` that add to a head by a category's index."""
    scale_of: Table
    signs: Floats
    """Each coordinate's entry in `Layers.signs`, or nothing if no input is monotone."""
    embedded: Table
    fed: Table
    levels: Table
    gathered: Table
    """These places in the stack hold 1 plus a row of `levels`, or 0 for none."""
    dim: int
    observed: int
    """The place in the stack of the first observed column."""
    heads: int
    """The place of the first head. The heads are the last units."""
    columns: int
    """The leading units of the stack, which are copied from the data."""
    deltas: int
    """How far each delta lies beyond its unit."""
    stride: int
    """The floats in one tile of the stack."""
    tiles: int
    """The tiles in the stack."""


class Scratch(NamedTuple):
    """One thread's working memory."""

    stack: Floats
    weights: Floats
    factors: Floats
    """Each weight divided by its coordinate."""
    gradients: Floats
    """The gradient of the log likelihood by `weights`."""
    table: Floats
    """Each gathered level's term in the `fed` units, then its gradient, then two tiles of those."""
    sums: Floats
    """A tile for each frequency of an embedding."""


def make_scratch(plan: Plan, constants: Sequence[float] = ()) -> Scratch:
    size = plan.dim + len(constants)
    table = 2 * (len(plan.levels) + 1 + TILE) * (len(plan.fed) + LANES) if len(plan.levels) else 0
    stack, sums = plan.tiles * plan.stride, TILE * plan.embedded["frequencies"].max(initial=0)
    scratch = Scratch(*map(aligned_zeros, (stack, size, size, size, table, sums)))
    scratch.weights[plan.dim :] = constants
    return scratch
