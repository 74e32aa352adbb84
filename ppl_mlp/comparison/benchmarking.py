"""One comparison on many tables."""

import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from ppl_mlp._internal.pages import fragment
from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.warning import warn
from ppl_mlp.comparison.ranks import LEVEL, Ranking
from ppl_mlp.comparison.result import Comparison, write_report
from ppl_mlp.comparison.running import compare
from ppl_mlp.comparison.summary import joined
from ppl_mlp.density.program import Model

_FORMATS = {"rank": ".2f", "best": ".0%", "faithful": ".0%", "failed": ".0f", "seconds": ".1f"}
_LATEX = {each: f"\\{each}" for each in "&%$#_{}"} | {"\n": " ", '"': "''"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}


@dataclass(frozen=True, eq=False)
class Benchmark:
    """Holds the results of `benchmark`. Print it for the ranks and what they show.

    Attributes:
        table: One row for each method, best first. ``rank`` is its mean rank by ``lpd``, with a
            failed fit last. ``best`` is the share of the tables on which it ties for the best,
            and ``faithful`` the share on which its verdict is ``good``. ``failed`` counts tables.
            ``seconds`` and ``gradients`` are means for one fit.
        studies: The `Comparison` of each table that finished, by name.
        errors: Why each other table failed, by name.
    """

    table: pd.DataFrame
    studies: Mapping[Any, Comparison]
    errors: Mapping[Any, str]
    _ranking: Ranking = field(repr=False)
    _ties: pd.DataFrame = field(repr=False)
    """Marks the methods that tie for the best, on the tables that are ranked."""

    @property
    def summary(self) -> str:
        """Return which differences are real, and which methods were faithful, in sentences."""
        return "\n".join([*self._on_ranks(), *self._on_tables()])

    def _on_ranks(self) -> Iterator[str]:
        ranks, p_value, difference = ranking = self._ranking
        if math.isnan(p_value):
            yield "A test of the ranks needs two methods that are ranked on two tables."
            return
        means = ranks.mean()
        yield (
            f"The best mean rank by lpd, on {len(ranks)} tables, is {means.min():.2f}: "
            f"{joined(means.index[means == means.min()].tolist())}."
        )
        if p_value >= LEVEL:
            yield f"Friedman's test shows no difference between the methods (p = {p_value:.2g})."
            return
        yield (
            f"The methods differ by Friedman's test (p <= {p_value:.2g}). By Nemenyi's, two differ "
            f"if their mean ranks are over {difference:.2f} apart."
        )
        wins = [f"{k} beats {joined(v)}." for k in ranks if (v := ranking.beaten_by(str(k)))]
        yield from wins or ["No two are, so it takes more tables to tell which."]

    def _on_tables(self) -> Iterator[str]:
        counts = _by_table(self.studies, "verdict").eq("good").sum().sort_values(ascending=False)
        each = [f"{label} on {count}" for label, count in counts.items() if count]
        told = joined(each) if each else "none"
        yield f"Tables on which a method is shown faithful, of {len(self.studies)}: {told}."
        if failures := [f"{k} on {v}" for k, v in self.table["failed"].items() if v]:
            yield f"Tables on which a method failed: {joined(failures)}."
        if 1 < (splits := max(s.runs["split"].nunique() for s in self.studies.values())) < 4:
            yield f"With {splits} splits, a table's own test seldom parts methods, so many tie."
        if mixed := [str(name) for name in self.studies if name not in self._ranking.ranks.index]:
            yield f"Not ranked, since they mix densities, masses or hinge losses: {joined(mixed)}."
        if unranked := [label for label in self.table.index if label not in self._ranking.ranks]:
            yield f"Not run on every table, and so not ranked: {joined(unranked)}."
        yield from (f"The table {name} failed with {error}" for name, error in self.errors.items())

    def to_latex(self) -> str:
        """Return a ``tabular`` of tables by methods, which needs no package.

        A cell is the held-out log density and its standard error. Those that tie for the table's
        best, by the paired test, are bold. The last row has the mean ranks. Names beyond the
        Latin alphabet need XeLaTeX or LuaLaTeX.
        """
        cells, ties = self._cells(r"\pm").map(lambda cell: f"${cell}$"), self._ties
        cells = cells.mask(ties, r"{\boldmath" + cells + "}").replace("$-$", "--")
        ranks = ["Mean rank", *self._brief["rank"].replace("-", "--")]
        body = [[_escaped(name), *row] for name, *row in cells.itertuples(name=None)]
        parts = [[["", *map(_escaped, cells.columns)]], body, [ranks]]
        lines = ["".join(" & ".join(row) + " \\\\\n" for row in part) for part in parts]
        begin = f"\\begin{{tabular}}{{l{'r' * cells.shape[1]}}}\n"
        return "\\hline\n".join([begin, *lines, "\\end{tabular}\n"])

    def report(self, path: str | Path, *, csv: str | Path | None = None) -> None:
        """Write one self-contained HTML page, and `table` as CSV: by default, beside it."""
        from ppl_mlp.comparison.report import benchmark_report  # Matplotlib is slow to import.

        scores = self._cells("±")
        verdicts = _by_table(self.studies, "verdict")[self.table.index].fillna("-")
        each = self._brief, scores.mask(self._ties, scores + " *"), verdicts
        tables = [table.rename(index=str) for table in each]
        write_report(path, csv, self.table, lambda: benchmark_report(self, tables))

    def _cells(self, plus_or_minus: str) -> pd.DataFrame:
        lpd, error = (_by_table(self.studies, k)[self.table.index] for k in ("lpd", "lpd_se"))
        cells = lpd.map("{:.3f}".format) + error.map(f" {plus_or_minus} {{:.3f}}".format)
        return cells.where(lpd.abs() < math.inf, "-")

    @property
    def _brief(self) -> pd.DataFrame:
        cells = {k: self.table[k].map(f"{{:{spec}}}".format) for k, spec in _FORMATS.items()}
        return pd.DataFrame(cells).where(self.table.notna(), "-").rename_axis(None)

    def _repr_html_(self) -> str:
        return fragment("summarised", self._brief, self.summary.splitlines())

    def __repr__(self) -> str:
        wrapped = (textwrap.fill(line, 100) for line in self.summary.splitlines())
        return "\n".join([self._brief.to_string(), "", *wrapped])


def benchmark(
    model: Model | Mapping[str, Model], datasets: Mapping[Any, Any], **options: Any
) -> Benchmark:
    """Run `compare` on each of several tables, and rank the methods across them.

    Args:
        model: As in `compare`. It is resolved for each table, so those may mix regression and
            classes.
        datasets: ``{name: (X, y)}``, or ``(X, y, X_test, y_test)`` for a table's own test rows.
        options: `compare`'s, such as `methods`, `folds`, `folder`, `n_jobs` and `client`. Give a
            row option as the name of a column.

    A table that fails is named in a warning and in `errors`, and the rest go on.
    """
    parts = datasets.values() if isinstance(datasets, Mapping) else ()
    if not parts or not all(isinstance(v, tuple | list) and len(v) in (2, 4) for v in parts):
        raise ValueError(
            "Expected `datasets` as {name: (X, y)}, or {name: (X, y, X_test, y_test)}, with at "
            f"least one table; got {textwrap.shorten(repr(datasets), 60)}."
        )
    studies, errors = dict[Any, Comparison](), dict[Any, str]()
    for name, (X, y, *test) in datasets.items():
        Progress(options.get("progress", True)).say(f"Table {name}")
        own: Any = options | ({"test": tuple(test)} if test else {})
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                studies[name] = compare(model, X, y, **own)
            except Exception as error:
                if not studies and len(errors) == len(datasets) - 1:  # The options may be at fault.
                    raise
                errors[name] = f"{type(error).__name__}: {error}"
        for each in caught:
            warn(f"{name}: {each.message}", each.category)
    for name, error_text in errors.items():
        warn(f"The table {name} is left out, since it failed with {error_text}")
    return _benchmark_of(studies, errors)


def _benchmark_of(studies: Mapping[Any, Comparison], errors: Mapping[Any, str]) -> Benchmark:
    verdicts = _by_table(studies, "verdict")
    everywhere = verdicts.dropna(axis=1).columns
    is_comparable = _by_table(studies, "measure")[everywhere].nunique(axis=1) == 1
    ranking = Ranking.of(_by_table(studies, "lpd").loc[is_comparable, everywhere])
    each = [{e.label: e.figures.within_noise for e in s._write_up.ranked} for s in studies.values()]
    ties = pd.DataFrame(each, verdicts.index, dtype=float)
    ties.loc[~is_comparable] = math.nan
    table = pd.DataFrame(
        {
            "rank": ranking.ranks.mean().reindex(verdicts.columns),
            "best": ties.mean(),
            "faithful": verdicts.eq("good").sum() / verdicts.count(),
            "failed": verdicts.eq("failed").sum(),
            **{name: _by_table(studies, name).mean() for name in ("seconds", "gradients")},
        }
    )
    table = table.sort_values("rank", kind="stable").rename_axis("label")
    return Benchmark(table, studies, errors, ranking, ties[table.index].eq(1))


def _by_table(studies: Mapping[Any, Comparison], column: str) -> pd.DataFrame:
    """Gather a `column` of the studies' tables, as ``(tables, methods)``."""
    each = [study.table.reindex(columns=[column])[column].to_dict() for study in studies.values()]
    return pd.DataFrame(each, pd.Index(list(studies), dtype=object, tupleize_cols=False))


def _escaped(name: object) -> str:
    return "".join(_LATEX.get(character, character) for character in str(name))
