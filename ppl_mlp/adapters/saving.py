"""Writing a fit's parts to one safetensors file, and reading them back."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppl_mlp.adapters import ADAPTERS, adapter_for
from ppl_mlp.adapters.base import Parts
from ppl_mlp.density.program import Model
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.names import METHODS
from ppl_mlp.storage.codec import Arrays, decode, encode
from ppl_mlp.storage.container import read_container, write_container
from ppl_mlp.storage.migrations import migrate
from ppl_mlp.storage.schema import NamedMethod, is_listed, plain

_PLAIN_KEYS = "account tuning log_evidence seconds gradient_path gradient_evaluations"
"""Each holds the attribute of `Posterior` that has its name."""
_METHOD_KEYS = ("method", "resolved_method")


def write_fit(path: Path, parts: Parts) -> None:
    state, diagnosis = parts["state"], parts["diagnosis"]
    adapter = adapter_for(parts["model"], None if state.program.predicts else {})
    tree = {key: parts[key] for key in (*_PLAIN_KEYS.split(), "scores") if key in parts}
    tree |= {key: _described(parts[key]) for key in _METHOD_KEYS if parts[key] is not None}
    tree["diagnosis"] = replace(diagnosis, _health=diagnosis.health)
    tree |= {"kind": adapter.kind, "approximation": state.approximation, **adapter.saved(state)}
    write_container(path, encode(tree, arrays := Arrays()), arrays)


def read_fit(path: Path, given: Model | None) -> dict[str, Any]:
    version, text, arrays = read_container(path)
    try:
        parts = decode(migrate(json.loads(text), arrays, version), arrays)
        parts |= {key: _method(parts[key]) for key in _METHOD_KEYS if key in parts}
        adapter = ADAPTERS[parts["kind"]]
        parts |= adapter.parsed(parts)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        if version > 1:  # Its checksum held, so it is as it was written.
            raise ValueError(
                f"{path} holds something that this installation does not know ({error!r}). "
                "Upgrade ppl-mlp, or first import the code that defines it."
            ) from error
        raise ValueError(f"{path} is damaged ({error!r}). Copy it again, or refit.") from error
    parts["model"], parts["state"] = adapter.load(path, parts, given)
    return parts


def _described(method: Method) -> object:
    """Return a method's options or, if it holds a user's code, a description without addresses."""
    return plain(method) if is_listed(method) else re.sub(r" at 0x[0-9a-fA-F]+", "", repr(method))


def _method(described: object) -> Method:
    return NamedMethod(described) if isinstance(described, str) else METHODS.parse(described)
