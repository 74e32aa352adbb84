"""The linearised Laplace approximation."""

import math

import torch

from ppl_mlp.inference.curvature import Curvature
from ppl_mlp.inference.map import ModeSearch
from ppl_mlp.inference.method import draw_seed
from ppl_mlp.inference.results import Approximation, Linearized
from ppl_mlp.progress import Progress
from ppl_mlp.settings import Count, settings
from ppl_mlp.target import Target


@settings
class Laplace(ModeSearch):
    """A Gaussian at `MAP`'s mode, whose precision is the Gauss-Newton curvature.

    It predicts through the network linearised at the mode, ``f(x, mode) + J(x) (w - mode)``,
    which is the model that this curvature describes (Immer, Korzepa and Bauer 2021). An `MLP`'s
    learned scales and noise are set by the evidence while the mode is sought, and then held.

    Args:
        optimizer, steps, learning_rate, batch_size, tau: As in `MAP`.
        draws: The number of draws behind a prediction.
    """

    draws: Count = 2000

    def run(
        self, target: Target, *, generator: torch.Generator, progress: Progress
    ) -> Approximation:
        (mode,), scales, history = self._find_modes(target, 1, generator, progress)
        curvature = Curvature(target, mode)
        varying = target.program.linear
        volume = 0.5 * (len(varying) * math.log(2 * math.pi) - curvature.log_determinant())
        blocks = len(curvature.roots)
        return Linearized(
            mean=mode,
            varying=varying,
            roots=curvature.roots,
            log_evidence=float(target.precise_value_and_grad(mode)[0]) + volume,
            draws=self.draws,
            seed=draw_seed(generator),
            scales=scales,
            history=history,
            notes=(f"The curvature was cut into {blocks} independent blocks.",) * (blocks > 1),
        )
