"""`Censored` has moved to `distributions`."""

from ppl_mlp.models.distributions import Censored as Censored
