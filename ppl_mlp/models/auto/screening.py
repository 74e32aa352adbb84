"""Scoring a likelihood without fitting a network: a `Pilot`'s predictions stand in for its heads.

Each head is a straight line in a leave-one-out prediction. Those lines and the likelihood's own
parameters are fitted by maximum likelihood, which takes a few hundredths of a second.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy  # It imports each subpackage when that is first used.
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppl_mlp._internal.handlers import unvalidated
from ppl_mlp.likelihoods import NOISE_HEAD, Likelihood
from ppl_mlp.likelihoods.hurdle import SIZE_HEAD, ZERO_HEAD
from ppl_mlp.models.auto.pilot import Pilot
from ppl_mlp.models.resolved import shifted
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats
from ppl_mlp.rows.weighted import as_counts

_MOST_ROWS = 3000
_IMPUTATIONS = 6
"""Censored targets are imputed, and the pilot is refitted, this many times."""
_SLOPES = (0.0, 3.0)
"""A negative slope could read a row's own target out of its leave-one-out prediction."""
_LIMITS = (-12.0, 12.0)
"""Intercepts and the logarithms of parameters stay within these."""
_STEP = 1e-6


class Score(NamedTuple):
    log_density: float
    """The mean over rows in the user's units, less Akaike's penalty. Zeros and counts score their
    probability."""
    total: float
    """The sum of the means over that of the targets, or 1 if censoring hides the latter."""
    total_error: float
    """The standard error of `total`."""
    negative: float
    """The mean probability of a value below 0."""
    negative_bounds: float
    """The share of rows whose 90% interval reaches below 0."""


class Screening:
    """Scores likelihoods of one target `y` that is never negative, on distinct rows `x`."""

    def __init__(self, x: Floats, y: Floats, rows: Rows, *, counts: bool) -> None:
        order = np.random.RandomState(0).permutation(len(y))[:_MOST_ROWS]
        order[-1] = order[-1] if y[order].any() else y.argmax()  # A hurdle needs a positive value.
        self._y, self._rows, self._counts = y[order], rows.take(order), counts
        self._shares = self._rows.weight / self._rows.weight.sum()
        self._count = as_counts(self._rows.weight, len(order)).sum()
        self._side = np.zeros(len(order)) if rows.censored is None else self._rows.censored
        self._pilot = Pilot(x[order], self._shares)
        self._pilot_above_zero = Pilot(self._pilot.x, self._shares * (self._y > 0))

    def score(self, likelihood: Likelihood) -> Score:
        targets = pd.DataFrame(self._y)
        likelihood, encoding = likelihood.encoding(targets, True, self._rows)
        y, scale = torch.tensor(encoding.encode(targets)[:, 0]), float(encoding.scale[0])
        zero, half = y.new_tensor(-encoding.loc[0] / scale), 0.5 / scale if self._counts else 0.0
        given = self._rows.offset, self._rows.censored
        offset, side = (None if each is None else torch.tensor(each) for each in given)
        offset = None if offset is None else offset / likelihood.output_unit(encoding)
        batch = Rows(y, y, offset=offset, censored=side)
        with torch.no_grad(), unvalidated(), np.errstate(all="ignore"):
            fitted = self._fitted(likelihood, batch)
            found = likelihood.log_likelihood(fitted, batch)[0] - math.log(scale) * batch.densities
            negative = likelihood.cdf(fitted, zero - half - 1e-12)[0]
            # A density cannot be ranked against a probability, so it is integrated.
            is_zero = torch.tensor((self._y == 0) & (self._side == 0))
            if likelihood.measure(fitted) != "mass" and (self._counts or is_zero.any()):
                upper, lower = (likelihood.cdf(fitted, y + each)[0] for each in (half, -half))
                log_mass = (upper - lower * ~is_zero).clamp(min=1e-12).log()
                found = log_mass.where(is_zero | self._counts, found)
            means = encoding.decode(fitted.mean.numpy())[0]
        mean = self._shares @ self._y
        total = 1.0 if self._side.any() else self._shares @ means / mean
        error = (self._shares @ (self._y - means) ** 2 / self._count) ** 0.5 / mean
        penalty = (2 * len(likelihood.heads(1)) + len(likelihood.priors())) / self._count
        log_density = self._shares @ found.numpy() - penalty
        below = negative.numpy()
        return Score(log_density, total, error, self._shares @ below, self._shares @ (below > 0.05))

    def _fitted(self, likelihood: Likelihood, batch: Rows) -> Distribution:
        """Return the distribution of the rows under the best lines and parameters."""
        features = torch.tensor(np.column_stack(self._features(likelihood, batch)))
        count, sites = features.shape[1], list(likelihood.priors())

        def distribution(points: Tensor) -> Distribution:
            intercepts, slopes, logs = points[:, None].split([count, count, len(sites)], dim=-1)
            learned = dict(zip(sites, logs.exp().split(1, dim=-1), strict=True))
            return likelihood.given(shifted(intercepts + slopes * features, batch.offset), learned)

        def loss(points: Tensor) -> Floats:
            return -likelihood.log_likelihood(distribution(points), batch).numpy() @ self._shares

        start = np.repeat([0.0, 1.0, 0.0], [count, count, len(sites)])
        bounds = [_LIMITS] * count + [_SLOPES] * count + [_LIMITS] * len(sites)
        return distribution(_minimum(loss, start, bounds)[None])

    def _features(self, likelihood: Likelihood, batch: Rows) -> list[Floats]:
        """Return a leave-one-out prediction for each head."""
        y, offset = batch.y[:, None], 0.0 if batch.offset is None else batch.offset.numpy()
        heads = likelihood.heads(1)
        if ZERO_HEAD in heads or SIZE_HEAD in heads:
            response = likelihood.inner.response(y.where(y > 0, 1.0))[:, 0].numpy()
            size = self._predict(self._pilot_above_zero, response)
            zeros = self._pilot.predict((self._y == 0).astype(float))
            logits = scipy.special.logit(zeros.clip(0.02, 0.98))
            return [size, logits] if ZERO_HEAD in heads else [logits.mean() - logits, size]
        response = likelihood.response(y)[:, 0].numpy() - offset
        centre = self._predict(self._pilot, response)
        if NOISE_HEAD not in heads:
            return [centre]
        errors = np.abs(response - centre)
        log_scale = self._pilot.predict(np.log(errors + 0.2 * self._shares @ errors + 1e-12))
        return [centre, log_scale - self._shares @ log_scale]

    def _predict(self, pilot: Pilot, response: Floats) -> Floats:
        """Predict `response`, with each censored value imputed by the mean of a Gaussian tail."""
        side, filled, shares = self._side, response, pilot.weight / pilot.weight.sum()
        centre, lost = pilot.predict(response), np.zeros(len(side))
        for _ in range(_IMPUTATIONS if side.any() else 0):
            sd = math.sqrt(shares @ ((filled - centre) ** 2 + lost)) + 1e-12
            z = (side * (response - centre) / sd).clip(-20, 20)
            hazard = (2 / math.pi) ** 0.5 / scipy.special.erfcx(z / 2**0.5)
            filled = np.where(side == 0, response, centre + side * sd * hazard)
            lost = (side != 0) * sd**2 * (1 + hazard * (z - hazard))
            centre = pilot.predict(filled)
        return centre


def _minimum(loss: Callable[[Tensor], Floats], start: Floats, bounds: Any) -> Tensor:
    """Minimise a `loss` that takes many points at once, and so gives its finite differences."""
    steps = np.vstack([np.zeros(len(start)), _STEP * np.eye(len(start))])

    def value_and_gradient(point: Floats) -> tuple[float, Floats]:
        # Taking arcsinh, which is monotone, keeps a line search from stalling on an overflow.
        values = np.arcsinh(np.nan_to_num(loss(torch.tensor(point + steps)), nan=1e300))
        return values[0], (values[1:] - values[0]) / _STEP

    options = {"maxiter": 60, "ftol": 1e-6}
    found = scipy.optimize.minimize(
        value_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return torch.tensor(found.x)
