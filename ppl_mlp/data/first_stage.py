"""What the other inputs say of the linear ones.

Shrinking a network's fit of confounders moves their effect into an unshrunk coefficient (Hahn,
Murray and Carvalho 2020). So each linear input is split into its expectation given the other inputs
and the rest, as in Robinson 1988. Both parts get a coefficient, and the second is the input's own.
"""

from dataclasses import dataclass

import numpy as np

from ppl_mlp._internal.batching import chunks
from ppl_mlp.data.checks import Floats


@dataclass(frozen=True, eq=False)
class FirstStage:
    """Holds a few draws of a tanh network, which predicts the inputs `linear` from the `free`."""

    linear: tuple[int, ...]
    free: tuple[int, ...]
    layers: tuple[tuple[Floats, Floats], ...]
    """Each has weights ``(draws, sources, units)`` and biases ``(draws, 1, units)``."""
    skip: Floats
    """These weights lead from the inputs to the outputs, as ``(free, linear)``."""

    def split(self, x: Floats) -> Floats:
        """Subtract its expectation from each linear input of `x`, and append the expectations."""
        size = max(weights.shape[0] * weights.shape[2] for weights, _ in self.layers)
        expected = np.vstack(
            [self._expected(x[rows][:, self.free]) for rows in chunks(len(x), size)]
        )
        found = np.hstack([x, expected])
        found[:, self.linear] -= expected
        return found

    def _expected(self, free: Floats) -> Floats:
        units = free
        for number, (weights, biases) in enumerate(self.layers):
            units = (np.tanh(units) if number else units) @ weights + biases
        return units.mean(0) + free @ self.skip
