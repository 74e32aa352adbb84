"""Handing one of our problems to the JAX peer."""

import numpy as np
import torch
from harness import Peer

from ppl_mlp.adapters.base import Problem


def load_into(jax: Peer, problem: Problem, starts: torch.Tensor) -> None:
    """Also checks that the peer's log density is ours."""
    program = problem.program
    theirs = jax(
        "load",
        x=problem.data.x,
        y=problem.data.y,
        sites={name: (s.span.start, s.span.stop, s.shape) for name, s in program.sites.items()},
        links=[
            (block.name, block.layer, block.source, block.fan_in)
            for block in program.network.layers.blocks
        ],
        bound=getattr(problem.model.likelihood, "bound", None),
        df=getattr(problem.model.likelihood, "df", None),
        starts=starts,
    )
    np.testing.assert_allclose(
        theirs, problem.target().value_and_grad(starts)[0], rtol=1e-3, atol=0.1
    )
