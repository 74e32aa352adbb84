"""What each command does. Each is given its options, and yields the lines to print."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import pandas as pd

from ppl_mlp import comparison
from ppl_mlp._internal.warning import FitWarning
from ppl_mlp.cli.options import Compare, Explain, Export, Fit, Predict, Training
from ppl_mlp.cli.tables import find, new_rows, training_rows
from ppl_mlp.cli.wording import as_flags
from ppl_mlp.fitting.fit import fit as fit_model
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.names import METHODS
from ppl_mlp.io.writing import check_writable, replacing, write_csv
from ppl_mlp.models.mlp import MLP, MODELS
from ppl_mlp.posterior import Posterior, load
from ppl_mlp.storage.recipes import load_recipe

T = TypeVar("T")

_PRINTED_ROWS = 20
"""Of contributions that go to a file, only so many rows are printed too."""


def compare(given: Compare) -> Iterator[str]:
    methods = _labelled(given.method, _method, "method") if given.method else "auto"
    models = _labelled(given.model or ["mlp"], partial(_model, given=given), "model")
    X, y, rows = training_rows(given)
    for name in ("report.html", "comparison.csv"):
        _check_output(given.out / name, given.file)
    warnings.simplefilter("ignore", FitWarning)
    study = comparison.compare(
        models if len(models) > 1 else next(iter(models.values())),
        X,
        y,
        methods=methods,
        **rows,
        check=given.check,
        baselines=given.baselines,
        folder=given.out / "fits",
        n_jobs=given.jobs,
        client=given.scheduler,
        **{k: getattr(given, k) for k in ("test", "folds", "repeats", "shuffle", "seed", "device")},
    )
    for model in dict.fromkeys(str(posterior.model) for posterior in study.posteriors.values()):
        yield f"{model}\n"
    yield as_flags(study)
    study.report(given.out / "report.html", csv=given.out / "comparison.csv")
    for label, posterior in study.posteriors.items():
        with replacing(given.out / f"{label.replace('/', '.')}.nc") as draft:
            posterior._to_arviz(given.export_draws).to_netcdf(str(draft), engine="h5netcdf")
    if not study.posteriors:
        raise RuntimeError("No method finished.")
    yield f"\nWrote report.html, comparison.csv and a netCDF file for each fit to {given.out}"


def fit(given: Fit) -> Iterator[str]:
    model, method = _model(given.model, given), _method(given.method)
    X, y, rows = training_rows(given)
    _check_output(given.out, given.file, Path(given.model), Path(given.method))
    warnings.simplefilter("ignore", FitWarning)
    posterior = fit_model(model, X, y, method=method, seed=given.seed, device=given.device, **rows)
    posterior.save(given.out)
    yield f"{posterior.model}\n\n{as_flags(posterior.diagnose())}\n\nSaved the fit as {given.out}"
    if given.check:
        yield f"\n{posterior.check(seed=given.seed)}"


def predict(given: Predict) -> Iterator[str]:
    posterior = load(given.fit)
    table = new_rows(given, posterior._of_table.encoding)
    kept = table[find(given.keep, table.columns)]
    _check_output(given.out, given.file, given.fit)
    if given.suggest is not None:
        chosen = posterior.suggest(table, n=given.suggest, goal=given.goal, seed=given.seed)
        table, kept = table.iloc[chosen], (kept if given.keep else table).iloc[chosen]
    prediction = posterior.predict(table)
    summaries = prediction.to_frame(given.level)
    if given.outside:
        summaries["outside"] = prediction.outside
    write_csv(given.out, pd.concat([kept, summaries], axis="columns"))
    yield f"Wrote {len(summaries):,} predictions to {given.out}"


def explain(given: Explain) -> Iterator[str]:
    question = _question(given)
    posterior = load(given.fit)
    if given.out:
        _check_output(given.out, given.file, given.fit, given.background)
    if question == "coefficients":
        found = posterior.coefficients(level=given.level)
    else:
        found = _answer(given, question, posterior)
    is_by_row = question == "contributions"
    if given.out:
        write_csv(given.out, found if is_by_row else found.reset_index())
    most = _PRINTED_ROWS if is_by_row and given.out else None
    yield found.to_string(float_format="{:.4g}".format, max_rows=most)


def export(given: Export) -> Iterator[str]:
    posterior = load(given.fit)
    _check_output(given.out, given.fit)
    posterior = posterior if given.draws is None else posterior.thinned(given.draws)
    posterior.to_onnx(given.out, level=given.level)
    yield f"Wrote {given.out}, of {given.out.stat().st_size / 1e6:.1f} MB"


def _question(given: Explain) -> str:
    """Return what is asked, and refuse an option that the answer would ignore."""
    of_predictions = ["effect", "contrast", "slope", "contributions"]
    asked = [name for name in (*of_predictions, "coefficients") if getattr(given, name)]
    if len(asked) > 1:
        raise ValueError(f"Got both --{asked[0]} and --{asked[1]}; give one of them.")
    question = asked[0] if asked else "importance"
    users = {"above": of_predictions, "cap": of_predictions}
    for option, own in (users | {"scale": ["contrast"], "background": ["contributions"]}).items():
        if getattr(given, option) not in (None, "difference") and question not in own:
            raise ValueError(f"--{option} needs --{' or --'.join(own)}; add that, or leave it out.")
    if given.file is None and question != "coefficients":
        raise ValueError("Got no table. Name one after the fit; only --coefficients needs none.")
    return question


def _answer(given: Explain, question: str, posterior: Posterior) -> pd.DataFrame:
    table = new_rows(given, encoding := posterior._of_table.encoding)
    if question == "importance":
        y = table[find(list(map(str, encoding.targets.columns)), table.columns)]
        known = y.notna().all(axis="columns")
        return posterior.importance(table[known], y[known]).rename_axis("column")
    options: dict = {"above": given.above, "cap": given.cap}
    if question == "contributions":
        others = replace(given, file=given.background or given.file, contributions=False)
        background = new_rows(others, encoding, quiet=not given.background)
        found = posterior.contributions(table, background, seed=given.seed, **options)
        if isinstance(names := found.columns, pd.MultiIndex):
            return found.set_axis([f"{output}_{column}" for output, column in names], axis=1)
        return found
    name, *pair = given.contrast or (given.effect or given.slope,)
    options |= {"level": given.level} | ({"scale": given.scale} if pair else {})
    found = getattr(posterior, question)(
        find([str(name)], table.columns)[0], *pair, table, **options
    )
    return found.to_frame().T.rename_axis(question) if found.ndim == 1 else found


def _labelled(sources: Sequence[str], load: Callable[[str], T], option: str) -> dict[str, T]:
    """Load each recipe, under a label that is safe in a file's name."""
    found = {re.sub(r"\W", "_", Path(s).stem.lower()): load(s) for s in sources}
    if len(found) < len(sources):
        raise ValueError(f"Two --{option} values share a name; rename one of the files.")
    return found


def _method(source: str) -> Method | str:
    return source if source.lower() == "auto" else load_recipe(source, METHODS)


def _model(source: str, given: Training) -> MLP:
    model = load_recipe(source, MODELS)
    if given.task and model.likelihood != "auto":
        raise ValueError("The model's file sets a likelihood already; leave --task out.")
    return replace(model, likelihood=given.task) if given.task else model


def _check_output(path: Path, *inputs: Path | None) -> None:
    if path.exists() and any(each and each.exists() and path.samefile(each) for each in inputs):
        raise ValueError(f"--out would overwrite {path}, which is an input. Name another file.")
    check_writable(path)
