"""A verdict's reasons, and what each of them puts in doubt."""

from typing import Literal, NamedTuple

Verdict = Literal["good", "unchecked", "rough", "unreliable"]
Scope = Literal["away", "bands", "predictions"]
"""The function's bands away from the data, those near the data too, or predictions as well."""


class Finding(NamedTuple):
    """Names a fault's likeliest cause and a remedy. With the verdict ``"good"``, it is a note."""

    verdict: Verdict
    text: str
    scope: Scope = "bands"
