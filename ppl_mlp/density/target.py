"""A program and its data, as a log density with a gradient."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from ppl_mlp._internal.batching import chunks, over_draws
from ppl_mlp.density.autodiff import BatchedGradient
from ppl_mlp.density.program import Program
from ppl_mlp.density.validation import Validation
from ppl_mlp.rows import Rows

P = ParamSpec("P")
R = TypeVar("R")


class State(NamedTuple):
    """Holds the current position of each chain, with its log density and gradient."""

    position: Tensor
    """The shape is ``(chains, dim)``."""
    log_density: Tensor
    """The shape is ``(chains,)``, and the dtype is float64."""
    gradient: Tensor
    """The shape is ``(chains, dim)``."""

    def where(self, keep: Tensor, other: "State") -> "State":
        """Return this state in the chains where `keep` holds, and `other` in the rest."""
        return State(
            torch.where(keep[:, None], self.position, other.position),
            torch.where(keep, self.log_density, other.log_density),
            torch.where(keep[:, None], self.gradient, other.gradient),
        )


class Start(NamedTuple):
    """Gives the positions to begin from, in place of random weights."""

    positions: Tensor
    """The shape is ``(copies, dim)``, and chains take the copies in turn."""
    resumed: bool = False
    """This is True if they come from a fit of the same model, and so need no warm start."""
    sd: Tensor | None = None
    """This holds the sds of a mean-field fit that is resumed."""
    kl_weight: float = 1.0

    @classmethod
    def of(cls, earlier: Any, positions: Tensor) -> "Start":
        """Go on from some `positions` of an `earlier` approximation."""
        return cls(positions, True, getattr(earlier, "sd", None), earlier.kl_weight)


class Quadratic(NamedTuple):
    """A Gaussian's log density up to a constant: ``slope @ d - d @ precision @ d / 2``.

    ``d`` is the position less `centre`. The precision is symmetric and sparse, with its `entries`
    at the ``(2, entries)`` indices `pairs`.
    """

    centre: Tensor
    slope: Tensor
    pairs: Tensor
    entries: Tensor

    def value_and_grad(self, position: Tensor) -> tuple[Tensor, Tensor]:
        offset, (rows, columns) = position - self.centre, self.pairs
        pull = torch.zeros_like(offset).index_add_(1, rows, self.entries * offset[:, columns])
        return ((self.slope - pull / 2) * offset).sum(1, dtype=torch.float64), self.slope - pull


@dataclass
class Work:
    """Counts gradients, and the rows that they read."""

    gradients: int = 0
    rows: int = 0

    def add(self, gradients: int, rows: int) -> None:
        self.gradients += gradients
        self.rows += gradients * rows

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        before = self.gradients, self.rows
        try:
            yield
        finally:
            self.gradients, self.rows = before


class Target:
    """Evaluates the unnormalised log posterior of unconstrained ``(chains, dim)`` positions.

    An inference method needs `dim`, `initial` and `value_and_grad`, and may use `rows`, `state`,
    `log_prior`, `log_likelihood` and `validating`. They give the same results, up to rounding,
    whichever back end computes them.

    Attributes:
        program: The model without its data: sites, starting points, outputs and Jacobians.
        data: The training rows, as the model sees them. `x` and `y` are its inputs and targets.
        holdout: How `validating` finds its rows.
        start: Where `initial` begins, if not at random.
        work: The gradients so far, summed over chains.
        temperature: The log likelihood is divided by this; see `tempered`.
        prior: What stands in for the model's prior in every gradient, if anything does.
        notes: What the user should know of the model, or of the path that it takes.
        loops: Compiled stand-ins for `inner_loop` functions, by name.
    """

    path = "pyro"
    prior: Quadratic | None = None

    def __init__(
        self,
        program: Program,
        data: Rows,
        holdout: Validation = Validation(),
        start: Start | None = None,
    ) -> None:
        self.program = program = program.on(data)
        self.data, self.holdout, self.start = data, holdout, start
        self.work, self.temperature = Work(), 1.0
        self.notes: tuple[str, ...] = program.notes
        self.loops: Mapping[str, Callable[..., Any]] = {}
        self._gradient = BatchedGradient(partial(_log_density, program))

    @property
    def dim(self) -> int:
        """Return the length of a position."""
        return self.program.dim

    @property
    def rows(self) -> int:
        """Return the number of training rows."""
        return self.data.rows

    @property
    def size(self) -> int:
        """Return about how many observations a gradient reads."""
        return self.rows * max(1, self.program.row_size)

    @property
    def x(self) -> Tensor:
        """Return the encoded ``(rows, inputs)``, whose dtype and device positions share."""
        return self.data.x

    @property
    def y(self) -> Tensor:
        """Return the encoded targets, as ``(rows,)`` or ``(rows, outputs)``."""
        return self.data.y

    @property
    def validation(self) -> float | tuple[Tensor, Tensor]:
        """Return the user's held-out ``(x, y)``, or the fraction of training rows to hold out."""
        given = self.holdout.given
        return self.holdout.fraction if given is None else (given.x, given.y)

    @property
    def resumed(self) -> bool:
        """Return whether `initial` goes on from an earlier fit of the same model."""
        return self.start is not None and self.start.resumed

    @property
    def gradient_evaluations(self) -> int:
        """Return the number of gradients so far, summed over chains."""
        return self.work.gradients

    @property
    def compile_seconds(self) -> float:
        """Return the time spent compiling so far, which a fit's `seconds` leaves out."""
        return 0.0

    def initial(self, chains: int, generator: torch.Generator) -> Tensor:
        """Return independent starting points, as ``(chains, dim)``."""
        if (start := self.start) is not None:
            return start.positions[torch.arange(chains) % len(start.positions)].to(self.x)
        return self.program.initial(chains, generator, self.data)

    def value_and_grad(
        self,
        position: Tensor,
        *,
        rows: Tensor | None = None,
        weight: float = 1.0,
        prior_weight: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        """Return ``prior_weight * log prior + weight * log likelihood`` and its gradient.

        Their shapes are ``(chains,)``, in double precision, and ``(chains, dim)``. Given the
        indices `rows`, the likelihood is estimated from those, without bias.
        """
        batch = self.data.take(rows)
        self.work.add(len(position), batch.rows)
        if batch.rows < self.rows and self.program.needs_all_rows:
            raise ValueError(
                "The model's prior, a factor or a scale depends on which rows it is given, so a "
                "minibatch would change it. Use batch_size=None, or compute that outside the model."
            )
        weight *= self.rows / batch.rows / self.temperature
        evaluate = partial(self._evaluate, position, batch, weight)
        return self._under_prior(evaluate, position, prior_weight)

    def prior_value_and_grad(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log prior and its gradient. This counts as one gradient evaluation."""
        self.work.add(len(position), 0)
        batch = self.data if self.program.needs_all_rows else self.data.take(slice(1))
        return self._under_prior(partial(self._evaluate, position, batch, 0.0), position, 1.0)

    def precise_value_and_grad(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Evaluate one ``(dim,)`` position through Pyro, in the position's own precision."""
        self.work.add(1, self.rows)
        data, weight = self.data.to(position), 1 / self.temperature
        evaluate = partial(Target._evaluate, self, position[None], data, weight)
        value, gradient = self._under_prior(evaluate, position[None], 1.0)
        return value[0], gradient[0]

    def one_value_and_grad(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Evaluate one ``(dim,)`` position."""
        value, gradient = self.value_and_grad(position[None])
        return value[0], gradient[0]

    def state(self, position: Tensor) -> State:
        """Return the positions together with their log densities and gradients."""
        return State(position, *self.value_and_grad(position))

    def batch(self, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the inputs and targets of the listed rows, or of all."""
        batch = self.data.take(rows)
        return batch.x, batch.y

    def log_prior(self, position: Tensor) -> Tensor:
        """Return the log prior, Jacobians included, as ``(chains,)``."""
        return self.program.over_prior(self.program.log_prior, position.to(self.x))

    def log_likelihood(self, position: Tensor) -> Tensor:
        """Return each training row's log likelihood, as ``(chains, rows)``."""
        program, position = self.program, position.to(self.x)
        if not program.predicts:
            return over_draws(lambda at: program.densities(at, self.data).log_likelihood, position)
        data, parts = program.weighted(position[0], self.data), []
        for batch in map(data.take, chunks(self.rows, len(position) * program.columns)):
            parts.append(program.log_likelihoods(program.outputs(position, batch.x), batch))
        return torch.cat(parts, dim=1)

    @contextmanager
    def tempered(self, temperature: float) -> Iterator[None]:
        """Within this context, raise the likelihood to ``1 / temperature`` in every gradient."""
        before, self.temperature = self.temperature, self.temperature * temperature
        try:
            yield
        finally:
            self.temperature = before

    @contextmanager
    def validating(self, generator: torch.Generator) -> Iterator[tuple["Target", "Target"]]:
        """Yield targets of the rows to train on and to validate on.

        The split keeps groups whole and, if asked, time order. Their work counts as this one's.
        """
        training, validation = self.holdout.split(self.data, generator)
        yield self.with_rows(training), self._on(validation)

    def with_rows(self, data: Rows, prior: Quadratic | None = None) -> "Target":
        """Return the same kind of target on other rows, and perhaps under another `prior`.

        Its work counts as this one's.
        """
        other = self._on(data)
        other.prior, other.temperature, other.work = prior, self.temperature, self.work
        return other

    def _on(self, data: Rows) -> "Target":
        """Return the same kind of target on other rows."""
        return Target(self.program, data, Validation(shuffle=self.holdout.shuffle), self.start)

    def _under_prior(
        self, evaluate: Callable[[float], tuple[Tensor, Tensor]], position: Tensor, weight: float
    ) -> tuple[Tensor, Tensor]:
        """Call `evaluate` with the prior's `weight`, or else with 0, and add `prior` instead."""
        if self.prior is None:
            return evaluate(weight)
        (value, gradient), (log_prior, slope) = evaluate(0.0), self.prior.value_and_grad(position)
        return value + weight * log_prior, gradient + weight * slope

    def _evaluate(
        self, position: Tensor, batch: Rows, weight: float, prior_weight: float
    ) -> tuple[Tensor, Tensor]:
        # Filled in place, because a copy from the host would wait for a device.
        weights = batch.x.new_full((2,), prior_weight, dtype=torch.float64)
        weights[1].fill_(weight)
        return self._differentiate(position, batch, weights)

    def _differentiate(
        self, position: Tensor, batch: Rows, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        budget = 2**24 if batch.x.is_cpu else 2**28
        parts = chunks(batch.rows, len(position) * self.program.width, budget)
        parts = [slice(None)] if self.program.needs_all_rows else parts
        weights = torch.stack([weights[0] / len(parts), weights[1]])
        value, gradient = self._gradient(position, batch.take(parts[0]), weights)
        for part in parts[1:]:
            more = self._gradient(position, batch.take(part), weights)
            value, gradient = value + more[0], gradient + more[1]
        return value, gradient


def _log_density(program: Program, position: Tensor, batch: Rows, weights: Tensor) -> Tensor:
    log_prior, by_row = program.densities(position, batch)
    return weights[0] * log_prior + weights[1] * by_row.sum(dtype=torch.float64)


def inner_loop(
    function: Callable[Concatenate[Target, P], R],
) -> Callable[Concatenate[Target, P], R]:
    """Mark a loop of steps that a target may replace with a compiled twin of the same name.

    Such a loop makes no choices, and is handed its minibatches and its random numbers or their
    seeds. The loop itself runs if the call has keyword options, or the twin returns NotImplemented.
    """

    @wraps(function)
    def dispatch(target: Target, /, *args: P.args, **options: P.kwargs) -> R:
        twin = None if options else target.loops.get(function.__name__)
        found = twin(target, *args) if twin else NotImplemented
        return function(target, *args, **options) if found is NotImplemented else found

    return dispatch
