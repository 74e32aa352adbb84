"""Pictures of fits. Each function draws on `ax`, or on new axes, and returns them.

A method has one colour in all of them. Where several fits go in one picture, pass
``{label: posterior}``, such as a comparison's `posteriors`.
"""

from ppl_mlp.plots.effects import coefficients, contrast, contributions, effect, importance
from ppl_mlp.plots.fitting import ranks, traces, training
from ppl_mlp.plots.model_checks import checks
from ppl_mlp.plots.parameters import relevance, signal_to_noise, weights
from ppl_mlp.plots.predictive import bands, surface
from ppl_mlp.plots.quality import calibration, tradeoff
from ppl_mlp.plots.survival_curves import survival

__all__ = [
    "bands",
    "calibration",
    "checks",
    "coefficients",
    "contrast",
    "contributions",
    "effect",
    "importance",
    "ranks",
    "relevance",
    "signal_to_noise",
    "surface",
    "survival",
    "traces",
    "tradeoff",
    "training",
    "weights",
]
