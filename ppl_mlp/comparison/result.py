"""The result of a comparison."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from ppl_mlp._internal.pages import fragment
from ppl_mlp.comparison import summary
from ppl_mlp.comparison.baselines import Baseline
from ppl_mlp.comparison.pooling import Design, Pool
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.comparison.splitting import Split
from ppl_mlp.comparison.standing import Standing, best_sampled, model_standing
from ppl_mlp.comparison.table import brief, printed, tabulate
from ppl_mlp.io.writing import check_writable, replacing, write_csv
from ppl_mlp.posterior import Posterior


@dataclass(frozen=True, eq=False)
class WriteUp:
    """Holds what the summary and the report show, apart from the fits."""

    recommendation: str
    answers: Mapping[str, Sequence[str]]
    """The sentences that answer each question."""
    remarks: Sequence[str]
    brief: pd.DataFrame
    """The few columns of the table that decide, as text."""
    cells: pd.DataFrame
    """The whole table as text, with a column for each label."""
    ranked: Sequence[Entry]
    split: Split
    """The first split, which the posteriors were fitted on."""
    account: str
    asked: Mapping[str, object]
    """The options that `compare` was given."""
    chosen: str | None
    """The label of the recommended fit, by which the report explains the table."""


@dataclass(frozen=True, eq=False)
class Comparison:
    """Holds the results of `compare`. Print it for the leading figures and the advice.

    Attributes:
        table: One row for each label, best first. ``lpd`` is the mean held-out log density.
            Over several splits, each figure is a mean. ``verdict`` judges the method alone: does it
            give its model's posterior?
        models: One row for each model: whether it suits the rows, as its ``verdict`` and leading
            ``finding``, and the label of the best-sampled ``fit``, which they come from.
        runs: One row for each fit, with its split, settings, figures, file and any error.
        posteriors: The fits of the first split that finished, by label.
    """

    table: pd.DataFrame
    models: pd.DataFrame
    runs: pd.DataFrame
    posteriors: Mapping[str, Posterior]
    _write_up: WriteUp = field(repr=False)

    def report(self, path: str | Path, *, csv: str | Path | None = None) -> None:
        """Write one self-contained HTML page, and `table` as CSV: by default, beside it."""
        from ppl_mlp.comparison.report import report  # Matplotlib takes a second to import.

        write_report(path, csv, self.table, lambda: report(self))

    @property
    def summary(self) -> str:
        """Return the advice and the answers behind it, in plain sentences."""
        lines = [self._write_up.recommendation]
        for question, sentences in self._write_up.answers.items():
            lines += [question, *(f"- {sentence}" for sentence in sentences)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return fragment("comparison", self._write_up)

    def __repr__(self) -> str:
        wrapped = (
            textwrap.fill(line, 100, subsequent_indent="  " if line.startswith("- ") else "")
            for line in self.summary.splitlines()
        )
        return "\n".join([self._write_up.brief.to_string(), "", *wrapped])


def write_report(
    path: str | Path, csv: str | Path | None, table: pd.DataFrame, page: Callable[[], str]
) -> None:
    path, csv = Path(path), Path(csv or Path(path).with_suffix(".csv"))
    if path == csv:
        raise ValueError(f"Got {path} for both the page and its table; end the page in .html.")
    check_writable(path)
    write_csv(csv, table.reset_index())
    with replacing(path) as draft:
        draft.write_text(page(), "utf-8")


def comparison_of(
    entries: Sequence[Entry],
    splits: Sequence[Split],
    one_split: bool,
    account: str,
    asked: Mapping[str, object],
) -> Comparison:
    """Build a comparison from `entries`, which are ordered split by split."""
    each, has_test = len(entries) // len(splits), splits[0].rows.x is not None
    sizes = [split.sizes if has_test else (1, 0) for split in splits]
    train_rows, test_rows = np.mean(sizes, axis=0)
    weights = [split.testing.weight for split in splits]
    design = Design(len(splits), test_rows / train_rows, one_split, weights, splits[0].of_counts)
    pool = Pool(entries, design, "lpd" if has_test else "loo")
    ranked = pool.ranked()
    about = []
    for i, entry in enumerate(entries):
        split = i // each
        row = {"label": entry.label, "method": repr(entry.method), "split": split}
        row["seed"] = splits[split].seed
        if has_test:
            row["train_rows"], row["test_rows"] = sizes[split]
        about.append(row | {"error": entry.error, "file": entry.file, "reused": entry.reused})
    runs = pd.DataFrame(about).join(tabulate(entries).reset_index(drop=True))
    posteriors = {e.label: e.posterior for e in entries[:each] if e.posterior is not None}
    names = dict.fromkeys(e.model for e in entries if not isinstance(e.method, Baseline))
    models = {name: _judged([e for e in ranked if e.model == name], pool) for name in names}
    doubted = [name for name, (_, own) in models.items() if own.verdict in ("rough", "unreliable")]
    chosen, recommendation = summary.recommended(ranked, pool, doubted)
    scores = [*summary.on_scores(ranked, pool), *summary.on_baselines(ranked, chosen, pool)]
    answers = {
        "Does each method give the posterior?": [*summary.on_methods(ranked, chosen, pool)],
        "Does the model suit the rows?": [*summary.on_models(models)],
        "Which predicts best?": [*scores, *[_scope(design, round(test_rows))] * has_test],
    }
    tables = brief(ranked, pool.score), printed(ranked)
    remarks, label = [*summary.remarks(ranked)], chosen.label if chosen else None
    told = WriteUp(
        recommendation, answers, remarks, *tables, ranked, splits[0], account, asked, label
    )
    by_model = pd.DataFrame(
        [(*found, fit.label if fit else None) for fit, found in models.values()],
        pd.Index([name or "model" for name in models], name="model"),
        ["verdict", "finding", "fit"],
    )
    return Comparison(tabulate(ranked), by_model, runs, posteriors, told)


def _judged(fits: Sequence[Entry], pool: Pool) -> tuple[Entry | None, Standing]:
    """Judge a model by the middle one of its splits, since any one may fail a check by chance."""
    fit, order = best_sampled(fits), ("good", "unchecked", "rough", "unreliable")
    each = [model_standing(own) for own in (pool.fits[fit.label] if fit else [None])]
    return fit, sorted(each, key=lambda own: order.index(own.verdict))[len(each) // 2]


def _scope(design: Design, test_rows: int) -> str:
    if design.splits == 1:
        return f"This is one split ({test_rows:,} test rows) and one seed."
    if design.one_split:
        return f"This is one split ({test_rows:,} test rows) and {design.splits} seeds."
    return (
        f"These are means over {design.splits} splits of {test_rows:,} test rows, with standard "
        "errors corrected for their overlap."
    )
