"""The base class of the likelihoods, and the types of their options."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import pydantic
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_mlp._internal.handlers import unvalidated
from ppl_mlp._internal.requirements import Unmet
from ppl_mlp._internal.settings import Positive
from ppl_mlp.encoding.targets import Numbers, Targets
from ppl_mlp.likelihoods.observation import NO_OFFSET, NO_TRIALS, ObservationModel
from ppl_mlp.likelihoods.scale_priors import ScalePrior, parse_scale_prior
from ppl_mlp.rows import Rows
from ppl_mlp.rows.frames import Floats

OUTPUT, NOISE_HEAD = "output", "log_noise"
"""The names of every likelihood's first head, and of a head that scales the noise."""
NOISE = "noise"

Reported = Iterator[tuple[str, Hashable, Floats]]
"""Each item is a parameter's name, the target column that it belongs to, and its draws."""
Encoded = tuple["Likelihood", Targets]
Parameters = Mapping[str, Tensor]
Parameter = ScalePrior | float | Sequence[float]


def _plain(value: object) -> object:
    """Convert arrays, tensors and Series to Python's own numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _numbers_or_prior(value: object) -> object:
    value = _plain(value)
    if value is None or isinstance(value, int | float | list | tuple):
        return value
    return parse_scale_prior(value)


Plain = pydantic.BeforeValidator(_plain)
OrPrior = pydantic.BeforeValidator(_numbers_or_prior)
FixedOrLearned = Annotated[Positive | tuple[Positive, ...] | ScalePrior, OrPrior]
"""The type of an option that is one number, one for each output, or a prior."""
PerOutput = Annotated[Positive | tuple[Positive, ...] | None, Plain]


class Task(NamedTuple):
    """A task is a range of target columns under one likelihood."""

    likelihood: "Likelihood"
    columns: range
    prefix: str
    """The names of the task's heads and sites start with this."""


class Likelihood(ObservationModel, ABC):
    """A likelihood gives the distribution of the target columns from the network's heads.

    A subclass needs only `distribution`. Its targets are then taken as they are, or as class
    labels if it returns a Bernoulli or a categorical distribution, and `ObservationModel` finds
    its support, Fisher information and quantiles from torch.
    """

    unmet: ClassVar[Unmet] = {}
    """The requirements of inference methods that this likelihood does not meet."""
    is_binary: ClassVar[bool] = False
    """Whether one head is the logit of two classes, for which a module may give two scores."""
    is_count: ClassVar[bool] = False
    """Whether the targets are counts without an upper limit."""
    encoder: ClassVar[type[Numbers] | None] = None
    """The encoding that admits this family's values. If None, `distribution` implies one."""
    _per_output: ClassVar[tuple[str, ...]] = ()
    """The options that may hold one value for each output."""

    @abstractmethod
    def distribution(self, heads: Tensor, parameters: Parameters) -> dist.TorchDistribution:
        """Build the distribution from `heads` of shape ``(..., rows, units)``.

        Each of `parameters` is ``(..., 1, outputs)``, or broadcasts to that. The result's values
        are ``(..., rows)`` for one output and ``(..., rows, outputs)`` for more.
        """

    def heads(self, outputs: int) -> dict[str, int]:
        """Return the names and sizes of the linear layers that this likelihood reads."""
        return {OUTPUT: outputs}

    def parameters(self) -> dict[str, Parameter]:
        """Return its positive parameters by site: a prior, a number, or one for each output."""
        return {}

    def priors(self) -> dict[str, ScalePrior]:
        """Return those of its parameters that are learned."""
        return {site: p for site, p in self.parameters().items() if isinstance(p, ScalePrior)}

    def size_of(self, site: str, outputs: int) -> int:
        """Return how many values the learned parameter `site` has."""
        return outputs

    def derived(self, sites: Parameters, outputs: int) -> dict[str, Tensor]:
        """Return any functions of its learned `sites` that `Posterior.draws` should hold too."""
        return {}

    def given(self, heads: Tensor, learned: Parameters) -> dist.TorchDistribution:
        """Call `distribution` with the `learned` parameters and the fixed ones."""
        parameters = {
            site: learned[site] if isinstance(value, ScalePrior) else heads.new_tensor(value)
            for site, value in self.parameters().items()
        }
        found = self.distribution(heads, parameters)
        # Torch cannot sample a mixture whose weights are shared by the rows until it is expanded.
        return found.expand(found.batch_shape) if type(found) is dist.MixtureSameFamily else found

    @property
    def inner(self) -> "Likelihood":
        """Return the likelihood that this one wraps, as a hurdle or a warp does, or else itself."""
        return self

    @property
    def is_symmetric(self) -> bool:
        """Say whether the noise is symmetric, on the target's own scale or on a warped one."""
        return self.inner.link_name == "identity"

    @property
    def short_name(self) -> str:
        """Name the family in a sentence, such as the account's reasons for choosing it."""
        return type(self).__name__

    @property
    def description(self) -> str:
        """Name the family more fully, where it is the one that was chosen."""
        return self.short_name

    def with_classes(self, labels: tuple[Any, ...]) -> "Likelihood":
        """Fix the class labels, if they are among its options."""
        return self

    def check_rows(self, rows: Rows, targets: Targets) -> None:
        if rows.offset is not None and self.heads(len(targets.columns)).get(OUTPUT) != 1:
            raise ValueError(NO_OFFSET)
        if rows.trials is not None and not self.takes_trials:
            raise ValueError(NO_TRIALS.format(type(self).__name__))
        self._check_censored(rows, targets)

    def head_signs(self, outputs: int) -> dict[str, int | None]:
        """Say how each head must follow an input for the mean to rise with that input.

        A head with 1 must rise, one with -1 fall, and one with 0 ignore it. None leaves it free.
        """
        if (heads := self.heads(outputs))[OUTPUT] != outputs:
            raise ValueError(
                f"monotone needs one number to predict for each target, and {type(self).__name__} "
                'has one for each class. For ordered classes, use likelihood="ordinal".'
            )
        return {head: int(head == OUTPUT) for head in heads}

    def tasks(self, outputs: int) -> list[Task]:
        """Divide the target columns into tasks. All but `Tasks` have just one."""
        return [Task(self, range(outputs), "")]

    @property
    def is_resolved(self) -> bool:
        """Return whether no option is left to the data."""
        return True

    def resolve(self, targets: pd.DataFrame) -> "Likelihood":
        """Fill the options that depend on the training targets, and check the others."""
        for option in self._per_output:
            values = getattr(self, option, None)
            if isinstance(values, tuple) and len(values) != targets.shape[1]:
                raise ValueError(
                    f"Got {len(values)} {option} levels for {targets.shape[1]} target columns."
                )
        return self

    def limited_to(self, y: Floats) -> "Likelihood":
        """Cap a noise that varies at the range of `y`."""
        return self

    def allowing(self, targets: pd.DataFrame) -> "Likelihood":
        """Lift the floor at 0 from any column that has negative values, or else return `self`."""
        return self

    def for_outputs(self, outputs: int) -> "Likelihood":
        """Return the likelihood to use for a target with `outputs` columns."""
        return self

    def encoding(self, targets: pd.DataFrame, standardize: bool, rows: Rows = Rows()) -> Encoded:
        """Return the likelihood of the encoded targets, and the encoding learned from them."""
        if self.encoder:
            encoding = self.encoder.learn(targets)
            y = encoding.encode(targets)
            return self.centred(y, rows) if standardize else self, encoding
        outputs = targets.shape[1]
        heads = torch.zeros(1, sum(self.heads(outputs).values()))
        with unvalidated():
            example = self.given(heads, dict.fromkeys(self.priors(), torch.ones(1, outputs)))
        return self, self.encoding_for(example, targets)

    def centred(self, y: Floats, rows: Rows) -> "Likelihood":
        """Fill the options that make an output of 0 typical of `y`, the targets of `encoder`."""
        return self

    def output_unit(self, encoding: Targets) -> float:
        """Return the size of one unit of the head `OUTPUT`, in the units of an offset."""
        return float(self.link_units(encoding)[0])

    def link_units(self, encoding: Targets) -> Floats:
        """Return the size of one unit of each output, on the scale of the link."""
        return encoding.scale

    def predictors(self, encoding: Targets, in_task: bool) -> dict[Hashable, Floats]:
        """Map each linear predictor's name to the weights that form it from the heads' units."""
        sizes, names = self.heads(len(encoding.columns)), list(encoding.columns)
        start = sum(list(sizes.values())[: list(sizes).index(OUTPUT)])
        own = np.eye(sizes[OUTPUT], sum(sizes.values()), start)
        if len(own) == len(encoding.classes):
            names = [f"{names[0]}: {label}" if in_task else label for label in encoding.classes]
        elif len(own) != len(names):
            names = [f"{names[0]}: {unit}" for unit in range(len(own))]
        return dict(zip(names, own * self.link_units(encoding)[:, None], strict=True))

    def reported(self, site: str, draws: Floats, encoding: Targets) -> Reported:
        """Give the `draws` of a learned `site` as the option that it stands for, in its units."""
        draws = draws * self.link_units(encoding) if site == NOISE else draws
        return ((site, *each) for each in zip(encoding.columns, draws.T, strict=True))

    def response(self, y: Tensor) -> Tensor:
        """Map targets ``(rows, outputs)`` to the scale of the head `OUTPUT`, for a linear fit."""
        return y


class Wrapper(Likelihood):
    """Builds on the likelihood `base`, whose parameters it shares. It takes one target."""

    base: Any

    @property
    def inner(self) -> Any:
        return self.base

    def parameters(self) -> dict[str, Parameter]:
        return self.base.parameters()

    def resolve(self, targets: pd.DataFrame) -> Likelihood:
        if targets.shape[1] > 1:
            raise ValueError(
                f"{type(self).__name__} takes one target, and y has {targets.shape[1]}. Give each "
                f"column its own likelihood, as in {{column: {type(self).__name__}()}}."
            )
        return replace(self, base=self.base.resolve(targets))  # type: ignore[type-var]


def role(name: str) -> str:
    """Return the name of a head or site without its task's prefix."""
    return name.rpartition(".")[2]
