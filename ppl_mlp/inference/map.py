"""Maximum a posteriori estimation."""

from dataclasses import replace
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import Auto, Count, Positive, settings
from ppl_mlp.density import Target
from ppl_mlp.inference.curvature.gauss_newton import LARGEST_FULL
from ppl_mlp.inference.optim.adam import adam
from ppl_mlp.inference.optim.batches import GradientMethod, is_costly
from ppl_mlp.inference.optim.config import Optimizer, OptimizerConfig
from ppl_mlp.inference.optim.descent import descend
from ppl_mlp.inference.optim.evidence import EvidenceSearch
from ppl_mlp.inference.optim.newton import newton
from ppl_mlp.inference.optim.quasi_newton import conjugate_gradients, lbfgs, precise_lbfgs
from ppl_mlp.inference.optim.starts import LOOSE, warm_starts
from ppl_mlp.inference.optim.stopping import STOPPED_EARLY, EarlyStopping, with_noise_of
from ppl_mlp.inference.results import Approximation, Draws
from ppl_mlp.models.requirements import Requirement


class _Choice(NamedTuple):
    optimizer: Optimizer
    steps: int
    options: tuple[str, ...] = ()
    reaches_zero: bool = False
    """Whether it leaves weights at exactly 0 under a Laplace prior."""


# The default step counts are heuristics: the cheaper an optimiser's step, the more it takes.
_OPTIMIZERS = {
    "auto": _Choice(adam, 1000, ("learning_rate", "batch_size"), reaches_zero=True),
    "adam": _Choice(adam, 1000, ("learning_rate", "batch_size")),
    "sgd": _Choice(descend, 5000, ("learning_rate", "batch_size", "tau")),
    "gradient_descent": _Choice(descend, 3000, ("learning_rate",), reaches_zero=True),
    "cg": _Choice(conjugate_gradients, 500),
    "lbfgs": _Choice(lbfgs, 500, reaches_zero=True),
    "newton": _Choice(newton, 50),
}
_ADAM_RATE = 0.01
"""Adam's initial rate. A heuristic, ten times Adam's default, for runs of only 1,000 steps."""
_SGD_BATCH = 32
"""SGD's default batch size. A heuristic that trades gradient noise for the cost of a step."""
_FINAL_STEPS = 1000
"""The most L-BFGS iterations after Adam. A heuristic that bounds the run time."""
_LARGEST_TO_POLISH = 200
"""The most weights refined in double precision. A heuristic: a Newton step's cost is cubic."""


class Modes(NamedTuple):
    positions: Tensor
    scales: str
    history: Tensor


@settings
class ModeSearch(GradientMethod):
    """Alternates an optimiser with evidence updates of the scales. See `MAP` for the options."""

    optimizer: Literal["auto", "adam", "sgd", "gradient_descent", "cg", "lbfgs", "newton"] = "auto"
    tau: Positive | Auto = "auto"

    def __post_init__(self) -> None:
        GradientMethod.__post_init__(self)
        for option in ("learning_rate", "batch_size", "tau"):
            unused = option not in _OPTIMIZERS[self.optimizer].options
            if unused and getattr(self, option) not in ("auto", None):
                users = [name for name, choice in _OPTIMIZERS.items() if option in choice.options]
                raise ValueError(
                    f"optimizer={self.optimizer!r} has no {option}; it is for {', '.join(users)}."
                )

    def _plan(
        self, target: Target, generator: torch.Generator, progress: Progress
    ) -> tuple[Optimizer, OptimizerConfig]:
        choice, program, sgd = _OPTIMIZERS[self.optimizer], target.program, self.optimizer == "sgd"
        if program.lasso_rates().any() and not choice.reaches_zero:
            raise ValueError(
                f"optimizer={self.optimizer!r} would jitter around the Laplace prior's kink, and "
                'leave no weight at 0. Use "auto", "lbfgs" or "gradient_descent".'
            )
        if self.optimizer == "newton" and len(program.linear) > LARGEST_FULL:
            raise ValueError(
                f"Newton's method factorises the curvature, and takes up to {LARGEST_FULL} "
                f'weights; this model has {len(program.linear)}. Use "lbfgs" or "adam".'
            )
        steps, rate, batch_size = self._budget(
            target, choice.steps, _ADAM_RATE, _SGD_BATCH if sgd else None
        )
        if "batch_size" not in choice.options:
            batch_size = target.rows
            steps = self.epochs or (choice.steps if self.steps == "auto" else self.steps)
        by_curvature = choice.optimizer is descend and self.learning_rate == "auto"
        return choice.optimizer, OptimizerConfig(
            target,
            program.linear,
            steps,
            generator,
            progress,
            learning_rate=None if by_curvature else rate,
            batch_size=batch_size,
            tau=(steps / 10 if sgd else torch.inf) if self.tau == "auto" else self.tau,
        )

    def _find_modes(
        self, target: Target, count: int, generator: torch.Generator, progress: Progress
    ) -> Modes:
        optimizer, config = self._plan(target, generator, progress)
        program, positions = target.program, target.initial(count, generator)
        search = None
        if len(program.scale_coordinates):
            search = EvidenceSearch(optimizer, config)
        positions, history = (
            search.run(positions, progress) if search else optimizer(config, positions)
        )
        if self.optimizer == "auto" and (not is_costly(target) or program.lasso_rates().any()):
            positions = _settle(config, positions)
        if self.optimizer == "auto" and count == 1 and not (program.holds_scales or target.resumed):
            positions = _or_better_mode(config, positions)
        if search:
            positions = search.with_corrected_noise(positions)
        return Modes(positions.to(program.output_dtype), "evidence" if search else "mode", history)


def _or_better_mode(config: OptimizerConfig, found: Tensor) -> Tensor:
    """Swap a function's mode for one found from its prior, if that is clearly higher."""
    target = config.target
    if is_costly(target):
        return found
    other = warm_starts(target, 1, config.steps, config.generator, config.progress)
    here, there = target.value_and_grad(torch.cat([found.to(other), other]))[0]
    return _settle(config, other) if there > here + 1 else found


def _settle(config: OptimizerConfig, positions: Tensor) -> Tensor:
    """Refine `positions` by L-BFGS and then, for a small model, in double precision."""
    positions = lbfgs(replace(config, steps=_FINAL_STEPS), positions).positions
    if len(config.moving) > _LARGEST_TO_POLISH:
        return positions
    if config.target.program.lasso_rates().any():
        return precise_lbfgs(replace(config, steps=100), positions).positions
    return newton(replace(config, steps=10), positions).positions


@settings
class PointEstimate(ModeSearch):
    """The base of methods that return optimised points, which may stop short of the mode."""

    early_stopping: bool = False
    patience: Count = 20

    _requires: ClassVar[tuple[Requirement, ...]] = ()

    def _points(
        self, target: Target, count: int, generator: torch.Generator, progress: Progress
    ) -> Draws:
        if not self.early_stopping:
            positions, scales, history = self._find_modes(target, count, generator, progress)
            return Draws(positions[None], kind="points", scales=scales, history=history)
        with target.validating(generator) as (training, validation):
            optimizer, config = self._plan(training, generator, progress)
            if self.optimizer == "auto" and target.program.lasso_rates().any():
                optimizer = lbfgs
            starts = training.initial(count, generator)
            if not target.resumed:
                starts = target.program.with_scales(starts, training.data, *LOOSE)
            callbacks = [EarlyStopping(validation, start, self.patience) for start in starts]
            histories = [
                optimizer(replace(config, callback=callback), start[None]).history
                for callback, start in zip(callbacks, starts, strict=True)
            ]
        return Draws(
            torch.stack([with_noise_of(validation, callback.best) for callback in callbacks])[None],
            kind="points",
            scales="validation",
            history=histories[0],
            validation_history=torch.tensor(callbacks[0].history, dtype=torch.float64),
            notes=(STOPPED_EARLY,),
        )


@settings
class MAP(PointEstimate):
    """The maximum a posteriori point: one network, with no uncertainty about its weights.

    For an `MLP`, learned scales and noise are set by the evidence, and the weights are the mode
    given those; a noise that varies with the inputs is then raised once more. For a user's
    function it is the mode of the unconstrained density, Jacobians included, which is also the
    centre of `Laplace`.

    Args:
        optimizer: ``"auto"`` is Adam, finished by second-order steps if those are cheap.
            The rest run alone.
        steps: The optimiser's steps. It takes half as many after each update of the scales.
        epochs: The same length, in passes over the rows.
        learning_rate: Adam's largest rate. For ``"sgd"`` and
            ``"gradient_descent"`` it multiplies the mean gradient per row, and ``"auto"`` is
            1 / lambda_max.
        batch_size: Rows in a step of Adam or SGD. None takes all.
        tau: SGD's rate at step t is ``learning_rate * tau / (t + tau)``.
        early_stopping: Train on all but `fit`'s validation rows, and return the weights that do
            best on those. The prior's scales are then held at 1.
        patience: The checks without improvement that end training. A check follows each epoch
            or 10 steps, whichever is longer, or each step of a second-order optimiser.
    """

    def run(
        self, target: Target, *, generator: torch.Generator, progress: Progress
    ) -> Approximation:
        return self._points(target, 1, generator, progress)
