"""The arguments of ``model(**data)``, and its sites that have a flat prior."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from pyro.distributions import ImproperUniform, MaskedDistribution
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Independent, biject_to


def checked_data(model: Callable[..., Any], data: Any) -> dict[str, Any]:
    """Refuse `data` that `model` cannot be called with."""
    if not isinstance(data, Mapping) or not all(isinstance(name, str) for name in data):
        raise ValueError(
            f"Got a {type(data).__name__} as `data`; expected a dict of the model's arguments by "
            'name, as in data={"x": x, "y": y}.'
        )
    signature = inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    try:
        signature.bind(**data)
    except TypeError as error:
        raise ValueError(
            f"The model takes ({', '.join(signature.parameters)}), which does not suit the keys of "
            f"`data`: {error}."
        ) from error
    return dict(data)


@dataclass(frozen=True, eq=False)
class Arguments:
    """Holds the user's keyword arguments. Without `columns`, they are all one row."""

    given: Mapping[str, Any]
    columns: Mapping[str, slice] = field(default_factory=dict)
    """This places each tensor that has an entry for each row within the `table`."""
    counts: tuple[str, ...] = ()
    """These arguments hold the number of rows."""

    def with_rows(self, rows: int) -> Self:
        """Guess that every tensor of this length, and every integer of this value, is of rows."""
        columns, start = {}, 0
        for name, value in self.given.items():
            if isinstance(value, Tensor) and value.shape[:1] == (rows,):
                columns[name] = slice(start, start := start + value[0].numel())
        counts = tuple(name for name, value in self.given.items() if _is_count(value, rows))
        return type(self)(self.given, columns, counts)

    def table(self, dtype: torch.dtype) -> Tensor:
        """Return the `columns` side by side, as ``(rows, columns)``."""
        each = [self.given[name].detach().to(dtype) for name in self.columns]
        return torch.cat([v.reshape(len(v), -1) for v in each or [torch.zeros(1, dtype=dtype)]], 1)

    def of(self, x: Tensor) -> dict[str, Any]:
        """Return the arguments for the rows `x` of the `table`."""
        found = {**self.given, **dict.fromkeys(self.counts, len(x))}
        for name, span in self.columns.items():
            like = self.given[name]
            found[name] = x[:, span].reshape(len(x), *like.shape[1:]).to(like.dtype).contiguous()
        return found


def _is_count(value: object, rows: int) -> bool:
    return isinstance(value, int | np.integer) and int(value) == rows


def is_flat(distribution: Any) -> bool:
    """Say whether a prior is `ImproperUniform`, or is masked out whole."""
    while isinstance(distribution, Independent | MaskedDistribution):
        if getattr(distribution, "_mask", None) is False:
            return True
        distribution = distribution.base_dist
    return isinstance(distribution, ImproperUniform)


class AtOrigin(Messenger):
    """Sets each such site to its unconstrained origin. A handler further out may overrule that."""

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and is_flat(fn := msg["fn"]) and not fn.support.is_discrete:
            transform = biject_to(fn.support)
            msg["value"] = transform(torch.zeros(transform.inverse_shape(fn.shape())))
