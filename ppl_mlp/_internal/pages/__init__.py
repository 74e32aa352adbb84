"""HTML for notebooks and the report. Every value that a template is given is escaped."""

import math

import jinja2
import pandas as pd

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("ppl_mlp._internal", "pages"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def check_cells(checks: pd.DataFrame) -> pd.DataFrame:
    """Format a diagnosis's predictive checks as text. A one-sided check's open bound is a dash."""
    cells = checks.drop(columns="passed").map(_number)
    return cells.assign(result=checks["passed"].map({True: "passed", False: "FAILED"}))


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "-"
    if 1000 <= abs(value) < 1e8:
        return f"{value:,.0f}"
    return f"{value:z.{3 if abs(value) < 10 else 4}g}"


_TEMPLATES.filters["check_cells"] = check_cells


def page(name: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{name}.html").render(values)


def fragment(name: str, *values: object) -> str:
    """Render a macro of fragments.html, in a box that Jupyter's MathJax leaves alone."""
    macro = getattr(_TEMPLATES.get_template("fragments.html").module, name)
    return f'<div class="tex2jax_ignore mathjax_ignore">{macro(*values)}</div>'
