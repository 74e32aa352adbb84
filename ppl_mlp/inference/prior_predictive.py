"""Draws from the prior, for prior predictive checks."""

from typing import ClassVar

import torch

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.requirements import Requirement
from ppl_mlp._internal.settings import Count, settings
from ppl_mlp.density import Target
from ppl_mlp.density.prior_draws import prior_draw
from ppl_mlp.inference.method import BuiltIn, draw_seed
from ppl_mlp.inference.results import Approximation, Draws


@settings
class PriorPredictive(BuiltIn):
    """Ignores the likelihood, so `predict` gives the prior predictive distribution.

    The data only resolve the model and set its units.
    """

    draws: Count = 500

    requires: ClassVar[tuple[Requirement, ...]] = ("a proper prior", "draws from the prior")

    def _run(self, target: Target, generator: torch.Generator, progress: Progress) -> Approximation:
        seed = draw_seed(generator)
        seeds = progress(range(seed, seed + self.draws), "drawing")
        positions = torch.stack([prior_draw(target.program, each) for each in seeds])
        return Draws(positions[None], kind="prior")
