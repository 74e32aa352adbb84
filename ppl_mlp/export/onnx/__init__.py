"""Exporting a fit as one ONNX file. Only `export` and below need the extra ``onnx``."""

from importlib.util import find_spec
from pathlib import Path

from ppl_mlp.prediction.state import FitState


def write_onnx(state: FitState, path: Path, level: float) -> None:
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise RuntimeError(
            f"Exporting needs {', '.join(missing)}. Install ppl-mlp with its extra `onnx`, as in "
            'pip install ".[onnx]".'
        )
    from ppl_mlp.export.onnx.writing import export

    export(state, path, level)
