"""Importing this cuts every method short, so that examples written at full size run quickly."""

from dataclasses import replace

from ppl_mlp.inference.batches import Stepping
from ppl_mlp.inference.sampler import Sampler

full_run, full_budget = Sampler.run, Stepping._budget


def short_run(self, target, **options):
    return full_run(replace(self, warmup=15, draws=20, warm_start=50), target, **options)


def short_budget(self, *arguments):
    budget = full_budget(self, *arguments)
    return budget._replace(steps=min(budget.steps, 40))


Sampler.run, Stepping._budget = short_run, short_budget
