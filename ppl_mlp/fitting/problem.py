"""A user's model and data, checked and encoded, ready for any method."""

import inspect
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp.analysis.diagnosis import Diagnosis, diagnose
from ppl_mlp.analysis.mixing import stuck_chains
from ppl_mlp.analysis.probes import probe
from ppl_mlp.data.account import account
from ppl_mlp.data.batch import Batch
from ppl_mlp.data.checks import Examples, Floats, as_examples
from ppl_mlp.data.encoding import Encoding, Inputs
from ppl_mlp.data.extent import Extent
from ppl_mlp.data.outliers import WildCells, describe_wild, wild_cells
from ppl_mlp.data.rows import RowOptions, WeightType, scalar
from ppl_mlp.data.shaped import ShapedInputs, flattened, numbers_of, row_shape
from ppl_mlp.data.sketch import Sketch
from ppl_mlp.data.splits import codes
from ppl_mlp.data.tables.values import ParseOptions
from ppl_mlp.data.targets import (
    Amounts,
    Counts,
    Numbers,
    Positives,
    Targets,
    TaskColumns,
    describe_impossible,
    impossible,
    with_merged_labels,
)
from ppl_mlp.data.weighted import as_counts, ranked
from ppl_mlp.density import FunctionProgram, NetworkProgram, Program, Target, program_of
from ppl_mlp.density.program import TRACED_ROWS, Model
from ppl_mlp.density.target import Start
from ppl_mlp.density.validation import Validation
from ppl_mlp.fitting import modules
from ppl_mlp.fitting.positions import layout_for
from ppl_mlp.fitting.row_options import check_row_options, check_trials, with_weight_unit
from ppl_mlp.fitting.structure import describe_structure, with_first_stage, with_structure
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.results import Approximation
from ppl_mlp.models import defaults, likelihoods
from ppl_mlp.models.flat_module import FLAT, FlatModule
from ppl_mlp.models.mlp import MLP
from ppl_mlp.models.network import Network, is_pretrained, unfrozen
from ppl_mlp.models.priors import LearnedScales
from ppl_mlp.models.resolved import NeuralModel
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction.state import FitState

_FEWEST_KEPT = 0.6
"""A warm start warns under this share of the earlier rows. A sliding window keeps more."""


@dataclass(frozen=True, eq=False)
class Problem:
    model: Model
    """This is the model as the user should see it: resolved, and in their units."""
    program: Program
    encoding: Encoding
    data: Batch
    extent: Extent
    account: str
    inputs: pd.DataFrame
    targets: pd.DataFrame
    """These are the user's own rows behind `data`."""
    reasons: tuple[str, ...] = ()
    """There is one for each likelihood that was chosen because no training target is negative."""
    validation: Validation = Validation()
    start: Start | None = None
    tuning: pd.DataFrame | None = None
    """This table scores the candidates that `model` was chosen from."""

    def target(self) -> Target:
        return Target(self.program, self.data, self.validation, self.start)

    def state(self, found: Approximation, path: str) -> FitState:
        known = self.program, self.encoding, found, self.data, self.extent
        return FitState(*known, fused=path == "fused")

    def diagnose(self, state: Any, method: Method) -> Diagnosis:
        return diagnose(state, method)

    def changed(self, **fields: Any) -> Self:
        """Return a problem with the same data, and an `MLP` whose `fields` are replaced."""
        assert isinstance(self.model, MLP) and isinstance(self.program.model, MLP)
        program = NetworkProgram(replace(self.program.model, **fields), self.data.x)
        return replace(self, model=replace(self.model, **fields), program=program)


def examples_for(model: Any, X: Any, y: Any, **extras: Any) -> tuple[Examples, Any]:
    """Return the rows that `model` can learn from, and a mask of them among those given."""
    gaps = isinstance(getattr(model, "likelihood", None), likelihoods.Tasks)
    if not is_pretrained(model):
        if isinstance(model, Network) and len(getattr(X, "shape", ())) > 2:
            raise ValueError(
                f"X has shape {tuple(X.shape)}; expected rows by columns. For the module to get "
                "rows in their own shape, use Network(module, pretrained=True)."
            )
        return as_examples(X, y, gaps=gaps, **extras)
    examples, kept = as_examples(frame := flattened(X), y, gaps=gaps, **extras)
    examples.inputs.attrs = frame.attrs
    return examples, kept


def prepare(
    model: Any,
    X: Any,
    y: Any,
    *,
    standardize: bool = True,
    whiten: bool = False,
    squash: bool = False,
    validation: Any = 0.2,
    shuffle: bool = True,
    left_out: Mapping[Hashable, str] | None = None,
    parse_options: ParseOptions = ParseOptions(),
    weight_type: WeightType = "frequency",
    **extras: Any,
) -> Problem:
    if isinstance(model, type) or not callable(model):
        raise ValueError(
            f"Got {model!r} as the model; expected MLP(...) or a function model(x, y=None)."
        )
    if isinstance(model, torch.nn.Module) and not _takes_targets(model):
        raise ValueError(
            f"Got a {type(model).__name__} whose forward takes no targets. Give it a prior and a "
            "likelihood with Network(module), or write forward(self, x, y=None) as a Pyro model."
        )
    examples, kept = examples_for(model, X, y, **extras)
    options = with_weight_unit(RowOptions.of(extras, weight_type), examples.extras, model)
    rows = options.values(examples.extras)
    examples = examples._replace(targets=with_merged_labels(examples.targets, rows.weight))
    inputs, targets, _ = examples
    reading, notes = FLAT, list[str]()
    if isinstance(model, Network):
        model = replace(model)  # Its module may have been trained or frozen since an earlier fit.
    if is_pretrained(model):
        if whiten or squash:
            raise ValueError("A pretrained module gets X as it is; leave whiten and squash out.")
        own = inputs.drop(columns=list(options.named.values())) if options.named else inputs
        standardize, reading, values = False, modules.reading_of(model, own), numbers_of(own)
        notes.append("Methods start from the module's weights, and X and y go in as they are")
    if reading.shape is None:
        scaling = {"standardize": standardize, "whiten": whiten, "squash": squash}
        parse_options = ParseOptions.of(parse_options, X)
        input_code, unscaled, wild = _learn_columns(
            model, examples, options, left_out, parse_options, scaling
        )
        if isinstance(model, MLP):
            model, input_code = with_structure(model, input_code, unscaled, targets, rows.weight)
        values = scaled = input_code.scaled(unscaled)
    elif options.named:
        raise ValueError(f"This module reads whole rows; give {min(options.named)} as an array.")
    if isinstance(model, Network):
        flat, note = modules.flat_module(model, reading, values)
        scaled, notes = flat.features(values), [*notes, note] if note else notes
        if reading.shape is not None:
            input_code, unscaled = ShapedInputs(shape=row_shape(inputs), frozen=flat), scaled
            wild = _wild(input_code, unscaled, targets, rows.weight)
        elif flat.is_split:
            input_code = replace(input_code, frozen=flat)
        if model.pretrained:
            model = modules.with_its_classes(model, flat, _tensor(scaled[:2], flat.dtype), targets)
    guessed = isinstance(model, NeuralModel) and model.likelihood == "auto" and rows.trials is None
    program: Program
    reasons: tuple[str, ...] = ()
    if isinstance(model, MLP | Network):
        x = _tensor(scaled, model._dtype)
        if isinstance(model, MLP):
            categories = input_code.categories
            model, reasons = model._resolve(scaled, targets, categories, rows, options.columns)
        else:
            model, reasons = model._resolve(scaled, targets, rows, options.columns)
        likelihood, target_code = model.likelihood.encoding(targets, standardize, rows)
        wild = _among_numbers(wild, target_code, targets, rows.weight)
        if wild.targets.any():
            likelihood, target_code = model.likelihood.encoding(
                _ordinary(targets, wild, rows.weight), standardize, rows
            )
        inner = replace(model, likelihood=likelihood.allowing(targets))
        if isinstance(inner, Network):
            program = program_of(replace(inner, module=flat), x)
            # A sigmoid is a fair last step for the mean of targets that are left as they are.
            if standardize or not isinstance(likelihood, likelihoods.LocationScale):
                modules.refuse_probabilities(flat, x[:TRACED_ROWS])
            if isinstance(inner.module, FlatModule):
                model = replace(cast(Network, model), module=flat.module)
        else:
            program = program_of(inner, x)
        options = replace(options, unit=likelihood.output_unit(target_code))
    else:
        x = _tensor(scaled, FunctionProgram.precision(model, torch.from_numpy(scaled)))
        program = FunctionProgram(model, x)
        target_code = program.encoding(targets)
        wild = _among_numbers(wild, target_code, targets, rows.weight)
    encoding = Encoding(input_code, target_code, options)
    data = _batch(program, encoding, examples, x)
    hint = defaults.hint(targets, target_code) if guessed else ""
    told = account(
        encoding,
        len(x),
        int((~kept).sum()),
        hint=hint,
        reasons=(*reasons, *describe_structure(model, input_code), *notes),
        own_code=not isinstance(model, MLP),
    )
    extent = _extent(encoding, examples, unscaled, wild, data)
    problem = _checked(
        Problem(model, program, encoding, data, extent, told, inputs, targets, reasons),
        validation,
        shuffle,
    )
    _warn_of(wild, examples, unscaled, encoding, pulled_in=standardize)
    return problem


def _learn_columns(
    model: Any,
    examples: Examples,
    options: RowOptions,
    left_out: Mapping[Hashable, str] | None,
    parse_options: ParseOptions,
    scaling: Mapping[str, Any],
) -> tuple[Inputs, Floats, WildCells]:
    """Learn the encoding of a table's columns, and return what `Inputs.learn` does."""
    targets, weight = examples.targets, options.values(examples.extras).weight
    has_scales = isinstance(model, MLP) and isinstance(model.prior, LearnedScales)
    # A function may read its columns by position, and may want a constant or an index.
    code, unscaled, wild = Inputs.learn(
        examples.inputs,
        targets=targets,
        weight=weight,
        keep_numbers=not isinstance(model, MLP),
        groups=has_scales and not scaling["whiten"],
        linear=model.linear if isinstance(model, MLP) else (),
        monotone=dict(model.monotone) if isinstance(model, MLP) else (),
        reserved={name: f"the {option}" for option, name in options.named.items()},
        left_out=left_out,
        parse_options=parse_options,
        **scaling,
    )
    if not isinstance(model, MLP):
        code = replace(code, layout=layout_for(model, code, unscaled, options.named.values()))
        if code.names != replace(code, layout="adjacent").names:
            return code.with_scaling(code.arranged(unscaled), targets, weight, **scaling)
    return code, unscaled, wild


def _wild(code: Inputs, unscaled: Floats, targets: pd.DataFrame, weight: Any) -> WildCells:
    """Find the wild cells. A pixel or a module's feature is never one."""
    return WildCells.find(
        unscaled, code.indicators | isinstance(code, ShapedInputs), targets, weight
    )


def warn_of_rescaling(models: Iterable[Model], standardize: bool | None) -> None:
    """Warn if a user's function is among the `models`, and `standardize` was left to default.

    Warn too if it was asked for, and a pretrained module does without.
    """
    models = list(models)
    if standardize and any(map(is_pretrained, models)):
        warn(
            "standardize=True does not apply to a pretrained module, which gets X and y as they "
            "are. Rescale them as they were for its training.",
            DataWarning,
        )
    if standardize is None and not all(isinstance(model, NeuralModel) for model in models):
        warn(
            "Your function gets standardised inputs, so its coefficients and priors are per sd of "
            "each column, around its mean. Pass standardize=False to keep the units of X, or "
            "standardize=True to confirm this.",
            DataWarning,
        )


def _is_open(given: Any) -> bool:
    return any(each in likelihoods.OPEN for each in getattr(given, "likelihoods", [given]))


def _leaves_open(given: Any, earlier: Any) -> bool:
    """Say whether `given` differs from `earlier` only in options that it leaves to the data."""
    if given == earlier or given in likelihoods.OPEN:
        return True
    if isinstance(given, likelihoods.Tasks) and isinstance(earlier, likelihoods.Tasks):
        same = set(given.columns) == set(earlier.columns)
        return same and all(_leaves_open(given[name], earlier[name]) for name in given.columns)
    if type(given) is not type(earlier) or not is_dataclass(given):
        return False
    is_likelihood = isinstance(given, likelihoods.Likelihood)
    pairs = [(f, getattr(given, f.name), getattr(earlier, f.name)) for f in fields(given)]
    return all(
        _leaves_open(own, other) or (is_likelihood and own is None and f.name != "df")
        for f, own, other in pairs
        if f.compare
    )


def _extent(
    encoding: Encoding, examples: Examples, unscaled: Any, wild: WildCells, data: Batch
) -> Extent:
    weight = encoding.rows.values(examples.extras).weight
    extent = Extent.of(unscaled, encoding.inputs.indicators, wild.inputs, weight)
    extent = replace(extent, sketch=Sketch.of(*_sketched(encoding, unscaled, data)))
    if not isinstance(encoding.targets, Numbers) or examples.targets.shape[1] > 1:
        return extent
    y = examples.targets.to_numpy(float)[~wild.targets]
    return replace(extent, targets=(float(y.min()), float(y.max())))


def _sketched(encoding: Encoding, unscaled: Floats, data: Batch) -> tuple[Floats, Floats]:
    """Leave out a frozen module's features, whose rounding depends on the neighbouring rows."""
    return unscaled[:, :0] if isinstance(
        encoding.inputs, ShapedInputs
    ) else unscaled, data.y.numpy()


def _warn_if_forgetting(earlier: Extent | None, x: Floats, y: Floats) -> None:
    if earlier and earlier.sketch and (share := earlier.sketch.share_in(x, y)) < _FEWEST_KEPT:
        warn(
            f"These rows hold only about {share:.0%} of the {earlier.sketch.rows:,} that `start` "
            "was fitted to. It sets the starting point, not the prior, so the new fit forgets the "
            "rest. Unless they are here, rounded or grouped, pass them together with the new ones.",
            DataWarning,
        )


def _takes_targets(module: torch.nn.Module) -> bool:
    parameters = inspect.signature(module.forward).parameters.values()
    return len(parameters) > 1 or any(each.kind == each.VAR_POSITIONAL for each in parameters)


def resume(
    earlier: Posterior,
    model: Any,
    X: Any,
    y: Any,
    validation: Any,
    shuffle: bool,
    weight_type: WeightType = "frequency",
    **extras: Any,
) -> Problem:
    """Encode new rows with an `earlier` fit's model and units, to warm-start from that fit."""
    if not isinstance(earlier, Posterior):
        raise ValueError(f"Got start={earlier!r}; expected the Posterior of an earlier fit.")
    examples, kept = examples_for(earlier.model, X, y, **extras)
    options = with_weight_unit(RowOptions.of(extras, weight_type), examples.extras, earlier.model)
    if not _leaves_open(model, earlier.model):
        raise ValueError("`start` is a fit of another model; pass start.model as the model.")
    state = earlier._of_table
    program, encoding, found = state.program, state.encoding, state.approximation
    inferred = list(program.model._flat.given) if isinstance(program.model, Network) else []
    if isinstance(model, Network) and unfrozen(model.module) != inferred:
        raise ValueError(
            "`start` inferred other parameters than those of the module that have requires_grad. "
            "Freeze the same ones, or leave `start` out."
        )
    cells = impossible(encoding.targets, examples.targets)
    if cells.any() and isinstance(model, NeuralModel) and _is_open(model.likelihood):
        warn(
            f"{describe_impossible(encoding.targets, examples.targets, cells)}, as `start` chose "
            "from its own rows. So this fit starts afresh. Name a likelihood to keep it fixed.",
            DataWarning,
        )
        rescales = encoding.inputs.scaling.rescales
        return prepare(
            model,
            X,
            y,
            standardize=rescales,
            validation=validation,
            shuffle=shuffle,
            weight_type=weight_type,
            **extras,
        )
    if isinstance(scaled := program.model, MLP | Network):
        allowing = cast(likelihoods.Likelihood, scaled.likelihood).allowing(examples.targets)
        if allowing is not scaled.likelihood:
            program = program_of(replace(scaled, likelihood=allowing), program.example)
    encoding = replace(encoding, rows=replace(options, unit=encoding.rows.unit))
    unscaled = encoding.inputs.unscaled(examples.inputs)
    weight = encoding.rows.values(examples.extras).weight
    if isinstance(program.model, MLP) and encoding.inputs.first_stage:  # It must suit these rows.
        inputs = with_first_stage(program.model, encoding.inputs, unscaled, weight)
        encoding = replace(encoding, inputs=inputs)
    data = _batch(program, encoding, examples)
    _warn_if_forgetting(state.extent, *_sketched(encoding, unscaled, data))
    positions = found.typical()
    if found.kind == "chains" and state.data.rows:
        positions = positions[~stuck_chains(probe(state))]
    start = Start(positions, True, getattr(found, "sd", None), found.kl_weight)
    told = account(
        encoding,
        data.rows,
        int((~kept).sum()),
        reasons=tuple(describe_structure(earlier.model, encoding.inputs)),
        own_code=not isinstance(earlier.model, MLP),
    )
    wild = _wild(encoding.inputs, unscaled, examples.targets, weight)
    wild = _among_numbers(wild, encoding.targets, examples.targets, weight)
    _warn_of(wild, examples, unscaled, encoding, pulled_in=False)
    extent = _extent(encoding, examples, unscaled, wild, data)
    problem = Problem(
        earlier.model, program, encoding, data, extent, told, *examples[:2], start=start
    )
    return _checked(problem, validation, shuffle)


def _among_numbers(
    wild: WildCells, encoding: Targets, targets: pd.DataFrame, weight: Any
) -> WildCells:
    """A class label is never wild, and a count or an amount only if its logarithm is too."""
    cells = wild.targets.copy()
    for i in np.flatnonzero(cells.any(0)).tolist():
        part = (
            encoding.parts[list(encoding.columns).index(targets.columns[i])]
            if isinstance(encoding, TaskColumns)
            else encoding
        )
        if isinstance(part, Counts | Positives | Amounts):
            y = targets.iloc[:, [i]].to_numpy(float, na_value=np.nan)
            cells[:, i] &= wild_cells(np.log(np.where(y > 0, y, np.nan)), weight)[:, 0]
        cells[:, i] &= isinstance(part, Numbers)
    return wild._replace(targets=cells)


def _ordinary(targets: pd.DataFrame, wild: WildCells, weight: Any) -> pd.DataFrame:
    """Return the targets to learn a scale from, with the median in place of wild cells."""
    for i in map(int, np.flatnonzero(wild.targets.any(0))):
        targets, column = targets.copy(), targets.iloc[:, i]
        values = column.to_numpy(float, na_value=np.nan)
        counts = as_counts(weight, len(values)) * ~np.isnan(values)
        middle = column.iloc[ranked(values, (counts.sum() - 1) // 2, counts)]
        targets.isetitem(i, column.mask(wild.targets[:, i], middle).to_numpy())
    return targets


def _warn_of(
    wild: WildCells, examples: Examples, unscaled: Any, encoding: Encoding, *, pulled_in: bool
) -> None:
    rows, targets = examples.inputs.index, examples.targets
    if wild.inputs.any():
        cells = describe_wild(wild.inputs, unscaled, rows, encoding.inputs.names)
        effect = (
            "They are pulled in towards the others" if pulled_in else "They may distort the fit"
        )
        _warn(f"X holds values far from the rest of their column: {cells}. {effect}.")
    if wild.targets.any():
        values = targets.apply(pd.to_numeric, errors="coerce").to_numpy(float, na_value=np.nan)
        cells = describe_wild(wild.targets, values, rows, targets.columns.tolist())
        _warn(
            f"y holds values far from the rest: {cells}. Only heavy-tailed noise, as under "
            'likelihood="student_t", keeps them from distorting the fit.'
        )


def _warn(message: str) -> None:
    remedy = "If they are mistakes, correct them or make them NaN."
    warn(f"{message} {remedy}", DataWarning)


def given_rows(problem: Problem, pair: Any, role: str) -> Examples:
    """Return held-out ``(X, y)``, with the per-row options that its named columns give.

    Rows are left out if the training rows chose a likelihood that cannot give their targets.
    """
    options, inputs = problem.encoding.rows, problem.encoding.inputs
    optional = {"weights"} - options.neutral.keys()
    for option in options.columns.keys() - options.named.keys() - optional:
        raise ValueError(
            f"The {role} rows need their own {option}. Make it a column of X, and name that."
        )
    X = inputs.table(pair[0]) if options.named else pair[0]
    examples, code = examples_for(problem.model, X, pair[1], **options.named)[0], problem.encoding
    if problem.reasons and (cells := impossible(code.targets, examples.targets)).any():
        fault = describe_impossible(code.targets, examples.targets, cells)
        remedy = 'To allow any number, set likelihood="heteroscedastic".'
        if cells.any(1).all():
            raise ValueError(f"No {role} row can be scored: {fault}. {remedy}")
        warn(
            f"In the {role} rows, {fault}, as the training rows suggested. Such rows are left out: "
            f"{cells.any(1).sum()} of {len(cells)}. {remedy}",
            DataWarning,
        )
        return examples.take(np.flatnonzero(~cells.any(1)))
    return examples


def _checked(problem: Problem, given: Any, shuffle: bool) -> Problem:
    """Check the rows against the model, and add the validation rows or their fraction."""
    check_row_options(problem.program, problem.data, problem.encoding.targets)
    problem.program.check(problem.data)
    if isinstance(given, tuple | list) and len(given) == 2:
        examples = given_rows(problem, given, "validation")
        rows = _batch(problem.program, problem.encoding, examples)
        check_trials(problem.program, rows)
        return replace(problem, validation=Validation(given=rows, shuffle=shuffle))
    if isinstance(given := scalar(given), float) and 0 < given < 1:
        return replace(problem, validation=Validation(given, shuffle=shuffle))
    raise ValueError(f"Got validation={given!r}; expected a fraction such as 0.2, or (X, y).")


def _batch(program: Program, encoding: Encoding, examples: Examples, x: Any = None) -> Batch:
    """Encode `examples`, whose inputs may be encoded already as `x`."""
    inputs, targets, extras = examples
    x = _tensor(encoding.inputs.encode(inputs), program.dtype) if x is None else x
    y = _tensor(encoding.targets.encode(targets), program.y_dtype).reshape(-1, *program.row_shape)
    group = torch.tensor(codes(extras["groups"])) if "groups" in extras else None
    return Batch(x, y, group, **encoding.per_row(extras, program.dtype))


def _tensor(values: Any, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(values).to(dtype).contiguous()
    if tensor.isinf().any():
        raise ValueError("The data overflow single precision. Rescale them, or standardize them.")
    return tensor
