"""What every prediction offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.distributions import Distribution

from ppl_mlp._internal.batching import chunks
from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp._internal.pages import fragment
from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp.encoding.options import RowEncoding
from ppl_mlp.encoding.targets import Targets
from ppl_mlp.likelihoods.observation import ObservationModel, log_mixture
from ppl_mlp.rows import Rows
from ppl_mlp.rows.alignment import refuse_reordered
from ppl_mlp.rows.frames import Floats, as_frame, is_named, scalar, select

Columns = dict[str, np.ndarray]

_SHOWN = 10


class Mixture(Protocol):
    """A mixture has one equally weighted distribution of the encoded targets for each draw."""

    @property
    def draws(self) -> int: ...

    @property
    def columns(self) -> int:
        """Return how many numbers describe one draw's distribution for one row."""

    @property
    def budget(self) -> int:
        """Return how many floats to work on at once."""

    @property
    def likelihood(self) -> ObservationModel:
        """Return the observation model that interprets the components."""

    def components(self, batch: Rows, draws: Tensor | None = None) -> Distribution:
        """Return all draws' or the listed ones' float64 distributions: ``(draws, rows, ...)``."""


class PartOfMixture:
    """Narrows a mixture to the `listed` draws, or to one `task` of a `Tasks` likelihood."""

    def __init__(self, whole: Mixture, listed: Tensor | None, task: int | None = None) -> None:
        self._whole, self._listed, self._task = whole, listed, task
        self.draws = whole.draws if listed is None else len(listed)
        self.columns, self.budget = whole.columns, whole.budget
        self.likelihood = whole.likelihood if task is None else whole.likelihood.of_column(task)

    def components(self, batch: Rows, draws: Tensor | None = None) -> Distribution:
        if self._listed is not None:
            draws = self._listed if draws is None else self._listed[draws]
        found = self._whole.components(batch, draws)
        return found if self._task is None else self._whole.likelihood.parts(found)[self._task][1]


class Prediction(ABC):
    """Represents the posterior predictive distribution of some rows, a mixture over draws.

    Summaries are computed when asked for, a few rows at a time, so memory stays bounded.
    """

    def __init__(self, mixture: Mixture, batch: Rows, targets: Targets) -> None:
        self._mixture, self._batch, self._targets = mixture, batch, targets
        self._index: pd.Index | None = None
        self._parts = chunks(batch.rows, mixture.draws * mixture.columns, mixture.budget)

    def __len__(self) -> int:
        return self._batch.rows

    def __repr__(self) -> str:
        return f"<{self._heading}>\n{self._first_rows().to_string(max_cols=12, line_width=100)}"

    def _repr_html_(self) -> str:
        return fragment("summarised", self._first_rows().rename(index=str), [self._heading])

    @property
    def _heading(self) -> str:
        cut = f"; the first {_SHOWN} are shown" * (len(self) > _SHOWN)
        return f"{type(self).__name__} of {len(self)} rows from {self._mixture.draws} draws{cut}"

    def _first_rows(self) -> pd.DataFrame:
        """Format the start of `to_frame` as text. All of it could take long to compute."""
        index = None if self._index is None else self._index[:_SHOWN]
        frame = self._of_rows(np.arange(min(len(self), _SHOWN)))._indexed(index).to_frame()
        return frame.map(lambda cell: f"{cell:.4g}" if isinstance(cell, float) else str(cell))

    @property
    def outside(self) -> NDArray[np.bool_]:
        """Whether each row lies beyond the training rows, so that its prediction extrapolates.

        That is an unseen category, or a value or a combination of values (Mahalanobis) so far out
        that few training rows would have lain there, had each been left out.
        """
        if self._batch.outside is None:
            raise ValueError("This fit was saved without the range of its training rows; refit it.")
        return self._batch.outside.numpy().copy()

    def log_prob(self, y: Any, *, censored: Any = None) -> Floats:
        """Return each row's log predictive density (or probability), ``log mean p(y | draw)``.

        A row that is `censored`, as in `fit`, gets the probability of lying beyond its `y`. A
        value that the likelihood cannot give, such as a negative amount, gets -inf and a warning.
        """
        refuse_reordered(self._index, y=y, censored=censored)
        if (cells := self._targets.impossible(y)).any():
            warn(
                f"{self._targets.describe_impossible(y, cells)}. Such rows have a log density of "
                '-inf. To allow any number, fit with likelihood="heteroscedastic".',
                DataWarning,
            )
            possible: Any = select(y, self._targets.columns, "y").astype(object)
            examples = [part.example for part, _ in self._targets.by_column]
            possible = possible.mask(cells, np.tile(examples, (len(cells), 1))).infer_objects()
            return np.where(cells.any(1), -np.inf, self.log_prob(possible, censored=censored))
        encoded = self._targets.encode(y)
        if len(encoded) != len(self):
            raise ValueError(f"y has {len(encoded)} rows, but {len(self)} were predicted.")
        if (trials := self._batch.trials) is not None and (trials.numpy() < encoded.T).any():
            message = "y holds more successes than trials. Such rows have a log density of -inf."
            warn(message, DataWarning)
        scored = self._batch._replace(y=torch.from_numpy(encoded), weight=None)
        if censored is not None:
            if not self._targets.is_numeric or encoded.shape[1] > 1:
                raise ValueError("`censored` needs a single numeric target; leave it out.")
            rows = pd.DataFrame(index=range(len(self)))
            given = RowEncoding().read(rows, {"censored": censored})
            scored = scored._replace(censored=torch.tensor(given.censored))

        def log_mean(rows: slice, components: Distribution) -> Tensor:
            by_draw = self._mixture.likelihood.log_likelihood(components, scored.take(rows))
            return log_mixture(by_draw)

        units = self._targets.log_jacobian(encoded) * np.asarray(scored.densities)
        return self._join(log_mean, rows_axis=0) + units

    def cdf(self, values: Any) -> Any:
        """Return the probability that each row's target is at most `values`, in the user's units.

        `values` is one value, one for each row, or a table or a dict of those by output.
        """
        raise ValueError(
            f"The classes of {list(self._targets.columns)} have no order, so they have no `cdf`. "
            'Read their probabilities, or fit with likelihood="ordinal".'
        )

    def _by_row(self, values: Any) -> pd.DataFrame:
        """Return the argument of `cdf` with a line for each row and a column for each target."""
        columns, values = self._targets.columns, scalar(values)
        is_labelled = isinstance(values, Mapping | pd.Series) and len(columns) > 1
        if is_labelled and is_named(columns) and set(values.keys()) == set(columns):
            values = pd.DataFrame({c: np.broadcast_to(values[c], len(self)) for c in columns})
        refuse_reordered(self._index, values=values)
        frame = as_frame(np.repeat(values, len(self)) if np.ndim(values) == 0 else values, "values")
        if np.ndim(values) < 2:
            frame = frame.iloc[:, [0] * len(columns)].set_axis(range(len(columns)), axis=1)
        if len(frame) != len(self):
            raise ValueError(f"Got {len(frame)} values; expected one, or {len(self)}: one a row.")
        if frame.isna().any(axis=None):
            raise ValueError("values holds NaN; expected a value for every row.")
        frame = select(frame, columns, "values")
        return frame if self._index is None else frame.set_axis(self._index)

    @property
    @abstractmethod
    def function_draws(self) -> Any:
        """Return the mean or the class probabilities under each draw: ``(draws, rows, ...)``."""

    def sample(self, n: int = 1, seed: int = 0) -> Any:
        """Simulate `n` sets of targets, noise included, as ``(n, rows, ...)``.

        Each set comes from one posterior draw, so it is one function across all the rows.
        """
        if n < 1:
            raise ValueError(f"Got n={n}; expected at least one sample.")
        with isolated(seed), unvalidated():
            draws = torch.randperm(self._mixture.draws)[torch.arange(n) % self._mixture.draws]
            parts = map(self._batch.take, chunks(len(self), n * self._mixture.columns))
            samples = [self._mixture.components(part, draws).sample() for part in parts]
        return self._decode(torch.cat(samples, dim=1).numpy())

    def _decode(self, values: NDArray[Any]) -> Any:
        """Map `values` to the user's units, and raise them to 0 where the likelihood says so."""
        found, floored = self._targets.decode(values), self._mixture.likelihood.floored
        return np.maximum(found, np.where(floored, 0.0, -np.inf)) if np.any(floored) else found

    def to_frame(self, level: float = 0.9) -> pd.DataFrame:
        """Summarise each row under its own index. Intervals have probability `level`."""
        return pd.DataFrame(self._summaries(level), index=self._index)

    def _indexed(self, index: pd.Index | None) -> Self:
        self._index = index
        return self

    @abstractmethod
    def _summaries(self, level: float) -> Columns: ...

    def _of_rows(self, rows: ArrayLike) -> Self:
        return type(self)(self._mixture, self._batch.take(torch.tensor(rows)), self._targets)

    def _of_draws(self, draws: Tensor | None) -> Self:
        if draws is None:
            return self
        return type(self)(PartOfMixture(self._mixture, draws), self._batch, self._targets)

    @cached_property
    def _whole(self) -> Distribution:
        return self._mixture.components(self._batch)

    def _gather(self, summary: Callable[[Distribution], Tensor], rows_axis: int = 0) -> Floats:
        """Apply `summary` to each chunk of rows' components, and join them in a read-only array."""
        return self._join(lambda _, components: summary(components), rows_axis)

    def _join(self, summary: Callable[[slice, Distribution], Tensor], rows_axis: int) -> Floats:
        joined = torch.empty(0)
        for rows in self._parts:
            whole = len(self._parts) == 1
            components = self._whole if whole else self._mixture.components(self._batch.take(rows))
            with unvalidated():
                part = summary(rows, components).movedim(rows_axis, 0)
            # Small results kept between large working arrays would fragment the heap.
            if rows.start == 0:
                joined = part.new_empty(len(self), *part.shape[1:])
            joined[rows] = part
        array = joined.movedim(0, rows_axis).numpy()
        array.flags.writeable = False
        return array


def tails(level: float) -> list[float]:
    """Return the quantile levels that bound a central interval."""
    if not 0 < level < 1:
        raise ValueError(f"Got level={level}; expected a probability, such as 0.9.")
    return [(1 - level) / 2, (1 + level) / 2]
