"""A Pyro model of any signature and its arguments, ready for any method."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ppl_mlp.analysis.diagnosis import Diagnosis
from ppl_mlp.analysis.parameters import diagnose_parameters
from ppl_mlp.density import Target
from ppl_mlp.density.arguments import checked_data
from ppl_mlp.density.joint_program import JointProgram
from ppl_mlp.density.program import Model
from ppl_mlp.density.target import Start
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.results import Approximation
from ppl_mlp.models.resolved import NeuralModel
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction.joint import JointState

_MOST_NAMED = 8


@dataclass(frozen=True, eq=False)
class JointProblem:
    model: Model
    program: JointProgram
    start: Start | None = None
    tuning: None = None

    def target(self) -> Target:
        return Target(self.program, self.program.data, start=self.start)

    def state(self, found: Approximation, path: str) -> JointState:
        program = self.program
        return JointState(self.model, found, tuple(program.sites), program, None, program.discrete)

    def diagnose(self, state: Any, method: Method) -> Diagnosis:
        return diagnose_parameters(state, method)

    @property
    def account(self) -> str:
        """Say which sites are latent and which observed, since an `obs` of None changes that."""
        program = self.program
        told = [f"Latent: {_listed(tuple(program.sites))}, with {program.dim:,} parameters in all."]
        if program.discrete:
            told.append(f"Summed out: {_listed(program.discrete)}.")
        told.append(f"Observed: {_listed(tuple(program.observations))}.")
        return " ".join([*told, "Nothing is encoded or rescaled."])


def _listed(names: tuple[str, ...]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more sites" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more or "no site"


def refuse_no_table(X: Any) -> None:
    if X is None:
        raise ValueError(
            "Got no X; give both X and y, or else the model's own arguments as data={...}, which "
            "may be empty."
        )


def refuse_table_options(function: Callable[..., Any], options: Mapping[str, Any]) -> None:
    """Refuse each of the `function`'s `options` that is not at its default."""
    for name, value in options.items():
        default = inspect.signature(function).parameters[name].default
        is_default = type(value) is type(default) and value == default
        if not is_default and not (name == "standardize" and value is False):
            raise ValueError(
                f"Got both `data` and `{name}`, which is for a table of X and y. With `data`, the "
                "model is called as model(**data), on the CPU, and does everything itself."
            )


def prepare_joint(model: Any, data: Any, start: Posterior | None = None) -> JointProblem:
    if isinstance(model, NeuralModel | type) or not callable(model):
        raise ValueError(
            f"Got {model!r} with `data`; expected a Pyro function or module, to call as "
            "model(**data). An MLP or a Network takes X and y."
        )
    program = JointProgram(model, checked_data(model, data))
    program.check_observations()
    if start is None:
        return JointProblem(model, program)
    earlier = getattr(start, "_state", None)
    shapes = {name: each.shape[1:] for name, each in program.named(_origin(program)).items()}
    if not isinstance(earlier, JointState) or [*shapes.items()] != [
        (name, values.shape[1:]) for name, values in earlier.parameters.items()
    ]:
        raise ValueError("`start` must be a fit with `data`, of the same latent sites and shapes.")
    found = earlier.approximation
    resumed = Start(found.typical(), True, getattr(found, "sd", None), found.kl_weight)
    return JointProblem(model, program, resumed)


def _origin(program: JointProgram) -> torch.Tensor:
    return torch.zeros(1, program.dim, dtype=program.dtype)
