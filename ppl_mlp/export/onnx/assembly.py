"""What torch's exporter cannot write: the loops, the labels, and the checks of the inputs."""

import json
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from ppl_mlp.export.onnx.inputs import Input
from ppl_mlp.export.onnx.recording import DOMAIN, ENTER, LEAVE, OPSET

_INNER = "ppl_mlp/"
"""Inner values have this prefix, which keeps them apart from the user's column names."""
_SPACE = r"[\s\p{Z}\x{b}\x{1c}-\x{1f}\x{85}]*"
_IR_VERSION, _ML, _ML_OPSET = 9, "ai.onnx.ml", 2
_MOST_MATCHED = 1000
"""A regular expression finds any spelling of so many levels. More are looked up in a table."""

UNSEEN_OUTPUT = "unseen"


class _Nodes(list[onnx.NodeProto]):
    def add(self, kind: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """Append a node, and return the name of its output. Arrays become constants."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.append(helper.make_node(kind, names, [f"{_INNER}{len(self)}"], **attributes))
        return self[-1].output[0]

    def _constant(self, value: NDArray[Any]) -> str:
        return self.add("Constant", value=numpy_helper.from_array(value))


def assembled(
    row: onnx.ModelProto,
    columns: Sequence[Input],
    outputs: Mapping[str, NDArray[Any] | None],
    level: float,
) -> onnx.ModelProto:
    """Scan the graph of one `row` over the `columns`. `outputs` maps each name to any labels."""
    body, nodes = onnx.compose.add_prefix_graph(row.graph, f"{_INNER}row/"), _Nodes()
    _close_loops(body)
    cells = [_codes(nodes, each) if each.labels else _checked(nodes, each) for each in columns]
    found = [f"{_INNER}scanned/{i}" for i in range(len(outputs))]
    # Constants live outside the loop's graph, which onnxruntime would otherwise copy.
    constants = list(body.initializer)
    del body.initializer[:], body.value_info[:]
    # A scan needs a row, so an empty table gets one, whose results are cut off again.
    zero, count = np.zeros(1, np.int64), nodes.add("Shape", cells[0])
    lacking = nodes.add("Max", nodes.add("Sub", zero + 1, count), zero)
    pads = nodes.add("Concat", zero, lacking, axis=0)
    padded = [
        nodes.add("Pad", cell, pads, each.example().numpy())
        for cell, each in zip(cells, columns, strict=True)
    ]
    nodes.append(helper.make_node("Scan", padded, found, body=body, num_scan_inputs=len(cells)))
    results = []

    def add_output(name: str, source: str, kind: int) -> None:
        nodes.append(helper.make_node("Identity", [source], [name]))
        results.append(helper.make_tensor_value_info(name, kind, ["rows"]))

    for (name, labels), source in zip(outputs.items(), found, strict=True):
        source, kind = nodes.add("Slice", source, zero, count), TensorProto.DOUBLE
        if labels is not None:
            table = _as_tensor(labels)
            source = nodes.add("Gather", table, source)
            kind = helper.np_dtype_to_tensor_dtype(table.dtype)
        add_output(name, source, kind)
    codes = (cell for cell, each in zip(cells, columns, strict=True) if each.labels)
    if unseen := [nodes.add("Equal", cell, zero) for cell in codes]:
        add_output(UNSEEN_OUTPUT, reduce(partial(nodes.add, "Or"), unseen), TensorProto.BOOL)
    kinds = {c.name: TensorProto.STRING if c.labels else TensorProto.DOUBLE for c in columns}
    given = [helper.make_tensor_value_info(name, kind, ["rows"]) for name, kind in kinds.items()]
    model = helper.make_model(
        helper.make_graph(nodes, "ppl_mlp", given, results, constants),
        opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(_ML, _ML_OPSET)],
        ir_version=_IR_VERSION,
        producer_name="ppl-mlp",
        producer_version=version("ppl-mlp"),
        doc_string=f"A posterior predictive distribution. Intervals have probability {level:g}.",
    )
    levels = {each.name: json.dumps(each.labels[1:-1]) for each in columns if each.labels}
    helper.set_model_props(model, levels)
    return model


def _as_tensor(labels: NDArray[Any]) -> NDArray[Any]:
    """Keep numbers and truth values as they are, and write any other label as text."""
    plain = np.array(labels.tolist())
    is_number = plain.dtype.kind in "biuf" and plain.shape == labels.shape
    return plain if is_number else np.array([str(label) for label in labels], object)


def _codes(nodes: _Nodes, column: Input) -> str:
    """Find each label's place in `column.labels`. A regular expression gives each bit."""
    if len(column.labels) > _MOST_MATCHED:
        table = column.spellings()
        entries = {"keys_strings": list(table), "values_int64s": list(table.values())}
        return nodes.add("LabelEncoder", column.name, domain=_ML, default_int64=0, **entries)

    def matches(patterns: Sequence[str]) -> str:
        pattern = f"{_SPACE}(?:{'|'.join(patterns)}){_SPACE}"
        return nodes.add("RegexFullMatch", column.name, pattern=pattern)

    (levels, missing), zero = column.patterns(), np.array(0, np.int64)
    code = nodes.add("Identity", zero)
    for digit in (1 << power for power in range(len(levels).bit_length())):
        is_set = matches([own for place, own in enumerate(levels, 1) if place & digit])
        code = nodes.add("Add", code, nodes.add("Where", is_set, np.array([digit], np.int64), zero))
    other = nodes.add("Where", matches([missing]), np.array([len(levels) + 1], np.int64), zero)
    return nodes.add("Where", nodes.add("Equal", code, zero), other, code)


def _checked(nodes: _Nodes, column: Input) -> str:
    """Make the run fail on a value that `predict` refuses. The error quotes the node's name."""
    value, zero = column.name, np.zeros(1)
    wrong, expected = nodes.add("IsInf", value), "a finite number, or NaN if it is missing"
    if option := column.option:
        faults = [nodes.add("IsNaN", value)]
        for beyond, bound in (("Less", option.least), ("Greater", option.most)):
            faults.append(nodes.add(beyond, value, np.array(bound, float)))
        if option.is_whole:
            faults.append(nodes.add("Less", nodes.add("Floor", value), value))
        wrong, expected = reduce(partial(nodes.add, "Or"), faults, wrong), option.expected
    index = nodes.add("Cast", wrong, to=TensorProto.INT64)
    name = f"Column {value!r} must hold {expected}"
    return nodes.add("Add", value, nodes.add("Gather", zero, index, name=name))


def _close_loops(graph: onnx.GraphProto) -> None:
    """Move what depends on each `ENTER` node, up to its `LEAVE` node, into a loop."""
    nodes, inside, varying = list[onnx.NodeProto](), list[onnx.NodeProto](), set[str]()
    types = {each.name: each for each in graph.value_info}
    for node in graph.node:
        if (node.domain, node.op_type) == (DOMAIN, ENTER):
            enter, inside, varying = node, [], set(node.output)
        elif (node.domain, node.op_type) == (DOMAIN, LEAVE):
            nodes += _loop(enter, inside, node, types)
            varying = set()
        elif varying.intersection(node.input):
            inside.append(node)
            varying.update(node.output)
        else:
            nodes.append(node)
    closed = helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    graph.CopyFrom(closed)


def _loop(
    enter: onnx.NodeProto,
    inside: Sequence[onnx.NodeProto],
    leave: onnx.NodeProto,
    types: Mapping[str, onnx.ValueInfoProto],
) -> list[onnx.NodeProto]:
    """The last input of `leave` says whether to go on, and the others are the next state."""
    stem = enter.output[0]
    count = helper.make_tensor_value_info(f"{stem}/count", TensorProto.INT64, [])
    going = helper.make_tensor_value_info(f"{stem}/going", TensorProto.BOOL, [])
    given = [count, going, *(types[name] for name in enter.output)]
    after = [leave.input[-1], *leave.input[:-1]]
    results = [helper.make_value_info(f"{each.name}/next", each.type) for each in given[1:]]
    copies = [
        helper.make_node("Identity", [source], [result.name])
        for source, result in zip(after, results, strict=True)
    ]
    body = helper.make_graph([*inside, *copies], stem, given, results)
    most = np.array(helper.get_node_attr_value(enter, "most"), np.int64)
    constants = [
        helper.make_node("Constant", [], [f"{stem}/{name}"], value=numpy_helper.from_array(value))
        for name, value in (("most", most), ("true", np.array(True)))
    ]
    inputs = [*(each.output[0] for each in constants), *enter.input]
    return [*constants, helper.make_node("Loop", inputs, leave.output[:-1], body=body)]
