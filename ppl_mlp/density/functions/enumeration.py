"""Summing out the discrete sites that are marked for Pyro's enumeration, and drawing them again."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from pyro.ops.contract import contract_tensor_tree
from pyro.ops.einsum import torch_log
from pyro.ops.packed import pack
from torch import Tensor

from ppl_mlp._internal.handlers import unvalidated
from ppl_mlp.density.execution import is_deterministic
from ppl_mlp.density.functions.sites import check_against_plates


def enumerated_sites(nodes: Mapping[str, Any]) -> tuple[str, ...]:
    """Name the discrete latent sites among a trace's sample `nodes`. All must be marked."""
    found = {
        name: node
        for name, node in nodes.items()
        if not node["is_observed"] and node["fn"].support.is_discrete
    }
    for name, node in found.items():
        if not node["fn"].has_enumerate_support:
            raise ValueError(
                f"Latent site {name!r} is discrete, and has no finite set of values to sum over. "
                "If it is meant to be observed, its `obs` is None: give that argument in `data`."
            )
        if node["infer"].get("enumerate") != "parallel":
            raise ValueError(
                f"Latent site {name!r} is discrete. Mark it with "
                'infer={"enumerate": "parallel"}, so that it is summed out. If it is meant to be '
                "observed, its `obs` is None: give that argument in `data`."
            )
    return tuple(found)


def first_free_dim(nodes: Mapping[str, Any]) -> int:
    """Return the rightmost dimension that no plate takes."""
    frames = (frame for node in nodes.values() for frame in node["cond_indep_stack"])
    return min((frame.dim for frame in frames if frame.vectorized), default=0) - 1


def common_scale(nodes: Mapping[str, Any], discrete: Collection[str]) -> Any:
    """Return the scale of the `discrete` sites. As in Pyro, it applies once they are summed out."""
    return nodes[next(iter(discrete))]["scale"]


def check_enumerable(nodes: Mapping[str, Any], discrete: Collection[str]) -> None:
    """Refuse an enumerated run whose discrete sites Pyro's own enumeration could not sum out."""
    plates, common = -1 - first_free_dim(nodes), torch.as_tensor(common_scale(nodes, discrete))
    for name, node in nodes.items():
        if not is_deterministic(node):
            check_against_plates(node, plates)
        if name in discrete and not torch.as_tensor(node["scale"]).equal(common):
            raise ValueError(
                f"Site {name!r} is scaled unlike another discrete site; scale all alike."
            )


def marginalised(
    trace: Any, log_probs: Mapping[str, Tensor], scale: Any
) -> tuple[list[str], list[Tensor]]:
    """Name the sites that depend on a discrete value, and return their marginal log densities.

    A density keeps the plates whose elements stay independent, as a mixture's rows do. The
    `scale` is taken out of the `log_probs`, and multiplies the marginals.
    """
    trace.symbolize_dims()
    divisor = scale.where(scale > 0, 1.0) if torch.is_tensor(scale) else scale or 1.0
    names, tree, summed = [], OrderedDict[frozenset[str], list[Tensor]](), set[str]()
    for name, log_prob in log_probs.items():
        node = trace.nodes[name]
        frames = (frame for frame in node["cond_indep_stack"] if frame.vectorized)
        plates = frozenset(trace.plate_to_symbol[frame.name] for frame in frames)
        term = pack(log_prob, node["infer"]["_dim_to_symbol"])
        if discrete := set(term._pyro_dims) - plates:
            if torch.is_tensor(scale) or scale != 1:
                term = pack(log_prob / divisor, node["infer"]["_dim_to_symbol"])
            names.append(name)
            tree.setdefault(plates, []).append(term)
            summed |= discrete
    with vectorisable():
        found = [t for terms in contract_tensor_tree(tree, summed).values() for t in terms]
    if torch.is_tensor(scale) and scale.numel() > 1:
        if any(each.shape != scale.squeeze().shape or each.dim() > 1 for each in found):
            raise ValueError("A discrete site's scale must be one number, or one for each row.")
        scale = scale.squeeze()
    return names, [scale * each for each in found]


@contextmanager
def vectorisable() -> Iterator[None]:
    """Replace the logarithm in Pyro's contractions, an `autograd.Function` that `vmap` refuses."""
    with unvalidated():  # This holds the lock on Pyro's global state.
        own, torch_log.safe_log = torch_log.safe_log, _safe_log
        try:
            yield
        finally:
            torch_log.safe_log = own


def _safe_log(x: Tensor) -> Tensor:
    return x.clamp(min=torch.finfo(x.dtype).tiny).log()
