"""A user's model and data, checked and encoded, ready for any method."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor, distributions

from ppl_mlp.data.checks import as_examples
from ppl_mlp.data.encoding import Encoding, Labels, Numbers
from ppl_mlp.models import likelihoods
from ppl_mlp.models.mlp import MLP
from ppl_mlp.target import NetworkProgram, Program, Target
from ppl_mlp.target.program import Model

# An odd number of rows, so that no other axis of a user's model is mistaken for theirs.
_EXAMPLE_ROWS = 37


@dataclass(frozen=True, eq=False)
class Problem:
    model: Model
    """As the user should see it: resolved, and in their units."""
    program: Program
    encoding: Encoding
    x: Tensor
    y: Tensor
    validation: float | tuple[Tensor, Tensor] = 0.2

    def target(self) -> Target:
        return Target(self.program, self.x, self.y, self.validation)


def prepare(
    model: Any, X: Any, y: Any, *, standardize: bool = True, validation: Any = 0.2
) -> Problem:
    if isinstance(model, type) or not callable(model):
        raise ValueError(
            f"Got {model!r} as the model; expected MLP(...) or a function model(x, y=None)."
        )
    inputs, targets = as_examples(X, y)
    input_code = Numbers.learn(inputs, "X", standardize=standardize)
    dtype = torch.float32 if isinstance(model, MLP) else torch.get_default_dtype()
    x = torch.from_numpy(input_code.encode(inputs)).to(dtype).contiguous()
    example = x[torch.arange(_EXAMPLE_ROWS) % len(x)]
    program: Program
    if isinstance(model, MLP):
        model = model.resolve(inputs, targets)
        inner, target_code = _encode_for_network(model, targets, standardize)
        program = NetworkProgram(inner, example)
    else:
        program = Program(model, example)
        target_code = _encode_for_function(program, targets)
    encoding = Encoding(input_code, target_code)
    problem = Problem(model, program, encoding, x, _encode_y(program, encoding, targets))
    program.check(problem.x, problem.y)
    return replace(problem, validation=_validation(problem, validation))


def _encode_for_network(
    model: MLP, targets: pd.DataFrame, standardize: bool
) -> tuple[MLP, Numbers | Labels]:
    likelihood = model.likelihood
    if isinstance(likelihood, likelihoods.LocationScale):
        code = Numbers.learn(targets, "y", standardize=standardize)
        return replace(model, likelihood=likelihood.standardized(code.scale)), code
    classes = likelihood.classes if isinstance(likelihood, likelihoods.Categorical) else 2
    return model, Labels.learn(targets, classes)


def _encode_for_function(program: Program, targets: pd.DataFrame) -> Numbers | Labels:
    family = program.family
    if family.row_size != targets.shape[1]:
        raise ValueError(
            f"y has {targets.shape[1]} columns, but site 'y' has {family.row_size} for each row."
        )
    if family.row_size == 1 and issubclass(family.cls, distributions.Bernoulli):
        return Labels.learn(targets, 2)
    if issubclass(family.cls, distributions.Categorical):
        return Labels.learn(targets, family.shapes["logits"][-1])
    return Numbers.learn(targets, "y", standardize=False)


def _encode_y(program: Program, encoding: Encoding, y: Any) -> Tensor:
    indices = issubclass(program.family.cls, distributions.Categorical)
    values = torch.from_numpy(encoding.targets.encode(y)).to(
        torch.long if indices else program.dtype
    )
    return values.reshape(-1, *program.family.row_shape).contiguous()


def _validation(problem: Problem, given: Any) -> float | tuple[Tensor, Tensor]:
    if isinstance(given, tuple | list) and len(given) == 2:
        inputs, targets = as_examples(*given)
        x = torch.from_numpy(problem.encoding.inputs.encode(inputs)).to(problem.x)
        return x, _encode_y(problem.program, problem.encoding, targets)
    if isinstance(given, float) and 0 < given < 1:
        return given
    raise ValueError(f"Got validation={given!r}; expected a fraction such as 0.2, or (X, y).")
