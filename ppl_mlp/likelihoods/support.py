"""The values that a numeric target takes, which limit the likelihoods that can serve it."""

from typing import NamedTuple, Self

from ppl_mlp.rows.frames import Floats


class Support(NamedTuple):
    negatives: bool
    zeros: bool
    fractions: bool

    @classmethod
    def of(cls, y: Floats) -> Self:
        return cls(bool((y < 0).any()), bool((y == 0).any()), bool((y != y.round()).any()))

    @property
    def name(self) -> str:
        sign = "of either sign" if self.negatives else "from 0 up" if self.zeros else "above 0"
        return f"{'numbers' if self.fractions else 'whole numbers'} {sign}"


SUPPORTS = {
    each.name: each
    for fractions in (False, True)
    for each in (
        Support(True, True, fractions),
        Support(False, True, fractions),
        Support(False, False, fractions),
    )
}
"""As a model's `likelihood`, each name means ``"regression"`` by one that allows such values.

`compare` passes the whole table's to each split, whose training rows may lack a 0 or a fraction.
"""
