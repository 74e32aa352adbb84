"""A user's Pyro function or module, ``model(x, y=None)``."""

import inspect
from abc import abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_mlp.adapters.base import Parts, Preparation, name_of
from ppl_mlp.adapters.positions import layout_for
from ppl_mlp.adapters.table import Built, TableAdapter, as_tensor, loaded_state, sites_of
from ppl_mlp.density import FunctionProgram, Program
from ppl_mlp.density.functions.column_use import ColumnUse, column_use
from ppl_mlp.density.functions.ordinary_parameters import first_trace
from ppl_mlp.density.program import Model
from ppl_mlp.encoding.inputs import Encoding, Inputs
from ppl_mlp.encoding.outliers import WildCells
from ppl_mlp.models.network import refuse_training_mode
from ppl_mlp.models.resolved import NeuralModel
from ppl_mlp.prediction.state import FitState
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats


class OwnCodeAdapter(TableAdapter):
    """A user's code reads the columns by position, and is not in a saved fit."""

    @abstractmethod
    def _use(self, x: Floats) -> ColumnUse:
        """Run the model on `x`, and see which columns it reads."""

    def _learn_inputs(
        self, rows: Rows, how: Preparation, **options: Any
    ) -> tuple[Inputs, Floats, WildCells]:
        # The code may want a constant or an index, so no numbers are left out.
        inputs, unscaled, wild = super()._learn_inputs(rows, how, keep_numbers=True)
        layout = layout_for(self._use, inputs, unscaled, how.options.named.values())
        if (moved := replace(inputs, layout=layout)).names == inputs.names:
            return moved, unscaled, wild
        weight = how.options.values(rows).weight
        return moved.with_scaling(moved.arranged(unscaled), rows.y, weight, **how.scaling)


def synthetic_rows(state: FitState, like: Tensor) -> Tensor:
    """Make two rows `like` a model's own, from nothing that a saved fit does not hold anyway.

    Each column takes its lowest and its highest value, which suits codes and bounded inputs too.
    """
    inputs, extent = state.encoding.inputs, state.extent
    if extent is None or inputs.frozen:
        return torch.rand(like.shape, generator=torch.Generator().manual_seed(0)).round().to(like)
    ends = np.nan_to_num([extent.low, extent.high], posinf=1.0, neginf=0.0)
    return torch.from_numpy(inputs.scaled(ends)).to(like)


def outputs_at(state: FitState, x: Tensor) -> Tensor:
    """Compute a few outputs, which show on loading whether the user's code has changed."""
    program, position = state.program, state.approximation.typical()[:1]
    with torch.no_grad():
        return program.outputs(position.to(program.dtype), x)


def checked_state(path: Path, program: Program, parts: Parts, x: Tensor) -> FitState:
    """Return a loaded fit's state, if `program` has its sites and gives its outputs at `x`."""
    wanted = f"{path} is a fit of the function {parts['model']!r}"
    if sites_of(program) != parts["sites"]:
        raise ValueError(f"{wanted}, with the sites {parts['sites']}; got {sites_of(program)}.")
    state = loaded_state(program, parts)
    found, saved = outputs_at(state, x), parts["check"]
    if found.shape != saved.shape or not found.allclose(saved, 1e-3, 1e-4, equal_nan=True):
        raise ValueError(f"{wanted}, and the one given predicts otherwise. Has it been edited?")
    return state


@dataclass(frozen=True, eq=False)
class FunctionAdapter(OwnCodeAdapter):
    kind = "function"

    def __post_init__(self) -> None:
        model = self.model
        if isinstance(model, type) or not callable(model):
            raise ValueError(
                f"Got {model!r} as the model; expected MLP(...) or a function model(x, y=None)."
            )
        if isinstance(model, torch.nn.Module) and not _takes_targets(model):
            raise ValueError(
                f"Got a {type(model).__name__} whose forward takes no targets. Give it a prior and "
                "a likelihood with Network(module), or write forward(self, x, y=None) as a Pyro "
                "model."
            )

    def _build(self, rows: Rows, how: Preparation) -> Built:
        refuse_training_mode(self.model)
        if how.standardize is None:  # A threshold or a physical law needs the user's units.
            how = replace(how, standardize=how.whiten or bool(how.squash))
        inputs, unscaled, wild = self._learn_inputs(rows, how)
        scaled = inputs.scaled(unscaled)
        x = as_tensor(scaled, FunctionProgram.precision(self.model, torch.from_numpy(scaled)))
        program = FunctionProgram(self.model, x)
        encoding = Encoding(inputs, program.encoding(rows.y), how.options)
        return Built(self.model, program, encoding, x, unscaled, wild)

    def _use(self, x: Floats) -> ColumnUse:
        def run(rows: Tensor) -> Any:
            return first_trace(self.model, rows)

        single = column_use(run, torch.tensor(x, dtype=torch.float32))
        if single.error is None:
            return single
        double = column_use(run, torch.tensor(x))  # Products refuse mixed precisions.
        return double if double.error is None or len(double.reads) > len(single.reads) else single

    def saved(self, state: FitState) -> Parts:
        example = synthetic_rows(state, state.program.example)
        own = {"model": name_of(self.model), "example": example}
        return {**super().saved(state), **own, "check": outputs_at(state, example)}

    @classmethod
    def load(cls, path: Path, parts: Parts, given: Any) -> tuple[Model, FitState]:
        if not callable(given) or isinstance(given, NeuralModel):
            raise ValueError(
                f"{path} is a fit of the function {parts['model']!r}; give it, as in "
                f"load(path, model={parts['model']})."
            )
        x = parts["example"]
        return given, checked_state(path, FunctionProgram(given, x), parts, x)


def _takes_targets(module: torch.nn.Module) -> bool:
    parameters = inspect.signature(module.forward).parameters.values()
    return len(parameters) > 1 or any(each.kind == each.VAR_POSITIONAL for each in parameters)
