"""What a comparison measures of each fit. A figure that does not apply to the fit is None.

Each field made by `_column` is a column of the table, and the columns come in the fields' order.
"""

from dataclasses import dataclass, field
from math import nan
from typing import Any

from pydantic import ConfigDict

from ppl_mlp.prediction.scores import LEVEL, Task

_ERROR = "  standard error"


def _column(title: str, spec: str = "", default: float | str | None = None) -> Any:
    """Declare a figure with its printed title and format. An indented title continues the last."""
    return field(default=default, metadata={"title": title, "spec": spec})


@dataclass
class Scores:
    """One task's scores on the test rows. Their standard errors need several splits."""

    rmse: float | None = _column("RMSE", ".4g")
    rmse_se: float | None = _column(_ERROR, ".2g")
    crps: float | None = _column("CRPS", ".4g")
    crps_se: float | None = _column(_ERROR, ".2g")
    coverage: float | None = _column(f"coverage of {LEVEL:.0%} intervals", ".0%")
    coverage_se: float | None = _column(_ERROR, ".1%")
    concordance: float | None = _column("concordance", ".3f")
    concordance_se: float | None = _column(_ERROR, ".3f")
    accuracy: float | None = _column("accuracy", ".1%")
    accuracy_se: float | None = _column(_ERROR, ".1%")
    auc: float | None = _column("area under the ROC curve", ".3f")
    auc_se: float | None = _column(_ERROR, ".3f")
    average_precision: float | None = _column("average precision", ".3f")
    average_precision_se: float | None = _column(_ERROR, ".3f")
    brier: float | None = _column("Brier score", ".3f")
    brier_se: float | None = _column(_ERROR, ".3f")
    ece: float | None = _column("calibration error", ".3f")
    ece_se: float | None = _column(_ERROR, ".3f")
    overconfidence_p: float = nan


@dataclass
class Distances:
    """How one task's predictions differ from the reference's."""

    shift: float = _column("shift from the reference's mean, in sds", ".2f", nan)
    shift_far: float | None = _column("  away from the data", ".2f")
    spread: float = _column("epistemic sd over the reference's", ".2f", nan)
    spread_far: float = _column("  away from the data", ".2f", nan)
    distance: float | None = _column("distance to the reference", ".3g")
    agreement: float | None = _column("  labels that agree", ".1%")


@dataclass
class Figures:
    # Stored figures of another layout are refused.
    __pydantic_config__ = ConfigDict(extra="forbid")

    lpd: float = _column("held-out log density", ".3f", nan)
    lpd_se: float = _column(_ERROR, ".3f", nan)
    lpd_diff: float | None = _column("  difference from the best", ".3f")
    lpd_diff_se: float | None = _column("  its paired standard error", ".3f")
    measure: str = _column("  scored as", default="")
    joint_lpd: float = _column("joint log density of nearby rows", ".3f", nan)
    scores: dict[Task, Scores] = field(default_factory=dict, metadata={"by_task": Scores})
    truth_coverage: float | None = _column(f"known truth within {LEVEL:.0%} bands", ".0%")
    truth_coverage_se: float | None = _column(_ERROR, ".0%")
    truth_far: float | None = _column("  away from the data", ".0%")
    truth_far_se: float | None = _column(_ERROR, ".0%")
    loo: float | None = _column("PSIS-LOO log density", ".3f")
    loo_se: float | None = _column(_ERROR, ".3f")
    loo_diff: float | None = _column("  difference from the best", ".3f")
    loo_diff_se: float | None = _column("  its paired standard error", ".3f")
    pareto_k: float | None = _column("  largest Pareto k", ".2f")
    high_k: float | None = _column("  rows with too high a k", ".0%")
    log_evidence: float | None = _column("log evidence", ".2f")
    log_evidence_se: float | None = _column(_ERROR, ".2f")
    r_hat: float | None = _column("R-hat, median", ".2f")
    r_hat_worst: float | None = _column("  worst 5%", ".2f")
    ess: float | None = _column("ESS, median", ".0f")
    ess_worst: float | None = _column("  worst 5%", ".0f")
    distances: dict[Task, Distances] = field(default_factory=dict, metadata={"by_task": Distances})
    seconds: float = _column("seconds", ".1f", nan)
    gradients: float | None = _column("gradients, in passes over the rows", ",.0f")
    gradient: str | None = _column("gradient")
    scales: str | None = _column("learned scales")
    kl_weight: float | None = _column("KL weight", "g")
    temperature: float | None = _column("temperature", "g")
    draws: float | None = _column("draws", ".0f")
    check_error: str | None = None
    """Why the known-truth check could not run."""
    within_noise: bool = False
    """Whether `lpd_diff`, or without test rows `loo_diff`, is a tie."""


def suffix(task: Task) -> str:
    """Return what follows a figure's name to say which task it is of, as in ``rmse[price]``."""
    return "" if task is None else f"[{task}]"
