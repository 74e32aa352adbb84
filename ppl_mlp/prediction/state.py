"""What a fit found, and how to predict from it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_mlp._internal import limits
from ppl_mlp._internal.batching import CHUNK, chunks
from ppl_mlp._internal.handlers import unvalidated
from ppl_mlp._internal.warning import silenced
from ppl_mlp.backends.fused.prediction import FusedPredictor
from ppl_mlp.density import MLPProgram, Program
from ppl_mlp.density.networks.new_levels import NewLevels, outputs_with
from ppl_mlp.encoding.extent import Extent
from ppl_mlp.encoding.inputs import Encoding
from ppl_mlp.findings import Finding, show
from ppl_mlp.inference.results import Approximation, Linearized
from ppl_mlp.likelihoods.observation import ObservationModel
from ppl_mlp.prediction import Prediction, prediction_of
from ppl_mlp.prediction.classification import class_probabilities
from ppl_mlp.rows import Rows
from ppl_mlp.rows.alignment import labels_of
from ppl_mlp.rows.frames import Floats

_STREAMED_BUDGET = 2**25
"""A chunk holds this many floats when each chunk must regenerate the draws.

It is a heuristic that trades memory (256 MiB in float64) against that repeated work.
"""
DRAWS_FOR_NEW_LEVELS = 20
_DRAWS_TO_FUSE = 500


@dataclass(frozen=True, eq=False)
class FitState:
    """Holds an approximate posterior, its program and encoding, and the training rows.

    A loaded fit has none of those rows, and a fit with `data` has no columns to encode.
    """

    program: Program
    encoding: Encoding
    approximation: Approximation
    data: Rows
    extent: Extent | None = None
    """The reach of the training rows. A file of format 1 has none."""
    fused: bool = False
    """Whether the fused kernel made the fit, and so may predict from it."""
    saved: Mapping[str, Tensor] | None = None
    """Every site's draws, where the program cannot make them again."""

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the caches. The kernels write to theirs, which may come back read-only."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def _predictor(self) -> FusedPredictor | None:
        """Return the fused predictor, if there are enough draws at hand to repay its setup."""
        program = self.program
        if not (self.fused and isinstance(program, MLPProgram)) or limits.is_wide(program.dim):
            return None
        if self.approximation.streamed or self.draws < _DRAWS_TO_FUSE:
            return None
        predictor = FusedPredictor(program, self.positions)
        return predictor if predictor.agrees_with_pyro(program.example) else None

    def _predictor_for(self, batch: Rows) -> FusedPredictor | None:
        predictor = self._predictor if batch.rows else None
        return predictor if predictor and predictor.takes(batch.x) else None

    def summaries(self, batch: Rows, levels: Floats, moments: bool) -> Floats | None:
        """Return the fused kernel's moments and quantiles, or None where it does not apply."""
        is_linearized = isinstance(self.approximation, Linearized)
        if is_linearized or batch.conditions or not (fused := self._predictor_for(batch)):
            return None
        is_new, found = self._has_new_level(batch), np.empty((3 + len(levels), batch.rows))
        known, new = (~is_new).nonzero()[:, 0], is_new.nonzero()[:, 0]
        parts = [new[part] for part in chunks(len(new), self.draws * self.columns, self.budget)]
        for rows in filter(len, [known, *parts]):
            some = batch.take(rows)
            given = None if rows is known else self._in_torch(some, None)
            if (own := fused.summaries(some.x, levels, moments, given=given)) is None:
                return None
            found[:, rows.numpy()] = own
        return found

    @cached_property
    def positions(self) -> Tensor:
        """Return all draws as ``(draws, dim)``. Predictions avoid this if draws are streamed."""
        limits.check_draws(self.draws, self.program.dim, "Fit with fewer `draws`.")
        return self.approximation.sample().flatten(0, 1).detach().to(self.program.output_dtype)

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        """Map each continuous latent site to its values, as ``(draws, ...)``."""
        if self.saved is not None:
            return {name: self.saved[name] for name in self.program.sites}
        with torch.no_grad():
            found = self.program.on(self.data).named(self.positions)
        return {name: values.to(self.program.site_dtype) for name, values in found.items()}

    @cached_property
    def named(self) -> Mapping[str, Tensor]:
        """Add the discrete and the deterministic sites to the `parameters`."""
        return self.saved or self.parameters | self.program.derived(self.positions)

    @property
    def draws(self) -> int:
        return math.prod(self.approximation.shape)

    @property
    def budget(self) -> int:
        """Return the floats in a chunk: more for streamed draws, which each chunk regenerates."""
        return _STREAMED_BUDGET if self.approximation.streamed else CHUNK

    @property
    def columns(self) -> int:
        return self.program.columns

    @property
    def likelihood(self) -> ObservationModel:
        return self.program.likelihood

    def log_evidence(self) -> float | None:
        found = self.approximation.evidence()[0]
        is_survey = self.encoding.rows.weight_type == "sampling"  # It has a pseudo-likelihood.
        if found is None or self.approximation.is_tempered or is_survey or self.program.flat:
            return None
        return found + float(self.log_jacobian(self.data).sum())

    def predict(self, X: Any, **given: Any) -> Prediction:
        """Predict a user's rows. `given` holds their options, including any for scores."""
        rows = self.encoding.read(X, **self.encoding.rows.for_predictions(given))
        return self.predict_rows(rows)._indexed(None if labels_of(X) is None else rows.x.index)

    def predict_rows(self, rows: Rows) -> Prediction:
        return self.predict_encoded(self.encoding.encode(rows, self.extent))

    def predict_or_rate(self, X: Any) -> Prediction:
        """Predict with the options that `X` holds, and else for one trial or unit of exposure."""
        table, rows = self.encoding.inputs.table(X), self.encoding.rows
        lacking = {k: v for k, v in rows.neutral.items() if rows.columns[k] not in table.columns}
        return self.predict(table, **lacking)

    def warn_if_forecast(self, X: Any, time: int | None) -> None:
        """Warn if errors persist along the encoded input `time`, and `X` has later rows."""
        if time is None or self.extent is None:
            return
        inputs = self.encoding.inputs
        with silenced():  # Predicting has raised their warnings.
            later = inputs.unscaled(inputs.table(X))[:, time] > self.extent.high[time]
        if later.any():
            column = inputs.names[time]
            show(Finding.fault("forecast", later=later.sum(), rows=len(later), column=column))

    def best_row(self, X: Any, seed: int) -> int:
        targets, draw = self.encoding.targets, np.random.default_rng(seed).integers(self.draws)
        classes = len(targets.classes)
        if len(targets.columns) > 1 or targets.is_pseudo or classes > 2:
            raise ValueError("Thompson sampling needs one reward: a single number, or two classes.")
        components = self.components(self.predict_or_rate(X)._batch, torch.tensor([draw]))
        if classes:
            return int(class_probabilities(components)[..., 1].argmax())
        return int(self.likelihood.function(components).argmax())

    def predict_encoded(self, batch: Rows) -> Prediction:
        return prediction_of(self, batch, self.encoding.targets)

    def components(
        self, batch: Rows, draws: Tensor | None = None, *, linearize: bool = True
    ) -> Distribution:
        """Return y's distribution under each draw, with batch shape ``(draws, rows, ...)``."""
        is_linearized = linearize and isinstance(self.approximation, Linearized)
        predictor = None if is_linearized else self._predictor_for(batch)
        if predictor is None:
            outputs = self._in_torch(batch, draws, linearize)
        else:
            listed = torch.arange(self.draws) if draws is None else draws
            outputs = predictor.outputs(listed, batch.x.to(self.program.output_dtype))
            if len(rows := self._has_new_level(batch).nonzero()[:, 0]):
                outputs[:, rows] = self._in_torch(batch.take(rows), draws, linearize)
        with torch.no_grad():
            return self.program.distribution_at(outputs.double(), batch)

    def _in_torch(self, batch: Rows, draws: Tensor | None, linearize: bool = True) -> Tensor:
        x = batch.x.to(self.program.output_dtype)
        return self.outputs_in_torch(x, self._new_levels(batch), draws, linearize).double()

    @torch.no_grad()
    def outputs_in_torch(
        self, x: Tensor, new: list[NewLevels], draws: Tensor | None = None, linearize: bool = True
    ) -> Tensor:
        """Run the network in torch, which alone can give `new` levels their effects."""
        listed, found = torch.arange(self.draws) if draws is None else draws, self.approximation
        if not (linearize and isinstance(found, Linearized)):
            pieces = []
            for some in self.some_positions(draws):
                pieces.append(self._outputs(some, listed[: len(some)], x, new))
                listed = listed[len(some) :]
            return torch.cat(pieces)
        floats = self.program.factor_width + self.draws * self.columns
        parts = chunks(len(x), floats, _STREAMED_BUDGET)
        chosen = slice(None) if draws is None else draws
        outputs = torch.cat([self._linearized(found, x[p])[chosen] for p in parts], dim=1)
        if new:
            modes = found.mean.to(x).expand(len(listed), -1)
            outputs += self._outputs(modes, listed, x, new) - self.program.outputs(modes[:1], x)
        return outputs

    def _has_new_level(self, batch: Rows) -> Tensor:
        marks = (each.hashes[each.places] != 0 for each in self._new_levels(batch))
        return reduce(torch.logical_or, marks, torch.zeros(batch.rows, dtype=torch.bool))

    def _new_levels(self, batch: Rows) -> list[NewLevels]:
        columns = enumerate(() if batch.unseen is None else batch.unseen.T)
        found = {i: own.unique(return_inverse=True) for i, own in columns if own.any()}
        return self.new_levels(found)

    def new_levels(self, found: Mapping[int, tuple[Tensor, Tensor]]) -> list[NewLevels]:
        """Complete each category's hashes and places, if the model draws effects for it.

        Too few draws cannot show a random effect's spread, and would only shift the mean.
        """
        inputs = self.encoding.inputs
        if not found or self.draws < DRAWS_FOR_NEW_LEVELS:
            return []
        return [
            NewLevels(i, *found[i], 1 / inputs.scaling.scale[first])
            for i, (first, _, _) in enumerate(inputs.categories)
            if i in found
        ]

    def _outputs(self, positions: Tensor, draws: Tensor, x: Tensor, new: list[NewLevels]) -> Tensor:
        if new and isinstance(self.program, MLPProgram):
            return outputs_with(self.program, positions, draws, x, new)
        return self.program.outputs(positions, x)

    def some_positions(self, draws: Tensor | None = None) -> Iterator[Tensor]:
        """Yield all the positions or the listed ones, in chunks that are safe to hold."""
        if not self.approximation.streamed:
            yield self.positions if draws is None else self.positions[draws]
            return
        draws = torch.arange(self.draws) if draws is None else draws
        for part in chunks(len(draws), self.program.dim, 4 * CHUNK):
            yield self.approximation.take(draws[part]).to(self.program.output_dtype)

    def log_likelihoods(self, batch: Rows, *, linearize: bool = True) -> Tensor:
        """Score each row under each draw, in the user's units, as ``(draws, rows)``."""
        parts = []
        for rows in map(batch.take, chunks(batch.rows, self.draws * self.columns, self.budget)):
            components = self.components(rows, linearize=linearize)
            with unvalidated():
                parts.append(self.likelihood.log_likelihood(components, rows.to(torch.float64)))
        return torch.cat(parts, dim=1) + self.log_jacobian(batch)

    def log_jacobian(self, batch: Rows) -> Tensor:
        by_density = self.encoding.targets.log_jacobian(batch.y.numpy())
        return torch.from_numpy(by_density) * batch.densities

    @cached_property
    def weighted(self) -> Rows:
        """Return the training rows, with the weights that the model's scales and masks give."""
        return self.program.weighted(self.approximation.typical()[0], self.data)

    def counting(self) -> Tensor:
        """Mark the training rows whose targets all count, unless the model masks some of each."""
        weight = self.weighted.weight
        if weight is not None and (marked := weight.reshape(len(weight), -1).all(1)).any():
            return marked
        return torch.ones(self.data.rows, dtype=torch.bool)

    def unmasked(self, most: int) -> Rows:
        """Return a fixed random choice of the training rows whose targets all count."""
        rows = self.some_rows(self.data.rows)
        return self.data.take(rows[self.counting()[rows]][:most])

    def some_rows(self, most: int) -> Tensor:
        """Return the indices of a fixed random choice of training rows."""
        return torch.randperm(self.data.rows, generator=torch.Generator().manual_seed(0))[:most]

    def _linearized(self, gaussian: Linearized, x: Tensor) -> Tensor:
        mean, precision = gaussian.mean.to(x), gaussian.precision
        factors = self.program.factors(mean, x)
        offsets = ((some - mean)[:, gaussian.varying] for some in self.some_positions())
        shifts = torch.cat([precision.shifts(factors, some) for some in offsets])
        if gaussian.scheme != "whitened":
            # These draws are not whitened, so rescale them to each output's exact variance.
            exact = precision.covariance(factors).diagonal(dim1=1, dim2=2)
            if gaussian.coupling is not None:
                coupled = precision.shifts(factors, gaussian.coupling[:, gaussian.varying].to(x))
                exact = exact + coupled.square().sum(0)
            shifts *= (exact / shifts.square().mean(0)).sqrt().nan_to_num(1.0, 1.0)
        outputs = self.program.outputs(mean[None], x).repeat(self.draws, 1, 1)
        outputs[..., : shifts.shape[2]] += shifts
        if count := gaussian.coupled:
            own = torch.cat([some[:, None, -count:] for some in self.some_positions()])
            outputs[..., -count:] = own
        return outputs
