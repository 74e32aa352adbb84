"""What the other inputs say of the linear ones.

Shrinking a network's fit of confounders moves their effect into an unshrunk coefficient (Hahn,
Murray and Carvalho 2020). So each linear input is split into its expectation given the other inputs
and the rest, as in Robinson 1988. Both parts get a coefficient, and the second is the input's own.

The expectation is a least-squares fit on many basis functions, and not a shrunken one. The rest is
then orthogonal to all of them, so no error of the network within their span can bias the result.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ppl_mlp._internal.batching import chunks
from ppl_mlp.rows.frames import Floats
from ppl_mlp.rows.weighted import mean_and_sd

_ROWS_PER_TERM, _MOST_ON_AXES, _RIDGES = 4, 400, 300
_AIC, _STRICT = 2.0, 8.0
"""The chi-squared that an optional term must reach: one of a single input, or one of several."""
_LEAST_NEW = 0.002
"""A term needs this share of its variance to be new, which keeps the coefficients moderate."""


@dataclass(frozen=True, eq=False)
class FirstStage:
    """Predicts the inputs `linear` from the `free` ones and from ridge functions of those."""

    linear: tuple[int, ...]
    free: tuple[int, ...]
    directions: Floats
    biases: Floats
    """The ridge functions are ``tanh(x[:, free] @ directions + biases)``."""
    coefficients: Floats
    """These multiply 1, the free inputs and the ridge functions, as ``(terms, linear)``."""

    @classmethod
    def learn(
        cls,
        x: Floats,
        linear: tuple[int, ...],
        free: tuple[int, ...],
        weight: Floats | None,
        *,
        curved: bool,
    ) -> Self:
        """Select terms one by one. Linear and additive ones all enter if there are rows enough."""
        weight = np.ones(len(x)) if weight is None else weight
        rows = weight.sum() ** 2 / (weight**2).sum()
        directions, biases, on_axes = _ridges(x[:, free], weight, rows, curved)
        stage = cls(linear, free, directions, biases, np.empty(0))
        count = len(free) + len(biases)
        moments = np.zeros((1 + count + len(linear),) * 2)
        for part in chunks(len(x), count):
            columns = np.hstack([stage._terms(torch.tensor(x[part])).numpy(), x[part][:, linear]])
            moments += (weight[part, None] * columns).T @ columns / weight.sum()
        covariance = moments[1:, 1:] - np.outer(moments[0, 1:], moments[0, 1:])
        most, bars = int(rows / _ROWS_PER_TERM), np.full(count, _STRICT)
        bars[: len(free) + on_axes] = 0.0 if len(free) + on_axes <= 0.7 * most else _AIC
        bars[: len(free)] = 0.0 if len(free) <= most else _AIC
        chosen = np.sort(_selected(covariance, bars, rows, most)).astype(int)
        slopes = np.zeros((count, len(linear)))
        slopes[chosen] = np.linalg.solve(
            covariance[np.ix_(chosen, chosen)], covariance[chosen, count:]
        )
        used = chosen[chosen >= len(free)] - len(free)
        # The expectation is centred, so that its coefficient does not stand in for the intercept.
        terms = [
            -moments[:1, 1 : 1 + count] @ slopes,
            slopes[: len(free)],
            slopes[len(free) + used],
        ]
        return replace(
            stage,
            directions=directions[:, used],
            biases=biases[used],
            coefficients=np.vstack(terms),
        )

    def split(self, x: Tensor) -> Tensor:
        """Subtract its expectation from each linear input of `x`, and append the expectations."""
        coefficients = x.new_tensor(self.coefficients)
        parts = chunks(len(x), len(coefficients))
        expected = torch.cat([self._terms(x[part]) @ coefficients for part in parts])
        places = x.new_tensor(np.arange(x.shape[1]) == np.array(self.linear)[:, None])
        return torch.cat([x - expected @ places, expected], dim=1)

    def _terms(self, x: Tensor) -> Tensor:
        free = x[:, list(self.free)]
        ridges = (free @ x.new_tensor(self.directions) + x.new_tensor(self.biases)).tanh()
        return torch.cat([x.new_ones(len(x), 1), free, ridges], dim=1)


def _ridges(x: Floats, weight: Floats, rows: float, curved: bool) -> tuple[Floats, Floats, int]:
    """Return the candidates' directions and biases, and how many of the first lie along an axis."""
    (mean, sd), axes, found = mean_and_sd(x, weight), np.eye(x.shape[1]), []
    knots = int(np.clip(rows ** (1 / 3), 3, max(3, min(12, _MOST_ON_AXES / x.shape[1]))))
    for axis, column in zip(axes, x.T, strict=True) if curved else ():
        edges = np.unique(np.quantile(column, np.linspace(0.01, 0.99, knots + 2)))
        if len(np.unique(column)) > 2:
            widths = (edges[2:] - edges[:-2]) / 2
            found += [(axis / w, -knot / w) for knot, w in zip(edges[1:-1], widths, strict=True)]
    on_axes, random = len(found), np.random.default_rng(0)
    for number in range(_RIDGES if curved and x.shape[1] > 1 else 0):
        direction = random.standard_normal((x.shape[1],))
        direction[random.permutation(x.shape[1])[2 + number % 2 :]] = 0.0
        direction /= np.linalg.norm(direction) * np.where(sd > 0, sd, 1.0)
        found.append((direction, random.normal() - mean @ direction))
    directions = np.reshape([direction for direction, _ in found], (-1, x.shape[1]))
    return directions.T, np.array([bias for _, bias in found], float), on_axes


def _selected(covariance: Floats, bars: Floats, rows: float, most: int) -> list[int]:
    """Add the terms whose chi-squared passes their bar, the lowest bars first.

    The matrix is of the terms, and then the targets.
    """
    left, count, chosen = covariance.copy(), len(bars), list[int]()
    least = _LEAST_NEW * covariance.diagonal()[:count] + 1e-12
    while len(chosen) < most:
        variances = np.maximum(left.diagonal(), 1e-300)
        shares = (left[:count, count:] ** 2 / variances[count:]).max(1) / variances[:count]
        passes = (variances[:count] > least) & (rows * shares >= bars)
        if not passes.any():
            break
        best = int(np.where(passes & (bars == bars[passes].min()), shares, -1).argmax())
        left -= np.outer(left[best], left[best]) / left[best, best]
        chosen.append(best)
    return chosen
