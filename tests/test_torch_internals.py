"""Torch's private parts are used in one file, and fits go on without them."""

import re
import runpy
import sys
from importlib import import_module

import pytest
import torch
from cases import ROOT, SILENT, linear, regression_function, seeded, target_of

from ppl_mlp._internal import torch_internals
from ppl_mlp.backends.selection import select_backend

PRIVATE = re.compile(
    r"\b(torch|nn)(\.\w+)*\.(_[a-zA-Z]|experimental)|from torch\S* import .*\b_[a-zA-Z]"
    r"|\._(schema|cdata|validate_args)\b"
)
USED = {
    "TorchDispatchMode": "torch.utils._python_dispatch",
    "decomposition_table": "torch._decomp",
    "make_fx": "torch.fx.experimental.proxy_tensor",
}


def test_no_other_file_uses_them():
    files = (ROOT / "ppl_mlp").rglob("*.py")
    users = [path.name for path in files if PRIVATE.search(path.read_text())]
    assert users == ["torch_internals.py"]


def test_that_file_imports_without_them(monkeypatch):
    for module in USED.values():
        monkeypatch.setitem(sys.modules, module, None)
    runpy.run_path(torch_internals.__file__)


@pytest.mark.parametrize("name", ["TorchDispatchMode", "decomposition_table"])
def test_without_the_tracers_parts_a_model_runs_on_pyro(monkeypatch, name):
    def model(x, y=None):
        return regression_function(torch.nn.functional.softplus(x), y)

    monkeypatch.delattr(import_module(USED[name]), name)
    target = select_backend(target_of(model, *linear()), required=False, progress=SILENT)
    assert target.path == "pyro" and name in str(target.notes)
    assert target.value_and_grad(target.initial(1, seeded()))[1].isfinite().all()


def test_without_the_recorder_a_gradient_is_run_afresh(monkeypatch):
    target = target_of(regression_function, *linear())
    position = target.initial(2, seeded())
    expected = target.value_and_grad(position)
    monkeypatch.setitem(sys.modules, USED["make_fx"], None)
    target._gradient.calls_before_recording = 2
    with pytest.warns(UserWarning, match="not recorded.*proxy_tensor"):
        assert all(map(torch.equal, target.value_and_grad(position), expected))
