"""Refitting a method to targets simulated from known functions."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ppl_mlp._internal.warning import silenced
from ppl_mlp.adapters.base import Problem
from ppl_mlp.diagnostics.known_truth import Check, Truth, coverage_of, draw_truths
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.names import default_sampler
from ppl_mlp.posterior import Posterior
from ppl_mlp.prediction.neighbours import far_rows
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats


@dataclass(frozen=True, eq=False)
class Checker:
    """What a fit keeps, so that it can be made again on other targets."""

    problem: Problem
    options: Any
    infer: Callable[..., FitState]
    """Runs ``(problem, method, options, label)`` without a diagnosis."""

    def __call__(self, posterior: Posterior, trials: int, truth: Any, seed: int) -> Check:
        if not isinstance(trials, numbers.Integral) or trials < 1:
            raise ValueError(f"Got trials={trials!r}; expected a whole number from 1.")
        if not isinstance(truth, Posterior | None):
            raise ValueError(f"Got truth={truth!r}; expected a Posterior, such as a sampler's fit.")
        checker = replace(self, options=replace(self.options, seed=seed))
        if truth is None and posterior.method == self._sampler():
            truth = posterior
        source = checker._source(None if truth is None else truth._of_table)
        coverages = checker.coverages(posterior.method, checker.truths(trials, source))[0].tolist()
        remarks = []
        if Check._of(coverages).verdict in ("rough", "unreliable"):
            remarks.append(_remedy(posterior._of_table))
        if truth is not None and any(each.scope == "method" for each in truth.diagnose().faults):
            remarks.append(
                f"The fit that gave the true functions is itself {truth.diagnose().verdict}, and "
                "passing this check does not answer its diagnosis."
            )
        return Check._of(coverages, remarks)

    def truths(self, trials: int, source: FitState | None = None) -> list[Truth]:
        """Draw true functions from `source`, or else from a fit by the default sampler.

        Those of the sampler reach away from the data too.
        """
        own = self._source(source)
        far = far_rows(own) if source is None else None
        return draw_truths(own, self._inputs_for(own), far, trials, int(self.options.seed))

    def _source(self, source: FitState | None) -> FitState:
        problem = self.problem
        if not (source or problem.program).likelihood.is_generative:
            raise ValueError(
                "The check simulates targets, which a pseudo-likelihood such as the hinge cannot "
                'do. Fit with likelihood="categorical".'
            )
        if source is None:
            if why := problem.program.unmet.get("a proper prior"):
                raise ValueError(
                    f"The check draws its true functions from a sampler, which needs a proper "
                    f"prior: {why.partition('.')[0]}. Pass a fit of another model as `truth`."
                )
            options = replace(self.options, until=None)
            source = self.infer(replace(problem, start=None), self._sampler(), options, "truth")
        return source

    def coverages(self, method: Method, truths: Sequence[Truth]) -> Floats:
        """Refit from fresh starts to each truth's targets, in the same model and units.

        Returns a row of the trials' coverages near the data, and another for any rows far from it.
        """
        problem, found = self.problem, []
        validation, y = replace(problem.validation, given=None), problem.data.y
        for trial, truth in enumerate(truths, start=1):
            targets = torch.from_numpy(problem.encoding.targets.encode(truth.targets))
            targets = targets.to(y.dtype).reshape(y.shape).where(~y.isnan(), y)
            data = problem.data._replace(y=targets)
            if (side := data.censored) is not None:  # A row's limit is known only if it was met.
                beyond = side * (targets - y) > 0
                data = data._replace(y=y.where(beyond, targets), censored=side * beyond)
            simulated = replace(problem, data=data, validation=validation, start=None)
            options = replace(self.options, seed=(int(self.options.seed) + trial) % 2**32)
            refit = self.infer(simulated, method, options, f"trial {trial}")
            found.append(coverage_of(truth, refit))
        return np.transpose(found)

    def _sampler(self) -> Method:
        return default_sampler(self.problem.target())

    def _inputs_for(self, source: FitState) -> Rows:
        """Return the training inputs as `source` encodes them."""
        problem = self.problem
        if source.encoding is problem.encoding:
            return problem.data
        with silenced():
            own = torch.from_numpy(problem.encoding.inputs.encode(problem.given.x))
            if not torch.equal(own.to(problem.data.x), problem.data.x):
                raise ValueError("X has been changed in place since the fit; fit it again.")
            x = torch.from_numpy(source.encoding.inputs.encode(problem.given.x))
        offset, ratio = problem.data.offset, problem.encoding.rows.unit / source.encoding.rows.unit
        return problem.data._replace(x=x, offset=None if offset is None else offset * ratio)


def _remedy(state: FitState) -> str:
    if state.approximation.kind != "chains":
        return "A sampler's are a safer guide."
    return "Unless the diagnosis faults the chains, the rows are too few to show the function."
