"""Comparing censored rows with replicates, which are not censored.

Arrays of values are ``(1 + replicates, rows)``, with the observed values first.
"""

import numpy as np

from ppl_mlp.rows.frames import Floats, Mask


def kaplan_meier(values: Floats, is_event: Mask, weight: Floats) -> tuple[Floats, Floats]:
    """Sort the `values` along their last axis, and estimate the survival just after each."""
    order = np.lexsort((~is_event, values))  # Of tied rows, the events come first.
    own, events = weight[order], np.take_along_axis(is_event, order, -1)
    at_risk = own[..., ::-1].cumsum(-1)[..., ::-1]
    return np.take_along_axis(values, order, -1), (1 - events * own / at_risk).cumprod(-1)


def censored_alike(
    values: Floats, side: Floats, random: np.random.Generator
) -> tuple[Floats, Floats]:
    """Censor the replicates at each row's limits, and return the values and their sides.

    A limit that a row did not reach is unknown. It is drawn from the Kaplan-Meier estimate of the
    limits, given that it lies beyond the row's value (the conditional bootstrap of Davison and
    Hinkley 1997).
    """
    observed, sides = values[0], np.zeros(values.shape)
    for sign in (1, -1):
        if (is_limit := side == sign).any():
            times, survival = kaplan_meier(sign * observed, is_limit, np.ones(len(side)))
            reached = np.append(1.0, survival)[np.searchsorted(times, sign * observed)]
            drawn = np.searchsorted(-survival, -reached * random.random(values.shape), "right")
            limits = np.where(is_limit, sign * observed, np.append(times, np.inf)[drawn])
            beyond = sign * values > limits
            values, sides = np.where(beyond, sign * limits, values), np.where(beyond, sign, sides)
    sides[0] = side
    return values, sides


def filled_in(values: Floats, side: Floats, random: np.random.Generator) -> Floats:
    """Replace each censored value by one of its replicates that lies beyond it, if any does."""
    beyond = side * (values - values[0]) > 0
    chosen = (beyond * random.random(values.shape)).argmax(0)
    return np.vstack([values[chosen, np.arange(len(side))], values[1:]])
