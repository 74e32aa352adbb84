"""A `Network`: how its module reads a row, and what its frozen layers compute."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppl_mlp._internal import limits
from ppl_mlp._internal.handlers import isolated
from ppl_mlp._internal.warning import DataWarning, warn
from ppl_mlp.adapters.base import Parts, Preparation, Problem, name_of
from ppl_mlp.adapters.function import OwnCodeAdapter, checked_state, outputs_at, synthetic_rows
from ppl_mlp.adapters.neural import NeuralAdapter
from ppl_mlp.adapters.table import Built, as_tensor
from ppl_mlp.density.functions.column_use import ColumnUse, column_use
from ppl_mlp.density.networks.module import ModuleProgram
from ppl_mlp.density.program import TRACED_ROWS, Model
from ppl_mlp.encoding.options import RowEncoding
from ppl_mlp.encoding.shaped import ShapedInputs, flattened, numbers_of, row_shape
from ppl_mlp.likelihoods import Categorical
from ppl_mlp.models.modules.flat import FLAT, FlatModule, Reading
from ppl_mlp.models.network import Network, unfrozen
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats
from ppl_mlp.storage.schema import plain

_OPTIONS = ("prior", "likelihood", "outputs", "pretrained")
_TRIAL_SCALES = (1.0, -1.0, 10.0, -10.0, 100.0, -100.0)
"""Weights of these sds drive any unbounded output out of the range of probabilities."""


@dataclass(frozen=True, eq=False)
class ModuleAdapter(NeuralAdapter, OwnCodeAdapter):
    kind = "module"

    model: Network

    def __post_init__(self) -> None:
        # The module may have been trained or frozen since an earlier fit copied it.
        object.__setattr__(self, "model", replace(self.model))

    def _use(self, x: Floats) -> ColumnUse:
        return column_use(self.model._copy, torch.tensor(x, dtype=self.model._dtype))

    def read(self, X: Any, y: Any, options: RowEncoding, given: Mapping[str, Any]) -> Rows:
        if not self.model.pretrained and len(getattr(X, "shape", ())) > 2:
            raise ValueError(
                f"X has shape {tuple(X.shape)}; expected rows by columns. For the module to get "
                "rows in their own shape, use Network(module, pretrained=True)."
            )
        return options.labelled(flattened(X) if self.model.pretrained else X, y, given)

    def _build(self, rows: Rows, how: Preparation) -> Built:
        model, values, named = self.model, how.options.values(rows), how.options.named
        reading, notes = FLAT, list[str]()
        if model.pretrained:
            how = _without_scaling(how)
            own = rows.x.drop(columns=list(named.values())) if named else rows.x
            reading = _reading_of(model, own)
            notes.append("Methods start from the module's weights, and X and y go in as they are")
        if reading.shape is None:
            inputs, unscaled, wild = self._learn_inputs(rows, how)
            flat, note = _flat_module(model, reading, numbers := inputs.scaled(unscaled))
            features = flat.features(numbers)
            inputs = replace(inputs, frozen=flat) if flat.is_split else inputs
        elif named:
            raise ValueError(f"This module reads whole rows; give {min(named)} as an array.")
        else:
            flat, note = _flat_module(model, reading, numbers := numbers_of(rows.x))
            unscaled = features = flat.features(numbers)
            inputs = ShapedInputs(shape=row_shape(rows.x), frozen=flat)
            wild = inputs.wild_cells(unscaled, rows.y, values.weight)
        x = as_tensor(features, flat.dtype)
        model = _with_its_classes(model, flat, x, rows.y) if model.pretrained else model
        model, reasons = model._resolve(features, rows.y, values, how.options.columns)
        inner, encoding, hint = self._with_targets(model, rows, how, inputs, wild)
        program = ModuleProgram(replace(inner, module=flat), x)
        # A sigmoid is a fair last step for the mean of targets that are left as they are.
        if how.scaling["standardize"] or inner.likelihood.link_name != "identity":
            _refuse_probabilities(flat, x[:TRACED_ROWS])
        if isinstance(model.module, FlatModule):
            model = replace(model, module=flat.module)
        told = *notes, *filter(None, [note])
        return Built(model, program, encoding, x, unscaled, wild, reasons, told, hint)

    def _may_become(self, model: Any, program: Any) -> bool:
        if not super()._may_become(model, program):
            return False
        if unfrozen(self.model.module) != list(program.model._flat.given):
            raise ValueError(
                "`start` inferred other parameters than those of the module that have "
                "requires_grad. Freeze the same ones, or leave `start` out."
            )
        return True

    def for_every_split(self, whole: Problem) -> Self:
        found, prepared = super().for_every_split(whole), cast(Network, whole.program.model)
        if not prepared.pretrained:
            return found
        # The prepared module remembers every row's features.
        return replace(found, model=replace(found.model, module=prepared.module))

    def saved(self, state: FitState) -> Parts:
        scaled = cast(Network, state.program.model)
        flat = scaled._flat
        like = state.program.example if flat.example is None else flat.example
        example = synthetic_rows(state, like)
        module = {"inferred": list(flat.given), "split": flat.is_split, **flat.reading._asdict()}
        networks = [{k: plain(getattr(own, k)) for k in _OPTIONS} for own in (self.model, scaled)]
        own = {"model": name_of(flat.module), "network": networks, "module": module}
        check = outputs_at(state, _features(flat, example))
        return {**super().saved(state), **own, "example": example, "check": check}

    @classmethod
    def load(cls, path: Path, parts: Parts, given: Any) -> tuple[Model, FitState]:
        wanted, saved = f"{path} is a fit of a Network of a {parts['model']}", parts["module"]
        module = given.module if isinstance(given, Network) else given
        if not isinstance(module, torch.nn.Module):
            raise ValueError(f"{wanted}; give one, as in load(path, model=Network(module)).")
        module = module.module if isinstance(module, FlatModule) else module
        model, scaled = (Network(module, **options) for options in parts["network"])
        names = [name for name, _ in module.named_parameters()]
        inferred, example = saved["inferred"] or names, parts["example"]
        if missing := [name for name in inferred if name not in names]:
            raise ValueError(f"{wanted}, and the one given lacks the parameters {missing}.")
        reading = Reading(saved["shape"], saved["integers"])
        flat = FlatModule(scaled._copy, inferred, reading, example, is_split=saved["split"])
        try:
            x = _features(flat, example)
        except (RuntimeError, IndexError, ValueError) as error:
            raise ValueError(f"{wanted}, and the one given fails on its rows: {error}.") from error
        if flat.is_split or reading.shape is not None:
            inputs = replace(parts["encoding"].inputs, frozen=flat)
            parts = {**parts, "encoding": replace(parts["encoding"], inputs=inputs)}
        return model, checked_state(path, ModuleProgram(replace(scaled, module=flat), x), parts, x)


def _features(flat: FlatModule, rows: Tensor) -> Tensor:
    return torch.from_numpy(flat.features(rows.numpy())).to(rows)


def _without_scaling(how: Preparation) -> Preparation:
    if how.whiten or how.squash:
        raise ValueError("A pretrained module gets X as it is; leave whiten and squash out.")
    if how.standardize:
        warn(
            "standardize=True does not apply to a pretrained module, which gets X and y as they "
            "are. Rescale them as they were for its training.",
            DataWarning,
        )
    return replace(how, standardize=False)


def _reading_of(model: Network, frame: pd.DataFrame) -> Reading:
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


def _attempt(model: Network, rows: Tensor) -> Any:
    module = model._copy
    try:
        with isolated(0), torch.no_grad():
            return module(rows)
    except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
        return error


def _same(one: Any, other: Any) -> bool:
    are_tensors = isinstance(one, Tensor) and isinstance(other, Tensor)
    return are_tensors and one.double().allclose(other.double(), 1e-5, 1e-6)


def _flat_module(model: Network, reading: Reading, values: NDArray[Any]) -> tuple[FlatModule, str]:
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


def _with_its_classes(model: Network, flat: FlatModule, x: Any, targets: pd.DataFrame) -> Network:
    """Take whole-number labels as a pretrained module's outputs, even if some never occur."""
    if model.likelihood not in ("auto", Categorical()) or targets.shape[1] > 1:
        return model
    with torch.no_grad():
        found = flat.run(flat.given, x[:2])
    count = found[0].numel() if isinstance(found, Tensor) and found.dim() else 0
    labels = targets.iloc[:, 0]
    if count > 2 and labels.dtype.kind in "iuf" and labels.isin(range(count)).all():
        return replace(model, likelihood=Categorical(classes=count))
    return model


def _refuse_probabilities(flat: FlatModule, x: Tensor) -> None:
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
