"""`for_rows` has become a method of the likelihood."""

from typing import Any

import pyro.distributions as dist

from ppl_mlp.models.likelihoods import Binomial
from ppl_mlp.models.likelihoods.multivariate import UnrolledMultivariateNormal
from ppl_mlp.models.likelihoods.positive import PreciseGamma

_SCALED = dist.Normal, dist.Laplace, dist.LogNormal, dist.StudentT
WITH_NOISE_VARIANCE = *_SCALED, dist.Gamma, PreciseGamma, UnrolledMultivariateNormal
for_rows: Any = Binomial().for_rows
