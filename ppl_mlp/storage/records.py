"""The typed objects of a saved fit, and the key that each of their attributes has in a file.

The keys are the format, and the attributes are not. Renaming an attribute changes only this
table. A new attribute takes a new key here, and a default that gives older files their old
meaning. Anything else takes a migration. Nothing outside this table is ever built from a file.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ppl_mlp.analysis.checks import no_checks
from ppl_mlp.analysis.diagnosis import Diagnosis
from ppl_mlp.analysis.health import Health
from ppl_mlp.data import columns, encoding, scaling, shaped, targets
from ppl_mlp.data.extent import Extent
from ppl_mlp.data.first_stage import FirstStage
from ppl_mlp.data.rows import RowOptions
from ppl_mlp.data.sketch import Sketch
from ppl_mlp.data.tables.values import ParseOptions
from ppl_mlp.findings import Finding
from ppl_mlp.inference import results
from ppl_mlp.inference.curvature import precisions


class Layout(NamedTuple):
    cls: Any
    attributes: Mapping[str, str]
    """This maps each key in a file to the attribute that it holds."""
    defaults: Mapping[str, Any]
    """This gives the value of each key that a file may lack."""


def _layout(cls: Any, keys: str, **defaults: Any) -> Layout:
    """`keys` lists ``key``, or ``key=attribute`` where the two differ."""
    pairs = (key.partition("=") for key in [*keys.split(), *defaults])
    attributes = {key: attribute or key for key, _, attribute in pairs}
    return Layout(cls, attributes, {key.partition("=")[0]: v for key, v in defaults.items()})


def _approximation(cls: type, keys: str, **defaults: object) -> Layout:
    shared = "kind scales kl_weight notes problems history validation_history"
    return _layout(cls, f"{shared} {keys}", temperature=1.0, chosen={}, **defaults)


_SEEDED = "scheme mean draws seed"
_MIXING = "r_hat r_hat_worst ess ess_worst table divergences depth_saturation goal_reached"

RECORDS: dict[str, Layout] = {
    "draws": _approximation(
        results.Draws, "positions stats", log_evidence=None, log_evidence_se=None
    ),
    "low_rank": _approximation(results.LowRank, f"{_SEEDED} sd factors"),
    "mean_field": _approximation(results.MeanField, f"{_SEEDED} sd"),
    "linearized": _approximation(results.Linearized, f"{_SEEDED} varying precision log_evidence"),
    "dropped": _approximation(results.DropoutMasks, f"{_SEEDED} sources rates", gaussian=False),
    "dense": _layout(precisions.Dense, "root"),
    "factored": _layout(precisions.Factored, "blocks"),
    "block": _layout(precisions.Eigenbasis, "values left right"),
    "encoding": _layout(encoding.Encoding, "inputs targets", rows=RowOptions()),
    "inputs": _layout(
        encoding.Inputs,
        "columns coders=encoders scaling habits=parse_options",
        layout="adjacent",
        first_stage=None,
    ),
    "first_stage": _layout(FirstStage, "linear free directions biases coefficients"),
    "shaped_inputs": _layout(shaped.ShapedInputs, "shape"),
    "scaling": _layout(scaling.Scaling, "loc scale ordinary whitener", fences=None),
    "extent": _layout(Extent, "low high centre axes targets", margins=None, sketch=None),
    "sketch": _layout(Sketch, "rows hashes"),
    "rows": _layout(RowOptions, "columns unit", weight_type="frequency", weight_unit=1.0),
    "habits": _layout(ParseOptions, "decimal day_first missing units width"),
    "number": _layout(columns.Number, "fill flagged"),
    "dates": _layout(columns.Dates, "cycles fill flagged"),
    "categories": _layout(columns.Categories, "levels shares flagged", fresh=False, folding="none"),
    "indices": _layout(columns.Indices, "levels shares flagged fresh folding"),
    "numbers": _layout(targets.Numbers, "columns loc scale"),
    "counts": _layout(targets.Counts, "columns loc scale"),
    "positives": _layout(targets.Positives, "columns loc scale"),
    "amounts": _layout(targets.Amounts, "columns loc scale"),
    "proportions": _layout(targets.Proportions, "columns loc scale"),
    "indicators": _layout(targets.Indicators, "columns loc scale"),
    "labels": _layout(targets.Labels, "columns classes"),
    "scored_labels": _layout(targets.ScoredLabels, "columns classes"),
    "soft_labels": _layout(targets.SoftLabels, "columns classes"),
    "tasks": _layout(targets.TaskColumns, "columns parts"),
    "diagnosis": _layout(
        Diagnosis,
        f"records {_MIXING} health=_health",
        checks=no_checks(),
        time=None,
        **{"of_parameters=_of_parameters": False},
    ),
    "health": _layout(Health, "layers largest_eigenvalue condition_number records"),
    "finding": _layout(Finding, "code severity figures"),
}
