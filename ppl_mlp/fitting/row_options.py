"""Whether a fit's per-row options suit its model and its rows."""

from dataclasses import replace

import pandas as pd

from ppl_mlp.data.batch import Batch
from ppl_mlp.data.rows import RowOptions, RowValues
from ppl_mlp.data.targets import Amounts, Counts, Numbers, Targets
from ppl_mlp.density import Program
from ppl_mlp.models import likelihoods
from ppl_mlp.models.dispersion import WITH_NOISE_VARIANCE


def with_weight_unit(options: RowOptions, extras: pd.DataFrame, model: object) -> RowOptions:
    """Learn from the training rows what their weights are divided by."""
    weight, unit = RowValues.of(extras).weight, 1.0
    noise = getattr(getattr(model, "likelihood", None), "noise", None)
    if options.weight_type == "sampling":  # They then sum to Kish's effective sample size.
        unit = weight @ (weight / weight.sum())
    # A fixed noise is that of a row of weight 1, as where weights are inverse variances.
    elif options.weight_type == "precision" and not isinstance(noise, int | float | tuple):
        unit = weight.mean()
    return replace(options, weight_unit=float(unit))


def check_row_options(program: Program, data: Batch, targets: Targets) -> None:
    if data.offset is not None:
        heads = program.network.resolved.layers.heads if program.network else {}
        if heads.get(likelihoods.OUTPUT) != 1:
            raise ValueError(
                "An offset adds to one linear predictor, so it needs an MLP or a Network with one "
                "target, other than unordered classes. Your own model can read it from x."
            )
    check_trials(program, data)
    if data.precision is not None:
        _check_precision(program, data)
    if data.censored is not None:
        if not isinstance(targets, Numbers) or program.row_shape:
            raise ValueError("`censored` needs a single numeric target, as a vector.")
        if isinstance(targets, Counts | Amounts) and ((data.censored < 0) & (data.y == 0)).any():
            raise ValueError("A target of 0 is marked as censored below, but none is below 0.")
        if data.trials is not None and ((data.censored > 0) & (data.y == data.trials)).any():
            raise ValueError("A target equals its trials, so it cannot be censored above.")
        program.log_likelihoods(
            program.outputs(data.x.new_zeros(1, program.dim), data.x[:2]), data.take(slice(2))
        )


def check_trials(program: Program, data: Batch) -> None:
    own, y = program.likelihood, data.y.reshape(data.rows, -1)
    if data.trials is None:
        for task in program.network.resolved.tasks if program.network else ():
            counts = y[:, task.columns]
            if isinstance(task.likelihood, likelihoods.Binomial) and (counts > 1).any():
                raise ValueError(
                    f"y holds {counts[counts > 1][0]:g} successes, but no trials were given. Pass "
                    "trials=, as an array or the name of a column of X."
                )
    elif not isinstance(own, likelihoods.Binomial):
        name = type(own).__name__ if program.network else "your own model"
        raise ValueError(
            f"Got trials with {name}; expected an MLP or a Network whose likelihood is "
            '"binomial" or "auto". A count without a limit takes `exposure`.'
        )
    elif (over := y.amax(1) > data.trials).any():
        raise ValueError(
            f"y holds {y[over][0].max():g} successes out of {data.trials[over][0]:g} trials; "
            "expected at most the trials, which count the successes and the failures together."
        )


def _check_precision(program: Program, data: Batch) -> None:
    if program.network is None:
        raise ValueError(
            'weight_type="precision" needs an MLP or a Network. Your own model can read the '
            "weights from x, and divide its noise variance by them."
        )
    example = program.distribution(program.outputs(data.x.new_zeros(1, program.dim), data.x[:1]))
    if type(example) not in WITH_NOISE_VARIANCE:
        raise ValueError(
            f"Precision weights divide the noise variance, and {type(program.likelihood).__name__} "
            'has no such parameter. Use a likelihood such as "gaussian", "student_t" or "gamma", '
            "or another weight_type. For successes pass `trials`, and for counts `exposure`."
        )
