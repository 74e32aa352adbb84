"""Importing this cuts every method short, so that examples written at full size run quickly."""

from dataclasses import replace

from ppl_mlp.inference.mcmc.sampler import Sampler
from ppl_mlp.inference.optim.batches import GradientMethod
from ppl_mlp.inference.optim.evidence import EvidenceSearch

full_run, full_budget, full_search = Sampler.run, GradientMethod.budget, EvidenceSearch.run


def short_run(self, target, **options):
    return full_run(replace(self, warmup=15, draws=20, warm_start=50), target, **options)


def short_budget(self, *arguments):
    budget = full_budget(self, *arguments)
    return budget._replace(steps=min(budget.steps, 40))


def short_search(self, positions, starts, rounds, progress):
    return full_search(self, positions, 1, 2, progress)


Sampler.run, GradientMethod.budget, EvidenceSearch.run = short_run, short_budget, short_search
