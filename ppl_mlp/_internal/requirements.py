"""What an inference method may require of a prior or a likelihood."""

from collections.abc import Mapping
from typing import Literal

Requirement = Literal[
    "a proper prior",
    "a smooth mode",
    "curvature",
    "draws from the prior",
    "continuous sites",
    "independent rows",
]

Unmet = Mapping[Requirement, str]
"""Maps each requirement that a part of a model does not meet to the reason and a remedy."""
