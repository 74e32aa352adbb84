"""The result of a comparison."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from ppl_mlp._internal.pages import fragment
from ppl_mlp.comparison import verdict
from ppl_mlp.comparison.pooling import Design, Pool
from ppl_mlp.comparison.recommendation import recommend
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.comparison.splitting import Split
from ppl_mlp.comparison.standing import distrusted, grouped
from ppl_mlp.comparison.table import printed, tabulate
from ppl_mlp.io.writing import check_writable, replacing, write_csv
from ppl_mlp.posterior import Posterior


@dataclass(frozen=True, eq=False)
class WriteUp:
    """Holds what the summary and the report show, apart from the fits."""

    recommendation: Sequence[str]
    """What to do, and then the reasons."""
    opening: str
    standing: Sequence[str]
    """A line for each verdict, with the labels that have it."""
    distrusted: Sequence[str]
    """The labels that failed, or whose predictions are unreliable."""
    remarks: Sequence[str]
    cells: pd.DataFrame
    """The table, as text."""
    leading: pd.DataFrame
    """The few rows of it that decide."""
    split: Split | None
    """The first split, which the posteriors were fitted on. Fits with `data` have none."""
    account: str
    asked: Mapping[str, object]
    """The options that `compare` was given."""
    chosen: str | None = None
    """The label of the fit to trust most, by which the report explains the table."""


@dataclass(frozen=True, eq=False)
class Comparison:
    """Holds the results of `compare`. Print it for the table and the verdict.

    Attributes:
        table: One row for each label, best first. ``lpd`` is the mean held-out log density.
            Over several splits, each figure is a mean.
        runs: One row for each fit, with its split, settings, figures, file and any error.
        posteriors: The fits of the first split that finished, by label.
    """

    table: pd.DataFrame
    runs: pd.DataFrame
    posteriors: Mapping[str, Posterior]
    _write_up: WriteUp = field(repr=False)

    def report(self, path: str | Path, *, csv: str | Path | None = None) -> None:
        """Write one self-contained HTML page, and `table` as CSV: by default, beside it."""
        from ppl_mlp.comparison.report import report  # Matplotlib takes a second to import.

        path, csv = Path(path), Path(csv or Path(path).with_suffix(".csv"))
        if path == csv:
            raise ValueError(f"Got {path} for both the page and its table; end the page in .html.")
        check_writable(path)
        write_csv(csv, self.table.reset_index())
        with replacing(path) as draft:
            draft.write_text(report(self, self._write_up), "utf-8")

    @property
    def summary(self) -> str:
        """Return the verdict, in plain sentences."""
        told = self._write_up
        advice = " ".join(told.recommendation)
        return "\n- ".join([f"{advice}\n{told.opening}", *told.remarks])

    def _repr_html_(self) -> str:
        return fragment("comparison", self._write_up)

    def __repr__(self) -> str:
        wrapped = (
            textwrap.fill(line, 96, subsequent_indent="  " if line.startswith("- ") else "")
            for line in self.summary.splitlines()
        )
        return "\n".join([self._write_up.cells.to_string(col_space=10), "", *wrapped])


def comparison_of(
    entries: Sequence[Entry],
    splits: Sequence[Split],
    one_split: bool,
    account: str,
    asked: Mapping[str, object],
) -> Comparison:
    """Build a comparison from `entries`, which are ordered split by split."""
    each = len(entries) // len(splits)
    train_rows, test_rows = np.mean([split.sizes for split in splits], axis=0)
    weights = [each.testing.weight for each in splits]
    design = Design(len(splits), test_rows / train_rows, one_split, weights)
    pool = Pool(entries, design)
    pooled = pool.ranked()
    opening, *remarks = verdict.sentences(pooled, _scope(design, round(test_rows)))
    about = pd.DataFrame(
        {"label": entry.label, "method": repr(entry.method), "split": i // each}
        | {"seed": splits[i // each].seed}
        | dict(zip(("train_rows", "test_rows"), splits[i // each].sizes, strict=True))
        | {"error": entry.error, "file": entry.file, "reused": entry.reused}
        for i, entry in enumerate(entries)
    )
    runs = about.join(tabulate(entries).reset_index(drop=True))
    posteriors = {e.label: e.posterior for e in entries[:each] if e.posterior is not None}
    chosen, recommendation = recommend(pooled, pool)
    told = WriteUp(
        recommendation=recommendation,
        chosen=chosen,
        opening=opening,
        standing=grouped(pooled),
        distrusted=distrusted(pooled),
        remarks=remarks,
        cells=printed(pooled),
        leading=printed(pooled, leading=True),
        split=splits[0],
        account=account,
        asked=asked,
    )
    return Comparison(tabulate(pooled), runs, posteriors, told)


def _scope(design: Design, test_rows: int) -> str:
    if design.splits == 1:
        return f"This is one split ({test_rows:,} test rows) and one seed."
    remarks = "The remarks are on each method's worst fit."
    if design.one_split:
        return f"This is one split ({test_rows:,} test rows) and {design.splits} seeds. {remarks}"
    return (
        f"These are means over {design.splits} splits of {test_rows:,} test rows, with standard "
        f"errors corrected for their overlap. {remarks}"
    )
