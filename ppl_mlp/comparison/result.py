"""The result of a comparison, and its table."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import pandas as pd

from ppl_mlp.analysis.scores import LEVEL, standard_error
from ppl_mlp.comparison import verdict
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.posterior import Posterior

# The table's columns in order, each with its printed name and format.
_COLUMNS = {
    "lpd": ("held-out log density", ".3f"),
    "lpd_se": ("  standard error", ".3f"),
    "lpd_diff": ("  difference from the best", ".3f"),
    "lpd_diff_se": ("  its paired standard error", ".3f"),
    "measure": ("  scored as", ""),
    "rmse": ("RMSE", ".4g"),
    "crps": ("CRPS", ".4g"),
    "coverage": (f"coverage of {LEVEL:.0%} intervals", ".0%"),
    "accuracy": ("accuracy", ".1%"),
    "brier": ("Brier score", ".3f"),
    "ece": ("calibration error", ".3f"),
    "loo": ("PSIS-LOO log density", ".3f"),
    "pareto_k": ("  largest Pareto k", ".2f"),
    "high_k": ("  rows with k above 0.7", ".0%"),
    "r_hat": ("R-hat, median", ".2f"),
    "r_hat_worst": ("  worst 5%", ".2f"),
    "ess": ("ESS, median", ".0f"),
    "ess_worst": ("  worst 5%", ".0f"),
    "distance": ("distance to the reference", ".3g"),
    "agreement": ("  labels that agree", ".1%"),
    "spread": ("  ratio of epistemic sd", ".2f"),
    "seconds": ("seconds", ".1f"),
    "gradient": ("gradient", ""),
    "scales": ("learned scales", ""),
    "kl_weight": ("KL weight", "g"),
    "draws": ("draws", ".0f"),
    "verdict": ("verdict", ""),
}


@dataclass(frozen=True, eq=False)
class Comparison:
    """Print it for the table and the verdict.

    Attributes:
        table: One row for each label, best first. ``lpd`` is the mean held-out log density.
        runs: One row for each fit, in the order run, with its settings and any error.
        posteriors: The fits that finished, by label.
        summary: The verdict, in plain sentences.
    """

    table: pd.DataFrame
    runs: pd.DataFrame
    posteriors: Mapping[str, Posterior]
    summary: str

    @classmethod
    def of(cls, entries: Sequence[Entry], train_rows: int, test_rows: int, seed: int) -> Self:
        ranked = _rank(entries)
        rows = {e.label: {**e.figures, "verdict": verdict.judge(e)[0]} for e in ranked}
        table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("label")
        found = dict.fromkeys(["lpd", *table])
        columns = [name for kind in _COLUMNS for name in found if name.partition("[")[0] == kind]
        table = table.reindex(columns=columns).astype({c: float for c in columns if _style(c)[1]})
        about = [(e.label, repr(e.method), seed, train_rows, test_rows, e.error) for e in entries]
        names = ["label", "method", "seed", "train_rows", "test_rows", "error"]
        return cls(
            table,
            pd.DataFrame(about, columns=names).join(table, on="label"),
            MappingProxyType({e.label: e.posterior for e in entries if e.posterior is not None}),
            "\n".join(verdict.sentences(ranked, test_rows)),
        )

    def __repr__(self) -> str:
        shown = self.table.dropna(axis="columns", how="all")
        cells = [[_cell(value, _style(name)[1]) for value in shown[name]] for name in shown.columns]
        names = [_style(name)[0] for name in shown.columns]
        table = pd.DataFrame(cells, index=names, columns=list(shown.index))
        wrapped = (
            textwrap.fill(line, 96, subsequent_indent="  " * line.startswith("- "))
            for line in self.summary.splitlines()
        )
        return "\n".join([table.to_string(col_space=10), "", *wrapped])


def _rank(entries: Sequence[Entry]) -> list[Entry]:
    """Best first, adding differences from the best. Each measure is ranked apart."""
    ranked = []
    for measure in sorted({entry.figures["measure"] for entry in entries if not entry.error}):
        group = [entry for entry in entries if entry.figures.get("measure") == measure]
        group.sort(key=lambda entry: -entry.figures["lpd"])
        for entry in group:
            with np.errstate(invalid="ignore"):
                paired = entry.log_probs - group[0].log_probs
                entry.figures |= {"lpd_diff": paired.mean(), "lpd_diff_se": standard_error(paired)}
        ranked += group
    return ranked + [entry for entry in entries if entry.error]


def _style(column: str) -> tuple[str, str]:
    kind, bracket, task = column.partition("[")
    name, spec = _COLUMNS[kind]
    return f"{name} {bracket}{task}".rstrip(), spec


def _cell(value: Any, spec: str) -> str:
    return "-" if pd.isna(value) else format(value, spec)
