"""Which methods a comparison runs, under which labels, and which is its reference."""

from collections.abc import Mapping, Sequence

from ppl_mlp._internal.settings import Auto, unknown
from ppl_mlp.density import Target
from ppl_mlp.inference.hmc import HMC
from ppl_mlp.inference.mclmc import MCLMC
from ppl_mlp.inference.mcmc.sampler import Sampler
from ppl_mlp.inference.method import Method
from ppl_mlp.inference.names import METHODS, default_sampler, method_for, parse_method
from ppl_mlp.inference.nuts import NUTS
from ppl_mlp.inference.pyro_methods import PyroMCMC
from ppl_mlp.inference.smc import SMC

Methods = Sequence[Method | str] | Mapping[str, Method | str]
Parsed = list[tuple[str | None, Method | Auto]]
"""Pairs each method with the user's label, if any. An empty list stands for the default methods."""

SAMPLERS = (SMC, NUTS, HMC, PyroMCMC, MCLMC, Sampler)
"""The methods that aim at the exact posterior, from the best reference to the worst."""


def parse_methods(methods: Methods) -> Parsed:
    """Refuse bad methods before any work is done."""
    if isinstance(methods, str) and parse_method(methods) == "auto":
        return []
    if isinstance(methods, Mapping):
        parsed: Parsed = [(str(label), parse_method(method)) for label, method in methods.items()]
    else:
        listed = [methods] if isinstance(methods, str | Method) else methods
        parsed = [(None, parse_method(method)) for method in listed]
    if not parsed:
        raise ValueError(f"Got no methods; choose from: {', '.join(METHODS.classes)}.")
    return parsed


def label_methods(parsed: Parsed, target: Target) -> dict[str, Method]:
    """Choose the methods that were left to the problem, and label the unlabelled by name."""
    labelled = {}
    for label, given in parsed or [(None, method) for method in _defaults(target)]:
        method = method_for(given, target)
        if (label := METHODS.name_of(method) if label is None else label) in labelled:
            raise ValueError(
                'A method appears twice; label them, as in {"short": ..., "long": ...}.'
            )
        labelled[label] = method
    return labelled


def _defaults(target: Target) -> list[Method]:
    """NUTS joins the default sampler only on tables that are small enough to read in every step."""
    sampler = default_sampler(target)
    cheap = [METHODS.parse(name) for name in ("map", "laplace", "svi")]
    if not target.program.predicts and target.dim > 1:
        return [*cheap, sampler, MCLMC()]
    return [*cheap, NUTS(), sampler] if isinstance(sampler, MCLMC) else [*cheap, sampler]


def choose_reference(reference: str | None, methods: Mapping[str, Method]) -> str | None:
    if reference == "auto":
        plain = {k: m for k, m in methods.items() if getattr(m, "temperature", 1) == 1}
        found = (label for kind in SAMPLERS for label, m in plain.items() if isinstance(m, kind))
        return next(found, None)
    if reference is not None and reference not in methods:
        raise ValueError(unknown("reference", reference, methods))
    return reference
