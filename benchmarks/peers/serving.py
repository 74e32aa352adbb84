"""The peers' side of `harness.peer`: one JSON request a line, and one answer."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any


def serve(*functions: Callable[..., Any]) -> None:
    by_name = {function.__name__: function for function in functions}
    for line in sys.stdin:
        name, options = json.loads(line)
        with redirect_stdout(sys.stderr):
            answer = by_name[name](**options)
        print(json.dumps(answer, default=lambda array: array.tolist()), flush=True)
