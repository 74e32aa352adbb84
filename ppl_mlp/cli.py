"""The ``ppl-mlp`` command. Heavy imports wait inside the commands, so that help comes at once."""

import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"ppl-mlp {version('ppl-mlp')}")
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Bayesian neural networks on your own table, and which inference method to trust."""


@contextmanager
def _bad_input_exits() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None


@app.command()
def compare(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the table and posteriors go.")],
    file: Annotated[
        Path | None, typer.Argument(help="A CSV file. Without one: scikit-learn's diabetes table.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column to predict.")
    ] = None,
    model: Annotated[str, typer.Option(help="A TOML file of model settings.")] = "mlp",
    method: Annotated[
        list[str] | None,
        typer.Option(help="A method's name or a TOML file. Repeat it for several."),
    ] = None,
    test: Annotated[float, typer.Option(help="The fraction of rows to hold out.")] = 0.2,
    seed: Annotated[int, typer.Option(help="Of the split and of every fit.")] = 0,
) -> None:
    """Compare inference methods on held-out rows.

    Writes comparison.csv, and each posterior as a netCDF file for ArviZ.
    """
    from ppl_mlp import comparison
    from ppl_mlp.analysis.diagnosis import FitWarning
    from ppl_mlp.inference.names import METHODS
    from ppl_mlp.models.mlp import MODELS
    from ppl_mlp.recipes import load_recipe

    with _bad_input_exits():
        sources = method or comparison.running.DEFAULT_METHODS
        methods = {_label(source): load_recipe(source, METHODS) for source in sources}
        if len(methods) < len(sources):
            raise ValueError("Two --method values share a name; rename one of the files.")
        network = load_recipe(model, MODELS)
        X, y = _examples(file, target)
        network.resolve(X, y)
        _check_writable(out)
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            study = comparison.compare(network, X, y, methods=methods, test=test, seed=seed)
        for posterior in list(study.posteriors.values())[:1]:
            typer.echo(f"{posterior.model}\n")
        typer.echo(study)
        study.table.to_csv(out / "comparison.csv")
        for label, posterior in study.posteriors.items():
            posterior.to_arviz().to_netcdf(str(out / f"{label}.nc"), engine="h5netcdf")
    typer.echo(f"\nWrote comparison.csv and {len(study.posteriors)} netCDF files to {out}")
    if not study.posteriors:
        raise typer.Exit(1)


def _label(source: str) -> str:
    """A name that is safe as a file's, and that no spreadsheet takes for a formula."""
    return re.sub(r"^\W|[^\w.-]", "_", Path(source).stem.lower())


def _examples(file: Path | None, target: str | None) -> tuple[Any, Any]:
    from ppl_mlp.data.reading import read_table
    from ppl_mlp.settings import unknown

    if file is None:
        from sklearn.datasets import load_diabetes

        table, target = load_diabetes(as_frame=True, scaled=False).frame, target or "target"
    else:
        table = read_table(file)
    if target is None:
        raise ValueError(f"Name the column to predict with --target: {', '.join(table.columns)}.")
    if target not in table.columns:
        raise ValueError(unknown("column", target, table.columns))
    return table.drop(columns=target), table[target]


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"Cannot write to the folder {folder}: {error.strerror}.") from error
