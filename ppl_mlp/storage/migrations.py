"""Bringing the JSON tree of an older file up to the current format, one version at a time.

A migration states the old release's rules in full, with their constants. It calls none of today's
code, since that is free to change.
"""

from collections.abc import Callable
from typing import Any

from ppl_mlp.storage.codec import Arrays

Tree = dict[str, Any]


def _name_the_scheme_of_draws(tree: Tree, arrays: Arrays) -> None:
    """Version 1 chose how to draw from a seed by the fit's size, each time that it was loaded."""
    found = tree["approximation"]
    if found["$"] == "draws":
        return
    dim, varying = (
        len(arrays[found.get(key, found["mean"])["key"]]) for key in ("mean", "varying")
    )
    if found["draws"] * dim > 2**24:
        found["scheme"] = "streamed"
    else:
        found["scheme"] = "whitened" if found["draws"] // 2 >= 2 * varying else "antithetic"


MIGRATIONS: dict[int, tuple[Callable[[Tree, Arrays], None], ...]] = {
    1: (_name_the_scheme_of_draws,),
    2: (),
}
"""Each older version lists the steps that turn its tree into the next version's, in place."""

VERSION = max(MIGRATIONS) + 1


def migrate(tree: Tree, arrays: Arrays, version: int) -> Tree:
    for older in range(version, VERSION):
        for step in MIGRATIONS[older]:
            step(tree, arrays)
    return tree
