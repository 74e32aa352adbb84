"""Colours, and text that stays text."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from ppl_mlp.inference.names import METHODS
from ppl_mlp.posterior import Posterior

Fits = Posterior | Mapping[str, Posterior]

# From the colour-blind-safe palettes of Okabe and Ito, and of Paul Tol.
_OF_METHODS = {
    "mclmc": "#0072B2",
    "nuts": "#009E73",
    "svi": "#D55E00",
    "laplace": "#E69F00",
    "map": "#555555",
    "hmc": "#56B4E9",
    "dropout": "#CC79A7",
    "sghmc": "#332288",
    "ensemble": "#882255",
}
_OF_OTHERS = "#999933"
_LINES, MARKERS = ("-", "--", ":", "-."), "os^Dv<>P"


class Styled(NamedTuple):
    label: str
    posterior: Posterior
    color: str
    linestyle: str
    """This tells apart fits by the same method."""


def name_of(posterior: Posterior) -> str:
    return METHODS.name_of(posterior.method)


def colour_of(posterior: Posterior) -> str:
    return _OF_METHODS.get(name_of(posterior), _OF_OTHERS)


def colours() -> Iterator[str]:
    """Cycle through the colours of classes and chains."""
    return itertools.cycle(
        ["#4477AA", "#EE6677", "#228833", "#CCBB44", "#66CCEE", "#AA3377", "#000000", "#BBBBBB"]
    )


def styled(fits: Fits) -> Iterator[Styled]:
    if not isinstance(fits, Posterior | Mapping):
        raise ValueError(
            f"Got a {type(fits).__name__}; expected a Posterior, or {{label: posterior}} such as "
            "a comparison's `posteriors`."
        )
    seen: Counter[str] = Counter()
    for label, posterior in (fits if isinstance(fits, Mapping) else {name_of(fits): fits}).items():
        colour = colour_of(posterior)
        yield Styled(literal(label), posterior, colour, _LINES[seen[colour] % len(_LINES)])
        seen[colour] += 1


def literal(label: object, longest: int = 40) -> str:
    """Shorten and escape a label. Matplotlib reads "$" as maths, and hides labels like "_x"."""
    text = str(label) if len(str(label)) <= longest else f"{str(label)[: longest - 1]}…"
    return (f" {text}" if text.startswith("_") else text).replace("$", r"\$")


def axes(ax: Axes | None) -> Axes:
    ax = ax or plt.subplots(figsize=(5.5, 3.6), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def label_rows(ax: Axes, labels: list[str]) -> Axes:
    """Give each label a row, from the top down."""
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    return ax


def legend(ax: Axes) -> Axes:
    ax.legend(fontsize="small", framealpha=0.7, edgecolor="none")
    return ax
