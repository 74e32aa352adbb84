"""Writing a fit's parts to one safetensors file, and reading them back."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ppl_mlp.data.batch import Batch
from ppl_mlp.data.shaped import ShapedInputs
from ppl_mlp.density import NetworkProgram, Program, program_of
from ppl_mlp.density.program import Model
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.names import METHODS
from ppl_mlp.models.flat_module import FlatModule, Reading
from ppl_mlp.models.mlp import MLP, MODELS
from ppl_mlp.models.network import Network
from ppl_mlp.prediction.joint import JointState
from ppl_mlp.prediction.state import FitState
from ppl_mlp.storage.codec import Arrays, decode, encode
from ppl_mlp.storage.container import read_container, write_container
from ppl_mlp.storage.migrations import migrate
from ppl_mlp.storage.schema import NamedMethod, is_listed, plain

_PLAIN_KEYS = "account tuning log_evidence seconds gradient_path gradient_evaluations"
"""Each holds the attribute of `Posterior` that has its name."""
_METHOD_KEYS = ("method", "resolved_method")


def write_fit(path: Path, parts: Mapping[str, Any]) -> None:
    state, diagnosis = parts["state"], parts["diagnosis"]
    tree = {key: parts[key] for key in _PLAIN_KEYS.split()} | {
        **{key: _described(parts[key]) for key in _METHOD_KEYS if parts[key] is not None},
        "diagnosis": replace(diagnosis, _health=diagnosis.health),
        "approximation": state.approximation,
    }
    if isinstance(state, JointState):
        tree |= {"model": _name(state.model), "named": state.named}
        tree |= {"continuous": state.continuous, "discrete": state.discrete}
    else:
        tree |= _of_table(state, parts["model"])
    if "scores" in parts:
        tree["scores"] = parts["scores"]
    write_container(path, encode(tree, arrays := Arrays()), arrays)


def _name(model: Any) -> str:
    return str(getattr(model, "__name__", type(model).__name__))


def _of_table(state: FitState, model: Any) -> dict[str, Any]:
    program = state.program
    tree: dict[str, Any] = {"encoding": state.encoding, "sites": _sites(program)}
    tree |= {"extent": state.extent, "fused": state.fused}
    if isinstance(program.model, MLP):
        return tree | {"model": plain(model), "scaled_model": plain(program.model)}
    name, example = _name(program.model), program.example
    if isinstance(program.model, Network):
        flat = program.model._flat
        name, example = _name(flat.module), example if flat.example is None else flat.example
        tree["network"] = [_options(each) for each in (model, program.model)]
        tree["module"] = {"inferred": list(flat.given), "split": flat.is_split}
        tree["module"] |= {"shape": flat.reading.shape, "integers": flat.reading.integers}
    return tree | {"model": name, "example": example, "check": _check(state, example)}


def _as_x(model: Model, rows: torch.Tensor) -> torch.Tensor:
    """Return encoded `rows` as the program of `model` takes them: after any frozen layers."""
    if not isinstance(model, Network):
        return rows
    return torch.from_numpy(model._flat.features(rows.numpy())).to(rows)


def read_fit(path: Path, function: Model | None) -> dict[str, Any]:
    version, text, arrays = read_container(path)
    try:
        parts = decode(migrate(json.loads(text), arrays, version), arrays)
        parts |= {key: _method(parts[key]) for key in _METHOD_KEYS if key in parts}
        named = isinstance(parts["model"], str)
        if not named:
            parts |= {"model": MODELS.parse(parts["model"]), "state": _with_network(parts)}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        if version > 1:  # Its checksum held, so it is as it was written.
            raise ValueError(
                f"{path} holds something that this installation does not know ({error!r}). "
                "Upgrade ppl-mlp, or first import the code that defines it."
            ) from error
        raise ValueError(f"{path} is damaged ({error!r}). Copy it again, or refit.") from error
    if "named" in parts:
        own = _absent(parts["model"]) if function is None else function
        state = JointState(
            own,
            parts["approximation"],
            parts["continuous"],
            None,
            parts["named"],
            parts["discrete"],
        )
        parts |= {"state": state, "model": own}
    elif named:
        model, scaled = _networks(path, parts, function) if "network" in parts else [function] * 2
        parts |= {"state": _with_function(path, parts, scaled), "model": model}
    elif function is not None and not isinstance(function, MLP):
        raise ValueError(f"{path} is a fit of an MLP, not of a function; leave `model` out.")
    return parts


def _absent(name: str) -> Model:
    """Stand in for a model that was not given, which only `predictive` needs."""

    def model(**data: Any) -> None:
        raise ValueError(f"This needs the model; give it, as in load(path, model={name}).")

    model.__name__ = name
    return model


def _with_network(parts: Mapping[str, Any]) -> FitState:
    x = torch.zeros(1, len(parts["encoding"].inputs.names), dtype=torch.float32)
    program = NetworkProgram(MODELS.parse(parts["scaled_model"]), x)
    if _sites(program) != parts["sites"]:
        raise ValueError("its arrays do not belong to its model")
    return _state(program, parts)


def _options(network: Network) -> dict[str, Any]:
    names = ("prior", "likelihood", "outputs", "pretrained")
    return {name: plain(getattr(network, name)) for name in names}


def _networks(path: Path, parts: Mapping[str, Any], given: Any) -> list[Network]:
    """Rebuild the user's `Network`, and the one for the standardised targets, around a module."""
    module = given.module if isinstance(given, Network) else given
    if not isinstance(module, torch.nn.Module):
        raise ValueError(
            f"{path} is a fit of a Network of a {parts['model']}; give one, as in "
            "load(path, model=Network(module))."
        )
    model, scaled = (Network(module, **options) for options in parts["network"])
    if isinstance(module, FlatModule):
        model = replace(model, module=module.module)
    names = [name for name, _ in model.module.named_parameters()]
    # Before 0.3.0, every parameter was inferred, frozen or not.
    saved = parts.get("module", {"inferred": names, "split": False})
    wanted = f"{path} is a fit of a Network of a {parts['model']}"
    if missing := [name for name in saved["inferred"] if name not in names]:
        raise ValueError(f"{wanted}, and the one given lacks the parameters {missing}.")
    reading, example = Reading(saved.get("shape"), saved.get("integers")), parts["example"]
    flat = FlatModule(scaled._copy, saved["inferred"], reading, example, is_split=saved["split"])
    try:
        flat.features(example.numpy())
    except (RuntimeError, IndexError, ValueError) as error:
        raise ValueError(f"{wanted}, and the one given fails on its rows: {error}.") from error
    return [model, replace(scaled, module=flat)]


def _with_function(path: Path, parts: Mapping[str, Any], function: Model | None) -> FitState:
    wanted = f"{path} is a fit of the function {parts['model']!r}"
    if not callable(function) or isinstance(function, MLP):
        raise ValueError(f"{wanted}; give it, as in load(path, model={parts['model']}).")
    program = program_of(function, _as_x(function, parts["example"]))
    if _sites(program) != parts["sites"]:
        raise ValueError(f"{wanted}, with the sites {parts['sites']}; got {_sites(program)}.")
    state = _state(program, parts)
    found, saved = _check(state, parts["example"]), parts["check"]
    if found.shape != saved.shape or not found.allclose(saved, 1e-3, 1e-4, equal_nan=True):
        raise ValueError(f"{wanted}, and the one given predicts otherwise. Has it been edited?")
    return state


def _state(program: Program, parts: Mapping[str, Any]) -> FitState:
    no_rows = Batch(program.example[:0], torch.empty(0))
    encoding, inputs = parts["encoding"], parts["encoding"].inputs
    flat = program.model._flat if isinstance(program.model, Network) else None
    if flat and (flat.is_split or isinstance(inputs, ShapedInputs)):
        encoding = replace(encoding, inputs=replace(inputs, frozen=flat))
    saved = encoding, parts["approximation"], no_rows, parts.get("extent")
    return FitState(program, *saved, fused=parts.get("fused", False))


def _sites(program: Program) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((name, site.shape) for name, site in program.sites.items())


def _check(state: FitState, rows: torch.Tensor) -> torch.Tensor:
    """Compute a few outputs, which show on loading whether the user's function has changed."""
    program, position = state.program, state.approximation.typical()[:1]
    with torch.no_grad():
        return program.outputs(position.to(program.dtype), _as_x(program.model, rows))


def _described(method: Method) -> object:
    """Return a method's options or, if it holds a user's code, a description without addresses."""
    return plain(method) if is_listed(method) else re.sub(r" at 0x[0-9a-fA-F]+", "", repr(method))


def _method(described: object) -> Method:
    return NamedMethod(described) if isinstance(described, str) else METHODS.parse(described)
