"""The independent pieces of a comparison, and the processes that run them."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import joblib
import pandas as pd
import threadpoolctl
import torch

from ppl_mlp._internal.warning import silenced
from ppl_mlp.adapters.base import Adapter, Preparation, Problem
from ppl_mlp.comparison import scoring
from ppl_mlp.comparison.baselines import Baseline
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.comparison.splitting import Split
from ppl_mlp.density.target import Start
from ppl_mlp.diagnostics.known_truth import Truth
from ppl_mlp.fitting.running import RunOptions, checker, run
from ppl_mlp.fitting.tuning import Grow, Search, tuned
from ppl_mlp.inference.method import Method
from ppl_mlp.prediction.scores import standard_error

T = TypeVar("T")
R = TypeVar("R")

_TRIALS = 3
"""The number of true functions, which is the default of `Posterior.check`."""

# A worker's threads share Pyro's handlers and torch's settings, so they take turns.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True, eq=False)
class Setup:
    """Holds one model on one split, which every method shares."""

    adapter: Adapter
    split: Split
    preparation: Preparation
    options: RunOptions
    tune: Search | Grow | None
    tuning_method: Method
    check: bool
    chosen: tuple[Any, Start | None, pd.DataFrame | None] | None = None
    """The model, start and table that tuning chose. `shared_work` finds this and `truths`."""
    truths: list[Truth] | str | None = None
    """With `check`, the true functions that every method faces, or why there are none."""

    def problem(self) -> Problem:
        # `compare` has already given these warnings, for the whole table.
        with silenced():
            problem = self.adapter.prepare(self.split.training, self.preparation)
        if self.chosen is None:
            return problem
        model, start, tuning = self.chosen
        changed = problem.changed(hidden=model.hidden, prior=model.prior)
        return replace(changed, start=start, tuning=tuning)


@dataclass(frozen=True, eq=False)
class Job:
    setup: Setup
    label: str
    method: Method | Baseline
    model: str = ""


def shared_work(setup: Setup) -> dict[str, Any]:
    """Tune the model and draw the true functions, once for all methods. Return those fields."""
    if setup.tune is not None:
        problem = tuned(setup.problem(), setup.tune, setup.tuning_method, setup.options)
        setup = replace(setup, chosen=(problem.model, problem.start, problem.tuning))
    truths: list[Truth] | str | None
    try:
        truths = checker(setup.problem(), setup.options).truths(_TRIALS) if setup.check else None
    except Exception as error:
        truths = f"{type(error).__name__}: {error}"
    return {"chosen": setup.chosen, "truths": truths}


def attempt(job: Job) -> Entry:
    setup = job.setup
    try:
        problem, test = setup.problem(), setup.split.testing
        if isinstance(job.method, Baseline):
            return scoring.score_baseline(job.label, job.method, problem, setup.options.seed, test)
        entry = scoring.score(job.label, run(problem, job.method, setup.options, job.label), test)
        if isinstance(setup.truths, str):
            entry.figures.truth_coverage, entry.figures.check_error = math.nan, setup.truths
        elif setup.truths is not None:
            near, far = checker(problem, setup.options).coverages(job.method, setup.truths)
            own = entry.figures
            own.truth_coverage, own.truth_coverage_se = float(near.mean()), standard_error(near)
            own.truth_far, own.truth_far_se = float(far.mean()), standard_error(far)
        return entry
    except Exception as error:  # One method's failure must not cost the others' results.
        return Entry(job.label, job.method, error=f"{type(error).__name__}: {error}")


@dataclass(frozen=True)
class Workers:
    n_jobs: int | None
    client: Any

    def __post_init__(self) -> None:
        if self.n_jobs is not None and self.client is not None:
            raise ValueError("Got both n_jobs and a Dask client; give one of them.")
        if not isinstance(self.n_jobs, int | None) or self.n_jobs == 0:
            raise ValueError(
                f"Got n_jobs={self.n_jobs!r}; expected 1 or more, or -1 for all cores."
            )

    @property
    def here(self) -> bool:
        return self.client is None and self.n_jobs in (None, 1)

    def run(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[int, R]]:
        """Yield the index of each item and its result, in the order that they finish."""
        if self.client is not None and items:
            yield from _on_dask(self.client, function, items)
        elif self.here:
            for position, item in enumerate(items):
                with _one_thread(self.n_jobs is not None):
                    result = function(item)
                yield position, result
        else:
            calls = (joblib.delayed(_alone)(function, *pair) for pair in enumerate(items))
            parallel = joblib.Parallel(self.n_jobs, return_as="generator_unordered", batch_size=1)
            yield from parallel(calls)


@contextmanager
def _one_thread(wanted: bool = True) -> Iterator[None]:
    """Use one thread, since the thread count changes a sum's rounding, which MCMC magnifies."""
    before = torch.get_num_threads()
    with threadpoolctl.threadpool_limits(1 if wanted else None):
        torch.set_num_threads(1 if wanted else before)
        try:
            yield
        finally:
            torch.set_num_threads(before)


def _alone(function: Callable[[T], R], position: int, item: T) -> tuple[int, R]:
    with _ONE_AT_A_TIME, _one_thread():
        return position, function(item)


def _on_dask(given: Any, function: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[int, R]]:
    """Run the items on a Dask cluster, which itself reruns the work of a lost worker."""
    try:
        import distributed
    except ImportError as error:
        raise ValueError('A cluster needs Dask: pip install "ppl-mlp[dask]".') from error
    client = distributed.Client(given, set_as_default=False) if isinstance(given, str) else given
    waiting, running = iter(enumerate(items)), distributed.as_completed(loop=client.loop)

    def submit() -> None:
        # Each item carries its data, so only a few more than can run are sent.
        while running.count() < 2 * max(1, len(client.nthreads())) and (
            pair := next(waiting, None)
        ):
            running.add(client.submit(_alone, function, *pair, pure=False))

    try:
        submit()
        for future in running:
            result = future.result()
            submit()
            yield result
    finally:
        client.cancel(list(running.futures))
        if client is not given:
            client.close()
