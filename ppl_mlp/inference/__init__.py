"""Inference methods, and what a method of your own needs: `Target`, `Progress` and `Draws`."""

from ppl_mlp._internal.progress import Progress
from ppl_mlp.density import Target
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.results import Draws

__all__ = ["Draws", "Method", "Progress", "Target"]
