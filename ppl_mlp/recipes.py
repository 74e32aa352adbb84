"""Models and methods from TOML files, in the schema of `settings`."""

import tomllib
from pathlib import Path
from typing import TypeVar

from ppl_mlp.settings import Catalogue

T = TypeVar("T")


def load_recipe(source: str | Path, catalogue: Catalogue[T]) -> T:
    """The settings in the file `source` if it ends in ``.toml``, or else those of that name."""
    if Path(source).suffix.lower() != ".toml":
        return catalogue.parse(str(source))
    try:
        options = tomllib.loads(Path(source).read_text(encoding="utf-8-sig"))
        if len(catalogue.classes) == 1:
            options.setdefault("name", *catalogue.classes)
        if "name" not in options:
            raise ValueError(f'it needs a line such as name = "{next(iter(catalogue.classes))}".')
        return catalogue.parse(options)
    except OSError as error:
        raise ValueError(f"Cannot read {source}: {error.strerror}.") from error
    except ValueError as error:
        raise ValueError(f"In {source}: {error}") from error
