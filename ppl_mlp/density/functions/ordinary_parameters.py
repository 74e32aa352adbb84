"""Ordinary parameters of a user's model, as latent sites under a wide prior.

Pyro's own MCMC leaves such parameters at their starting values, and its SVI optimises them. A prior
lets every method learn them, keeps the posterior proper, and counts their uncertainty.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import Transform, biject_to, constraints, transform_to
from torch.overrides import TorchFunctionMode

from ppl_mlp._internal.handlers import isolated, unvalidated
from ppl_mlp._internal.nested import map_tensors

_DF, _SCALE = 4.0, 10.0
"""The prior is wide for standardised data, and its tails let parameters in raw units escape."""


class _Parameter(NamedTuple):
    start: Tensor
    constraint: constraints.Constraint
    owned: nn.Parameter | None
    """The module's tensor, or None if the parameter exists only in Pyro's store."""


def first_trace(model: Callable[..., Any], x: Tensor) -> Any:
    """Trace a user's model, and keep Pyro's store from changing its modules' parameters."""
    with unvalidated(), _Supplying({}):
        return pyro.poutine.trace(model).get_trace(x, None)


class WithPriors:
    """Runs `model` with its ordinary parameters sampled, and leaves Pyro's store alone."""

    def __init__(self, model: Callable[..., Any], x: Tensor) -> None:
        self._model, self.parameters = model, dict[str, _Parameter]()
        with isolated(0):
            trace = first_trace(model, x)
            stored = pyro.get_param_store().get_state()["constraints"]
        self.is_needed = bool(trace.param_nodes)
        for name in trace.param_nodes:
            node, seen = trace.nodes[name], {id(each.owned) for each in self.parameters.values()}
            value, given = node["value"], node["kwargs"].get("constraint", constraints.real)
            constraint = stored.get(name) or given
            # Without a constraint, the value is itself the tensor that the store holds.
            is_held = isinstance(value, nn.Parameter) or not hasattr(value, "unconstrained")
            held = value if is_held else value.unconstrained()
            owned = held if isinstance(held, nn.Parameter) else None
            if owned is None or (owned.requires_grad and id(owned) not in seen):
                self.parameters[name] = _Parameter(value.detach().clone(), constraint, owned)

    @property
    def starts(self) -> dict[str, Tensor]:
        """Return each site's unconstrained starting value."""
        return {_site(n): biject_to(p.constraint).inv(p.start) for n, p in self.parameters.items()}

    @property
    def note(self) -> str:
        names = ", ".join(list(self.starts)[:4]) + (" and others" if len(self.starts) > 4 else "")
        return (
            f"The ordinary parameters ({names}) are inferred too, each under a "
            f"StudentT({_DF:g}, 0, {_SCALE:g}) prior on its unconstrained value."
        )

    def __call__(self, x: Tensor, y: Tensor | None = None) -> Any:
        values, substitutes = {}, {}
        for name, (start, constraint, owned) in self.parameters.items():
            transform = biject_to(constraint)
            zeros = x.new_zeros(transform.inverse_shape(start.shape))
            prior: Any = dist.StudentT(_DF, zeros, _SCALE)
            if constraint is not constraints.real:
                prior = _Constrained(prior.to_event(), transform, constraint)
            values[name] = pyro.sample(_site(name), prior.to_event())
            if owned is not None:
                substitutes[id(owned)] = transform_to(constraint).inv(values.pop(name))
        store = pyro.get_param_store()
        with unvalidated(), store.scope(), _Supplying(values), _Substituting(substitutes):
            return self._model(x, y)


def _site(name: str) -> str:
    return name.replace("$$$", ".")


class _Constrained(dist.TransformedDistribution):
    """Reports the parameter's constraint as its support. The transform's codomain may be wider."""

    def __init__(self, base: Any, transform: Transform, constraint: constraints.Constraint) -> None:
        dims = len(transform.forward_shape(base.shape())) - constraint.event_dim
        self._constraint = constraints.independent(constraint, dims)
        super().__init__(base, transform, validate_args=False)

    @property
    def support(self) -> Any:
        return self._constraint


class _Supplying(Messenger):
    """Answers `pyro.param` with these `values`, or else with the module's own tensor."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._values = values

    def _pyro_param(self, msg: Any) -> None:
        given = [each for each in msg["args"] if isinstance(each, nn.Parameter)]
        msg["value"], msg["stop"] = self._values.get(msg["name"], next(iter(given), None)), True
        has_start = len(msg["args"]) > 1 or msg["kwargs"].get("init_tensor") is not None
        if msg["value"] is None and not (has_start or msg["name"] in pyro.get_param_store()):
            raise ValueError(
                f"The parameter {msg['name']!r} has no initial value, and a fit does not read "
                "Pyro's store. Give one, as in pyro.param(name, value)."
            )


class _Substituting(TorchFunctionMode):
    """Hands torch these `values`, by the id of the parameter that each replaces."""

    def __init__(self, values: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is not torch.Tensor.requires_grad:
            args, kwargs = map_tensors(
                lambda each: self._values.get(id(each), each), (args, kwargs)
            )
        return func(*args, **kwargs or {})
