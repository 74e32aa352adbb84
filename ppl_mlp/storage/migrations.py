"""Bringing the JSON tree of an older file up to the current format, one version at a time.

A migration states the old release's rules in full, with their constants. It calls none of today's
code, since that is free to change.
"""

import re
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


_OF_THE_MODEL = "A predictive check failed|The residuals have structure|Under .* its support"
_OF_THE_METHOD = (
    "Some predictions are not finite|The fit has collapsed|The chains are too short"
    "|The chains have not mixed, and are still converging|Chain.* stuck in a worse mode"
)
"""These are how version 3's findings began, if they put predictions in doubt."""


def _turn_prose_into_findings(tree: Tree, arrays: Arrays) -> None:
    """Version 3 held sentences, and in `doubts` the gravest verdict on predictions and on bands.

    Earlier versions lack `doubts`, and took any fault to put predictions in doubt.
    """
    old, records = tree["diagnosis"], []
    verdict, doubts = old.pop("verdict"), old.pop("doubts", None)
    on_predictions = verdict if doubts is None else doubts.get("predictions")
    for text in old.pop("findings"):
        if on_predictions and re.match(_OF_THE_MODEL, text):
            check = re.match(r"A predictive check failed \((.*)\): the rows give", text, re.S)
            found = _finding("saved_model", on_predictions, text=text, check=check and check[1])
        elif on_predictions and (doubts is None or re.match(_OF_THE_METHOD, text)):
            found = _finding("saved_method", on_predictions, text=text)
        elif text.startswith("Fewer than 100 draws may well understate"):
            found = _finding("few_draws", "rough", enough=100, for_new_levels=20)
        else:
            found = _finding("verbatim", verdict, text=text)
        records.append(found)
    for text in old.pop("notes"):
        if thinned := re.match(r"Thinned to ([\d,]+) draws", text):
            draws = int(thinned[1].replace(",", ""))
            records.append(_finding("thinned", "note", draws=draws, error=draws**-0.5))
        else:
            code = "saved_away" if text.startswith("Away from the data the chains") else "verbatim"
            records.append(_finding(code, "note", text=text))
    old["records"] = records
    if health := old["health"]:
        health["records"] = [_finding("verbatim", "rough", text=t) for t in health.pop("findings")]


def _finding(code: str, severity: str, **figures: Any) -> Tree:
    return {"$": "finding", "code": code, "severity": severity, "figures": figures}


MIGRATIONS: dict[int, tuple[Callable[[Tree, Arrays], None], ...]] = {
    1: (_name_the_scheme_of_draws,),
    2: (),
    3: (_turn_prose_into_findings,),
}
"""Each older version lists the steps that turn its tree into the next version's, in place."""

VERSION = max(MIGRATIONS) + 1


def migrate(tree: Tree, arrays: Arrays, version: int) -> Tree:
    for older in range(version, VERSION):
        for step in MIGRATIONS[older]:
            step(tree, arrays)
    return tree
