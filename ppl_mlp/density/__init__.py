"""What an inference method sees: a model and its data, as a log density over flat vectors."""

from ppl_mlp.density.function_program import FunctionProgram
from ppl_mlp.density.network_program import NetworkProgram
from ppl_mlp.density.program import Program
from ppl_mlp.density.target import State, Target, inner_loop

__all__ = [
    "FunctionProgram",
    "NetworkProgram",
    "Program",
    "State",
    "Target",
    "inner_loop",
]
