"""The result of a fit."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from ppl_mlp._internal.pages import fragment
from ppl_mlp._internal.warning import public
from ppl_mlp.adapters.saving import read_fit, write_fit
from ppl_mlp.conclusions import coefficients, contributions, effects, suggestions, weights
from ppl_mlp.conclusions.quantities import Quantity
from ppl_mlp.density.functions.joint import NO_PREDICTIONS
from ppl_mlp.density.program import Model
from ppl_mlp.diagnostics.diagnosis import Diagnosis, diagnose
from ppl_mlp.diagnostics.known_truth import Check
from ppl_mlp.export import arviz
from ppl_mlp.export.arrays import SiteDraws
from ppl_mlp.export.onnx import write_onnx
from ppl_mlp.inference.method import Method
from ppl_mlp.prediction import Prediction, thinning
from ppl_mlp.prediction.joint import predictive
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import FOR_PREDICTIONS, FOR_SCORES, with_row_options
from ppl_mlp.rows.alignment import refuse_reordered


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Holds an approximate posterior, whichever method found it.

    Attributes:
        model: The resolved `MLP` or `Network`, or the user's function.
        method: The method's settings, as they were given.
        resolved_method: The same with every ``"auto"`` option replaced by the value that ran, so
            that it repeats the fit under the same seed. None for a file saved before 0.3.0.
        gradient_path: ``"fused"``, ``"compiled"`` or ``"pyro"``.
        gradient_evaluations: The number of gradients computed, summed over chains.
        seconds: The time that inference took, compilation left out.
        tuning: Each candidate that `tune` tried and its score, or None.
        log_evidence: The log marginal likelihood in the user's units, by `SMC` or `Laplace`; None
            for other methods. Laplace holds learned scales, and includes their prior density.
        account: A description of the task, and of how each column was encoded.
    """

    model: Model
    method: Method
    resolved_method: Method | None
    gradient_path: str
    gradient_evaluations: int
    seconds: float
    tuning: pd.DataFrame | None
    log_evidence: float | None
    account: str
    _state: FitState
    _diagnosis: Diagnosis
    _checker: Callable[..., Check] | None = None
    _passes: float | None = None
    """The gradients, in passes over all the rows. A saved fit does not keep this."""

    @property
    def _of_table(self) -> FitState:
        if not self._state.program.predicts:
            raise ValueError(NO_PREDICTIONS)
        return self._state

    @property
    def log_evidence_se(self) -> float | None:
        """Return the Monte Carlo error of `SMC`'s `log_evidence`, from its independent runs."""
        return self._state.approximation.evidence()[1]

    @public
    @with_row_options(*FOR_PREDICTIONS, "weights")
    def predict(self, X: Any, **rows: Any) -> Prediction:
        """Return the posterior predictive distribution at `X`, in the training data's units.

        Args:
            X: A table, or one row as a dict or a Series.
            offset, exposure: For a fit that had one: an array, one number or a column's name. A
                column that the fit named is read again.
            trials, weights: Likewise, for a fit that had trials or precision weights.

        Warns:
            FitWarning: For rows later than the training rows, if the targets are
                serially correlated.
        """
        refuse_reordered(X, **rows)
        state = self._of_table
        if "weights" not in state.encoding.rows.neutral and rows.pop("weights") is not None:
            raise ValueError(
                'Only a fit with weight_type="precision" predicts by weights; leave them out.'
            )
        prediction = state.predict(X, **rows)
        state.warn_if_forecast(X, self._diagnosis.time)
        return prediction

    def predictive(self, data: Mapping[str, Any], *, seed: int = 0) -> dict[str, Tensor]:
        """Run ``model(**data)`` under each draw of a fit that was made with `data`.

        The result maps each site to a ``(draws, ...)`` tensor, as `pyro.infer.Predictive` does. An
        observed site keeps its value, so pass None for the argument that it observes.
        """
        if self._state.program.predicts:
            raise ValueError("This needs a fit made with `data`. For one of X and y, use predict.")
        return predictive(self._state, data, seed)

    @public
    def effect(
        self,
        column: Hashable,
        X: Any,
        *,
        values: Any = None,
        level: float = 0.9,
        weights: Any = None,
        above: Any = None,
        cap: Any = None,
    ) -> pd.DataFrame:
        """Tabulate the mean prediction over the rows of `X`, with `column` set to each of `values`.

        The columns are ``mean``, and ``lower`` and ``upper`` of its credible interval. For two
        classes it is the second's probability; more outputs add a level to the index. By default
        the `values` are a category's levels, or quantiles of `X`. Without a named column of
        offsets, the prediction is for one unit of exposure.

        Rows count by their `weights`, an array or a column's name: by default the fit's named
        column, and otherwise equally.

        In place of the mean, ``above=t`` gives the probability that the target exceeds `t`, and
        ``cap=t`` the mean of the target capped at `t`. Of a time, these are the survival at `t` and
        the restricted mean. ``{target: t}`` selects among several targets.

        Warns:
            FitWarning: If the fit is censored, and the result rests on the unobserved tail.
        """
        quantity = Quantity(above, cap)
        return effects.effect(self._of_table, column, X, values, level, weights, quantity)

    @public
    def contrast(
        self,
        column: Hashable,
        a: Any,
        b: Any,
        X: Any,
        *,
        level: float = 0.9,
        weights: Any = None,
        scale: Literal["difference", "ratio", "odds_ratio"] = "difference",
        above: Any = None,
        cap: Any = None,
    ) -> Any:
        """Summarise the `effect` at `b` against that at `a`, draw by draw.

        The result is a Series of ``mean``, ``lower``, ``upper`` and ``p_positive``, or for several
        outputs a DataFrame with a row for each. A ratio is of the two averages over the rows, and
        its ``p_positive`` is the probability that it exceeds 1. The other options are `effect`'s.

        Warns:
            FitWarning: If the prior may have shrunk the effect, which ``MLP(linear=...)`` avoids.
        """
        state, quantity = self._of_table, Quantity(above, cap)
        return effects.contrast(state, column, (a, b), X, level, weights, quantity, scale)

    @public
    def slope(
        self,
        column: Hashable,
        X: Any,
        *,
        level: float = 0.9,
        weights: Any = None,
        above: Any = None,
        cap: Any = None,
    ) -> Any:
        """Summarise the prediction's derivative per unit of `column`, averaged over the rows.

        This is the average marginal effect. Rows that lack a value of `column` are left out. The
        result, the options and the warnings are those of `contrast`.
        """
        return effects.slope(self._of_table, column, X, level, weights, Quantity(above, cap))

    def coefficients(self, *, level: float = 0.9) -> pd.DataFrame:
        """Tabulate an `MLP`'s linear terms, its categories' sds, and its likelihood's parameters.

        The columns are ``mean``, ``sd``, ``lower`` and ``upper``. A linear term is per unit of its
        column, on the scale of the link: the target's units, their logarithm, or a logit. A
        category of three or more levels that is not linear gets the sd of a new level's effect,
        on that scale. Several outputs add a level to the index. A value that the method held
        fixed has only a ``mean``.
        """
        return coefficients.coefficients(self._of_table, level)

    @public
    def contributions(
        self,
        X: Any,
        background: Any,
        *,
        seed: int = 0,
        weights: Any = None,
        above: Any = None,
        cap: Any = None,
    ) -> pd.DataFrame:
        """Split each row's mean prediction, less the `background`'s, among the columns in use.

        These are Shapley values, estimated from random orders of the columns under `seed`. A row's
        sum is exact. Several outputs add a first level to the columns. `weights` are those of the
        background's rows; they, `above` and `cap` are as in `effect`.
        """
        state, quantity = self._of_table, Quantity(above, cap)
        return contributions.contributions(state, X, background, seed, weights, quantity)

    @public
    @with_row_options(*FOR_SCORES)
    def importance(self, X: Any, y: Any, **rows: Any) -> pd.DataFrame:
        """Rank the columns by the log density per row that is lost when each is permuted.

        The columns are ``importance`` and its ``se`` over the rows, which are best held out.
        The options are `fit`'s, for these rows; a column that the fit named is read again.
        """
        return effects.importance(self._of_table, X, y, **rows)

    @public
    def suggest(
        self, candidates: Any, *, n: int = 1, goal: str = "max", seed: int = 0
    ) -> NDArray[Any]:
        """Return the positions of the `n` distinct rows of `candidates` to try next.

        For ``"max"`` or ``"min"``, the first has the greatest expected improvement on the best
        target so far, and the rest come from Thompson sampling under `seed`; for two classes, all
        do. ``"learn"`` takes the rows with the greatest information gain.
        """
        return suggestions.suggest(self._of_table, candidates, n, goal, seed)

    def diagnose(self) -> Diagnosis:
        """Return the diagnosis, which says whether to trust this fit, and why. Print it."""
        return self._diagnosis

    @public
    def check(self, *, trials: int = 3, truth: "Posterior | None" = None, seed: int = 0) -> Check:
        """Test this fit's method where the true function is known. Print the result.

        Each trial takes one draw of `truth` as the true function, simulates targets from it at
        the training inputs, fits them by the same method, and counts the rows at which the 90%
        band of the function holds the truth. So it costs `trials` fits, and one for `truth`. Exact
        inference scores 90% on average, whether or not the model suits the rows.

        Args:
            trials: The number of true functions.
            truth: A fit to draw them from. By default it is the default sampler's, of this model.
            seed: The same seed gives every method the same truths and targets.
        """
        if not self._of_table.data.rows or self._checker is None:
            raise ValueError(
                "The check refits on the training rows, which a loaded fit lacks, and it cannot "
                "repeat a pruning. Call it on what `fit` returned."
            )
        return self._checker(self, trials, truth, seed)

    @cached_property
    def draws(self) -> Mapping[str, NDArray[Any]]:
        """Map each site to its ``(chain, draw, ...)`` values, on any standardised data's scale."""
        return SiteDraws(self._state)

    def save(self, path: str | Path) -> None:
        """Write this fit, without its training rows, to one file that `load` reads."""
        write_fit(Path(path), self._parts())

    def thinned(self, draws: int) -> Self:
        """Return this fit with so many `draws` in all, which predicts sooner and exports smaller.

        They are spread evenly over the chains, and form one sequence unless each chain gets as
        many. The diagnosis remains that of all the draws.

        Warns:
            FitWarning: Under 100, which leave the function's uncertainty rough.
        """
        if (state := thinning.thinned(self._state, draws)) is self._state:
            return self
        return replace(self, _state=state, _diagnosis=self._diagnosis.thinned(draws))

    def to_onnx(self, path: str | Path, *, level: float = 0.9) -> None:
        """Write a fit of an `MLP` as one ONNX file, which onnxruntime alone can run.

        It has an input of shape ``(rows,)`` for each column in use, by its name: float64 for
        numbers, with NaN for missing, and strings for labels. Its outputs are the columns of
        ``predict(X).to_frame(level)``, with which it is compared before it is written.

        Its metadata lists each category's levels, as JSON. Any other label is an unseen level. All
        of a column's share one random effect, so they match `predict` only to Monte Carlo error.
        """
        write_onnx(self._of_table, Path(path), level)

    def _parts(self) -> dict[str, Any]:
        return {each.name.lstrip("_"): getattr(self, each.name) for each in fields(self)}

    @classmethod
    def _of(cls, parts: Mapping[str, Any]) -> Self:
        found: Any = {each.name: parts.get(each.name.lstrip("_")) for each in fields(cls)}
        return cls(**found)

    @property
    def history(self) -> pd.DataFrame | None:
        """Tabulate an optimiser's ``objective`` and any mean ``validation`` log likelihood.

        The index is the step. A method that records no such curve gives None.
        """
        found = self._state.approximation
        objective, checks = found.history, found.validation_history
        if objective is None:
            return None
        curves = {"objective": pd.Series(objective.numpy(), index=range(1, len(objective) + 1))}
        if checks is not None:
            curves["validation"] = pd.Series(checks[:, 1].numpy(), checks[:, 0].long().numpy())
        return pd.DataFrame(curves).rename_axis("step")

    def relevance(self) -> pd.Series:
        """Return the posterior median of each input's prior scale, relative to the largest.

        This describes the prior that the fit learned, not how much an input matters: one with a
        small but wiggly effect gets a larger scale than one with a strong linear effect. For that,
        use `importance`. An input that the network ignores is near 0.
        """
        return weights.relevance(self._of_table)

    def signal_to_noise(self) -> dict[str, NDArray[Any]]:
        """Return ``abs(mean) / sd`` of each weight of an `SVI` fit, named as in `draws`."""
        return {name: r.numpy() for name, r in weights.signal_to_noise(self._of_table).items()}

    def pruned(self, share: float) -> Self:
        """Return this `SVI` fit with the `share` of weights of least signal to noise set to 0."""
        state = weights.pruned(self._of_table, share)
        diagnosis = diagnose(state) if state.data.rows else self._diagnosis
        return replace(self, _state=state, _diagnosis=diagnosis, _checker=None)

    def thompson(self, X: Any, *, seed: int) -> int:
        """Return the index of the row of `X` that is best under one draw: Thompson sampling.

        Best is the highest mean or, of two classes, the highest probability of the second.
        Give each decision a `seed` of its own.
        """
        return self._of_table.best_row(X, seed)

    def to_arviz(self) -> Any:
        """Export the fit as an `InferenceData` under ArviZ 0.23, or a `DataTree` under 1.x.

        Its posterior holds the sites and ``prediction``, the function at the training rows.
        A loaded fit has no such rows, and exports its sites and sampler statistics alone.
        """
        return self._to_arviz()

    def _to_arviz(self, most_draws: int = 0) -> Any:
        attrs = {
            "inference_library": "ppl_mlp",
            "method": repr(self.method),
            "kind": self._state.approximation.kind,
            "verdict": self._diagnosis.verdict,
        }
        return arviz.to_arviz(self._state, attrs, most_draws)

    def _summary(self) -> str:
        dim, draws = self._state.approximation.typical().shape[1], self._state.draws
        return (
            f"Posterior by {type(self.method).__name__}: {draws} draw{'s' * (draws > 1)} of "
            f"{dim} parameters, {self.seconds:.1f} s on the {self.gradient_path} path"
        )

    def __repr__(self) -> str:
        return f"<{self._summary()}, {self._diagnosis.verdict}>"

    def _repr_html_(self) -> str:
        model = getattr(self.model, "__name__", self.model)
        headline, method = self._diagnosis.headline, self.resolved_method or self.method
        return fragment("posterior", self._summary(), headline, model, repr(method), self.account)


def load(path: str | Path, *, model: Model | None = None) -> Posterior:
    """Load a fit that `Posterior.save` wrote. No code in the file is ever run.

    Args:
        model: For a fit of your own Pyro function or `Network`, that model.
    """
    return Posterior._of(read_fit(Path(path), model))
