"""Summing out the discrete sites that are marked for Pyro's enumeration, and drawing them again."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from pyro.ops.contract import contract_tensor_tree
from pyro.ops.einsum import torch_log
from pyro.ops.packed import pack
from torch import Tensor

from ppl_mlp._internal.handlers import unvalidated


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


def marginalised(trace: Any, log_probs: Mapping[str, Tensor]) -> tuple[list[str], list[Tensor]]:
    """Name the sites that depend on a discrete value, and return their marginal log densities.

    A density keeps the plates whose elements stay independent, as a mixture's rows do.
    """
    trace.symbolize_dims()
    names, tree, summed = [], OrderedDict[frozenset[str], list[Tensor]](), set[str]()
    for name, log_prob in log_probs.items():
        node = trace.nodes[name]
        frames = (frame for frame in node["cond_indep_stack"] if frame.vectorized)
        plates = frozenset(trace.plate_to_symbol[frame.name] for frame in frames)
        term = pack(log_prob, node["infer"]["_dim_to_symbol"])
        if discrete := set(term._pyro_dims) - plates:
            names.append(name)
            tree.setdefault(plates, []).append(term)
            summed |= discrete
    with vectorisable():
        return names, [t for terms in contract_tensor_tree(tree, summed).values() for t in terms]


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
