"""Whether a longer run would change the predictions."""

import torch
from torch import Tensor

from ppl_mlp._internal.batching import spaced
from ppl_mlp.density import Target
from ppl_mlp.likelihoods.observation import log_mixture

_ROWS, _DRAWS = 128, 512
"""The most rows and draws that `drift` reads. More would be more precise, and slower."""


def drift(target: Target, positions: Tensor) -> float:
    """Estimate the KL divergence between the predictions of the chains' two halves, per row.

    To second order that is half the mean squared difference of their log densities at the targets.
    Two interleaved samples of each half keep the error of sampling them out of the square.
    """
    rows = spaced(target.rows, _ROWS)
    batch = target.data.take(rows)._replace(weight=None)
    each = max(1, _DRAWS // 4 // len(positions))
    chosen = torch.linspace(0, positions.shape[1] - 1, 4 * each).long()
    outputs = target.program.outputs(positions[:, chosen].flatten(0, 1), batch.x)
    by_draw = target.program.log_likelihoods(outputs, batch).unflatten(0, (-1, 2, each, 2))
    early, late = log_mixture(by_draw.transpose(1, 2).flatten(0, 1))
    return 0.5 * float((late - early).prod(0).mean())
