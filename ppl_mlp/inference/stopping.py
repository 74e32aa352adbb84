"""Early stopping on validation rows."""

import math

from torch import Tensor

from ppl_mlp.inference.quasi_newton import maximize
from ppl_mlp.target import NetworkProgram, Target


class EarlyStopping:
    """A watcher of one position. It keeps the best, and stops `patience` showings after it."""

    def __init__(self, validation: Target, start: Tensor, patience: int) -> None:
        self._validation, self._patience = validation, patience
        self._best, self._best_score, self._waited = start, -math.inf, 0
        self.history: list[tuple[int, float]] = []
        self(start[None], 0)

    def __call__(self, positions: Tensor, steps: int) -> bool:
        score = float(self._validation.log_likelihood(positions).mean())
        self.history.append((steps, score))
        self._waited += 1
        if score > self._best_score:
            self._best, self._best_score, self._waited = positions[0].clone(), score, 0
        return self._waited >= self._patience

    def best(self) -> Tensor:
        """With a network's noise fitted to the validation rows; training rows would flatter it."""
        validation, program = self._validation, self._validation.program
        best = self._best.to(validation.x)
        if isinstance(program, NetworkProgram) and len(own := program.likelihood_coordinates):
            return maximize(validation.one_value_and_grad, best, own, steps=50)
        return best
