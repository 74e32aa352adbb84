"""Bringing the JSON tree of an older file up to the current format, one version at a time.

A migration states the old release's rules in full, with their constants. It calls none of today's
code, since that is free to change.
"""

import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ppl_mlp.storage.codec import Arrays

Tree = dict[str, Any]


def _name_the_scheme_of_draws(tree: Tree, arrays: Arrays) -> None:
    """Version 1 chose how to draw from a seed by the fit's size, each time that it was loaded."""
    found = tree["approximation"]
    if found["$"] == "draws":
        return
    dim = len(arrays[found["mean"]["key"]])
    varying = len(arrays[found["varying"]["key"]]) if "varying" in found else dim
    if found["draws"] * dim > 2**24:
        found["scheme"] = "streamed"
    else:
        found["scheme"] = "whitened" if found["draws"] // 2 >= 2 * varying else "antithetic"


def _records(node: Any) -> Iterator[Tree]:
    """Yield every typed object in a tree, each before those within it."""
    if isinstance(node, dict) and "$" in node:
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _records(child)


_FOUND: Tree = {"temperature": 1.0, "chosen": {}}
_ADDED: dict[str, Tree] = {
    **dict.fromkeys(("low_rank", "mean_field", "linearized"), _FOUND),
    "draws": _FOUND | {"log_evidence": None, "log_evidence_se": None},
    "dropped": _FOUND | {"gaussian": False},
    "encoding": {"rows": {"$": "rows", "columns": {}, "unit": 1.0}},
    "inputs": {"layout": "adjacent", "first_stage": None},
    "scaling": {"fences": None},
    "extent": {"margins": None},
    "rows": {"weight_type": "frequency", "weight_unit": 1.0},
    "categories": {"fresh": False, "folding": "none"},
    "diagnosis": {"time": None, "of_parameters": False},
}
"""The keys that versions 2 and 3 added to each record, with the values that older files mean."""


def _add_later_keys(tree: Tree, arrays: Arrays) -> None:
    for record in _records(tree):
        record |= copy.deepcopy(_ADDED.get(record["$"], {})) | record
    arrays |= {"no_numbers": np.zeros(0), "no_truths": np.zeros(0, bool)}
    figures = dict.fromkeys(("observed", "expected", "lower", "upper"), "no_numbers")
    data = {k: {"$": "array", "key": v} for k, v in (figures | {"passed": "no_truths"}).items()}
    tree["diagnosis"]["checks"] = {"$": "frame", "index": [], "data": data}
    tree |= {"extent": None, "fused": False} | tree
    if "network" in tree:  # Every parameter was inferred, frozen or not.
        tree["module"] = {"inferred": None, "split": False, "shape": None, "integers": None}


def _name_the_kind_of_model(tree: Tree, arrays: Arrays) -> None:
    """Version 3 showed it by its keys, and held what an MLP had learned among its options."""
    kinds = {"named": "joint", "network": "module", "scaled_model": "mlp"}
    tree["kind"] = next((kind for key, kind in kinds.items() if key in tree), "function")
    if tree["kind"] == "mlp":
        known = tree["model_inputs"] = {"$": "model_inputs"}
        defaults = {"roles": [], "linear_scale": 10.0, "categories": [], "knots": []}
        for key, default in defaults.items():
            tree["model"].pop(key, None)
            known[key] = tree["scaled_model"].pop(key, default)


def _flatten_a_diagonal_precision(tree: Tree, arrays: Arrays) -> None:
    """Up to version 3, a diagonal precision was a factored one whose blocks had no eigenvectors."""
    found = tree["approximation"]
    blocks = found.get("precision", {}).get("blocks")
    if blocks and blocks[0]["left"] is None:
        values = [block["values"] for block in blocks]
        arrays[values[0]["key"]] = np.concatenate([arrays[each["key"]].ravel() for each in values])
        found["precision"] = {"$": "diagonal", "values": values[0]}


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


def _add_keys_of_version_4(tree: Tree, arrays: Arrays) -> None:
    """Version 3 did not note whether a number was a duration, or whether a time had a zone.

    Its Laplace approximation always held the noise, and its methods had no findings of their own.
    """
    added: dict[str, Tree] = {
        "number": {"is_duration": None, "fences": None},
        "dates": {"is_zoned": None},
        "rows": {"rows_given": 0},
        "linearized": {"coupling": None},
    }
    for record in _records(tree):
        record |= added.get(record["$"], {})
    tree["approximation"]["findings"] = []


def _drop_the_hashes_of_rows(tree: Tree, arrays: Arrays) -> None:
    if tree.get("extent"):
        tree["extent"].pop("sketch", None)


def _keep_ensembles_plain(tree: Tree, arrays: Arrays) -> None:
    """Up to version 3, an ensemble's members were never randomised."""
    for method in (tree.get(key) for key in ("method", "resolved_method")):
        if isinstance(method, dict) and method["name"] == "ensemble":
            method["randomized"] = False


MIGRATIONS: dict[int, tuple[Callable[[Tree, Arrays], None], ...]] = {
    1: (_name_the_scheme_of_draws,),
    2: (_add_later_keys,),
    3: (
        _name_the_kind_of_model,
        _flatten_a_diagonal_precision,
        _turn_prose_into_findings,
        _keep_ensembles_plain,
        _drop_the_hashes_of_rows,
        _add_keys_of_version_4,
    ),
}
"""Each older version lists the steps that turn its tree into the next version's, in place."""

VERSION = max(MIGRATIONS) + 1


def migrate(tree: Tree, arrays: Arrays, version: int) -> Tree:
    for older in range(version, VERSION):
        for step in MIGRATIONS[older]:
            step(tree, arrays)
    return tree
