"""Single weights and inputs."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from ppl_mlp._internal.settings import unknown
from ppl_mlp.diagnostics.parameters import scalars
from ppl_mlp.plots.style import Fits, axes, colour_of, label_rows, literal, name_of, styled
from ppl_mlp.posterior import Posterior


def weights(
    posterior: Posterior, *, site: str | None = None, most: int = 20, ax: Axes | None = None
) -> Axes:
    """Plot the marginal posteriors of a site's first `most` values.

    Hidden units that swap places show as several modes.

    Args:
        site: A name in ``posterior.draws``. If left out, the first block of weights.
    """
    draws = posterior.draws
    site = site or next((name for name in draws if name.endswith("_weight")), next(iter(draws)))
    if site not in draws:
        raise ValueError(unknown("site", site, draws))
    shape = draws[site].shape[2:]
    values = draws[site].reshape(-1, int(np.prod(shape)))[:, :most].T
    ax, colour, places = axes(ax), colour_of(posterior), np.arange(len(values))
    if (varies := np.ptp(values, axis=1) > 0).any():
        violins = ax.violinplot(list(values[varies]), places[varies], widths=0.9, showextrema=False)
        plt.setp(violins["bodies"], facecolor=colour, alpha=0.5)
    ax.plot(places, np.median(values, axis=1), ".", color=colour)
    ax.axhline(0, color="k", linewidth=0.5)
    indices = [str(list(index)) for index in itertools.islice(np.ndindex(shape), most)]
    ax.set_xticks(places, indices, rotation=90)
    ax.set(xlabel="index", ylabel=literal(site), title=name_of(posterior))
    return ax


def marginals(fits: Fits, parameter: str, *, ax: Axes | None = None) -> Axes:
    """Plot each fit's median and central intervals of one parameter of a model with `data`."""
    ax, labels = axes(ax), list[str]()
    for each in styled(fits):
        if parameter in (draws := scalars(each.posterior._state).droplevel("site", axis=1)):
            ends, place = draws[parameter].quantile([0.05, 0.25, 0.5, 0.75, 0.95]), len(labels)
            ax.plot(ends.iloc[[0, 4]], [place] * 2, color=each.color, linewidth=1)
            ax.plot(ends.iloc[[1, 3]], [place] * 2, color=each.color, linewidth=4)
            ax.plot(ends.iloc[2], place, "o", color=each.color, mfc="w")
            labels.append(each.label)
    ax.set_xlabel(literal(parameter))
    return label_rows(ax, labels)


def signal_to_noise(posterior: Posterior, *, ax: Axes | None = None) -> Axes:
    """Plot a histogram of an `SVI` fit's ``abs(mean) / sd``. The low weights can be pruned."""
    ratios = np.concatenate([block.ravel() for block in posterior.signal_to_noise().values()])
    ratios, ax = ratios[ratios > 0].clip(min=1e-4), axes(ax)
    edges = np.geomspace(ratios.min() / 1.01, ratios.max() * 1.01, 50)
    ax.hist(ratios, edges.tolist(), color=colour_of(posterior))
    ax.axvline(1, color="k", linewidth=0.7, linestyle="--")
    ax.set(xscale="log", xlabel="|mean| / sd", ylabel="weights", title=name_of(posterior))
    return ax


def relevance(posterior: Posterior, *, most: int = 15, ax: Axes | None = None) -> Axes:
    """Plot the `most` largest prior scales of inputs. For what matters, plot `importance`."""
    found, ax = posterior.relevance().nlargest(most)[::-1], axes(ax)
    ax.barh(range(len(found)), found, color=colour_of(posterior))
    ax.set_yticks(range(len(found)), [literal(name, 26) for name in found.index])
    ax.set(xlabel="prior scale, relative to the largest", title=name_of(posterior))
    return ax
