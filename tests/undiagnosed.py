"""A fit without its diagnosis, which would take a third of the time of a small one."""

from ppl_mlp.fitting.problem import prepare
from ppl_mlp.fitting.running import RunOptions, _infer
from ppl_mlp.inference.names import parse_method


def state_of(model, X, y, method, gradient="auto", **options):
    """Return the `FitState` that `fit` would find, for a test that only predicts from it."""
    run = RunOptions(seed=0, device="cpu", gradient=gradient, progress=False, until=None)
    return _infer(prepare(model, X, y, **options), parse_method(method), run, "")
