"""The program of a user's own Pyro function."""

import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import pandas as pd
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Categorical, Distribution

from ppl_mlp._internal.batching import chunks, over_draws
from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp._internal.requirements import Unmet
from ppl_mlp.density.consistency import check_fixed_function, needs_all_rows, trial_positions
from ppl_mlp.density.execution import OBSERVED
from ppl_mlp.density.functions.family import Family, site_weights
from ppl_mlp.density.functions.ordinary_parameters import WithPriors, first_trace
from ppl_mlp.density.functions.sites import check_shapes
from ppl_mlp.density.prior_draws import near_prior_median, prior_draw
from ppl_mlp.density.program import TRACED_ROWS, JacobianFactor, Model, Program
from ppl_mlp.encoding.targets import Targets
from ppl_mlp.likelihoods.observation import ObservationModel
from ppl_mlp.models.network import refuse_training_mode
from ppl_mlp.rows import Rows


class FunctionProgram(Program):
    """Wraps a user's Pyro function, of which all that is known comes from running it."""

    likelihood = ObservationModel()

    def __init__(self, model: Model, x: Tensor) -> None:
        refuse_training_mode(model)
        example = x[torch.arange(TRACED_ROWS) % len(x)]
        with _simulating():
            with_priors = WithPriors(model, example)
            function = with_priors if with_priors.is_needed else model
            self.observed, self._starts = _observed_site(function, example), with_priors.starts
        self.notes = (with_priors.note,) if self._starts else ()
        super().__init__(model, x, function)

    @staticmethod
    def precision(model: Model, x: Tensor) -> torch.dtype:
        """Return double if the model is written in it, and otherwise torch's default dtype."""

        def samples_double(dtype: torch.dtype) -> bool:
            with isolated(0), _simulating():
                trace = first_trace(model, x[torch.arange(TRACED_ROWS) % len(x)].to(dtype))
            names = trace.stochastic_nodes + trace.param_nodes
            return any(trace.nodes[name]["value"].dtype == torch.float64 for name in names)

        try:
            return torch.float64 if samples_double(torch.get_default_dtype()) else torch.float32
        except RuntimeError:  # Products refuse mixed precisions. Any other fault recurs here.
            samples_double(torch.float64)
            return torch.float64

    def _describe(self, observed: Distribution, rows: int) -> None:
        self.family = Family.of(observed, rows)
        self.row_shape, self.columns = self.family.row_shape, self.family.columns
        self.linear = torch.arange(self.dim)
        if issubclass(self.family.blueprint.cls, Categorical):
            self.y_dtype = torch.long

    def encoding(self, targets: pd.DataFrame) -> Targets:
        """Learn the encoding of the targets that the observed site implies."""
        if (size := math.prod(self.row_shape)) != targets.shape[1]:
            raise ValueError(
                f"y has {targets.shape[1]} columns, but site {self.observed!r} has "
                f"{size} for each row."
            )
        example = self.distribution(self._outputs(prior_draw(self, 0), self.example))
        return self.likelihood.encoding_for(example, targets)

    def check(self, data: Rows) -> None:
        position = prior_draw(self, 0)
        for batch in map(data.take, chunks(data.rows, self.width)):
            site = self.execute(position, batch.x, batch.y).messages[self.observed]
            if not site["is_observed"]:
                raise ValueError(
                    f"Site {self.observed!r} is not observed; pass obs=y to its pyro.sample."
                )
            unmasked = (site_weights(site) != 0).reshape(batch.rows, -1).all(1)
            try:
                self.likelihood.check_support(site["fn"], site["value"], unmasked)
            except ValueError as error:
                if "curvature" not in self.unmet:
                    raise
                raise ValueError(
                    f"{error} That support depends on the parameters; give them priors under which "
                    "it always holds every target."
                ) from None
        check_shapes(self.execute(position, *data.take(slice(TRACED_ROWS))[:2]).messages)
        self._note_weights(data)
        check_fixed_function(self, data)
        self.needs_all_rows = needs_all_rows(self, data)
        self.prior_rows = data if self.needs_all_rows else Rows(self.example)

    @cached_property
    def unmet(self) -> Unmet:
        """The Fisher information does not describe a likelihood whose support moves."""
        with torch.no_grad():
            outputs = self.outputs(trial_positions(self), self.example)
        first, second = (self.distribution(each).support for each in outputs)
        for end in ("lower_bound", "upper_bound"):
            a, b = (torch.as_tensor(getattr(each, end, 0.0)) for each in (first, second))
            if not a.allclose(b, equal_nan=True):
                return {"curvature": "the range of y depends on the parameters; use a sampler."}
        return {}

    def column_weights(self, batch: Rows) -> Tensor:
        if batch.weight is None:
            return super().column_weights(batch)
        return self.family.spread(batch.weight)

    def initial(self, chains: int, generator: torch.Generator, data: Rows | None = None) -> Tensor:
        return near_prior_median(self, self._starts, chains, generator)

    def outputs(self, positions: Tensor, x: Tensor) -> Tensor:
        parts = chunks(len(positions), len(x) * self.width, budget=2**23)
        return torch.cat([over_draws(lambda at: self._outputs(at, x), positions[p]) for p in parts])

    def _outputs(self, position: Tensor, x: Tensor) -> Tensor:
        with unvalidated():
            return self.family.pack(self.execute(position, x).messages[self.observed]["fn"], len(x))

    def distribution(self, outputs: Tensor) -> Distribution:
        with unvalidated():
            return self.family.build(outputs)

    def factors(self, position: Tensor, x: Tensor) -> list[JacobianFactor]:
        outputs = partial(self._outputs, x=x)

        def along(tangent: Tensor) -> Tensor:
            # Threads share torch's forward-mode level, so the lock must cover all of `jvp`.
            with unvalidated():
                return torch.func.jvp(outputs, (position,), (tangent,))[1]

        tangents = torch.eye(self.dim).to(position)
        try:
            columns = over_draws(along, tangents)
        except RuntimeError:  # Under torch.func, even a tensor of inputs has no `.numpy()`.
            jvp = torch.autograd.functional.jvp
            columns = torch.stack([jvp(outputs, position, tangent)[1] for tangent in tangents])
        jacobian = columns.permute(1, 2, 0)
        return [JacobianFactor(jacobian.to(position), position.new_ones(len(x), 1))]

    def prior_precision(self, position: Tensor) -> Tensor:
        return -torch.autograd.functional.hessian(self.log_prior, position)

    @property
    def width(self) -> int:
        return min(self.dim, 256) + self.columns

    @property
    def factor_width(self) -> int:
        return self.dim * self.width


@contextmanager
def _simulating() -> Iterator[None]:
    """Name the cause if a run of the model without targets meets a method that Pyro lacks."""
    try:
        yield
    except NotImplementedError as error:
        frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
        method, name = frame.f_code.co_name, type(frame.f_locals.get("self")).__name__
        if method in ("sample", "rsample"):
            cause = "cannot be sampled. Predictions need that; fit(model, data={...}) does not"
        elif method in ("expand", "_get_checked_instance"):
            cause = "cannot be expanded, as a plate requires. Move its site out of the plate"
        else:
            raise
        raise ValueError(f"The model's {name} {cause}.") from error


def _observed_site(model: Model, x: Tensor) -> str:
    """Name the site that is observed when the model is given targets, and sampled otherwise."""

    def sampled(y: Tensor | None) -> dict[str, Tensor]:
        with isolated(0), unvalidated():
            trace: Any = poutine.trace(model).get_trace(x, y)
        trace = poutine.util.prune_subsample_sites(trace)
        return {name: trace.nodes[name]["value"] for name in trace.stochastic_nodes}

    names = sampled(None)
    # What the model simulates with an entry for each row has the shape and dtype of its targets.
    simulated = [value for value in names.values() if value.shape[:1] == (len(x),)]
    latent = sampled(simulated[-1] if simulated else x.new_zeros(len(x)))
    found = [name for name in names if name not in latent]
    if not found and OBSERVED in names:
        return OBSERVED
    if len(found) != 1:
        cause = f"observes y at the sites {found}" if found else "has no site that observes y"
        raise ValueError(
            f"The model {cause}; expected one pyro.sample(name, distribution, obs=y), with an "
            "entry for each row. fit(model, data={...}) takes a model of any other form."
        )
    return found[0]
