"""What the kinds of model that predict targets from inputs share."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import pandas as pd
import torch
from torch import Tensor

from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp.adapters.base import Adapter, Parts, Preparation, Problem
from ppl_mlp.density import Program
from ppl_mlp.density.program import Model
from ppl_mlp.density.target import Start
from ppl_mlp.density.validation import Validation
from ppl_mlp.diagnostics.diagnosis import Diagnosis, diagnose
from ppl_mlp.diagnostics.mixing import stuck_chains
from ppl_mlp.diagnostics.probes import probe
from ppl_mlp.encoding.account import account
from ppl_mlp.encoding.extent import Extent
from ppl_mlp.encoding.inputs import Encoding, Inputs
from ppl_mlp.encoding.options import RowEncoding
from ppl_mlp.encoding.outliers import WildCells
from ppl_mlp.encoding.targets import Targets, with_merged_labels
from ppl_mlp.inference.method import Method
from ppl_mlp.io.values import ParseOptions
from ppl_mlp.likelihoods import by_task
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows
from ppl_mlp.rows.alignment import is_pair
from ppl_mlp.rows.frames import Floats, scalar, select


class Built(NamedTuple):
    """What a kind of model makes of the training rows."""

    model: Any
    program: Program
    encoding: Encoding
    x: Tensor
    unscaled: Floats
    """The encoded inputs in the user's units."""
    wild: WildCells
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """These lines of the account follow the `reasons`."""
    hint: str = ""


class TableAdapter(Adapter):
    reads_columns: ClassVar[bool] = True
    """Whether the user's own code reads the encoded columns, so that their positions matter."""

    def check_arguments(self, function: Callable[..., Any], given: Mapping[str, Any]) -> None:
        if given["X"] is None:
            raise ValueError(
                "Got no X; give both X and y, or else the model's own arguments as data={...}, "
                "which may be empty."
            )

    def read(self, X: Any, y: Any, options: RowEncoding, given: Mapping[str, Any]) -> Rows:
        return options.labelled(X, y, given)

    def prepare(self, rows: Rows, how: Preparation) -> Problem:
        usable, options = _usable(self.model, rows, how.options)
        usable = usable._replace(y=with_merged_labels(usable.y, options.values(usable).weight))
        built, adapter = self._build(usable, replace(how, options=options)), self
        pairs = {"validation": how.validation, "test": how.test} if self._chooses_likelihood else {}
        held = [held_out(self, built.encoding, v, k).y for k, v in pairs.items() if is_pair(v)]
        if any(built.encoding.targets.impossible(y).any() for y in held):
            names = built.encoding.targets.columns
            each = [select(y, names, "y").set_axis(names, axis=1) for y in (usable.y, *held)]
            adapter = self._allowing(built, pd.concat(each))
            built = adapter._build(usable, replace(how, options=options))
        return adapter._problem(built, usable, rows.rows, how)

    def _allowing(self, chosen: Built | Problem, y: pd.DataFrame) -> Self:
        """Fix the task and the classes that were `chosen`, and a support that includes all `y`."""
        return self

    def for_every_split(self, whole: Problem) -> Self:
        return self._allowing(whole, whole.given.y)

    @abstractmethod
    def _build(self, rows: Rows, how: Preparation) -> Built: ...

    def resume(self, model: Model, earlier: FitState, rows: Rows, how: Preparation) -> Problem:
        if not (earlier.program.predicts and self._may_become(model, earlier.program)):
            raise ValueError("`start` is a fit of another model; pass start.model as the model.")
        usable, options = _usable(model, rows, how.options)
        encoding = replace(earlier.encoding, rows=replace(options, unit=earlier.encoding.rows.unit))
        if why := next(self._outgrown(encoding, usable), None):
            warn(f"{why}. So this fit starts afresh.", DataWarning)
            return self.prepare(rows, replace(how, **encoding.inputs.scaling.options))
        unscaled, weight = encoding.inputs.unscaled(usable.x), options.values(usable).weight
        program, inputs = self._resumed(earlier.program, encoding.inputs, unscaled, usable, weight)
        x = as_tensor(inputs.scaled(unscaled), program.dtype)
        wild = inputs.wild_cells(unscaled, usable.y, weight)
        built = Built(model, program, replace(encoding, inputs=inputs), x, unscaled, wild)
        problem = self._problem(built, usable, rows.rows, how, is_resumed=True)
        found, positions = earlier.approximation, earlier.approximation.typical()
        if found.kind == "chains" and earlier.data.rows:
            positions = positions[~stuck_chains(probe(earlier))]
        return replace(problem, start=Start.of(found, positions))

    def _outgrown(self, encoding: Encoding, rows: Rows) -> Iterator[str]:
        """Yield each reason why an earlier fit cannot learn from `rows`, though a new one can."""
        if (cells := encoding.targets.impossible(rows.y)).any() and self._chooses_likelihood:
            told = encoding.targets.describe_impossible(rows.y, cells)
            yield f"{told}, as `start` chose from its own rows (name a likelihood to keep it fixed)"
        for news in encoding.inputs.outgrown(rows.x) if encoding.inputs.columns else ():
            yield f"{news}, so `start` has no weight for it"

    def _may_become(self, model: Any, program: Program) -> bool:
        """Say whether this model is the resolved `model`, but for what it leaves to the data."""
        return self.model == model

    @property
    def _chooses_likelihood(self) -> bool:
        return False

    def _resumed(
        self, program: Program, inputs: Inputs, unscaled: Floats, rows: Rows, weight: Any
    ) -> tuple[Program, Inputs]:
        """Update what must suit the new `rows`, in an earlier fit's program and inputs."""
        return program, inputs

    def _describe(self, model: Any, inputs: Inputs) -> Iterable[str]:
        """Return the lines of the account that follow from the resolved `model` alone."""
        return ()

    def _learn_inputs(
        self, rows: Rows, how: Preparation, **options: Any
    ) -> tuple[Inputs, Floats, WildCells]:
        """Learn the encoding of a table's columns, and return what `Inputs.learn` does."""
        return Inputs.learn(
            rows.x,
            targets=rows.y,
            weight=how.options.values(rows).weight,
            reserved={name: f"the {option}" for option, name in how.options.named.items()},
            left_out=how.left_out,
            parse_options=ParseOptions.of(how.parse_options, rows.x),
            **options,
            **how.scaling,
        )

    def _problem(
        self, built: Built, rows: Rows, given: int, how: Preparation, is_resumed: bool = False
    ) -> Problem:
        """Encode and check the usable `rows`. `given` counts the rows that the user gave."""
        model, program, encoding, x, unscaled, wild, reasons, notes, hint = built
        data, weight = encoded(program, encoding, rows, x), encoding.rows.values(rows).weight
        _check_options(program, data, encoding.targets)
        if data.censored is not None and not data.censored.any():
            data = data._replace(censored=None)
        if data.censored is not None and data.censored.sum().abs() == data.rows:
            raise ValueError(
                "Every row is censored on the same side, so nothing bounds the targets from the "
                "other. Check that `censored` is 0 where a target was observed."
            )
        program.check(data)
        wild = wild.among_numbers(encoding.targets, rows.y, weight)
        extent = Extent.of(unscaled, encoding.inputs.indicators, wild.inputs, weight)
        if rows.y.shape[1] == 1 and not (encoding.targets.is_labels or encoding.targets.has_tasks):
            y = rows.y.to_numpy(float)[~wild.targets]
            extent = replace(extent, targets=(float(y.min()), float(y.max())))
        lines = (*reasons, *notes, *self._describe(model, encoding.inputs))
        told = account(encoding, len(x), given - len(x), hint, lines, self.reads_columns)
        problem = Problem(self, model, program, data, told, encoding, extent, rows, reasons)
        problem = replace(problem, validation=_validation(problem, how))
        is_pulled_in = not is_resumed and encoding.inputs.scaling.fences is not None
        wild.warn(unscaled, encoding.inputs.names, rows.y, is_pulled_in=is_pulled_in)
        return problem

    def diagnose(self, state: FitState, method: Method) -> Diagnosis:
        return diagnose(state, method)

    def saved(self, state: FitState) -> Parts:
        parts = {"encoding": state.encoding, "sites": sites_of(state.program)}
        return parts | {"extent": state.extent, "fused": state.fused}


def loaded_state(program: Program, parts: Parts) -> FitState:
    no_rows = Rows(program.example[:0], torch.empty(0))
    saved = parts["encoding"], parts["approximation"], no_rows, parts["extent"]
    return FitState(program, *saved, fused=parts["fused"])


def sites_of(program: Program) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((name, site.shape) for name, site in program.sites.items())


def held_out(adapter: Adapter, encoding: Encoding, pair: Any, role: str) -> Rows:
    """Read held-out ``(X, y)``, with the row options that its named columns give."""
    options = encoding.rows
    named = options.named
    optional = {"weights"} - options.neutral.keys()
    for option in options.columns.keys() - named.keys() - optional:
        raise ValueError(
            f"The {role} rows need their own {option}. Make it a column of X, and name that."
        )
    X = encoding.inputs.table(pair[0]) if named else pair[0]
    return options.usable(adapter.read(X, pair[1], options, named), gaps=encoding.targets.has_tasks)


def encoded(program: Program, encoding: Encoding, rows: Rows, x: Tensor | None = None) -> Rows:
    """Encode `rows` and their targets for `program`. `x` is their inputs, if already encoded."""
    x = as_tensor(encoding.inputs.encode(rows.x), program.dtype) if x is None else x
    y = as_tensor(encoding.targets.encode(rows.y), program.y_dtype).reshape(-1, *program.row_shape)
    options = encoding.rows.encode(rows._replace(x=None, y=None))
    return options.to(program.dtype)._replace(x=x, y=y)


def as_tensor(values: Any, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(values).to(dtype).contiguous()
    if tensor.isinf().any():
        raise ValueError("The data overflow single precision. Rescale them, or standardize them.")
    return tensor


def _usable(model: Any, rows: Rows, options: RowEncoding) -> tuple[Rows, RowEncoding]:
    """Return the rows that `model` can learn from, and the options with the weights' unit."""
    are_unequal = rows.weight is not None and len(pd.unique(rows.weight)) > 1
    options = replace(options, rows_given=rows.rows * are_unequal)
    likelihood = getattr(model, "likelihood", None)
    rows = options.usable(rows, gaps=bool(by_task(likelihood)))
    noise = getattr(likelihood, "noise", None)
    return rows, options.learned(rows, has_fixed_noise=isinstance(noise, int | float | tuple))


def _check_options(program: Program, data: Rows, targets: Targets) -> None:
    program.likelihood.check_rows(data, targets)
    if data.censored is not None or data.precision is not None:  # The distribution may refuse them.
        outputs = program.outputs(data.x.new_zeros(1, program.dim), data.x[:2])
        program.log_likelihoods(outputs, data.take(slice(2)))


def _validation(problem: Problem, how: Preparation) -> Validation:
    if isinstance(given := scalar(how.validation), float) and 0 < given < 1:
        return Validation(given, shuffle=how.shuffle)
    if not is_pair(given):
        raise ValueError(f"Got validation={given!r}; expected a fraction such as 0.2, or (X, y).")
    rows = held_out(problem.adapter, problem.encoding, given, "validation")
    rows = encoded(problem.program, problem.encoding, rows)
    _check_options(problem.program, rows, problem.encoding.targets)
    return Validation(given=rows, shuffle=how.shuffle)
