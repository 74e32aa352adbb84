"""What one sample site adds to a model's log density, and what it may observe."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from pyro.distributions.util import scale_and_mask, sum_rightmost
from pyro.util import check_site_shape
from torch import Tensor
from torch.distributions import Independent, biject_to
from torch.distributions.constraints import is_dependent, real

from ppl_mlp._internal.handlers import unchecked
from ppl_mlp.density.execution import batch_shape_of, is_deterministic
from ppl_mlp.density.functions.family import site_weights, unwrapped


def is_outside(node: Mapping[str, Any]) -> Tensor:
    """Say whether any unmasked value of a site lies outside its distribution's support."""
    support = getattr(unwrapped(node["fn"]), "support", None) or real
    if is_dependent(support):
        return torch.tensor(False)
    return (~support.check(node["value"]) & (site_weights(node) != 0)).any()


def site_log_prob(node: Mapping[str, Any], apart: bool) -> Tensor:
    """Observations that `to_event` joined into one are still independent, and may stay `apart`."""
    fn = node["fn"]
    while apart and isinstance(fn, Independent) and not node["fn"].batch_shape:
        fn = fn.base_dist
    found = scale_and_mask(unchecked(fn).log_prob(node["value"]), node["scale"], node["mask"])
    if node["is_observed"] or not isinstance(node["mask"], Tensor):
        return found
    # A masked latent is unused, and must integrate to 1 so as to leave the evidence alone.
    if fn.support.is_discrete:
        return found.where(
            node["mask"], -math.log(len(fn.enumerate_support(False))) * node["scale"]
        )
    if node["name"].endswith("_unobserved"):  # `obs_mask` makes one for observed elements too.
        transform = biject_to(fn.support)
        free = transform.inv(node["value"])
        normal = -0.5 * (free**2 + math.log(2 * math.pi))
        unused = sum_rightmost(normal, transform.domain.event_dim)
        return found.where(
            node["mask"], unused - transform.log_abs_det_jacobian(free, node["value"])
        )
    return found


def check_shapes(nodes: Mapping[str, Any], *, enumerates: bool = False) -> None:
    """Refuse a trace whose sites would broadcast to other terms than the user meant.

    Pyro's samplers take a site outside every plate as it comes, unless the model `enumerates`.
    """
    for name, node in nodes.items():
        if is_deterministic(node):
            continue
        fn, value = node["fn"], torch.as_tensor(node["value"])
        count, shape = value.shape[: value.dim() - fn.event_dim].numel(), batch_shape_of(fn, value)
        # One value may stand for all of a plate's, but several must not be scored again and again.
        if node["is_observed"] and 1 < count < shape.numel():
            raise ValueError(
                f"Site {name!r} observes a value of shape {tuple(value.shape)} under a batch shape "
                f"of {tuple(fn.batch_shape)}, which broadcast to {shape.numel():,} terms for "
                f"{count:,} observations. Give both one shape, as by squeeze() or expand()."
            )
        if enumerates or any(frame.vectorized for frame in node["cond_indep_stack"]):
            check_against_plates(node)


def check_against_plates(node: Mapping[str, Any], plates: Any = math.inf) -> None:
    """Run Pyro's own check, which leaves all but the last `plates` dimensions to enumeration."""
    shape = batch_shape_of(node["fn"], torch.as_tensor(node["value"]))
    site: Any = {**node, "log_prob": torch.empty(shape, device="meta")}
    try:
        check_site_shape(site, plates)
    except ValueError as error:
        raise ValueError(
            f"Site {node['name']!r} has the batch shape {tuple(shape)}, with an axis that no plate "
            f"declares. Pyro says: {error}"
        ) from None
