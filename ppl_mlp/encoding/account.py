"""A short description of how a user's table was encoded."""

from collections import defaultdict
from collections.abc import Sequence

from ppl_mlp._internal.wording import listed
from ppl_mlp.encoding.columns import Categories, Dates, Indices
from ppl_mlp.encoding.inputs import Encoding, Inputs
from ppl_mlp.encoding.shaped import ShapedInputs
from ppl_mlp.encoding.targets import Targets

_MOST_LISTED, _MOST_POSITIONS = 6, 30


def account(
    encoding: Encoding,
    rows: int,
    without_target: int,
    hint: str,
    reasons: Sequence[str],
    own_code: bool,
) -> str:
    """Describe the task and each column's encoding.

    A `hint` says how to overrule the task, and `reasons` explain the choice of a likelihood. With
    `own_code`, a user's function or module reads the inputs, so this says what it is handed.
    """
    inputs, targets = encoding.inputs, encoding.targets
    size = f"and {_counted(len(inputs.indicators), 'input')}"
    if isinstance(inputs, ShapedInputs):
        size, own_code = f"of shape {inputs.shape}", False
    opening = f"{rows:,} rows {size}, for {'; '.join(map(_task, targets.parts))}.{hint}"
    groups: dict[str, list[str]] = defaultdict(list)
    for name, encoder in zip(inputs.columns, inputs.encoders, strict=True):
        if isinstance(encoder, str):
            groups[f"Left out as {encoder}"].append(str(name))
            continue
        if isinstance(encoder, Categories):
            title = "Additive effects" if isinstance(encoder, Indices) else "Categories"
            groups[title].append(f"{name} ({len(encoder.levels)})")
        elif isinstance(encoder, Dates):
            title = "Times, in UTC" if encoder.is_zoned else "Dates"
            groups[title].append(f"{name} ({', '.join(['trend', *encoder.cycles])})")
        elif encoder.is_duration:
            groups["Durations, in seconds"].append(str(name))
        if encoder.flagged:
            groups["Missing cells filled and flagged"].append(str(name))
    lines = [f"{title}: {listed(names, _MOST_LISTED)}" for title, names in sorted(groups.items())]
    lacking = "a target or a weight" if "weights" in encoding.rows.columns else "a target"
    if without_target:
        lines.append(f"Left out for lack of {lacking}: {_counted(without_target, 'row')}")
    lines += encoding.rows.account()
    if own_code and inputs.scaling.rescales:
        lines.append("The model gets standardised inputs. To keep their units: standardize=False")
    if own_code and inputs.names != list(inputs.columns):
        lines.append(f"Positions in the model's x: {positions(inputs)}")
    return "\n- ".join([opening, *reasons, *lines])


def positions(inputs: Inputs) -> str:
    """List the encoded columns by position. Of a long list, those that moved or were added."""
    names = list(enumerate(inputs.names))
    if len(names) <= _MOST_POSITIONS:
        return ", ".join(f"{place} = {name}" for place, name in names)
    changed = [f"{i} = {name}" for i, name in names if (name,) != inputs.columns[i : i + 1]]
    return f"the columns of X, but {listed(changed, _MOST_POSITIONS)}"


def _task(targets: Targets) -> str:
    task = targets.task
    if isinstance(targets.columns[0], str):
        task += f" of {listed(targets.columns, _MOST_LISTED)}"
    return f"{task} as {listed([*targets.classes], _MOST_LISTED)}" if targets.is_labels else task


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
