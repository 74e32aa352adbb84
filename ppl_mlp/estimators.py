"""scikit-learn estimators, for pipelines, searches and cross-validation."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp.encoding.options import WeightType
from ppl_mlp.fitting.fit import fit
from ppl_mlp.inference.method import Method
from ppl_mlp.models.mlp import MLP
from ppl_mlp.rows import FOR_PREDICTIONS, FOR_SCORES, Rows, with_row_options
from ppl_mlp.rows.alignment import refuse_reordered
from ppl_mlp.rows.frames import unwrapped
from ppl_mlp.rows.weighted import are_counts

__all__ = ["BayesianMLPClassifier", "BayesianMLPRegressor"]

_FOR_REGRESSION = tuple(name for name in FOR_SCORES if name != "weights")
_OFFSET = {"offset": True}
"""Under metadata routing the estimators ask for row options, since ignoring one is never meant."""


@dataclass(eq=False, repr=False)
class _BayesianMLP(BaseEstimator):
    _task: ClassVar[str]

    hidden: Any = "auto"
    _: KW_ONLY
    activation: str = "tanh"
    prior: Any = "hierarchical"
    likelihood: Any = "auto"
    skip: Any = "auto"
    method: Method | str = "auto"
    weight_type: WeightType = "auto"
    standardize: bool = True
    validation: float = 0.2
    device: str = "cpu"
    random_state: int | np.random.RandomState | None = 0

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _inputs(self, X: Any, *, reset: bool) -> Any:
        """Validate `X`. A DataFrame is not converted, so it keeps its categories and dates."""
        X = unwrapped(X)
        whole = isinstance(X, pd.DataFrame)
        return validate_data(
            self, X, reset=reset, skip_check_array=whole, ensure_all_finite="allow-nan"
        )

    def _targets(self, y: Any) -> NDArray[Any]:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        dtype = "numeric" if self._task == "regression" else None
        return check_array(unwrapped(y), ensure_2d=False, dtype=dtype, input_name="y")

    def _fit(self, X: Any, y: Any, given: Any, sample_weight: Any, **rows: Any) -> Self:
        """Fit the targets `y`, which were checked and converted from those `given`."""
        X = self._inputs(X, reset=True)
        y = _indexed_as(given, y, X)
        check_consistent_length(X, y)
        if len(y) < 2:
            raise ValueError("Got 1 sample; a fit needs at least 2.")
        if sample_weight is not None and not isinstance(sample_weight, str):
            checked = check_array(
                unwrapped(sample_weight), ensure_2d=False, ensure_non_negative=True
            )
            sample_weight = _indexed_as(sample_weight, column_or_1d(checked), X)
            check_consistent_length(X, sample_weight)
        weight_type = "auto" if sample_weight is None else self.weight_type
        is_plain = isinstance(X, np.ndarray) and all(value is None for value in rows.values())
        are_copies = sample_weight is None or weight_type == "frequency"
        if is_plain and (are_copies or (weight_type == "auto" and are_counts(sample_weight))):
            X, y, sample_weight = _merged(X, y, sample_weight)
        model = MLP(
            self.hidden,
            activation=self.activation,
            prior=self.prior,
            likelihood=self._task if self.likelihood == "auto" else self.likelihood,
            skip=self.skip,
        )
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        self.posterior_ = fit(
            model,
            X,
            y,
            method=self.method,
            weights=sample_weight,
            weight_type=weight_type,
            **rows,
            seed=seed,
            standardize=self.standardize,
            validation=self.validation,
            device=self.device,
            progress=False,
        )
        return self

    def _predict(self, X: Any, **rows: Any) -> Any:
        check_is_fitted(self)
        return self.posterior_.predict(self._inputs(X, reset=False), **rows)

    def _row_values(self, X: Any, **given: Any) -> Rows:
        """Read the options of rows to score: as given, or else from a column that the fit named."""
        encoding = self.posterior_._of_table.encoding
        named = encoding.rows.named
        given = {k: unwrapped(v) for k, v in given.items() if v is not None or k in named}
        return encoding.read(self._inputs(X, reset=False), **given) if given else Rows()


class BayesianMLPRegressor(RegressorMixin, _BayesianMLP):
    """The options are those of `MLP` and `fit`, with `random_state` for the seed.

    Attributes:
        posterior_: The `Posterior`, for its diagnosis, its intervals and saving.
    """

    _task = "regression"
    __metadata_request__fit = __metadata_request__score = dict.fromkeys(_FOR_REGRESSION, True)
    __metadata_request__predict = dict.fromkeys(FOR_PREDICTIONS, True)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @with_row_options(*_FOR_REGRESSION)
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **rows: Any) -> Self:
        """Fit, with `sample_weight` as `ppl_mlp.fit`'s `weights`, and its other row options."""
        return self._fit(X, self._targets(y).astype(float), y, sample_weight, **rows)

    @with_row_options(*FOR_PREDICTIONS)
    def predict(self, X: Any, return_std: bool = False, **rows: Any) -> Any:
        """Return the predictive mean and, with `return_std`, the sd of a new observation."""
        prediction = self._predict(X, **rows)
        return (prediction.mean, prediction.std) if return_std else prediction.mean

    @with_row_options(*_FOR_REGRESSION)
    def score(self, X: Any, y: Any, sample_weight: Any = None, **given: Any) -> float:
        """Return R². The options are `fit`'s, and a column that the fit named is read again.

        A censored row's error is how far the prediction falls short of its bound.
        """
        predicted = self.predict(X, **{name: given[name] for name in FOR_PREDICTIONS})
        censored = given["censored"]
        refuse_reordered(X, y=y, sample_weight=sample_weight, censored=censored)
        rows = self._row_values(X, weights=sample_weight, censored=censored)
        if rows.censored is None and "censored" in self.posterior_._of_table.encoding.rows.columns:
            warn(
                "The fit had censored rows, but `score` was not told which of these are, so it "
                "takes every y as observed. Pass censored=, or name a column of X in the fit.",
                DataWarning,
            )
        if rows.censored is None or not rows.censored.any():
            return float(r2_score(y, predicted, sample_weight=rows.weight))
        if predicted.ndim > 1:
            raise ValueError("`censored` needs a single numeric target; leave it out.")
        check_consistent_length(y, predicted)
        return _censored_r2(column_or_1d(self._targets(y)).astype(float), predicted, rows)


class BayesianMLPClassifier(ClassifierMixin, _BayesianMLP):
    """The options are those of `MLP` and `fit`, with `random_state` for the seed.

    Attributes:
        classes_: The label of each column of `predict_proba`.
        posterior_: The `Posterior`, for its diagnosis, its uncertainty and saving.
    """

    _task = "classification"
    __metadata_request__fit = __metadata_request__score = _OFFSET
    __metadata_request__predict = __metadata_request__predict_proba = _OFFSET

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> Self:
        """Fit, with `sample_weight` as `ppl_mlp.fit`'s `weights`. An ordered `y` is ordinal."""
        given, dtype = y, getattr(y, "dtype", None)
        y = column_or_1d(self._targets(y), warn=True)
        check_classification_targets(y)
        self.classes_, counts = np.unique(y, return_counts=True)
        if len(self.classes_) < 2:
            raise ValueError("y holds one class; classification needs at least two.")
        if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
            y = pd.Categorical(y, dtype=dtype).remove_unused_categories()
        self._fit(X, y, given, sample_weight, offset=offset)
        # The fit merges spellings of a label. `_places` finds each one's commonest in `classes_`.
        targets: Any = self.posterior_._of_table.encoding.targets
        order = np.argsort(counts, kind="stable")
        codes = targets.codes(self.classes_[order])
        self._places = np.full(len(targets.classes), -1)
        self._places[codes[codes >= 0]] = order[codes >= 0]
        return self

    def predict(self, X: Any, *, offset: Any = None) -> NDArray[Any]:
        prediction = self._predict(X, offset=offset)
        places = pd.Index(prediction.classes).get_indexer(pd.Index(prediction.labels))
        return self.classes_[self._places[places]]

    def predict_proba(self, X: Any, *, offset: Any = None) -> NDArray[Any]:
        prediction = self._predict(X, offset=offset)
        probs = np.zeros((len(prediction), len(self.classes_)))
        known = self._places >= 0
        probs[:, self._places[known]] = prediction.probs[:, known]
        return probs

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Return the accuracy. A column that the fit named is read again."""
        predicted = self.predict(X, offset=offset)
        refuse_reordered(X, y=y, sample_weight=sample_weight)
        weight = self._row_values(X, weights=sample_weight).weight
        return float(accuracy_score(y, predicted, sample_weight=weight))


def _indexed_as(given: Any, values: Any, X: Any) -> Any:
    """Put the index of `given` back on its checked `values`, for `fit` to compare with X's."""
    if not (isinstance(X, pd.DataFrame) and isinstance(given, pd.Series | pd.DataFrame)):
        return values
    return (pd.Series if values.ndim == 1 else pd.DataFrame)(values, index=given.index)


def _censored_r2(y: NDArray[Any], predicted: NDArray[Any], rows: Rows) -> float:
    """Return 1 less the squared error over the best constant's. Beyond a bound there is none."""

    def error(values: Any) -> float:
        residuals = np.where(rows.censored * (values - y) > 0, 0.0, values - y)
        return float(np.average(residuals**2, weights=rows.weight))

    best = minimize_scalar(lambda t: error(y.min() + t * np.ptp(y)), bounds=(0, 1)).fun
    # As in `r2_score`, the score is 1 or 0 where a constant makes no error.
    return 1 - error(predicted) / best if best else float(not error(predicted))


def _merged(X: NDArray[Any], y: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Sort weighted rows, and merge equal ones.

    scikit-learn asks that a weight of 2 and a repeated row give the very same fit, and sampling
    would magnify any difference in rounding.
    """
    codes = pd.DataFrame(y).apply(lambda column: pd.factorize(column, sort=True)[0])
    _, first, places = np.unique(
        np.column_stack([X, codes]), axis=0, return_index=True, return_inverse=True
    )
    if weights is None and len(first) == len(X):
        return X, y, None
    return X[first], y[first], np.bincount(places.ravel(), weights).astype(float)
