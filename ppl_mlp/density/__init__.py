"""What an inference method sees: a model and its data, as a log density over flat vectors."""

from ppl_mlp.density.functions.program import FunctionProgram
from ppl_mlp.density.networks.mlp import MLPProgram
from ppl_mlp.density.program import Program
from ppl_mlp.density.target import State, Target, inner_loop

__all__ = ["FunctionProgram", "MLPProgram", "Program", "State", "Target", "inner_loop"]
