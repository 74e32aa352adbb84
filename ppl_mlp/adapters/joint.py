"""A Pyro model of any signature, which is called as ``model(**data)``."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ppl_mlp._internal.wording import listed
from ppl_mlp.adapters.base import Adapter, Parts, Preparation, Problem, name_of
from ppl_mlp.density.functions.arguments import checked_data
from ppl_mlp.density.functions.joint import JointProgram, UnboundProgram
from ppl_mlp.density.program import Model
from ppl_mlp.density.target import Start
from ppl_mlp.diagnostics.diagnosis import Diagnosis
from ppl_mlp.diagnostics.parameters import diagnose_parameters
from ppl_mlp.encoding.inputs import NO_ENCODING
from ppl_mlp.encoding.options import RowEncoding
from ppl_mlp.inference.method import Method
from ppl_mlp.models.resolved import NeuralModel
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows

_OPTIONS = {"model", "data", "method", "methods", "reference", "seed", "start", "until", "gradient"}
_OPTIONS |= {"progress", "n_jobs", "client", "folder", "version"}
"""The arguments of `fit` and `compare` that need no table."""


@dataclass(frozen=True, eq=False)
class JointAdapter(Adapter):
    kind = "joint"

    data: Mapping[str, Any]

    def __post_init__(self) -> None:
        if isinstance(self.model, NeuralModel | type) or not callable(self.model):
            raise ValueError(
                f"Got {self.model!r} with `data`; expected a Pyro function or module, to call as "
                "model(**data). An MLP or a Network takes X and y."
            )

    def check_arguments(self, function: Callable[..., Any], given: Mapping[str, Any]) -> None:
        for name, parameter in inspect.signature(function).parameters.items():
            value = given[name]
            is_default = type(value) is type(parameter.default) and value == parameter.default
            if not (is_default or name in _OPTIONS or (name == "standardize" and value is False)):
                raise ValueError(
                    f"Got both `data` and `{name}`, which is for a table of X and y. With `data`, "
                    "the model is called as model(**data), on the CPU, and does everything itself."
                )

    def read(self, X: Any, y: Any, options: RowEncoding, given: Mapping[str, Any]) -> Rows:
        return Rows()

    def prepare(self, rows: Rows, how: Preparation) -> Problem:
        program = JointProgram(self.model, checked_data(self.model, self.data))
        program.check_observations()
        return Problem(self, self.model, program, program.data, _account(program))

    def resume(self, model: Model, earlier: FitState, rows: Rows, how: Preparation) -> Problem:
        problem = self.prepare(rows, how)
        program = problem.program
        ours = program.named(torch.zeros(1, program.dim, dtype=program.dtype))
        if earlier.program.predicts or _shapes(ours) != _shapes(earlier.parameters):
            raise ValueError(
                "`start` must be a fit with `data`, of the same latent sites and shapes."
            )
        found = earlier.approximation
        return replace(problem, start=Start.of(found, found.typical()))

    def diagnose(self, state: FitState, method: Method) -> Diagnosis:
        return diagnose_parameters(state, method)

    def saved(self, state: FitState) -> Parts:
        sites = {"continuous": tuple(state.program.sites), "discrete": state.program.discrete}
        # Under `obs_mask`, Pyro adds a site that joins the observed values with the imputed ones.
        named = {k: v for k, v in state.named.items() if f"{k}_unobserved" not in state.named}
        return {"model": name_of(self.model), "named": named, **sites}

    @classmethod
    def load(cls, path: Path, parts: Parts, given: Any) -> tuple[Model, FitState]:
        model = _absent(parts["model"]) if given is None else given
        program = UnboundProgram(model, parts["continuous"], parts["discrete"])
        found, named = parts["approximation"], parts["named"]
        return model, FitState(program, NO_ENCODING, found, program.data, saved=named)


def _shapes(sites: Mapping[str, torch.Tensor]) -> list[tuple[str, torch.Size]]:
    return [(name, values.shape[1:]) for name, values in sites.items()]


def _account(program: JointProgram) -> str:
    """Say which sites are latent and which observed, since an `obs` of None changes that."""

    def sites(names: Any) -> str:
        return listed(tuple(names), 8, " and {} more sites") or "no site"

    told = [f"Latent: {sites(program.sites)}, with {program.dim:,} parameters in all."]
    if program.discrete:
        told.append(f"Summed out: {sites(program.discrete)}.")
    told.append(f"Observed: {sites(program.observations)}.")
    return " ".join([*told, "Nothing is encoded or rescaled."])


def _absent(name: str) -> Model:
    """Stand in for a model that was not given, which only `predictive` needs."""

    def model(**data: Any) -> None:
        raise ValueError(f"This needs the model; give it, as in load(path, model={name}).")

    model.__name__ = name
    return model
