"""A distribution taken apart into its tensors, and put together again by its constructors.

Arguments are read from the attributes of the same names. One that is itself a distribution or a
transform is taken apart in turn, so mixtures and other compounds need no rules of their own.
"""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints, transform_to
from torch.distributions.transforms import identity_transform

Shape = tuple[int, ...]

# Other spellings of one parameter, and the spelling that is kept.
_REDUNDANT = {
    "probs": "logits",
    "gate": "gate_logits",
    "covariance_matrix": "scale_tril",
    "precision_matrix": "scale_tril",
}
# The attributes in which torch keeps some of its constructors' arguments.
_KEPT_AS = {"base_distribution": "base_dist", "transform": "inv"}


class Placeholder(NamedTuple):
    """Stands for a tensor, with its shape for one row and the map from unconstrained numbers."""

    shape: Shape
    transform: Transform
    is_mask: bool


class Call(NamedTuple):
    """Stands for a distribution or a transform. An argument is a blueprint or a constant."""

    cls: type
    arguments: dict[str, Any]


def blueprint_of(distribution: Distribution) -> Call:
    """Describe a distribution whose first batch dimension is the rows, or raise a `TypeError`."""
    batch = tuple(distribution.batch_shape)
    return _describe(distribution, batch, len(batch), 0)


def tensors(blueprint: Any, value: Any) -> Iterator[tuple[Placeholder, Tensor]]:
    """Pair each slot with its tensor in `value`, which is what the `blueprint` describes."""
    if isinstance(blueprint, Placeholder):
        yield blueprint, value
    elif isinstance(blueprint, Call):
        for name, argument in blueprint.arguments.items():
            yield from tensors(argument, _argument(unexpanded(value), name))
    elif isinstance(blueprint, list):
        for part, own in zip(blueprint, value, strict=True):
            yield from tensors(part, own)


def assemble(blueprint: Any, values: Iterator[Tensor]) -> Any:
    """Build what `blueprint` describes from `values`, which are in the order of `tensors`."""
    if isinstance(blueprint, Placeholder):
        return next(values) > 0.5 if blueprint.is_mask else next(values)
    if isinstance(blueprint, Call):
        return blueprint.cls(**{k: assemble(v, values) for k, v in blueprint.arguments.items()})
    if isinstance(blueprint, list):
        return [assemble(part, values) for part in blueprint]
    return blueprint


def _describe(value: Any, batch: Shape, batch_dim: int, event_dim: int, bound: Any = None) -> Any:
    """Describe one argument of a distribution that is to be broadcast to `batch`.

    That distribution has `batch_dim` batch dimensions of its own, and the argument has at least
    `event_dim` more. `bound` is the constraint on the argument, if it declares one.
    """
    value = unexpanded(value)
    if isinstance(value, Tensor):
        extra = max(event_dim, value.dim() - batch_dim)
        event = ((1,) * extra + tuple(value.shape))[value.dim() :]
        shape = batch[1:] + event
        return Placeholder(shape, _unconstraining(bound, event), value.dtype == torch.bool)
    if isinstance(value, list):
        return [_describe(part, batch, batch_dim, event_dim) for part in value]
    if isinstance(value, Distribution):
        batch += tuple(value.batch_shape[batch_dim:])
        batch_dim, event_dim = len(value.batch_shape), len(value.event_shape)
    elif not isinstance(value, Transform) or isinstance(value, torch.nn.Module):
        if _is_constant(value):
            return value
        raise TypeError(f"it holds a {type(value).__name__}, which is not a tensor or a number")
    declared, arguments = _declared(value), {}
    for name in _argument_names(value):
        bound = None if constraints.is_dependent(own := declared.get(name)) else own
        dims = event_dim if bound is None else bound.event_dim
        arguments[name] = _describe(_argument(value, name), batch, batch_dim, dims, bound)
    return Call(type(value), arguments)


def _argument_names(value: Distribution | Transform) -> list[str]:
    """List the arguments to pass. Saved fits rely on the order, which is `arg_constraints`'."""
    declared, parameters = _declared(value), inspect.signature(type(value)).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    names = [name for name in declared if takes_any or name in parameters]
    for name, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_variadic or name in (*names, "validate_args", "cache_size"):
            continue
        own, default = _argument(value, name), parameter.default
        if own is None and default is parameter.empty:
            raise TypeError(f"{type(value).__name__} keeps no attribute for its argument {name!r}")
        if isinstance(own, Tensor) and declared and _is_implied(own, default):
            continue
        names += [] if own is None else [name]
    return [name for name in names if _REDUNDANT.get(name) not in names]


def _is_implied(value: Tensor, default: Any) -> bool:
    """Say whether an undeclared argument has its default, or is derived from declared ones."""
    return default is None or (isinstance(default, int | float) and bool((value == default).all()))


def _declared(value: Distribution | Transform) -> dict[str, Any]:
    try:
        return dict(getattr(value, "arg_constraints", {}))
    except NotImplementedError:
        return {}


def _argument(value: Any, name: str) -> Any:
    found = getattr(value, name, None)
    return getattr(value, _KEPT_AS.get(name, f"_{name}"), None) if found is None else found


def unexpanded(value: Any) -> Any:
    """A plate wraps a distribution that cannot expand itself."""
    return value.base_dist if isinstance(value, ExpandedDistribution) else value


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str)


def _unconstraining(bound: Any, event: Shape) -> Transform:
    """Return a map onto `bound`, unless that is discrete or depends on another parameter."""
    if bound is None or bound.is_discrete or any(map(torch.is_tensor, vars(bound).values())):
        return identity_transform
    try:
        transform = transform_to(bound)
    except NotImplementedError:
        return identity_transform
    keeps_shape = not event or transform.inv(torch.ones(event)).shape == event
    return transform if keeps_shape else identity_transform
