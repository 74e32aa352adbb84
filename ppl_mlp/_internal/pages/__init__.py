"""HTML for notebooks and the report. Every value that a template is given is escaped."""

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("ppl_mlp._internal", "pages"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def page(name: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{name}.html").render(values)


def fragment(name: str, *values: object) -> str:
    """Render a macro of fragments.html, in a box that Jupyter's MathJax leaves alone."""
    macro = getattr(_TEMPLATES.get_template("fragments.html").module, name)
    return f'<div class="tex2jax_ignore mathjax_ignore">{macro(*values)}</div>'
