"""Scores that see what a row-by-row score cannot: correlations, and rows away from the data."""

import math

import numpy as np
import torch

from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows

_BATCHES, _PER_ANCHOR = 1000, 5
"""Osband et al. 2022 score batches of ten rows around two anchors."""
_CANDIDATES, _FAR, _MOST_ROWS, _STRETCH = 800, 200, 1000, 1.2
"""The farthest quarter of rows drawn across the training box, widened by a tenth on each side."""


def joint_gain(state: FitState, test: Rows) -> float:
    """Return how much a row's log density gains from being predicted jointly with nine others.

    This is dyadic sampling (Osband et al. 2022): a batch clusters around two random anchor rows,
    so that a posterior which knows that nearby rows err together scores higher. Their batches
    repeat the anchors with fresh targets. A real row has only one target, and repeating it would
    reward too wide a posterior, so each anchor's nearest test rows are taken instead.
    """
    if state.draws == 1 or test.rows < 2:
        return 0.0
    test = test.take(slice(None, None, math.ceil(test.rows / _MOST_ROWS)))
    by_draw, x = state.log_likelihoods(test._replace(weight=None)), test.x.float()
    nearest = torch.cdist(x, x).topk(min(_PER_ANCHOR, test.rows), largest=False).indices
    anchors = torch.randint(test.rows, (_BATCHES, 2), generator=torch.Generator().manual_seed(0))
    members = by_draw.new_zeros(_BATCHES, test.rows).scatter_(1, nearest[anchors].flatten(1), 1.0)
    by_draw, log_draws = by_draw.clamp(min=-1e30), math.log(len(by_draw))
    joint = (by_draw @ members.T).logsumexp(0) - log_draws
    return float((joint - members @ (by_draw.logsumexp(0) - log_draws)).sum() / members.sum())


def far_rows(state: FitState) -> Rows:
    """Make encoded rows in the gaps of the training rows, and at their edges.

    Columns of indicators or whole numbers keep values that occur, since no others may be valid.
    """
    batch = state.data.take(state.some_rows(_MOST_ROWS))
    x, random = batch.x.double(), np.random.default_rng(0)
    low, high = x.amin(0), x.amax(0)
    spread = low + (high - low) * torch.from_numpy(random.random((_CANDIDATES, x.shape[1])))
    if network := state.program.network:  # A user's function may take only certain values.
        spread = network.extrapolated(spread, (low + high) / 2, _STRETCH)
    usual = batch.take(torch.from_numpy(random.integers(len(x), size=_CANDIDATES)))
    discrete, indicators = (x == x.round()).all(0), state.encoding.inputs.indicators_in_x
    discrete[: len(indicators)] |= torch.from_numpy(indicators)
    candidates = usual.x.double().where(discrete | ((x == low) | (x == high)).all(0), spread)
    farthest = torch.cdist(candidates, x).amin(1).topk(_FAR).indices
    return usual._replace(x=candidates).take(farthest)
