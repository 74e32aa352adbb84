"""Where a model's latent sites lie in a flat vector, and the handlers that run it at one."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pyro.distributions import Delta, MaskedDistribution
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from ppl_mlp._internal.handlers import unchecked
from ppl_mlp.density.functions.family import unwrapped
from ppl_mlp.likelihoods.observation import ObservationModel
from ppl_mlp.rows import Rows

OBSERVED = "y"


@dataclass(frozen=True)
class Site:
    """Locates a latent site's unconstrained value in the flat vector."""

    start: int
    shape: tuple[int, ...]

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))


def is_deterministic(node: Mapping[str, Any]) -> bool:
    """Say whether a site is `pyro.deterministic`, or what a reparameteriser leaves of a latent."""
    fn = node["fn"]
    is_masked_point = isinstance(fn, MaskedDistribution) and isinstance(fn.base_dist, Delta)
    return bool(node["infer"].get("_deterministic") or (node["is_observed"] and is_masked_point))


def batch_shape_of(distribution: Any, value: Tensor) -> torch.Size:
    """An observed value may be broadcast against its distribution, and the other way round."""
    own = value.shape[: value.dim() - distribution.event_dim]
    return torch.Size(np.broadcast_shapes(own, distribution.batch_shape))


def lay_out(nodes: Mapping[str, Any], skipped: Collection[str]) -> dict[str, Site]:
    """Place the latent sites among a trace's `nodes` in order, but for the `skipped` ones."""
    sites, start = {}, 0
    for name, node in nodes.items():
        if node["type"] != "sample" or node["is_observed"] or name in skipped:
            continue
        if node["fn"].support.is_discrete:
            raise ValueError(
                f"Latent site {name!r} is discrete; sum it out of the model. Or mark it for "
                "Pyro's enumeration, and use fit(model, data={...})."
            )
        # `inverse_shape` would import SymPy, which takes over half a second.
        shape = biject_to(node["fn"].support).inv(node["value"]).shape
        sites[name] = Site(start, tuple(shape))
        start += math.prod(shape)
    if not sites:
        raise ValueError("The model has no latent site; declare its parameters with pyro.sample.")
    return sites


class Execution(Messenger):
    """This Pyro handler sets a model's latent sites from `position`, and records every site.

    The `skipped` sites are left to other handlers.
    """

    def __init__(
        self,
        sites: Mapping[str, Site],
        position: Tensor,
        observed: str = OBSERVED,
        skipped: Collection[str] = (),
    ) -> None:
        super().__init__()
        self._sites, self._observed, self._skipped = sites, observed, skipped
        pieces = position.split([math.prod(site.shape) for site in sites.values()])
        self._free = dict(zip(sites, pieces, strict=True))
        self.messages: dict[str, Any] = {}
        self._jacobians: list[Callable[[], Tensor]] = []

    def _pyro_sample(self, msg: Any) -> None:
        name, fn = msg["name"], msg["fn"]
        if site_is_subsample(msg):
            return
        self.messages[name] = msg
        if name == self._observed and msg["value"] is None:
            msg["value"] = torch.zeros(()).expand(fn.batch_shape + fn.event_shape)
        elif not msg["is_observed"] and name not in self._skipped:
            if name not in self._sites:
                raise ValueError(
                    f"Site {name!r} appears in some runs of the model only; "
                    "the model needs a fixed structure."
                )
            free = self._free[name].reshape(self._sites[name].shape)
            transform = biject_to(fn.support)
            value = msg["value"] = transform(free)
            self._jacobians.append(lambda: transform.log_abs_det_jacobian(free, value).sum())

    def log_jacobian(self) -> Tensor:
        return torch.stack([jacobian() for jacobian in self._jacobians]).sum()

    def log_prior(self) -> Tensor:
        terms = (self.log_prob(name) for name in self.messages if name != self._observed)
        return sum((term.sum(dtype=torch.float64) for term in terms), self.log_jacobian())

    def log_prob(self, name: str) -> Tensor:
        msg = self.messages[name]
        return scale_and_mask(
            unchecked(msg["fn"]).log_prob(msg["value"]), msg["scale"], msg["mask"]
        )


class Observing(Messenger):
    """This Pyro handler applies the `batch`'s weights, trials and censoring to the site `name`."""

    def __init__(self, name: str, batch: Rows, likelihood: ObservationModel) -> None:
        super().__init__()
        self._name, self._batch, self._likelihood = name, batch, likelihood

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] != self._name:
            return
        row_dims, plain = len(msg["fn"].event_shape), unwrapped(msg["fn"])
        if (own := self._likelihood.for_rows(plain, self._batch, row_dims)) is not plain:
            msg["fn"] = own.to_event(row_dims - len(own.event_shape))
        msg["fn"] = self._likelihood.censored(msg["fn"], self._batch.censored)
        if (weight := self._batch.weight) is not None:
            spare = len(msg["fn"].batch_shape) - 1
            msg["scale"] = msg["scale"] * weight[(..., *[None] * spare)]
