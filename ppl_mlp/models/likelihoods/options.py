"""The types of likelihoods' options."""

from typing import Annotated

import pydantic

from ppl_mlp._internal.settings import Positive
from ppl_mlp.models.scale_priors import ScalePrior, parse_scale_prior


def _plain(value: object) -> object:
    """Convert arrays, tensors and Series to Python's own numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _numbers_or_prior(value: object) -> object:
    value = _plain(value)
    if value is None or isinstance(value, int | float | list | tuple):
        return value
    return parse_scale_prior(value)


Plain = pydantic.BeforeValidator(_plain)
OrPrior = pydantic.BeforeValidator(_numbers_or_prior)
FixedOrLearned = Annotated[Positive | tuple[Positive, ...] | ScalePrior, OrPrior]
"""Such an option is one number, one for each output, or a prior."""
PerOutput = Annotated[Positive | tuple[Positive, ...] | None, Plain]
