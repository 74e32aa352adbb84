"""The codes of the tensors that a traced model has computed so far.

Each storage that depends on the position or the data has a twin that holds codes. A tensor's codes
are the same view of that twin, so views, and writes through them, need no rules. Tensors without a
twin are constants.
"""

import numpy as np
import torch
from torch import Tensor

from ppl_mlp.backends.compiled.graph import Codes, Graph, Stage


class Trace:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._twins: dict[torch.UntypedStorage, Tensor] = {}

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._twins

    def read(self, value: Tensor | float) -> Codes:
        """Return the codes of a tensor, or of a number in the current operation's precision."""
        if not isinstance(value, Tensor):
            with np.errstate(over="ignore"):
                return self.graph.constant(np.float32(value) if self.graph.single else value)
        if not self.holds(value):
            return self.graph.constant(value.detach().double().numpy())
        return self._view(value).numpy().copy()

    def write(self, tensor: Tensor, codes: Codes) -> None:
        """Give `tensor` these codes. The rest of its storage keeps its constants."""
        if not self.holds(tensor):
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            whole = tensor.detach().as_strided((size,), (1,), 0)
            old = np.zeros(size, np.int64) if size == tensor.numel() else self.read(whole)
            self._twins[tensor.untyped_storage()] = torch.from_numpy(old)
        self._view(tensor).copy_(torch.from_numpy(np.array(codes)))

    def varies(self, value: object) -> bool:
        """Return whether `value` depends on the position or the data."""
        if not isinstance(value, Tensor) or not self.holds(value):
            return False
        return self.graph.stage(self.read(value)) != Stage.CONSTANT

    def _view(self, tensor: Tensor) -> Tensor:
        twin = self._twins[tensor.untyped_storage()]
        return twin.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
