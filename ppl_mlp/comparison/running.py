"""Running a comparison."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ppl_mlp.analysis.diagnosis import UnreliableFitWarning
from ppl_mlp.comparison import scoring
from ppl_mlp.comparison.result import Comparison
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.data.splits import holdout
from ppl_mlp.data.targets import Labels, SoftLabels
from ppl_mlp.inference.hmc import HMC
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.names import METHODS
from ppl_mlp.inference.nuts import NUTS
from ppl_mlp.inference.pyro_methods import PyroMCMC
from ppl_mlp.inference.sampler import Sampler
from ppl_mlp.problem import Problem, examples_for, prepare
from ppl_mlp.running import Gradient, RunOptions, run
from ppl_mlp.settings import unknown
from ppl_mlp.target.program import Model
from ppl_mlp.tuning import Grow, Search, tuned
from ppl_mlp.until import Until

DEFAULT_METHODS = ("map", "laplace", "svi", "nuts", "mclmc")

Examples = tuple[pd.DataFrame, pd.DataFrame]


def compare(
    model: Model | Mapping[str, Model],
    X: Any,
    y: Any,
    *,
    methods: Sequence[Method | str] | Mapping[str, Method | str] = DEFAULT_METHODS,
    test: float | tuple[Any, Any] = 0.2,
    groups: Any = None,
    shuffle: bool = True,
    reference: str | None = "auto",
    seed: int = 0,
    standardize: bool = True,
    whiten: bool = False,
    squash: bool = False,
    validation: float | tuple[Any, Any] = 0.2,
    tune: Search | Grow | None = None,
    until: Until | None = None,
    device: str = "cpu",
    gradient: Gradient = "auto",
    progress: bool = True,
) -> Comparison:
    """Fit every method on the same training rows, and score it on the same test rows.

    Args:
        model: As in `fit`, or ``{label: model}`` for several.
        methods: Settings or names, or ``{label: method}``, so that one method can appear twice.
        test: The fraction of the rows to hold out, or ``(X_test, y_test)``.
        groups: A label for each row. Rows of one group stay on one side of the split.
        shuffle: With False, the last rows are the test, which keeps time order.
        reference: The label of the method that the others' distance is measured from, or None.
            ``"auto"`` takes NUTS, else HMC, else another sampler.
        seed: Of the split and of every fit.

    The other options are `fit`'s; `until` applies to each sampler, and `tune` chooses one
    model for all the methods.
    A method that fails gets a row that says why.
    """
    options = RunOptions(seed, device, gradient, progress, until)
    labelled = _label_methods(methods)
    reference = _choose_reference(reference, labelled)
    models = dict(model) if isinstance(model, Mapping) else {"": model}
    if not models:
        raise ValueError("Got no models; give at least one.")
    first = next(iter(models.values()))
    training, testing = _split(first, examples_for(first, X, y), test, groups, shuffle, seed)
    scored = testing[1].notna().any(axis="columns").to_numpy()
    testing = testing[0][scored], testing[1][scored]
    problems = {
        name: prepare(
            each,
            *training,
            standardize=standardize,
            whiten=whiten,
            squash=squash,
            validation=validation,
        )
        for name, each in models.items()
    }
    for problem in problems.values():
        problem.encoding.inputs.encode(testing[0])
        problem.encoding.targets.encode(testing[1])

    entries: list[Entry] = []
    for name, problem in problems.items():
        problem = tuned(problem, tune, next(iter(labelled.values())), options)
        found = {
            label: _attempt(problem, method, options, f"{name}/{label}" if name else label, testing)
            for label, method in labelled.items()
        }
        if reference is not None:
            scoring.add_distances(found.values(), found[reference], testing[0])
        entries += found.values()
    comparison = Comparison.of(entries, len(training[0]), len(testing[0]), seed)
    verdicts = comparison.table["verdict"]
    if doubtful := verdicts.index[verdicts.isin(["failed", "unreliable"])].tolist():
        message = f"Do not trust these fits: {', '.join(doubtful)}. The comparison says why."
        warnings.warn(message, UnreliableFitWarning, stacklevel=2)
    return comparison


def _attempt(
    problem: Problem, method: Method, options: RunOptions, label: str, testing: Examples
) -> Entry:
    try:
        return scoring.score(label, run(problem, method, options, label), *testing)
    except Exception as error:  # One method's failure must not cost the others' results.
        return Entry(label, method, error=f"{type(error).__name__}: {error}")


def _label_methods(methods: Any) -> dict[str, Method]:
    if isinstance(methods, Mapping):
        labelled = {str(label): METHODS.parse(method) for label, method in methods.items()}
    else:
        listed = [methods] if isinstance(methods, str | Method) else list(methods)
        labelled = {METHODS.name_of(method): method for method in map(METHODS.parse, listed)}
        if len(labelled) < len(listed):
            raise ValueError(
                'A method appears twice; label them, as in {"short": ..., "long": ...}.'
            )
    if not labelled:
        raise ValueError(f"Got no methods; choose from: {', '.join(METHODS.classes)}.")
    return labelled


def _choose_reference(reference: str | None, methods: Mapping[str, Method]) -> str | None:
    if reference == "auto":
        kinds = (NUTS, HMC, PyroMCMC, Sampler)
        found = (label for kind in kinds for label, m in methods.items() if isinstance(m, kind))
        return next(found, None)
    if reference is not None and reference not in methods:
        raise ValueError(unknown("reference", reference, methods))
    return reference


def _split(
    model: Model, examples: Examples, test: Any, groups: Any, shuffle: bool, seed: int
) -> tuple[Examples, Examples]:
    inputs, targets = examples
    if isinstance(test, tuple | list) and len(test) == 2:
        if groups is not None:
            raise ValueError("Got both groups and test rows; groups apply to a test fraction only.")
        return examples, examples_for(model, *test)
    if not (isinstance(test, float) and 0 < test < 1):
        raise ValueError(
            f"Got test={test!r}; expected a fraction such as 0.2, or (X_test, y_test)."
        )
    code = prepare(model, *examples).encoding.targets
    classify = isinstance(code, Labels) and not isinstance(code, SoftLabels)
    classes = targets.iloc[:, 0] if classify else None
    train, held = holdout(len(inputs), test, seed, shuffle=shuffle, groups=groups, classes=classes)
    return (inputs.iloc[train], targets.iloc[train]), (inputs.iloc[held], targets.iloc[held])
