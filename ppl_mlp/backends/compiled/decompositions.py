"""ATen operations as functions of those that have `rules`.

Torch's own decompositions serve most. Those here replace ones that it lacks, or that go through
its lower-level primitives. One that returns `NotImplemented` leaves that call to the rule.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ppl_mlp._internal.torch_internals import Operator, decomposition
from ppl_mlp.backends.compiled.rules import MOVERS, RULES
from ppl_mlp.likelihoods.tails import log_ndtr

aten = torch.ops.aten

_LARGEST_FACTORISED = 24
"""Beyond this side, torch factorises a matrix faster than a tape of scalars does."""


def decomposition_of(func: Operator) -> Callable[..., Any] | None:
    name = func.overloadpacket.__name__
    if name in _OWN or name in RULES or name in MOVERS:
        return _OWN.get(name)
    return decomposition(func)


def _pow(x: Any, power: Any) -> Any:
    """Compute common powers by products and roots, as torch does, so as to round alike."""
    if isinstance(power, Tensor):
        return NotImplemented
    if power in (-0.5, -1, -2, -3):
        return 1 / _pow(x, -power)
    if power in (0, 1, 2, 3, 4):
        return math.prod([x] * int(power), start=torch.ones_like(x))
    return x.sqrt() if power == 0.5 else NotImplemented


def _div(a: Tensor, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return NotImplemented
    if rounding_mode == "floor":
        return a // b
    return (a / b).trunc() if a.is_floating_point() else (a - a.fmod(b)) // b


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else x.maximum(min + torch.zeros_like(x))
    return x if max is None else x.minimum(max + torch.zeros_like(x))


def _round(x: Tensor, decimals: int = 0) -> Any:
    """Halves go to the even neighbour."""
    if decimals or not x.is_floating_point():
        return NotImplemented if decimals else x.clone()
    down = x.floor()
    is_odd = down != 2 * (down / 2).floor()
    return down + torch.where(x - down == 0.5, is_odd, x - down > 0.5)


def _if_approximate(func: Operator) -> Callable[..., Any]:
    """The exact GELU has a rule, and torch decomposes its approximation by tanh."""
    return lambda *args, approximate="none": (
        NotImplemented if approximate == "none" else cast(Any, decomposition(func))(*args, "tanh")
    )


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    sums = x.sum(dim, keepdim, dtype=dtype)
    return sums / (x.numel() // sums.numel())


def _var_mean(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    squares = (x - x.mean(dim, True)).square().sum(dim, keepdim)
    freedom = x.numel() // squares.numel() - (1 if correction is None else correction)
    return squares / freedom, x.mean(dim, keepdim)


def _batch_norm(
    x: Tensor, gain: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, eps: float
) -> Any:
    shape = (-1, *[1] * (x.dim() - 2))
    found = (x - mean.view(shape)) * (variance.view(shape) + eps).rsqrt()
    found = found if gain is None else found * gain.view(shape)
    return found if bias is None else found + bias.view(shape), x.new_zeros(0), x.new_zeros(0)


def _norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    if not 0 < order < math.inf:
        return NotImplemented
    return (x if order == 2 else x.abs()).pow(order).sum(dim, keepdim).pow(1 / order)


def _along(x: Tensor, dim: int) -> Tensor:
    """Return the coordinates along `dim`, in a shape that broadcasts against `x`."""
    return torch.arange(x.shape[dim]).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))


def _extreme(reduce: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return reduce(x)
    found = (x == reduce(x, dim, True)) | (x != x)
    values, places = reduce(x, dim, keepdim), torch.where(found, _along(x, dim), x.shape[dim])
    return values, places.amin(dim, keepdim)


def _indices(index: Tensor, dim: int) -> list[Tensor]:
    """Turn the `index` of a gather or scatter into an index tensor for each dimension."""
    return [index if d == dim % index.dim() else _along(index, d) for d in range(index.dim())]


def _like(x: Tensor, value: Any) -> Tensor:
    """Return a number or a tensor in the dtype of `x`."""
    return value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None = None) -> Any:
    if reduce not in (None, "add"):
        return NotImplemented
    source = source[tuple(map(slice, index.shape))] if isinstance(source, Tensor) else source
    return aten.index_put(x, _indices(index, dim), _like(x, source), reduce == "add")


def _index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    """Setting one number under a mask needs no indices."""
    mask, *others = indices
    if accumulate or others or (mask.shape, mask.dtype, values.dim()) != (x.shape, torch.bool, 0):
        return NotImplemented
    return torch.where(mask, values, x)


def _of_booleans(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """A tape has no bits, so a bitwise operation is known only on truth values."""
    return lambda x, *others: function(x, *others) if x.dtype == torch.bool else NotImplemented


def _solve_triangular(
    matrix: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """Solve by substitution, which suits the small matrices of a multivariate normal."""
    if not left:
        return _solve_triangular(matrix.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    solved = {}
    for i in range(matrix.shape[-1])[:: -1 if upper else 1]:
        line = b[..., i, None, :]
        solved[i] = line = line if unitriangular else line / matrix[..., i, i, None, None]
        b = b - matrix[..., i, None] * line
    return torch.cat([solved[i] for i in sorted(solved)], dim=-2)


def _cholesky(matrix: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    """Factorise a small matrix, column by column. One that is not positive definite gives NaN."""
    if (size := matrix.shape[-1]) > _LARGEST_FACTORISED:
        return NotImplemented
    columns, rest = [], matrix.mT if upper else matrix
    for i in range(size):
        column = rest[..., :1] / rest[..., :1, :1].sqrt()
        rest = rest[..., 1:, 1:] - column[..., 1:, :] * column[..., 1:, :].mT
        columns.append(torch.nn.functional.pad(column, (0, 0, i, 0)))
    root = torch.cat(columns, dim=-1)
    return root.mT if upper else root, torch.zeros(matrix.shape[:-2], dtype=torch.int32)


def _log_sigmoid_backward(gradient: Tensor, x: Tensor, _: Tensor) -> Tensor:
    """This shares its exponential with the forward pass, and is shorter than torch's."""
    odds = (-x.abs()).exp()
    return gradient * (torch.where(x < 0, 1.0, odds) / (odds + 1))


_OWN: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: NotImplemented if alpha == 1 else a + alpha * b,
    "sub": lambda a, b, alpha=1: NotImplemented if alpha == 1 else a - alpha * b,
    "rsub": lambda a, b, alpha=1: torch.full((), 0, dtype=a.dtype) + b - alpha * a,
    "neg": lambda x: x * -1,
    "div": _div,
    "reciprocal": lambda x: x.new_ones(()) / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "pow": _pow,
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "exp2": lambda x: (x * math.log(2)).exp(),
    "tan": lambda x: x.sin() / x.cos(),
    "sinh": lambda x: (x.expm1() - (-x).expm1()) / 2,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "atanh": lambda x: (x.log1p() - (-x).log1p()) / 2,
    "special_log_ndtr": log_ndtr,
    "log_sigmoid_backward": _log_sigmoid_backward,
    "hypot": lambda a, b: (a * a + b * b).sqrt(),
    "relu": lambda x: _clamp(x, 0),
    "gelu": _if_approximate(aten.gelu.default),
    "gelu_backward": _if_approximate(aten.gelu_backward.default),
    "clamp": _clamp,
    "sign": lambda x: (x > 0).float() - (x < 0).float(),
    "sgn": torch.sign,
    "ceil": lambda x: -(-x).floor(),
    "trunc": lambda x: torch.where(x < 0, x.ceil(), x.floor()),
    "round": _round,
    "ne": lambda a, b: (a == b) == 0,
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: a.bool().minimum(b.bool()),
    "logical_or": lambda a, b: a.bool().maximum(b.bool()),
    "logical_xor": lambda a, b: a.bool() != b.bool(),
    "bitwise_not": _of_booleans(torch.logical_not),
    "bitwise_and": _of_booleans(lambda a, b: a.minimum(_like(a, b))),
    "bitwise_or": _of_booleans(lambda a, b: a.maximum(_like(a, b))),
    "bitwise_xor": _of_booleans(torch.ne),
    "fill": lambda x, value: _like(x, value).expand_as(x).clone(),
    "zero": torch.zeros_like,
    "masked_fill": lambda x, mask, value: torch.where(mask, _like(x, value), x),
    "mean": _mean,
    "var_mean": _var_mean,
    "var": lambda *args, **options: _var_mean(*args, **options)[0],
    "std": lambda *args, **options: _var_mean(*args, **options)[0].sqrt(),
    "linalg_vector_norm": _norm,
    "any": lambda x, dim=(), keepdim=False: x.bool().amax(dim, keepdim),
    "all": lambda x, dim=(), keepdim=False: x.bool().amin(dim, keepdim),
    "max": lambda *args: _extreme(torch.amax, *args),
    "min": lambda *args: _extreme(torch.amin, *args),
    "argmax": lambda x, dim=None, keepdim=False: (
        x.flatten().argmax(0) if dim is None else x.max(dim, keepdim)[1]
    ),
    "argmin": lambda x, dim=None, keepdim=False: (
        x.flatten().argmin(0) if dim is None else x.min(dim, keepdim)[1]
    ),
    "_native_batch_norm_legit_no_training": _batch_norm,
    "native_batch_norm": lambda *args: (
        NotImplemented if args[5] else _batch_norm(*args[:5], *args[6:])
    ),
    "mv": lambda a, v: (a @ v[:, None])[:, 0],
    "dot": lambda a, b: (a * b).sum(),
    "addmm": lambda bias, a, b, beta=1, alpha=1: alpha * (a @ b) + beta * bias,
    "linalg_solve_triangular": _solve_triangular,
    "linalg_cholesky_ex": _cholesky,
    "gather": lambda x, dim, index, **_: aten.index(x, _indices(index, dim)),
    "index_select": lambda x, dim, index: aten.index(x, [None] * (dim % x.dim()) + [index]),
    "embedding": lambda table, index, *_: aten.index(table, [index]),
    "scatter": _scatter,
    "scatter_add": lambda x, dim, index, source: _scatter(x, dim, index, source, "add"),
    "index_put": _index_put,
    "_unsafe_index_put": aten.index_put,
    "_index_put_impl": lambda *args: aten.index_put(*args[:4]),
}
