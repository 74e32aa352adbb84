"""The linearised Laplace approximation."""

import math
from typing import ClassVar

import torch
from torch import Tensor
from torch.autograd.functional import vhp

from ppl_mlp._internal.batching import chunks
from ppl_mlp._internal.handlers import unvalidated
from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.requirements import Requirement
from ppl_mlp._internal.settings import Auto, Count, CountOrZero, Positive, known, settings
from ppl_mlp.density import Target
from ppl_mlp.inference import defaults
from ppl_mlp.inference.curvature.gauss_newton import Curvature, Structure, check_structure
from ppl_mlp.inference.curvature.precisions import Precision
from ppl_mlp.inference.map import ModeSearch
from ppl_mlp.inference.method import draw_seed
from ppl_mlp.inference.results import Approximation, Linearized, scheme_for
from ppl_mlp.rows import Rows

_NOTES = {
    "kronecker": "The curvature is Kronecker-factored, so layers are taken as independent.",
    "diagonal": "The curvature is diagonal, which usually overstates the uncertainty.",
    "last_layer": "Only the last layer is uncertain; the hidden layers are held at the mode.",
    "post_hoc": "The starting weights are taken for the mode, which they need not be.",
}


@settings
class Laplace(ModeSearch):
    """A Gaussian at `MAP`'s mode, whose precision is the Gauss-Newton curvature.

    It predicts through the network linearised at the mode, ``f(x, mode) + J(x) (w - mode)``,
    which is the model that this curvature describes (Immer, Korzepa and Bauer 2021). An `MLP`'s
    learned scales and noise are set by the evidence while the mode is sought, and then held.
    Under censoring the noise varies too, since the function then depends on it.

    Args:
        optimizer, steps, epochs, learning_rate, batch_size, tau, polish, starts, rounds: As in
            `MAP`. With ``steps=0``, a pretrained module keeps its weights: a post-hoc fit.
        curvature: ``"auto"`` is ``"full"`` up to 5,000 weights. Beyond, it is ``"kronecker"``,
            or ``"diagonal"`` for a function or a layer of over 5,000 units.
        draws: The number of draws behind a prediction. ``"auto"`` is 2,000, or 100 if large.
        temperature: As in `NUTS`. A tempered fit has no `log_evidence`.
    """

    steps: CountOrZero | Auto | None = "auto"
    curvature: Structure | Auto = "auto"
    draws: Count | Auto = "auto"
    temperature: Positive = 1.0

    requires: ClassVar[tuple[Requirement, ...]] = ("a proper prior", "a smooth mode", "curvature")
    _defaults = defaults.laplace

    def _run(self, target: Target, generator: torch.Generator, progress: Progress) -> Approximation:
        assert self.curvature != "auto"
        program, structure, draws = target.program, self.curvature, known(self.draws)
        check_structure(target, structure)
        with target.tempered(self.temperature):
            (mode,), scales, history = self._find_modes(target, 1, generator, progress)
            precision = Curvature(target, mode).precision(structure)
            evidence = log_evidence(target, mode, precision)
            coupling = None if target.data.censored is None else _coupling(target, mode, precision)
        notes = [_NOTES[structure]] if structure in _NOTES else []
        if self.steps == 0:
            notes.append(_NOTES["post_hoc"])
        coupled = 0 if coupling is None else len(coupling)
        return Linearized(
            mean=mode,
            varying=program.linear[-precision.size :],
            precision=precision,
            log_evidence=evidence,
            coupling=coupling,
            temperature=self.temperature,
            draws=draws,
            scheme=scheme_for(draws, target.dim, precision.size + coupled),
            seed=draw_seed(generator),
            scales=scales,
            history=history,
            notes=tuple(notes),
        )


def _coupling(target: Target, mode: Tensor, precision: Precision) -> Tensor | None:
    """Return a root of the covariance that the likelihood's parameters add, if a network has any.

    Their marginal precision is a Schur complement, and the weights follow their regression on them.
    """
    program = target.program
    if not program.network or not len(own := program.network.likelihood_coordinates):
        return None
    varying, rows = program.linear[-precision.size :], mode.new_zeros(len(own), target.dim)
    for batch in map(target.data.take, chunks(target.rows, program.width)):

        def log_density(at: Tensor, batch: Rows = batch) -> Tensor:
            log_prior, by_row = program.densities(at, batch.to(at))
            return log_prior * batch.rows / target.rows + by_row.sum() / target.temperature

        units = torch.zeros_like(rows).index_copy(1, own, torch.eye(len(own)).to(rows))
        rows -= torch.stack([vhp(log_density, mode, unit)[1] for unit in units])
    slopes = torch.stack([-precision.solve(row).to(rows) for row in rows[:, varying]])
    values, axes = torch.linalg.eigh(rows[:, own] + slopes @ rows[:, varying].T)
    # The noise is set by the evidence, not at its mode, so its curvature may be of either sign.
    return (axes * values.clamp(min=1).rsqrt()).T @ units.index_copy(1, varying, slopes)


def log_evidence(target: Target, mode: Tensor, precision: Precision) -> float:
    """Return Laplace's estimate, ``log p(y, mode) + (size log(2 pi) - log det(precision)) / 2``.

    Weights that `precision` leaves out are treated as fixed, so their prior does not enter.
    """
    program, value = target.program, float(target.precise_value_and_grad(mode)[0])
    if (network := program.network) and precision.size < len(program.linear):
        hidden = [b for b in network.blocks if b.layer not in network.resolved.layers.heads]
        with unvalidated():
            execution = program.execute(mode, program.example.to(mode))
            value -= sum(float(execution.log_prob(network.site(b)).double().sum()) for b in hidden)
    return value + 0.5 * (precision.size * math.log(2 * math.pi) - precision.log_determinant())
