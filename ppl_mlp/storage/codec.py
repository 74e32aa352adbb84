"""A fit's parts as a JSON tree that points into a table of arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from ppl_mlp.storage.labels import LABELS, kind_of
from ppl_mlp.storage.records import RECORDS

_NAMES = {record.cls: name for name, record in RECORDS.items()}

Arrays = dict[str, NDArray[Any]]


def encode(value: Any, arrays: Arrays) -> Any:
    """Return `value` as a JSON tree, moving its arrays into `arrays`."""

    def each(items: Any) -> list[Any]:
        return [encode(item, arrays) for item in items]

    if type(value) in _NAMES:
        kind = _NAMES[type(value)]
        keys = RECORDS[kind].attributes.items()
        return {"$": kind} | {key: encode(getattr(value, name), arrays) for key, name in keys}
    if label := kind_of(value):
        return {"$": label, "parts": each(LABELS[label].parts(value))}
    match value:
        case np.ndarray() if value.dtype.kind in "Mm":
            return {"$": "objects", "items": each(pd.Index(value))}
        case np.generic() if value.dtype.kind in "biufU":
            return encode(value.item(), arrays)
        case float() if not np.isfinite(value):
            return {"$": "float", "text": repr(value)}
        case None | str() | int() | float():
            return value
        case tuple() | list():
            return each(value)
        case Mapping() if all(isinstance(key, str) and key != "$" for key in value):
            return dict(zip(value, each(value.values()), strict=True))
        case Mapping():
            return {"$": "mapping", "items": each(value.items())}
        case np.ndarray() if value.dtype.kind in "OUS":
            return {"$": "objects", "items": each(value.tolist())}
        case np.ndarray() if value.dtype.kind in "biuf":
            arrays[key := str(len(arrays))] = np.array(value, order="C")
            return {"$": "array", "key": key}
        case torch.Tensor():
            return encode(value.detach().numpy(), arrays) | {"$": "tensor"}
        case pd.DataFrame():
            data = {name: column.to_numpy() for name, column in value.items()}
            return {"$": "frame", "index": each(value.index), "data": encode(data, arrays)}
    raise ValueError(
        f"A {type(value).__name__} cannot be saved. Name columns and classes by text or numbers."
    )


def decode(node: Any, arrays: Arrays) -> Any:
    if isinstance(node, list):
        return tuple(decode(item, arrays) for item in node)
    if not isinstance(node, dict):
        return node
    found = {key: decode(value, arrays) for key, value in node.items()}
    match found.pop("$", None):
        case None:
            return found
        case "float":
            return float(found["text"])
        case "mapping":
            return dict(found["items"])
        case "objects":
            return np.fromiter(found["items"], dtype=object)
        case "array":
            return arrays[found["key"]]
        case "tensor":
            return torch.tensor(arrays[found["key"]])
        case "frame":
            return pd.DataFrame(found["data"], index=list(found["index"]))
        case kind if kind in LABELS:
            return LABELS[kind].build(*found["parts"])
        case kind:
            attributes = RECORDS[kind].attributes
            if unknown := found.keys() ^ attributes.keys():
                raise KeyError(*unknown)
            return RECORDS[kind].cls(**{name: found[key] for key, name in attributes.items()})
