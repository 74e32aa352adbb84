"""An exported fit, in an environment that has onnxruntime alone."""

import time

import numpy as np
import onnxruntime
from serving import serve


def timed(path: str, rows: list[dict[str, float | str]]) -> tuple[float, float]:
    """Return the seconds to open the file and predict a row, and the median for one more row."""
    marks = [time.perf_counter()]
    session = onnxruntime.InferenceSession(path)
    for row in rows:
        session.run(None, {name: np.array([cell]) for name, cell in row.items()})
        marks.append(time.perf_counter())
    first, *others = np.diff(marks)
    return first, float(np.median(others))


if __name__ == "__main__":
    serve(timed)
