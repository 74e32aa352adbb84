"""Deep ensembles."""

import torch

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import Count, settings
from ppl_mlp.density import Target
from ppl_mlp.inference import defaults
from ppl_mlp.inference.map import PointEstimate
from ppl_mlp.inference.results import Approximation
from ppl_mlp.inference.traits import Traits


@settings
class Ensemble(PointEstimate):
    """Modes found from independent starts (Lakshminarayanan et al. 2017).

    The members share the scales and noise that the first one's evidence sets. They are not
    draws from the posterior: where it has a single mode, they coincide.

    Args:
        members: The number of networks.

    The other options are `MAP`'s.
    """

    members: Count = 10

    def _defaults(self, traits: Traits) -> defaults.Options:
        return defaults.point_estimate(self, traits, self.members)

    def _run(self, target: Target, generator: torch.Generator, progress: Progress) -> Approximation:
        return self._points(target, self.members, generator, progress)
