"""The pairings of a method and a network that make no sense."""

from ppl_mlp.inference.dropout import Dropout
from ppl_mlp.inference.laplace import Laplace
from ppl_mlp.inference.map import PointEstimate
from ppl_mlp.inference.method import Method
from ppl_mlp.models import likelihoods, priors
from ppl_mlp.target import NetworkProgram, Program


def refuse_unsuited(method: Method, program: Program) -> None:
    if not isinstance(program, NetworkProgram):
        return
    network = program.network
    parts = {type(part) for part in (*network.priors, *(t.likelihood for t in network.tasks))}
    if priors.Flat in parts and not isinstance(method, PointEstimate | Dropout):
        raise ValueError(
            f"{type(method).__name__} needs a proper prior: under a flat one, the posterior may "
            "not exist. Use MAP or Ensemble, or a wide prior such as Normal(10)."
        )
    if isinstance(method, Laplace) and priors.Laplace in parts:
        raise ValueError(
            "The Laplace approximation needs a smooth mode, and a Laplace prior puts the mode on "
            'its kinks. Use a sampler or SVI, or prior="student_t".'
        )
    if isinstance(method, Laplace) and likelihoods.Hinge in parts:
        raise ValueError(
            "The Laplace approximation needs curvature, and the hinge is piecewise linear. "
            'Use a sampler or SVI, or likelihood="categorical".'
        )
