"""Preparing a `Network`'s module: how it reads a row, and what its frozen layers compute."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from ppl_mlp._internal import limits
from ppl_mlp._internal.handlers import isolated
from ppl_mlp.data.shaped import numbers_of, row_shape
from ppl_mlp.models.flat_module import FlatModule, Reading
from ppl_mlp.models.likelihoods import Categorical
from ppl_mlp.models.network import Network

_TRIAL_SCALES = (1.0, -1.0, 10.0, -10.0, 100.0, -100.0)
"""Weights of these sds drive any unbounded output out of the range of probabilities."""


def reading_of(model: Network, frame: pd.DataFrame) -> Reading:
    """Find how a pretrained module takes `frame`. Whole numbers are floats if that is the same."""
    if isinstance(model.module, FlatModule):
        return model.module.reading
    shape, values = row_shape(frame), numbers_of(frame.iloc[:2])
    rows = torch.tensor(np.ascontiguousarray(values)).reshape(-1, *shape)
    as_floats = _attempt(model, rows.to(model._dtype, copy=True))
    as_given = as_floats if rows.is_floating_point() else _attempt(model, rows)
    if isinstance(as_given, Exception):
        if isinstance(as_floats, Exception):
            raise ValueError(
                f"The module fails on {values.dtype} rows of shape {shape}: {as_given}. Give X as "
                "the module takes it, with the rows along the first axis."
            ) from as_given
    elif as_given is not as_floats and not _same(as_floats, as_given):
        return Reading(shape, str(rows.dtype).removeprefix("torch."))
    return Reading(shape if len(shape) > 1 else None)


def _attempt(model: Network, rows: torch.Tensor) -> Any:
    module = model._copy
    try:
        with isolated(0), torch.no_grad():
            return module(rows)
    except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
        return error


def _same(one: Any, other: Any) -> bool:
    are_tensors = isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)
    return are_tensors and one.double().allclose(other.double(), 1e-5, 1e-6)


def flat_module(model: Network, reading: Reading, values: NDArray[Any]) -> tuple[FlatModule, str]:
    """Wrap the module for the flat rows `values`, and say what becomes of its frozen parameters."""
    flat, shared = model._flat, isinstance(model.module, FlatModule)
    example = torch.tensor(np.ascontiguousarray(values[:2]), dtype=flat.dtype)
    if not shared:
        flat = FlatModule(flat.module, flat.given, reading, example)
    frozen = sum(v.numel() for k, v in flat.module.named_parameters() if k not in flat.given)
    if not frozen:
        return flat, ""
    told = f"Frozen parameters stay fixed: {frozen:,}"
    try:
        split = flat
        if not flat.is_split:
            split = FlatModule(flat.module, flat.given, reading, example, is_split=True)
            if not split.check_split():
                return flat, told
        if split.width * len(values) > max(limits.CELLS, values.size):
            raise ValueError("their features for every row would not fit in memory")
        split.features(values)
    except (RuntimeError, IndexError, ValueError) as cause:
        whole = FlatModule(flat.module, flat.given, reading, example)
        return whole, f"{told}. The module runs their layers at every step, since {cause}"
    return split, f"{told}. Their layers give {split.width:,} features, computed once for each row"


def with_its_classes(model: Network, flat: FlatModule, x: Any, targets: pd.DataFrame) -> Network:
    """Take whole-number labels as a pretrained module's outputs, even if some never occur."""
    if model.likelihood not in ("auto", Categorical()) or targets.shape[1] > 1:
        return model
    with torch.no_grad():
        found = flat.run(flat.given, x[:2])
    count = found[0].numel() if isinstance(found, torch.Tensor) and found.dim() else 0
    labels = targets.iloc[:, 0]
    if count > 2 and labels.dtype.kind in "iuf" and labels.isin(range(count)).all():
        return replace(model, likelihood=Categorical(classes=count))
    return model


def refuse_probabilities(flat: FlatModule, x: torch.Tensor) -> None:
    """Refuse a module whose outputs for the rows `x` stay in [0, 1], whatever its weights."""
    generator, found = torch.Generator().manual_seed(0), []
    noise = {k: torch.randn(v.shape, generator=generator).to(v) for k, v in flat.given.items()}
    for scale in _TRIAL_SCALES:
        with torch.no_grad():
            found.append(flat.run({k: scale * v for k, v in noise.items()}, x).flatten())
        if ((found[-1] < 0) | (found[-1] > 1)).any():
            return
    values = torch.cat(found)
    if len(values[values.isfinite()].unique()) > 1:
        raise ValueError(
            "The module's outputs stay between 0 and 1 whatever its weights, as after a softmax or "
            "a sigmoid. The likelihood applies its own link to them, so the predictions would be "
            "squeezed into a narrow range. Remove that last step, and return the logits."
        )
