"""Handing one of our problems to the JAX peer."""

import numpy as np
import torch
from harness import Peer

from ppl_mlp.problem import Problem


def load_into(jax: Peer, problem: Problem, starts: torch.Tensor) -> None:
    """Also checks that the peer's log density is ours."""
    program = problem.program
    theirs = jax(
        "load",
        x=problem.x,
        y=problem.y,
        sites={name: (s.span.start, s.span.stop, s.shape) for name, s in program.sites.items()},
        links=[(link.name, link.layer, link.source, link.fan_in) for link in program.layers.links],
        bound=getattr(problem.model.likelihood, "bound", None),
        df=getattr(problem.model.likelihood, "df", None),
        starts=starts,
    )
    np.testing.assert_allclose(
        theirs, problem.target().value_and_grad(starts)[0], rtol=1e-3, atol=0.1
    )
