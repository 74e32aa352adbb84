"""One adapter for each kind of model, which prepares, resumes, saves and loads its fits."""

from collections.abc import Mapping
from typing import Any

from ppl_mlp.adapters.base import Adapter
from ppl_mlp.adapters.function import FunctionAdapter
from ppl_mlp.adapters.joint import JointAdapter
from ppl_mlp.adapters.mlp import MLPAdapter
from ppl_mlp.adapters.module import ModuleAdapter
from ppl_mlp.models.mlp import MLP
from ppl_mlp.models.network import Network

ADAPTERS = {own.kind: own for own in (MLPAdapter, ModuleAdapter, FunctionAdapter, JointAdapter)}


def adapter_for(model: Any, data: Mapping[str, Any] | None = None) -> Adapter:
    """Find the kind of `model`. With `data`, it is called as ``model(**data)``."""
    if data is not None:
        return JointAdapter(model, data)
    if isinstance(model, MLP):
        return MLPAdapter(model)
    return ModuleAdapter(model) if isinstance(model, Network) else FunctionAdapter(model)
