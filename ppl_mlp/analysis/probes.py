"""The quantities by which chains are compared.

Hidden units can be permuted and sign-flipped, so chains that agree perfectly may share no weight.
What they must agree on is the function: its values, its fit to the data, and its noise.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, OneHotCategorical

from ppl_mlp.handlers import unvalidated
from ppl_mlp.models.distributions import Margins
from ppl_mlp.prediction.base import log_likelihoods
from ppl_mlp.prediction.regression import centre
from ppl_mlp.record import Record
from ppl_mlp.target import NetworkProgram

AT_DATA, AWAY, LOG_LIKELIHOOD, NOISE = "at the data", "away from it", "log likelihood", "noise"

_ROWS, _AT_DATA, _AWAY = 200, 40, 20
_STRETCH = 1.5
_OF_CLASSES = (Bernoulli, Categorical, OneHotCategorical, Margins)


class Probes(NamedTuple):
    traces: dict[str, Tensor]
    """By kind, each ``(quantities, chains, draws)``. The log likelihood is a mean over rows."""
    explained: float
    """The variance of the mean prediction over training rows, as a share of the targets'."""


def probe(record: Record) -> Probes:
    rows = record.some_rows(_ROWS)
    x, y = record.x[rows], record.y[rows].double()
    near, far = record.components(x), record.components(_unfamiliar(record, x))
    tasks = getattr(near, "parts", [near])
    with unvalidated():
        values = [_function(task) for task in tasks]
        away = [_function(task) for task in getattr(far, "parts", [far])]
        traces = {
            AT_DATA: _one_for_each_row(torch.cat(values, dim=2)[:, :_AT_DATA]),
            AWAY: _one_for_each_row(torch.cat(away, dim=2)),
            LOG_LIKELIHOOD: log_likelihoods(near, y).mean(1, keepdim=True),
        }
        if noisy := [task for task in tasks if not isinstance(task, _OF_CLASSES)]:
            logs = [task.variance.log().mean(1).reshape(record.draws, -1) for task in noisy]
            traces[NOISE] = torch.cat(logs, dim=1).nan_to_num(0, 0)
    explained = max(map(_explained, values, y.reshape(len(y), -1).chunk(len(tasks), dim=1)))
    shape = record.approximation.shape
    return Probes({kind: t.T.unflatten(1, shape) for kind, t in traces.items()}, explained)


def _function(components: Any) -> Tensor:
    """Means, class probabilities or scores: ``(draws, rows, outputs)``."""
    if isinstance(components, Margins):
        return components.scores
    values = components.probs if isinstance(components, Categorical) else centre(components)
    return values.reshape(*components.batch_shape[:2], -1)


def _explained(values: Tensor, y: Tensor) -> float:
    y = y[~y.isnan().any(1)]
    if len(y) < 2:
        return 1.0
    if y.shape[1] < values.shape[2]:
        y = y.eq(torch.arange(values.shape[2])).double()
    return float(values.mean(0).var(0, correction=0).sum() / y.var(0, correction=0).sum())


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
