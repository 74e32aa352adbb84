"""Scoring on validation rows, and stopping early."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ppl_mlp.density import Target
from ppl_mlp.inference.optim.quasi_newton import maximize
from ppl_mlp.likelihoods.observation import log_mixture
from ppl_mlp.rows import Rows


def some_rows(target: Target, most: int) -> Rows:
    """Return the target's rows or, if there are more than `most`, a fixed random choice of them."""
    if target.rows <= most:
        return target.data
    order = torch.randperm(target.rows, generator=torch.Generator().manual_seed(0), device="cpu")
    return target.data.take(order[:most].to(target.x.device))


def held_out(validation: Target, positions: Tensor) -> Tensor:
    """Return each row's log predictive density, ``(rows,)``, under the mixture of `positions`."""
    weight = validation.data.weight
    scores = log_mixture(validation.log_likelihood(positions), weight)
    return scores if weight is None else scores / weight.mean()


def with_noise_of(validation: Target, position: Tensor) -> Tensor:
    """Refit a network's noise to the validation rows, since training rows underestimate it."""
    network, position = validation.program.network, position.to(validation.x)
    if network and len(own := network.likelihood_coordinates):
        return maximize(validation.one_value_and_grad, position, own, steps=50)
    return position


class EarlyStopping:
    """A callback that keeps the `best` parameters, and stops after `patience` checks with no gain.

    The score is the mean log predictive density of the validation rows. `draws` maps the parameters
    to the ``(draws, dim)`` positions that predict.
    """

    def __init__(
        self,
        validation: Target,
        start: Tensor,
        patience: float,
        draws: Callable[[Tensor], Tensor] = lambda position: position[None],
    ) -> None:
        self._validation, self._patience, self._draws = validation, patience, draws
        self.best, self._best_score, self._waited = start, -math.inf, 0
        self.history: list[tuple[int, float]] = []
        self(start[None], 0)

    def __call__(self, parameters: Tensor, steps: int) -> bool:
        score = float(held_out(self._validation, self._draws(parameters[0])).mean())
        self.history.append((steps, score))
        self._waited += 1
        if score > self._best_score:
            self.best, self._best_score, self._waited = parameters[0].clone(), score, 0
        return self._waited >= self._patience


STOPPED_EARLY = "Training stopped early, at the weights that did best on validation rows."
