"""Maximum a posteriori estimation."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import pydantic
import torch
from torch import Tensor

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.requirements import Requirement
from ppl_mlp._internal.settings import Auto, Count, Positive, known, settings
from ppl_mlp.density import Target
from ppl_mlp.inference import defaults
from ppl_mlp.inference.optim.adam import adam
from ppl_mlp.inference.optim.batches import GradientMethod
from ppl_mlp.inference.optim.config import Optimizer, OptimizerConfig, stay
from ppl_mlp.inference.optim.descent import descend
from ppl_mlp.inference.optim.evidence import EvidenceSearch
from ppl_mlp.inference.optim.lbfgs import lbfgs_steps
from ppl_mlp.inference.optim.newton import newton
from ppl_mlp.inference.optim.quasi_newton import conjugate_gradients, lbfgs, precise_lbfgs
from ppl_mlp.inference.optim.starts import LOOSE, warm_starts
from ppl_mlp.inference.optim.stopping import STOPPED_EARLY, EarlyStopping, with_noise_of
from ppl_mlp.inference.results import Draws
from ppl_mlp.inference.traits import Traits, lasso_rates

# Each optimiser, with the options that it takes.
_OPTIMIZERS: dict[str, tuple[Optimizer, tuple[str, ...]]] = {
    "auto": (adam, ("learning_rate", "batch_size")),
    "adam": (adam, ("learning_rate", "batch_size")),
    "sgd": (descend, ("learning_rate", "batch_size", "tau")),
    "gradient_descent": (descend, ("learning_rate",)),
    "cg": (conjugate_gradients, ()),
    "lbfgs": (lbfgs, ()),
    "newton": (newton, ()),
}
_FINAL_STEPS = 1000
"""The most iterations of SciPy's L-BFGS after Adam. A heuristic that bounds the run time."""
LARGEST_TO_POLISH = 200
"""The most weights refined in double precision. A heuristic: a Newton step's cost is cubic."""


@settings
class ModeSearch(GradientMethod):
    """Alternates an optimiser with evidence updates of the scales. See `MAP` for the options."""

    optimizer: Literal["auto", "adam", "sgd", "gradient_descent", "cg", "lbfgs", "newton"] = "auto"
    tau: Positive | Auto | None = "auto"
    polish: bool | Auto = "auto"
    starts: Annotated[int, pydantic.Field(ge=1, le=4)] | Auto = "auto"
    rounds: Count | Auto = "auto"

    def __post_init__(self) -> None:
        GradientMethod.__post_init__(self)
        for option in ("learning_rate", "batch_size", "tau"):
            users = [name for name, (_, options) in _OPTIMIZERS.items() if option in options]
            if self.optimizer not in users and getattr(self, option) not in ("auto", None):
                raise ValueError(
                    f"optimizer={self.optimizer!r} has no {option}; it is for {', '.join(users)}."
                )

    def _plan(
        self, target: Target, generator: torch.Generator, progress: Progress
    ) -> tuple[Optimizer, OptimizerConfig]:
        program = target.program
        reaches_zero = self.polish or self.optimizer in ("lbfgs", "gradient_descent")
        if lasso_rates(program).any() and not reaches_zero:
            raise ValueError(
                f"optimizer={self.optimizer!r} would jitter around the Laplace prior's kink, and "
                'leave no weight at 0. Use "auto", "lbfgs" or "gradient_descent".'
            )
        if self.optimizer == "newton" and len(program.linear) > defaults.LARGEST_FULL:
            raise ValueError(
                "Newton's method factorises the curvature, and takes up to "
                f"{defaults.LARGEST_FULL} weights; this model has {len(program.linear)}. "
                'Use "lbfgs" or "adam".'
            )
        steps, size = self.budget(target.rows)
        rate, tau = known(self.learning_rate), known(self.tau) or torch.inf
        config = OptimizerConfig(
            target, program.linear, steps, generator, progress, rate, size, tau
        )
        if not (steps or target.resumed or Traits.of(target).is_pretrained):
            raise ValueError(
                "steps=0 keeps the starting weights, which here are random. Use it with "
                "Network(module, pretrained=True), or with `start`."
            )
        return _OPTIMIZERS[self.optimizer][0] if steps else stay, config

    def _find_modes(
        self, target: Target, count: int, generator: torch.Generator, progress: Progress
    ) -> tuple[Tensor, str, Tensor]:
        """Return the modes as ``(count, dim)``, and the `scales` and `history` of a result."""
        optimizer, config = self._plan(target, generator, progress)
        network, positions = target.program.network, target.initial(count, generator)
        starts, search = known(self.starts), None
        if network and (network.learns_prior or len(network.likelihood_coordinates)):
            search = EvidenceSearch(optimizer, config, network)
            positions, history = search.run(positions, starts, known(self.rounds), progress)
        else:
            positions, history = optimizer(config, positions)
        if self.polish:
            positions = _polish(config, positions)
        if search:
            positions = search.with_corrected_noise(positions)
        elif starts > 1 and count == 1:
            positions = _or_better_mode(config, positions)
        scales = "evidence" if search else "mode"
        return positions.to(target.program.output_dtype), scales, history


def _or_better_mode(config: OptimizerConfig, found: Tensor) -> Tensor:
    """Swap a function's mode for one found from its prior, if that is clearly higher."""
    target = config.target
    other = warm_starts(target, 1, config.steps, config.generator, config.progress)
    here, there = target.value_and_grad(torch.cat([found.to(other), other]))[0]
    return _polish(config, other) if there > here + 1 else found


def _polish(config: OptimizerConfig, positions: Tensor) -> Tensor:
    """Refine `positions` by L-BFGS and then, for a small model, in double precision.

    A network with hidden layers has many modes of similar height, so finding one of them to many
    digits would gain nothing.
    """
    target, network = config.target, config.target.program.network
    has_lasso = lasso_rates(target.program).any()
    if network and network.depth and not has_lasso:
        positions, steps = positions.to(target.x), defaults.polishing_steps(Traits.of(target))
        return lbfgs_steps(target, positions, config.mask(positions), steps)
    positions = lbfgs(replace(config, steps=_FINAL_STEPS), positions).positions
    if len(config.moving) > LARGEST_TO_POLISH:
        return positions
    if has_lasso:
        return precise_lbfgs(replace(config, steps=100), positions).positions
    return newton(replace(config, steps=10), positions).positions


@settings
class PointEstimate(ModeSearch):
    """The base of methods that return optimised points, which may stop short of the mode."""

    early_stopping: bool = False
    patience: Count = 20

    requires: ClassVar[tuple[Requirement, ...]] = ()

    @property
    def _count(self) -> int:
        """The number of points to find."""
        return 1

    def _defaults(self, traits: Traits) -> defaults.Options:
        return defaults.point_estimate(self, traits, self._count)

    def _run(self, target: Target, generator: torch.Generator, progress: Progress) -> Draws:
        count = self._count
        if not self.early_stopping:
            positions, scales, history = self._find_modes(target, count, generator, progress)
            return Draws(positions[None], kind="points", scales=scales, history=history)
        with target.validating(generator) as (training, validation):
            optimizer, config = self._plan(training, generator, progress)
            starts = training.initial(count, generator)
            if (network := target.program.network) and not target.resumed:
                starts = network.with_scales(starts, training.data, *LOOSE)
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
        optimizer: ``"auto"`` is Adam, with `polish` if that is cheap. The rest run alone.
        polish: Finish by L-BFGS and, for a small model without hidden layers, by Newton steps in
            double precision.
        starts: The initial scales from which the evidence is searched, up to 4. For a model
            without learned scales, more than 1 also seeks the mode from draws of the prior.
        rounds: The most optimisations from each start, between which the scales are updated.
            A start that falls too far behind is given up sooner.
        steps: The optimiser's steps. It takes half as many after each update of the scales.
        epochs: The same length, in passes over the rows.
        learning_rate: Adam's largest rate. For ``"sgd"`` and
            ``"gradient_descent"`` it multiplies the mean gradient per row, and ``"auto"`` or None
            follows 1 / lambda_max.
        batch_size: Rows in a step of Adam or SGD. None takes all. For hidden layers on over 2,048
            rows ``"auto"`` is 512, and ``"auto"`` steps then grow as the root of the rows.
        tau: SGD's rate at step t is ``learning_rate * tau / (t + tau)``. None is constant.
        early_stopping: Train on all but `fit`'s validation rows, and return the weights that do
            best on those. The prior's scales are then held at 1.
        patience: The checks without improvement that end training. A check follows each epoch
            or 10 steps, whichever is longer, or each step of a second-order optimiser.
    """
