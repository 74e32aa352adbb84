"""Choosing a network's width and prior from the training rows."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import pandas as pd
import pydantic
import torch
from torch import Tensor

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import Count, CountOrZero, settings
from ppl_mlp.adapters.base import Problem
from ppl_mlp.density.networks.warm_start import widened
from ppl_mlp.density.target import Start
from ppl_mlp.fitting.running import RunOptions, run
from ppl_mlp.inference.laplace import Laplace
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.names import METHODS
from ppl_mlp.inference.smc import SMC
from ppl_mlp.likelihoods.observation import log_mixture
from ppl_mlp.models.mlp import MLP, widths
from ppl_mlp.models.priors import PRIORS, Prior
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction.scores import standard_error
from ppl_mlp.rows import Rows

_Trials = Annotated[
    Method | str, pydantic.BeforeValidator(lambda m: m if m == "auto" else METHODS.parse(m))
]


@settings
class Search:
    """Try every pairing of `hidden` and `prior`, and fit the best: ``fit(..., tune=Search(...))``.

    Args:
        hidden: Widths of one hidden layer, or tuples of widths. If empty, the model's own.
        prior: Priors, such as ``[Normal(0.3), Normal(1), Normal(3)]``. If empty, the model's own.
        by: The log density of `fit`'s validation rows, the same over `folds`, or the evidence.
        folds: The number of folds for ``"cross_validation"``.
        method: Fits the candidates. ``"auto"`` is the fit's own method, or a comparison's first.
            For the evidence it is `Laplace`, unless that method is `SMC`.
    """

    hidden: Sequence[Annotated[tuple[Count, ...], pydantic.BeforeValidator(widths)]] = ()
    prior: Sequence[Annotated[Prior, pydantic.BeforeValidator(PRIORS.parse)]] = ()
    by: Literal["validation", "cross_validation", "evidence"] = "validation"
    folds: Annotated[int, pydantic.Field(ge=2)] = 5
    method: _Trials = "auto"

    def __post_init__(self) -> None:
        if not (self.hidden or self.prior):
            raise ValueError("Search has nothing to choose from; list some `hidden` or `prior`.")
        if self.by == "evidence" and not isinstance(self.method, Laplace | SMC | str):
            raise ValueError('Only Laplace and SMC give the evidence; use one, or by="validation".')

    def _choose(self, problem: Problem, model: Any, method: Method, options: RunOptions) -> Problem:
        if self.by == "evidence":
            if problem.encoding.rows.weight_type == "sampling":
                raise ValueError(
                    "Sampling weights make a pseudo-likelihood, which has no evidence to search "
                    'by. Use by="validation" or "cross_validation".'
                )
            gives_evidence = method if isinstance(method, Laplace | SMC) else Laplace()
            method = replace(gives_evidence, temperature=1.0)
        pairs = list(itertools.product(self.hidden or [model.hidden], self.prior or [model.prior]))
        candidates = [problem.changed(hidden=hidden, prior=prior) for hidden, prior in pairs]
        trials = Progress(options.progress)(candidates, "searching")
        scores = [self._score(candidate, method, options) for candidate in trials]
        table = _table(candidates, scores)
        return replace(candidates[table["chosen"].argmax()], tuning=table)

    def _score(self, problem: Problem, method: Method, options: RunOptions) -> Tensor:
        if self.by == "evidence":
            evidence = _trial(problem, method, options).log_evidence
            return torch.tensor([evidence], dtype=torch.float64)
        if self.by == "validation":
            splits = [_split(problem, options)]
        else:
            splits = problem.validation.folds(problem.data, self.folds, options.generator())
        return torch.cat([_validate(problem, split, method, options)[0] for split in splits])


@settings
class Grow:
    """Double the hidden layers' width while validation improves: ``fit(..., tune=Grow())``.

    Each network starts as the function that the last one learned, and the final fit, on all the
    rows, starts from the best.

    Args:
        smallest, largest: The first width, and the most that is tried.
        patience: How many doublings may fail to improve, beyond the first that does not.
        method: As in `Search`.
    """

    smallest: Count = 1
    largest: Count = 256
    patience: CountOrZero = 1
    method: _Trials = "auto"

    def _choose(self, problem: Problem, model: MLP, method: Method, options: RunOptions) -> Problem:
        if not model.hidden or self.smallest > self.largest:
            raise ValueError("Grow needs a model with a hidden layer, and smallest <= largest.")
        split, width, candidate = _split(problem, options), self.smallest, problem
        candidates, scores = [], []
        while width <= self.largest:
            last, candidate = candidate, problem.changed(hidden=(width,) * len(model.hidden))
            if last.start is not None:
                narrow, generator = last.start.positions, options.generator()
                grown = widened(last.program, narrow, candidate.program, generator)
                candidate = replace(candidate, start=Start(grown))
            score, posterior = _validate(candidate, split, method, options)
            candidate = replace(candidate, start=Start(posterior._state.approximation.typical()))
            candidates.append(candidate)
            scores.append(score)
            if len(scores) - 1 - _best(scores) > self.patience:
                break
            width *= 2
        return replace(candidates[_best(scores)], tuning=_table(candidates, scores))


def tuned(problem: Problem, tune: Any, method: Method, options: RunOptions) -> Problem:
    if tune is None:
        return problem
    if not isinstance(tune, Search | Grow):
        raise ValueError(f"Got tune={tune!r}; expected Search(...) or Grow().")
    model = problem.adapter.tunable(problem.model)
    if problem.start is not None:
        raise ValueError("`tune` changes the model, so it cannot go on from `start`.")
    chosen = method if isinstance(tune.method, str) else tune.method
    return tune._choose(problem, model, chosen, options)


def _split(problem: Problem, options: RunOptions) -> tuple[Rows, Rows]:
    return problem.validation.split(problem.data, options.generator())


def _trial(problem: Problem, method: Method, options: RunOptions) -> Posterior:
    return run(problem, method, replace(options, until=None), "candidate")


def _validate(
    problem: Problem, split: tuple[Rows, Rows], method: Method, options: RunOptions
) -> tuple[Tensor, Posterior]:
    """Return each held-out row's log predictive density, in the user's units, and the fit."""
    training, held_out = split
    posterior = _trial(replace(problem, data=training), method, options)
    by_draw = posterior._of_table.log_likelihoods(held_out)
    total = 1.0 if held_out.weight is None else held_out.weight.mean()
    return log_mixture(by_draw, held_out.weight) / total, posterior


def _best(scores: Sequence[Tensor]) -> int:
    return int(torch.stack(list(scores)).mean(1).nan_to_num(-torch.inf).argmax())


def _table(candidates: Sequence[Any], scores: Sequence[Tensor]) -> pd.DataFrame:
    best = _best(scores)
    return pd.DataFrame(
        {
            "hidden": str(candidate.model.hidden),
            "prior": str(candidate.model.prior),
            "score": float(score.mean()),
            "score_diff_se": standard_error((score - scores[best]).numpy()),
            "chosen": i == best,
        }
        for i, (candidate, score) in enumerate(zip(candidates, scores, strict=True))
    )
