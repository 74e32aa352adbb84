"""Recording a function of one row, and handing the graph to torch's exporter."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ppl_mlp._internal.handlers import unvalidated
from ppl_mlp._internal.torch_internals import record_branch
from ppl_mlp.export.onnx import special
from ppl_mlp.likelihoods import quantiles

OPSET, DOMAIN = 20, "ppl_mlp"
ENTER, LEAVE = "Enter", "Leave"
"""Nodes of these types mark a loop's state before and after one step. See `assembly`."""

_WITH_NUMBERS = {
    getattr(torch.ops.aten, name)
    for name in ("add", "sub", "rsub", "mul", "div", "clamp", "eq", "ne", "lt", "le", "gt", "ge")
}
_DOUBLE: dict[str, Any] = {"dtype": torch.float64}


def exported(function: Callable[..., list[Tensor]], example: Sequence[Tensor]) -> onnx.ModelProto:
    def with_stand_ins(*cells: Tensor) -> list[Tensor]:
        with _StandIns():
            return function(*cells)

    with unvalidated(), torch.no_grad():
        graph = record_branch(with_stand_ins, example, special.OPERATORS)
        _hold_numbers_in_tensors(graph)
        _fold_constants(graph)
        _select_columns(graph)
    with _quiet():
        options: dict[str, Any] = {"opset_version": OPSET, "verbose": False, "optimize": False}
        program: Any = torch.onnx.export(graph.eval(), tuple(example), dynamo=True, **options)
    return program.model_proto


class _StandIns(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is quantiles.iterate:
            with self:
                return _marked_loop(*args)
        return special.FUNCTIONS.get(func, func)(*args, **kwargs or {})


def _marked_loop(step: Callable[[Any], Any], state: Any, most: int) -> Any:
    def marked(kind: str, values: Sequence[Tensor]) -> Sequence[Tensor]:
        like: dict[str, Any] = {"dtypes": [v.dtype for v in values]}
        like["shapes"] = [v.shape for v in values]
        name = f"{DOMAIN}::{kind}"
        return torch.onnx.ops.symbolic_multi_out(name, values, {"most": most}, version=1, **like)

    after = step(state._make(marked(ENTER, state)))
    return state._make(marked(LEAVE, [*after, after.found.all().logical_not()])[:-1])


def _hold_numbers_in_tensors(module: fx.GraphModule) -> None:
    """The exporter would round a Python number to single precision, even beside a double."""
    for node in list(module.graph.nodes):
        packet: Any = getattr(node.target, "overloadpacket", None)
        if packet in _WITH_NUMBERS and node.all_input_nodes[0].meta["val"].dtype == torch.float64:
            for place, value in enumerate(node.args):
                if isinstance(value, int | float):
                    with module.graph.inserting_before(node):
                        held = module.graph.call_function(torch.scalar_tensor, (value,), _DOUBLE)
                    node.update_arg(place, held)
            node.target = packet.Tensor


def _fold_constants(module: fx.GraphModule) -> None:
    """Compute all that does not depend on the row, such as each draw's weights.

    No such tensor may be changed in place by one that does depend on the row.
    """
    graph, known = module.graph, dict[fx.Node, Any]()
    for node in graph.nodes:
        if node.op == "get_attr":
            known[node] = getattr(module, node.target)
        elif node.op == "call_function" and all(each in known for each in node.all_input_nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs)
    for number, (node, value) in enumerate(known.items()):
        if isinstance(value, Tensor) and any(user not in known for user in node.users):
            module.register_buffer(name := f"folded_{number}", value.detach().contiguous().clone())
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.get_attr(name))
    for node in reversed(known):
        graph.erase_node(node)
    graph.eliminate_dead_code()
    module.recompile()


def _select_columns(module: fx.GraphModule) -> None:
    """The exporter writes ``x[:, fixed]`` with transposes.

    onnxruntime 1.22 fuses those into a product, for which it then has no kernel of doubles.
    """
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.index.Tensor):
        source, (*whole, index) = node.args
        if whole == [None] and index.op == "get_attr":
            fixed = getattr(module, index.target)
            if fixed.dim() == 1 and fixed.dtype == torch.int64:
                node.target, node.args = torch.ops.aten.index_select.default, (source, 1, index)
    module.recompile()


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's remarks on its own internals. The result is checked anyway."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
