"""The role of each encoded input, from the columns that `MLP.linear` and `MLP.monotone` name."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Literal

from ppl_mlp._internal.settings import unknown
from ppl_mlp.encoding.columns import Categories, Dates
from ppl_mlp.encoding.inputs import Inputs

Role = Literal["free", "linear", "reference", "rising", "falling"]
"""A ``"reference"`` is the first level of a linear category, which the others are compared with."""
Roles = tuple[Role, ...]
"""This is empty if every input is free."""

SIGNS: Mapping[Role, int] = {"rising": 1, "falling": -1}


def roles_of(inputs: Inputs, linear: Sequence[Hashable], monotone: Mapping[Hashable, int]) -> Roles:
    if not linear and not monotone:
        return ()
    if inputs.scaling.whitener is not None:
        raise ValueError("whiten mixes the columns, so none can be `linear` or `monotone`.")
    if linear and inputs.scaling.options["squash"]:
        raise ValueError("squash bends every column, so none can be `linear`; leave it out.")
    roles: list[Role] = ["free"] * len(inputs.names)
    for column in linear:
        places, encoder = _places(inputs, column, "linear"), inputs.used[column]
        for place in places:
            roles[place] = "linear"
        if isinstance(encoder, Categories) and len(encoder.levels) > 2:
            roles[places[0]] = "reference"
    for column, sign in monotone.items():
        places, encoder = _places(inputs, column, "monotone"), inputs.used[column]
        if isinstance(encoder, Categories | Dates) and len(places) - encoder.flagged != 1:
            raise ValueError(
                f"monotone names {column!r}, whose values are not encoded as one number. Give it "
                "as numbers, in the order that you mean."
            )
        roles[places[0]] = "rising" if sign > 0 else "falling"
    return tuple(roles)


def _places(inputs: Inputs, column: Hashable, option: str) -> list[int]:
    if column in inputs.left_out:
        raise ValueError(
            f"{option} names {column!r}, which is left out as {inputs.left_out[column]}."
        )
    if column not in inputs.used:
        raise ValueError(f"{option}: {unknown('column', column, inputs.used)}")
    return inputs.spans[column]
