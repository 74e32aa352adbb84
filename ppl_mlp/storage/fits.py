"""Writing a fit's parts to one safetensors file, and reading them back."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import safetensors.numpy
import torch

from ppl_mlp.inference.names import METHODS
from ppl_mlp.models.mlp import MLP, MODELS
from ppl_mlp.record import Record
from ppl_mlp.storage.codec import Arrays, decode, encode
from ppl_mlp.storage.files import replacing
from ppl_mlp.storage.schema import NamedMethod, is_listed, plain
from ppl_mlp.target import NetworkProgram, Program
from ppl_mlp.target.program import Model

FORMAT, VERSION = "ppl_mlp.fit", 1


def write_fit(path: Path, parts: Mapping[str, Any]) -> None:
    tree, arrays = dict(parts), Arrays()
    record, diagnosis, method = tree.pop("record"), tree["diagnosis"], tree["method"]
    program = record.program
    tree |= {
        "method": plain(method) if is_listed(method) else _without_addresses(repr(method)),
        "diagnosis": replace(diagnosis, _health=diagnosis.health),
        "encoding": record.encoding,
        "approximation": record.approximation,
        "sites": _sites(program),
    }
    if isinstance(program, NetworkProgram):
        tree |= {"model": plain(tree["model"]), "scaled_model": plain(program.model)}
    else:
        name = getattr(program.model, "__name__", type(program.model).__name__)
        tree |= {"model": name, "example": program.example, "check": _check(record)}
    about = {
        "format": FORMAT,
        "version": str(VERSION),
        "written_by": version("ppl-mlp"),
        "fit": json.dumps(encode(tree, arrays), allow_nan=False),
    }
    with replacing(path) as draft:
        draft.write_bytes(safetensors.numpy.save(arrays, about))


def read_fit(path: Path, function: Model | None) -> dict[str, Any]:
    about, arrays = _open(path)
    try:
        parts = decode(json.loads(about["fit"]), arrays)
        method, named = parts["method"], isinstance(parts["model"], str)
        parts["method"] = NamedMethod(method) if isinstance(method, str) else METHODS.parse(method)
        if not named:
            parts["model"] = MODELS.parse(parts["model"])
            x = torch.zeros(1, len(parts["encoding"].inputs.names), dtype=torch.float32)
            parts["record"] = _record(NetworkProgram(MODELS.parse(parts["scaled_model"]), x), parts)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}). Copy it again, or refit.") from error
    if named:
        parts |= {"record": _with_function(path, parts, function), "model": function}
    elif function is not None and not isinstance(function, MLP):
        raise ValueError(f"{path} is a fit of an MLP, not of a function; leave `model` out.")
    return parts


def _open(path: Path) -> tuple[dict[str, str], Arrays]:
    try:
        path.open("rb").close()
        with safetensors.safe_open(path, "np") as file:
            about = file.metadata() or {}
            if about.get("format") != FORMAT:
                raise ValueError(f"{path} holds arrays, but is not a fit that ppl_mlp saved.")
            if about.get("version") != str(VERSION):
                raise ValueError(
                    f"{path} is in format version {about.get('version')}, from ppl-mlp "
                    f"{about.get('written_by')}, and this release reads up to {VERSION}. "
                    "Upgrade ppl-mlp."
                )
            return about, {key: file.get_tensor(key) for key in file.offset_keys()}
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror or error}.") from error
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a fit that ppl_mlp saved, or is truncated ({error})."
        ) from error


def _with_function(path: Path, parts: Mapping[str, Any], function: Model | None) -> Record:
    wanted = f"{path} is a fit of the function {parts['model']!r}"
    if not callable(function) or isinstance(function, MLP):
        raise ValueError(f"{wanted}; give it, as in load(path, model={parts['model']}).")
    program = Program(function, parts["example"])
    if _sites(program) != parts["sites"]:
        raise ValueError(f"{wanted}, with the sites {parts['sites']}; got {_sites(program)}.")
    record = _record(program, parts)
    found, saved = _check(record), parts["check"]
    if found.shape != saved.shape or not found.allclose(saved, 1e-3, 1e-4, equal_nan=True):
        raise ValueError(f"{wanted}, and the one given predicts otherwise. Has it been edited?")
    return record


def _record(program: Program, parts: Mapping[str, Any]) -> Record:
    x, y = program.example[:0], torch.empty(0)
    return Record(program, parts["encoding"], parts["approximation"], x, y)


def _sites(program: Program) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((name, site.shape) for name, site in program.sites.items())


def _check(record: Record) -> torch.Tensor:
    """A few outputs, by which to know a function again."""
    program = record.program
    with torch.no_grad():
        return program.outputs(
            record.approximation.typical()[:1].to(program.dtype), program.example
        )


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)
