"""The typed objects of a saved fit, and the key that each of their attributes has in a file.

The keys are the format, and the attributes are not. Renaming an attribute changes only this
table. Any other change takes a migration. Nothing outside this table is ever built from a file.
"""

from typing import Any, NamedTuple

from ppl_mlp.diagnostics.diagnosis import Diagnosis
from ppl_mlp.diagnostics.health import Health
from ppl_mlp.encoding import columns, scaling, shaped, targets
from ppl_mlp.encoding.extent import Extent
from ppl_mlp.encoding.first_stage import FirstStage
from ppl_mlp.encoding.inputs import Encoding, Inputs
from ppl_mlp.encoding.options import RowEncoding
from ppl_mlp.findings import Finding
from ppl_mlp.inference import results
from ppl_mlp.inference.curvature import precisions
from ppl_mlp.io.values import ParseOptions
from ppl_mlp.models.mlp import ModelInputs


class Record(NamedTuple):
    cls: Any
    keys: str
    """This lists ``key``, or ``key=attribute`` where the two differ."""

    @property
    def attributes(self) -> dict[str, str]:
        pairs = (each.partition("=") for each in self.keys.split())
        return {key: attribute or key for key, _, attribute in pairs}


_FOUND = (
    "kind scales kl_weight temperature notes problems findings history validation_history chosen"
)
_SEEDED = f"{_FOUND} scheme mean draws seed"
_MIXING = "r_hat r_hat_worst ess ess_worst table divergences depth_saturation goal_reached"
_CATEGORIES, _NUMBERS = "levels shares flagged fresh folding", "columns loc scale"

RECORDS = {
    "draws": Record(results.Draws, f"{_FOUND} positions stats log_evidence log_evidence_se"),
    "low_rank": Record(results.LowRank, f"{_SEEDED} sd factors"),
    "mean_field": Record(results.MeanField, f"{_SEEDED} sd"),
    "linearized": Record(results.Linearized, f"{_SEEDED} varying precision log_evidence coupling"),
    "dropped": Record(results.DropoutMasks, f"{_SEEDED} sources rates gaussian"),
    "dense": Record(precisions.Dense, "root"),
    "diagonal": Record(precisions.Diagonal, "values"),
    "factored": Record(precisions.Factored, "blocks"),
    "block": Record(precisions.Eigenbasis, "values left right"),
    "model_inputs": Record(ModelInputs, "roles linear_scale categories knots"),
    "encoding": Record(Encoding, "inputs targets rows"),
    "inputs": Record(
        Inputs, "columns coders=encoders scaling habits=parse_options layout first_stage"
    ),
    "first_stage": Record(FirstStage, "linear free directions biases coefficients"),
    "shaped_inputs": Record(shaped.ShapedInputs, "shape"),
    "scaling": Record(scaling.Scaling, "loc scale ordinary whitener fences"),
    "extent": Record(Extent, "low high centre axes targets margins"),
    "rows": Record(RowEncoding, "columns unit weight_type weight_unit rows_given"),
    "habits": Record(ParseOptions, "decimal day_first missing units width"),
    "number": Record(columns.Number, "fill flagged is_duration fences"),
    "dates": Record(columns.Dates, "cycles fill flagged is_zoned"),
    "categories": Record(columns.Categories, _CATEGORIES),
    "indices": Record(columns.Indices, _CATEGORIES),
    "numbers": Record(targets.Numbers, _NUMBERS),
    "counts": Record(targets.Counts, _NUMBERS),
    "positives": Record(targets.Positives, _NUMBERS),
    "amounts": Record(targets.Amounts, _NUMBERS),
    "proportions": Record(targets.Proportions, _NUMBERS),
    "indicators": Record(targets.Indicators, _NUMBERS),
    "labels": Record(targets.Labels, "columns classes"),
    "scored_labels": Record(targets.ScoredLabels, "columns classes"),
    "soft_labels": Record(targets.SoftLabels, "columns classes"),
    "tasks": Record(targets.TaskColumns, "columns parts"),
    "diagnosis": Record(
        Diagnosis, f"records {_MIXING} checks time health=_health of_parameters=_of_parameters"
    ),
    "health": Record(Health, "layers largest_eigenvalue condition_number records"),
    "finding": Record(Finding, "code severity figures"),
}
