"""The quantities by which chains are compared.

Hidden units can be permuted and sign-flipped, so chains that agree perfectly may share no weight.
What they must agree on is the function: its values, its fit to the data, and its noise.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ppl_mlp.data.encoding import Labels
from ppl_mlp.handlers import unvalidated
from ppl_mlp.prediction.base import log_likelihoods
from ppl_mlp.prediction.classification import class_probabilities
from ppl_mlp.prediction.regression import centre
from ppl_mlp.record import Record
from ppl_mlp.target import NetworkProgram

AT_DATA, AWAY, LOG_LIKELIHOOD, NOISE = "at the data", "away from it", "log likelihood", "noise"

_ROWS, _AT_DATA, _AWAY = 200, 40, 20
_STRETCH = 1.5


class Probes(NamedTuple):
    traces: dict[str, Tensor]
    """By kind, each ``(quantities, chains, draws)``. The log likelihood is a mean over rows."""
    explained: float
    """The variance of the mean prediction over training rows, as a share of the targets'."""


def probe(record: Record) -> Probes:
    rows = record.some_rows(_ROWS)
    x, y = record.x[rows], record.y[rows].double()
    classes = isinstance(record.encoding.targets, Labels)
    near, far = record.components(x), record.components(_unfamiliar(record, x))
    with unvalidated():
        values = [
            class_probabilities(c) if classes else centre(c).reshape(*c.batch_shape[:2], -1)
            for c in (near, far)
        ]
        traces = {
            AT_DATA: _one_for_each_row(values[0][:, :_AT_DATA]),
            AWAY: _one_for_each_row(values[1]),
            LOG_LIKELIHOOD: log_likelihoods(near, y).mean(1, keepdim=True),
        }
        if not classes:
            traces[NOISE] = near.variance.log().mean(1).reshape(record.draws, -1).nan_to_num(0, 0)
    if classes:
        y = y.reshape(-1, 1).eq(torch.arange(values[0].shape[-1])).double()
    explained = values[0].mean(0).var(0, correction=0).sum() / y.var(0, correction=0).sum()
    shape = record.chains.shape[:2]
    return Probes({kind: t.T.unflatten(1, shape) for kind, t in traces.items()}, float(explained))


def _unfamiliar(record: Record, x: Tensor) -> Tensor:
    """Rows whose columns come from different training rows, for a network stretched outwards."""
    generator = torch.Generator().manual_seed(0)
    mixed = x.gather(0, torch.randint(len(x), (_AWAY, x.shape[1]), generator=generator))
    if not isinstance(record.program, NetworkProgram):
        return mixed  # A user's function may take only certain values, such as group indices.
    return x.mean(0) + _STRETCH * (mixed - x.mean(0))


def _one_for_each_row(values: Tensor) -> Tensor:
    """Of ``(draws, rows, outputs)``, taking the outputs in turn."""
    rows = torch.arange(values.shape[1])
    return values[:, rows, rows % values.shape[2]]
