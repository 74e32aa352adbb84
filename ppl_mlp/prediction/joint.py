"""What a fit of ``model(**data)`` found, and the draws that it gives of every site."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import Unit
from pyro.infer import Predictive
from torch import Tensor

from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp.density.arguments import Arguments, checked_data
from ppl_mlp.density.joint_program import JointProgram, callable_of, sample_nodes
from ppl_mlp.density.program import Model
from ppl_mlp.inference.results import Approximation


@dataclass(frozen=True, eq=False)
class JointState:
    """A loaded fit has no `program`, since that needs the data. It has the `saved` draws."""

    model: Model
    approximation: Approximation
    continuous: tuple[str, ...]
    """These are the sites that the method inferred."""
    program: JointProgram | None = None
    saved: Mapping[str, Tensor] | None = None
    discrete: tuple[str, ...] = ()

    @property
    def draws(self) -> int:
        return self.approximation.shape[0] * self.approximation.shape[1]

    @cached_property
    def positions(self) -> Tensor:
        positions = self.approximation.sample().flatten(0, 1).detach()
        return positions.to(self.program.output_dtype) if self.program else positions

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        """Map each continuous latent site to its values, as ``(draws, ...)``."""
        if self.program is None:
            return {name: self.named[name] for name in self.continuous}
        with torch.no_grad():
            return self.program.named(self.positions)

    @cached_property
    def named(self) -> Mapping[str, Tensor]:
        """Add the discrete and the deterministic sites to the `parameters`."""
        if self.program is None:
            return self.saved or {}
        return self.parameters | self.program.derived(self.positions)

    def log_evidence(self) -> float | None:
        is_proper = self.program is not None and not self.program.flat
        has_one = is_proper and not self.approximation.is_tempered
        return self.approximation.evidence()[0] if has_one else None

    def predictive(self, data: Any, seed: int) -> dict[str, Tensor]:
        values, x = self.parameters, torch.zeros(1, 1)
        function, _ = callable_of(self.model, Arguments(checked_data(self.model, data)), x)
        with isolated(seed), unvalidated():
            nodes = sample_nodes(poutine.trace(function).get_trace(x, None))
            for name in values.keys() & nodes.keys():
                if (shape := nodes[name]["value"].shape) != values[name].shape[1:]:
                    raise ValueError(
                        f"Latent site {name!r} has shape {tuple(shape)} under these data, but was "
                        f"fitted with {tuple(values[name].shape[1:])}. To predict new rows or "
                        "groups, sample their latent values at a site of another name."
                    )
            given = {k: v.to(nodes[k]["value"].dtype) for k, v in values.items() if k in nodes}
            for name in (name for name in self.discrete if name in nodes):
                drawn, like = self.named[name], nodes[name]["value"]
                if drawn[0].numel() == like.numel():  # Other rows get values from the prior.
                    given[name] = drawn.reshape(-1, *like.shape).to(like.dtype)
            sites = [name for name, node in nodes.items() if not isinstance(node["fn"], Unit)]
            return Predictive(function, given, num_samples=self.draws, return_sites=sites)(x, None)
