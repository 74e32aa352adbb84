"""A program and its data, as a log density with a gradient."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from ppl_mlp.batching import chunks, over_draws
from ppl_mlp.handlers import unvalidated
from ppl_mlp.target.autodiff import BatchedGradient
from ppl_mlp.target.network_program import NetworkProgram
from ppl_mlp.target.program import Program
from ppl_mlp.target.transplant import linear_fit, transplant

P = ParamSpec("P")
R = TypeVar("R")
Rows = tuple[Tensor, Tensor]
"""Inputs and targets."""

_MOST_VALIDATION_ROWS = 10_000


class State(NamedTuple):
    """Chains at one moment."""

    position: Tensor
    """``(chains, dim)``"""
    log_density: Tensor
    """``(chains,)``, in float64"""
    gradient: Tensor
    """``(chains, dim)``"""

    def where(self, keep: Tensor, other: "State") -> "State":
        """This state in the chains where `keep` holds, and `other` in the rest."""
        return State(
            torch.where(keep[:, None], self.position, other.position),
            torch.where(keep, self.log_density, other.log_density),
            torch.where(keep[:, None], self.gradient, other.gradient),
        )


class Start(NamedTuple):
    """Where to begin, in place of random weights."""

    positions: Tensor
    """``(copies, dim)``, which chains take in turn."""
    resumed: bool = False
    """Whether they are an earlier fit's of the same model, and so need no warm start."""
    sd: Tensor | None = None
    """Of a mean-field fit that is resumed."""
    kl_weight: float = 1.0


class Target:
    """The log posterior density, up to a constant, of unconstrained ``(chains, dim)`` positions.

    Attributes:
        program: The model without its data: sites, starting points, outputs and Jacobians.
        x, y: The training rows, as the model sees them.
        validation: Held-out ``(x, y)``, or the fraction of the training rows to hold out, for
            methods that tune or stop on such rows.
        start: Where `initial` begins, if not at random.
        gradient_evaluations: The count so far, summed over chains.
        loops: Compiled stand-ins for `inner_loop` functions, by name.
    """

    path = "pyro"

    def __init__(
        self,
        program: Program,
        x: Tensor,
        y: Tensor,
        validation: float | Rows = 0.2,
        start: Start | None = None,
    ) -> None:
        self.program = program
        self.x, self.y = x, y
        self.validation, self.start = validation, start
        self.gradient_evaluations = 0
        self.loops: Mapping[str, Callable[..., Any]] = {}
        self._gradient = BatchedGradient(self._log_density)

    @property
    def dim(self) -> int:
        return self.program.dim

    @property
    def rows(self) -> int:
        return len(self.x)

    @property
    def compile_seconds(self) -> float:
        """The time spent compiling so far, which a fit's `seconds` leaves out."""
        return 0.0

    def initial(self, chains: int, generator: torch.Generator) -> Tensor:
        """Independent starting points."""
        program, start = self.program, self.start
        if start is not None:
            return start.positions[torch.arange(chains) % len(start.positions)].to(self.x)
        positions = program.initial(chains, generator)
        if isinstance(program, NetworkProgram) and program.starts_linear:
            return transplant(program, positions, linear_fit(program, self.x, self.y))
        return positions

    @property
    def resumed(self) -> bool:
        return self.start is not None and self.start.resumed

    def value_and_grad(
        self,
        position: Tensor,
        *,
        rows: Tensor | None = None,
        weight: float = 1.0,
        prior_weight: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        """``prior_weight * log prior + weight * log likelihood`` and its gradient.

        Given the indices `rows`, the likelihood is estimated from those, without bias.
        """
        self.gradient_evaluations += len(position)
        x, y = self.batch(rows)
        return self._evaluate(position, x, y, weight * self.rows / len(x), prior_weight)

    def prior_value_and_grad(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Of the log prior alone. It counts as the gradient that it is a part of."""
        self.gradient_evaluations += len(position)
        return self._evaluate(position, self.x[:1], self.y[:1], 0.0, 1.0)

    def batch(self, rows: Tensor | None) -> Rows:
        """The listed rows, or all."""
        return (self.x, self.y) if rows is None else (self.x[rows], self.y[rows])

    def precise_value_and_grad(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Of one ``(dim,)`` position, through Pyro and in the position's own precision."""
        self.gradient_evaluations += 1
        x, y = self.x.to(position), self.y.to(position) if self.y.is_floating_point() else self.y
        value, gradient = Target._evaluate(self, position[None], x, y, 1.0, 1.0)
        return value[0], gradient[0]

    def one_value_and_grad(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Of one ``(dim,)`` position."""
        value, gradient = self.value_and_grad(position[None])
        return value[0], gradient[0]

    def state(self, position: Tensor) -> State:
        return State(position, *self.value_and_grad(position))

    @contextmanager
    def validating(self, generator: torch.Generator) -> Iterator[tuple["Target", "Target"]]:
        """Targets of the rows to train on and to validate on. Their work counts as this one's."""
        parts = validation_split(self.x, self.y, self.validation, generator)
        training, validation = (self._on(x, y) for x, y in parts)
        yield training, validation
        self.gradient_evaluations += training.gradient_evaluations

    def _on(self, x: Tensor, y: Tensor) -> "Target":
        """The same kind of target, on other rows."""
        return Target(self.program, x, y, start=self.start)

    def log_prior(self, position: Tensor) -> Tensor:
        """Shape ``(chains,)``."""
        return over_draws(self.program.log_prior, position.to(self.x))

    def log_likelihood(self, position: Tensor) -> Tensor:
        """Shape ``(chains, rows)``."""
        parts = []
        for rows in chunks(self.rows, len(position) * self.program.columns):
            outputs = self.program.outputs(position.to(self.x), self.x[rows])
            with unvalidated():
                log_prob = self.program.distribution(outputs).log_prob(self.y[rows])
            parts.append(log_prob.reshape(*outputs.shape[:2], -1).sum(-1))
        return torch.cat(parts, dim=1)

    def _evaluate(
        self, position: Tensor, x: Tensor, y: Tensor, weight: float, prior_weight: float
    ) -> tuple[Tensor, Tensor]:
        # Filled in place, because a copy from the host would wait for a device.
        weights = x.new_full((2,), weight, dtype=torch.float64)
        weights[0].fill_(prior_weight)
        return self._differentiate(position, x, y, weights)

    def _differentiate(self, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        position, x, y, weights = arguments
        parts = chunks(len(x), len(position) * self.program.width, 2**24 if x.is_cpu else 2**28)
        weights = torch.stack([weights[0] / len(parts), weights[1]])
        value, gradient = self._gradient(position, x[parts[0]], y[parts[0]], weights)
        for part in parts[1:]:
            more = self._gradient(position, x[part], y[part], weights)
            value, gradient = value + more[0], gradient + more[1]
        return value, gradient

    def _log_density(self, position: Tensor, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        log_prior, by_row = self.program.densities(position, x, y)
        return weights[0] * log_prior + weights[1] * by_row.sum(dtype=torch.float64)


def validation_split(
    x: Tensor, y: Tensor, validation: float | Rows, generator: torch.Generator
) -> tuple[Rows, Rows]:
    """The rows to train on, and those to validate on."""
    if isinstance(validation, tuple):
        return (x, y), validation
    if len(x) < 2:
        raise ValueError("A single row cannot be split for validation; pass validation=(X, y).")
    held = min(max(2, round(validation * len(x))), len(x) - 1, _MOST_VALIDATION_ROWS)
    order = torch.randperm(len(x), generator=generator)
    return (x[order[held:]], y[order[held:]]), (x[order[:held]], y[order[:held]])


def inner_loop(
    function: Callable[Concatenate[Target, P], R],
) -> Callable[Concatenate[Target, P], R]:
    """Mark a loop of steps that a target may replace with a compiled twin of the same name.

    Such a loop makes no choices and draws no random numbers: it is handed both.
    """

    @functools.wraps(function)
    def dispatch(target: Target, /, *args: P.args, **options: P.kwargs) -> R:
        return target.loops.get(function.__name__, function)(target, *args, **options)

    return dispatch
