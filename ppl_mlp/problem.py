"""A user's model and data, checked and encoded, ready for any method."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor, distributions

from ppl_mlp.data.account import account
from ppl_mlp.data.checks import Examples, as_examples
from ppl_mlp.data.encoding import Encoding, Inputs
from ppl_mlp.data.targets import (
    Counts,
    Indicators,
    Labels,
    Numbers,
    ScoredLabels,
    SoftLabels,
    Targets,
    TaskColumns,
)
from ppl_mlp.models import likelihoods
from ppl_mlp.models.mlp import MLP
from ppl_mlp.posterior import Posterior
from ppl_mlp.tables.values import Habits
from ppl_mlp.target import NetworkProgram, Program, Target
from ppl_mlp.target.density import Rows, Start
from ppl_mlp.target.program import Model


@dataclass(frozen=True, eq=False)
class Problem:
    model: Model
    """As the user should see it: resolved, and in their units."""
    program: Program
    encoding: Encoding
    x: Tensor
    y: Tensor
    account: str
    validation: float | Rows = 0.2
    start: Start | None = None
    tuning: pd.DataFrame | None = None
    """The candidates that `model` was chosen from."""

    def target(self) -> Target:
        return Target(self.program, self.x, self.y, self.validation, self.start)

    def changed(self, **fields: Any) -> Self:
        """The same data, under an `MLP` with other `fields`."""
        assert isinstance(self.model, MLP) and isinstance(self.program.model, MLP)
        program = NetworkProgram(replace(self.program.model, **fields), self.x)
        return replace(self, model=replace(self.model, **fields), program=program)


def examples_for(model: Any, X: Any, y: Any) -> tuple[Examples, Any]:
    """The rows that `model` can learn from, and which of those given they are."""
    return as_examples(X, y, gaps=isinstance(getattr(model, "likelihood", None), likelihoods.Tasks))


def prepare(
    model: Any,
    X: Any,
    y: Any,
    *,
    standardize: bool = True,
    whiten: bool = False,
    squash: bool = False,
    validation: Any = 0.2,
    left_out: Mapping[Hashable, str] | None = None,
    habits: Habits = Habits(),
) -> Problem:
    if isinstance(model, type) or not callable(model):
        raise ValueError(
            f"Got {model!r} as the model; expected MLP(...) or a function model(x, y=None)."
        )
    (inputs, targets), kept = examples_for(model, X, y)
    scaling = {"standardize": standardize, "whiten": whiten, "squash": squash}
    # A function may read its columns by position, and may want a constant or an index.
    input_code = Inputs.learn(
        inputs,
        keep_numbers=not isinstance(model, MLP),
        left_out=left_out,
        habits=Habits.of(habits, X),
        **scaling,
    )
    guessed = isinstance(model, MLP) and model.likelihood == "auto"
    dtype = torch.float32 if isinstance(model, MLP) else torch.get_default_dtype()
    x = _tensor(input_code.encode(inputs), dtype)
    program: Program
    if isinstance(model, MLP):
        model = model.resolve(inputs, targets)
        likelihood, target_code = _encode_for_network(model.likelihood, targets, standardize)
        program = NetworkProgram(replace(model, likelihood=likelihood), x)
    else:
        program = Program(model, x)
        target_code = _encode_for_function(program, targets)
    encoding = Encoding(input_code, target_code)
    y = _encode_y(program, encoding, targets)
    told = account(encoding, len(x), int((~kept).sum()), guessed=guessed)
    return _checked(Problem(model, program, encoding, x, y, told), validation)


def resume(earlier: Posterior, model: Any, X: Any, y: Any, validation: Any) -> Problem:
    """New rows under an `earlier` fit's model and units, to start from where it ended."""
    if not isinstance(earlier, Posterior):
        raise ValueError(f"Got start={earlier!r}; expected the Posterior of an earlier fit.")
    if model != earlier.model and not (
        isinstance(model, MLP) and model.resolve(X, y) == earlier.model
    ):
        raise ValueError("`start` is a fit of another model; pass start.model as the model.")
    record = earlier._record
    program, encoding, found = record.program, record.encoding, record.approximation
    (inputs, targets), kept = examples_for(earlier.model, X, y)
    x = _tensor(encoding.inputs.encode(inputs), program.dtype)
    start = Start(found.typical(), True, getattr(found, "sd", None), found.kl_weight)
    y = _encode_y(program, encoding, targets)
    told = account(encoding, len(x), int((~kept).sum()), guessed=False)
    return _checked(Problem(earlier.model, program, encoding, x, y, told, start=start), validation)


def _checked(problem: Problem, validation: Any) -> Problem:
    problem.program.check(problem.x, problem.y)
    return replace(problem, validation=_validation(problem, validation))


def _tensor(values: Any, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(values).to(dtype).contiguous()
    if tensor.isinf().any():
        raise ValueError("The data overflow single precision. Rescale them, or standardize them.")
    return tensor


def _encode_for_network(given: Any, targets: pd.DataFrame, standardize: bool) -> tuple[Any, Any]:
    """The likelihood of the encoded targets, and their encoding."""
    match given:
        case likelihoods.Tasks(columns=columns):
            each = [
                _encode_for_network(given[c], targets[[c]].dropna(), standardize) for c in columns
            ]
            inner, parts = zip(*each, strict=True)
            return replace(given, likelihoods=inner), TaskColumns(columns, parts)
        case likelihoods.LocationScale():
            code = Numbers.learn(targets, standardize=standardize)
            return given.standardized(code.scale), code
        case likelihoods.Counting():
            code = Counts.learn(targets)
            means = code.encode(targets).mean(0).clip(min=0.5 / len(targets))
            open_baseline = standardize and given.baseline is None
            return replace(given, baseline=tuple(means)) if open_baseline else given, code
        case likelihoods.Hinge():
            return given, ScoredLabels.learn(targets, given.classes)
        case likelihoods.Categorical():
            kind = SoftLabels if targets.shape[1] > 1 else Labels
            return given, kind.learn(targets, given.classes)
    if targets.shape[1] > 1:
        return given, Indicators.learn(targets)
    column = targets.iloc[:, 0]
    soft = column.dtype.kind == "f" and column.between(0, 1).all() and not column.isin([0, 1]).all()
    return given, (SoftLabels if soft else Labels).learn(targets, 2)


def _encode_for_function(program: Program, targets: pd.DataFrame) -> Targets:
    family = program.family
    if family.row_size != targets.shape[1]:
        raise ValueError(
            f"y has {targets.shape[1]} columns, but site 'y' has {family.row_size} for each row."
        )
    if family.row_size == 1 and issubclass(family.cls, distributions.Bernoulli):
        return Labels.learn(targets, 2)
    if issubclass(family.cls, distributions.Categorical):
        return Labels.learn(targets, family.shapes["logits"][-1])
    return Numbers.learn(targets)


def _encode_y(program: Program, encoding: Encoding, y: Any) -> Tensor:
    return _tensor(encoding.targets.encode(y), program.y_dtype).reshape(-1, *program.row_shape)


def _validation(problem: Problem, given: Any) -> float | Rows:
    if isinstance(given, tuple | list) and len(given) == 2:
        (inputs, targets), _ = examples_for(problem.model, *given)
        x = _tensor(problem.encoding.inputs.encode(inputs), problem.x.dtype)
        return x, _encode_y(problem.program, problem.encoding, targets)
    if isinstance(given, float) and 0 < given < 1:
        return given
    raise ValueError(f"Got validation={given!r}; expected a fraction such as 0.2, or (X, y).")
