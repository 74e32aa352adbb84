"""What an inference method sees: a model and its data, as a log density over flat vectors."""

from torch import Tensor

from ppl_mlp.density.function_program import FunctionProgram
from ppl_mlp.density.module_program import ModuleProgram
from ppl_mlp.density.network_program import NetworkProgram
from ppl_mlp.density.program import Model, Program
from ppl_mlp.density.target import State, Target, inner_loop
from ppl_mlp.models.mlp import MLP
from ppl_mlp.models.network import Network

__all__ = [
    "FunctionProgram",
    "NetworkProgram",
    "Program",
    "State",
    "Target",
    "inner_loop",
    "program_of",
]


def program_of(model: Model, x: Tensor) -> Program:
    """Wrap a resolved model in the program of its kind."""
    if isinstance(model, MLP):
        return NetworkProgram(model, x)
    return ModuleProgram(model, x) if isinstance(model, Network) else FunctionProgram(model, x)
