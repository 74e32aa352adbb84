"""A constant, a linear model and boosted trees, scored as the fits are: is a network worth having?

Each is the mean of five models, one for each fold of the training rows. Its noise is fitted to
their out-of-fold errors, and it has no epistemic uncertainty.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import pyro.distributions as dist
import scipy.stats
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.distributions import Distribution

from ppl_mlp._internal.batching import CHUNK
from ppl_mlp.adapters.base import Problem
from ppl_mlp.comparison.splitting import is_frequency_table
from ppl_mlp.encoding.targets import Targets
from ppl_mlp.likelihoods import Tasks
from ppl_mlp.likelihoods.distributions import Joint, SoftCategorical
from ppl_mlp.likelihoods.observation import ObservationModel
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats
from ppl_mlp.rows.splits import Splitter

_FOLDS, _MOST_COPIES = 5, 20_000
_PENALTIES = np.geomspace(1e-4, 10, 6)
_TREES = (5, 10, 20, 40, 80, 160, 320)
"""The folds choose among these penalties per row, and among these numbers of trees."""

Predict = Callable[[Floats], Floats]
"""Gives a prediction for each candidate setting, as ``(settings, rows, ...)``."""
Kind = Literal["classes", "counts", "numbers"]
Learn = Callable[[Floats, Floats, Floats, Kind], Predict]


def _constant(x: Floats, y: Floats, weight: Floats, kind: Kind) -> Predict:
    values = y[:, None] == np.unique(y) if kind == "classes" else y
    mean = np.average(values, axis=0, weights=weight) + 1e-9 * (kind == "counts")
    return lambda new: np.broadcast_to(mean, (1, len(new), *np.shape(mean)))


def _linear(x: Floats, y: Floats, weight: Floats, kind: Kind) -> Predict:
    from sklearn import linear_model as models

    make = {
        "classes": lambda penalty: models.LogisticRegression(C=1 / (penalty * len(x))),
        "counts": lambda penalty: models.PoissonRegressor(alpha=penalty),
        "numbers": lambda penalty: models.Ridge(penalty * len(x)),
    }[kind]
    fits = [make(penalty).fit(x, y, weight) for penalty in _PENALTIES]
    name = "predict_proba" if kind == "classes" else "predict"
    return lambda new: np.stack([getattr(fit, name)(new) for fit in fits])


def _boosted_trees(x: Floats, y: Floats, weight: Floats, kind: Kind) -> Predict:
    from sklearn import ensemble

    options = {"max_iter": _TREES[-1], "max_depth": 4, "learning_rate": 0.08}
    options |= {"min_samples_leaf": int(np.clip(len(x) // 20, 2, 20)), "early_stopping": False}
    if kind == "classes":
        model = ensemble.HistGradientBoostingClassifier(l2_regularization=1.0, **options)
        staged = model.staged_predict_proba
    else:
        loss = "poisson" if kind == "counts" else "squared_error"
        model = ensemble.HistGradientBoostingRegressor(loss, **options)
        staged = model.staged_predict
    # OpenMP threads busy-wait at every node, which is very slow on a busy machine.
    on_one_thread = threadpool_limits.wrap(1, "openmp")
    on_one_thread(model.fit)(x, y, weight)
    return on_one_thread(
        lambda new: np.stack([p for n, p in enumerate(staged(new), start=1) if n in _TREES])
    )


@dataclass(frozen=True)
class Baseline:
    """Takes the place of a method in a comparison."""

    name: str
    learn: Learn = field(repr=False)
    settings: int = field(repr=False)
    """The number of candidate settings that `learn` predicts for."""

    def fit(self, problem: Problem, seed: int) -> "Fitted":
        data, encoding, program = problem.data, problem.encoding.targets, problem.program
        if data.censored is not None and data.censored.any():
            raise ValueError("The baselines cannot learn from censored rows.")
        if program.is_weighted:
            given = 1.0 if data.weight is None else data.weight
            counted = program.row_weights(data.x, data.y) * given
            data = data._replace(weight=counted).take(counted > 0)
        elif is_frequency_table(problem):  # Its own folds must not hold out whole cells either.
            copies = (data.weight * min(1.0, _MOST_COPIES / data.weight.sum())).ceil()
            places = torch.repeat_interleave(copies.long())
            data = data._replace(weight=data.weight / copies).take(places)
        y = data.y.double().numpy().reshape(data.rows, -1)
        if encoding.is_soft and y.shape[1] > 1:
            y = y.argmax(1)[:, None]
        with torch.no_grad():
            example = program.outputs(program.example.new_zeros(1, program.dim), data.x[:1])
        tasks = program.likelihood.parts(program.distribution(example))
        columns, shuffle = [], problem.validation.shuffle
        for i, column in enumerate(y.T):
            own = encoding.by_column[i][0]
            likelihood, distribution = tasks[min(i, len(tasks) - 1)]
            classes = 0 if own.is_numeric else len(own.classes) or 2
            counts = likelihood.measure(distribution) == "mass"
            kind: Kind = "classes" if classes else "counts" if counts else "numbers"
            targets = torch.from_numpy(column)
            batch = data._replace(y=targets).take(~targets.isnan())
            columns.append(_fit_column(self, batch, kind, classes, shuffle, seed))
        return Fitted(columns, encoding)


BASELINES = (
    Baseline("constant", _constant, 1),
    Baseline("linear", _linear, len(_PENALTIES)),
    Baseline("boosted_trees", _boosted_trees, len(_TREES)),
)


class _Column(NamedTuple):
    predict: Callable[[Floats], Tensor]
    family: Callable[..., Distribution]
    options: dict[str, float]
    """The family's other parameters."""


def _features(batch: Rows) -> Floats:
    """An offset, or the log of the trials, is one more input, whose effect has to be learned."""
    columns = [batch.x] if batch.offset is None else [batch.x, batch.offset[:, None]]
    if batch.trials is not None:
        columns.append(batch.trials.log()[:, None])
    return torch.cat([each.double() for each in columns], dim=1).numpy()


def _fit_column(
    baseline: Baseline, batch: Rows, kind: Kind, classes: int, shuffle: bool, seed: int
) -> _Column:
    x, y, given = _features(batch), batch.y.numpy(), batch.weight
    given = given if batch.precision is None else batch.precision
    weight = np.ones(len(y)) if given is None else (given / given.mean()).numpy()
    y = y.round().astype(int) if classes else y
    groups = None if batch.group is None else batch.group.numpy()
    units = len(y) if groups is None else len(np.unique(groups))
    splitter = Splitter(len(y), shuffle, groups, y if classes else None)
    folds = splitter.folds(max(2, min(_FOLDS, units - 1)), seed)
    models, each = [], []
    for train, rows in folds:
        with warnings.catch_warnings(action="ignore"):  # The weakest penalty may not converge.
            models.append(_learned(baseline, x[train], y[train], weight[train], kind, classes))
        each.append(models[-1](x[rows]))
    held, guesses = np.concatenate([rows for _, rows in folds]), np.concatenate(each, axis=1)
    y, weight = y[held], weight[held]
    losses = -np.log(guesses[:, np.arange(len(y)), y]) if classes else np.square(guesses - y)
    best = (losses @ weight).argmin()

    def predict(new: Floats) -> Tensor:
        return torch.from_numpy(np.mean([model(new)[best] for model in models], axis=0))

    if classes:
        return _Column(predict, dist.Categorical, {})
    if kind == "counts":
        mean, counts = guesses[best], np.geomspace(0.1, 1e4, 51)[:, None]
        fit = scipy.stats.nbinom.logpmf(y, counts, counts / (counts + mean)) @ weight
        return _Column(predict, dist.NegativeBinomial, {"total_count": counts[fit.argmax(), 0]})
    errors = y - guesses[best]
    if batch.precision is not None:
        errors, weight = errors * batch.precision.numpy()[held] ** 0.5, np.ones(len(y))
    scales = (np.sqrt(np.mean(errors**2)) + 1e-9) * np.geomspace(0.1, 1, 40)
    dfs = np.array([4.0, 8.0, 30.0])
    fit = scipy.stats.t.logpdf(errors, dfs[:, None, None], scale=scales[:, None]) @ weight
    df, scale = np.unravel_index(fit.argmax(), fit.shape)
    return _Column(predict, dist.StudentT, {"df": dfs[df], "scale": scales[scale]})


def _learned(
    baseline: Baseline, x: Floats, y: np.ndarray, weight: Floats, kind: Kind, classes: int
) -> Predict:
    """Fit one fold. It may lack a class, so probabilities are smoothed by one uniform row."""
    if not classes:
        return baseline.learn(x, y, weight, kind)
    seen = np.unique(y)
    model = baseline.learn(x, y, weight, kind) if len(seen) > 1 else None

    def predict(new: Floats) -> Floats:
        probs = model(new) if model else np.ones((baseline.settings, len(new), 1))
        return (len(y) * probs @ np.eye(classes)[seen] + 1 / classes) / (len(y) + 1)

    return predict


class Fitted:
    """A fitted baseline, as a mixture of one draw."""

    draws, budget = 1, CHUNK

    def __init__(self, columns: Sequence[_Column], encoding: Targets) -> None:
        self._columns, self._encoding, self.columns = columns, encoding, len(columns)
        self.likelihood = ObservationModel()
        if encoding.has_tasks:
            each = (self.likelihood,) * len(columns)
            self.likelihood = Tasks(columns=encoding.columns, likelihoods=each)

    def components(self, batch: Rows, draws: Tensor | None = None) -> Distribution:
        values = [column.predict(_features(batch)) for column in self._columns]
        values = [each.expand(1 if draws is None else len(draws), *each.shape) for each in values]
        if self._encoding.has_tasks:
            pairs = zip(self._columns, values, strict=True)
            return Joint([_distribution([column], each[..., None]) for column, each in pairs])
        stacked = torch.stack(values, dim=-1)
        if self._encoding.is_soft and len(self._encoding.columns) > 1:
            return SoftCategorical(stacked[..., 0])
        found = _distribution(self._columns, stacked)
        return self.likelihood.for_rows(found, batch, int(len(self._columns) > 1))


def _distribution(columns: Sequence[_Column], values: Tensor) -> Distribution:
    """The last axis of `values` is for the `columns`, which share one family."""
    family = columns[0].family
    options = {k: values.new_tensor([c.options[k] for c in columns]) for k in columns[0].options}
    if family is dist.StudentT:
        return family(loc=values.squeeze(-1), **options)
    if family is dist.NegativeBinomial:
        return family(logits=(values / options["total_count"]).log().squeeze(-1), **options)
    if values.shape[-2] == 2:
        return dist.Bernoulli(values[..., 1, :].squeeze(-1), validate_args=False)
    return family(values[..., 0])
