"""The ``ppl-mlp`` command. This file declares it; `commands` is imported only to do the work."""

import inspect
import warnings
from importlib.metadata import version
from typing import Annotated

import typer
from typer import Option

from ppl_mlp._internal.warning import public
from ppl_mlp.cli.options import Compare, Explain, Export, Fit, Predict
from ppl_mlp.cli.wording import as_flags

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


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    typer.echo(f"Warning: {as_flags(str(message))}", err=True)


def _add_command(options: type) -> None:
    """Declare the command that takes `options`. The function of its name in `commands` runs it."""
    name = options.__name__.lower()

    @public
    def run(**given: object) -> None:
        from ppl_mlp.cli import commands

        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                for line in getattr(commands, name)(options(**given)):
                    typer.echo(line)
        except (ValueError, OSError, RuntimeError) as error:
            typer.echo(f"Error: {as_flags(str(error))}", err=True)
            raise typer.Exit(1 if isinstance(error, RuntimeError) else 2) from None

    # Typer reads the flags from a signature. The help lists a command's own before the shared ones.
    flags = inspect.signature(options).parameters
    order = [flag for kind in options.__mro__ for flag in inspect.get_annotations(kind)]
    run.__signature__ = inspect.Signature([flags[flag] for flag in order])  # type: ignore[attr-defined]
    app.command(name, help=inspect.getdoc(options))(run)


@app.callback()
def main(
    _: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Bayesian neural networks on your own table, and which inference method to trust."""


for _options in (Compare, Fit, Predict, Explain, Export):
    _add_command(_options)
