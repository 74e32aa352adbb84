"""Fitting one model to a user's data."""

from collections.abc import Mapping
from typing import Any

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.warning import FitWarning, UnreliableFitWarning, public, warn
from ppl_mlp.adapters import adapter_for
from ppl_mlp.backends.cuda.placement import find_device
from ppl_mlp.density.program import Model
from ppl_mlp.encoding.options import WeightType
from ppl_mlp.fitting.problem import PREPARATION, prepare
from ppl_mlp.fitting.running import Gradient, RunOptions, run
from ppl_mlp.fitting.tuning import Grow, Search, tuned
from ppl_mlp.fitting.until import Until
from ppl_mlp.inference.mcmc.sampler import Sampler
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.names import METHODS, method_for, parse_method
from ppl_mlp.posterior import Posterior
from ppl_mlp.rows import OPTIONS, with_row_options


@public
@with_row_options(*OPTIONS)
def fit(
    model: Model,
    X: Any = None,
    y: Any = None,
    *,
    data: Mapping[str, Any] | None = None,
    method: Method | str = "auto",
    weight_type: WeightType = "auto",
    seed: int = 0,
    standardize: bool | None = None,
    whiten: bool = False,
    squash: bool | None = None,
    validation: float | tuple[Any, Any] = 0.2,
    shuffle: bool = True,
    tune: Search | Grow | None = None,
    start: Posterior | None = None,
    until: Until | None = None,
    device: str = "cpu",
    gradient: Gradient = "auto",
    progress: bool = True,
    **rows: Any,
) -> Posterior:
    """Approximate the posterior of `model` given inputs `X` and targets `y`, or given `data`.

    Args:
        model: An `MLP`, a `Network`, or a Pyro function or module ``model(x, y=None)`` of fixed
            structure, with continuous latent sites and one site that observes `y`.
        X, y: Arrays, tensors or DataFrames, with one row for each observation. Categories,
            dates and missing inputs are encoded, and rows without a target are left out.
            Rows are paired by position, whatever their index.
        data: In place of `X` and `y`, the arguments of a Pyro model of any signature, which is
            called as ``model(**data)``. Nothing is encoded or rescaled. Of the other options, it
            takes `method`, `seed`, `start`, `until`, `gradient` and `progress`.
        method: A method's settings, or its name for its defaults. ``"auto"`` is `MCLMC`, or
            `SGHMC` on a large table, or `NUTS` with `data`;
            `Posterior.method` says which.
        weights: Multiply each row's log likelihood, so that 2 counts as the row twice. Like the
            next four, it is an array, or the name of a column of `X`, which is then no input.
        offset: Adds to the linear predictor as it is: to the mean, its logarithm or the logit.
        exposure: The same as an offset of its logarithm.
        censored: 1 where the true target is above `y`, -1 where it is below, and else 0.
        trials: The number of trials whose successes `y` counts. It chooses `Binomial`.
        weight_type: ``"frequency"`` weights count repeated rows. ``"sampling"`` weights are a
            survey's: their scale does not matter, and intervals follow a sandwich estimate.
            ``"precision"`` weights divide the noise variance, as in weighted least squares.
            ``"auto"`` takes whole numbers for frequencies, and any others for sampling weights.
        seed: The same seed gives the same fit. The global random state is left alone.
        standardize: Give the inputs, and an `MLP`'s real-valued targets, zero mean and unit sd.
            With False, the priors apply to raw units. The default, None, standardises too,
            unless the model is your own function, which gets its inputs as they are.
        whiten: Also remove the correlations between inputs.
        squash: First pull in inputs beyond 3 robust sds from their median, logarithmically. By
            default, hidden layers get that for the inputs that have very long tails.
        validation: A fraction of the rows, or ``(X, y)``, for methods that tune or stop on
            held-out rows. Other methods train on every row.
        groups: A label for each row, or the name of a column, which stays an input. Validation
            rows and `tune`'s folds keep each group whole.
        shuffle: With False, those rows follow the rows they validate, which keeps time order.
        tune: Chooses an `MLP`'s width or prior first, from the training rows alone.
        start: An earlier fit of this model to go on from, in its units. Pass the old rows as
            well as the new ones: it sets the starting point, not the prior. Stuck chains are
            dropped, and a column that it named as a row option is read again.
        until: Keeps a sampler going until its diagnostics reach a goal or time is up.
        device: ``"cuda"`` runs the method on a GPU. Its result comes back to the CPU.
        gradient: ``"auto"`` takes the fused kernel where it applies, and else compiles the model.
            ``"fused"`` insists on that kernel, and ``"pyro"`` takes Pyro's own gradient.
        progress: Say how the table was encoded, and show a bar during long work.

    Warns:
        FitWarning: If the uncertainty is rough.
        UnreliableFitWarning: If the fit should not be trusted.
    """
    arguments = locals() | rows
    adapter_for(model, data).check_arguments(fit, arguments)
    given, options = parse_method(method), RunOptions(seed, device, gradient, progress, until)
    find_device(device)
    if until is not None and not isinstance(given, Sampler | str):
        raise ValueError(f"`until` needs a sampler; {type(given).__name__} cannot go on.")
    how = {name: arguments[name] for name in PREPARATION}
    problem = prepare(model, X, y, data=data, start=start, weight_type=weight_type, **how, **rows)
    Progress(progress).say(problem.account)
    chosen = method_for(given, problem.target())
    problem = tuned(problem, tune, chosen, options)
    posterior = run(problem, chosen, options, METHODS.name_of(chosen))
    diagnosis = posterior.diagnose()
    if diagnosis.findings:
        category = UnreliableFitWarning if diagnosis.verdict == "unreliable" else FitWarning
        message = " ".join([diagnosis.headline, *diagnosis._labelled])
        warn(message, category)
    return posterior
