"""Deep ensembles."""

from ppl_mlp._internal.settings import Count, settings
from ppl_mlp.inference.map import PointEstimate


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

    @property
    def _count(self) -> int:
        return self.members
