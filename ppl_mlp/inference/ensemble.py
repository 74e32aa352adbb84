"""Deep ensembles, randomised or plain."""

from dataclasses import replace

import torch
from torch import Tensor

from ppl_mlp._internal import limits
from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.settings import Auto, Count, known, settings
from ppl_mlp.density import Target
from ppl_mlp.inference import defaults
from ppl_mlp.inference.curvature.gauss_newton import Curvature
from ppl_mlp.inference.curvature.precisions import Dense
from ppl_mlp.inference.map import LARGEST_TO_POLISH, PointEstimate
from ppl_mlp.inference.optim.lbfgs import lbfgs_steps
from ppl_mlp.inference.optim.randomized import can_simulate, member_targets
from ppl_mlp.inference.results import Draws
from ppl_mlp.inference.traits import Traits

_PLAIN = "The members are plain modes, not randomised, since {}. Expect bands that are too narrow."
_NOTES = {
    True: "Each member has its own draw of the prior, and targets simulated from the mode.",
    False: "Each member has its own draw of the prior, and a bootstrap sample of the rows.",
}


@settings
class Ensemble(PointEstimate):
    """Networks that are each optimised on a randomly perturbed problem.

    `MAP`'s mode is found first, and sets a network's scales and noise for every member. Each then
    starts there, with its own draw of the prior as an anchor, and its own targets, simulated from
    the mode. For a linear model with Gaussian noise and prior, the members are exact draws from
    the posterior. Rows that cannot be simulated, such as weighted or censored ones and those of a
    fit with `data`, are bootstrapped instead.

    Args:
        members: The number of networks. ``"auto"`` is 32 if they are randomised and cheap, or 10.
        randomized: If False, the members are modes of one problem, found from independent starts
            (Lakshminarayanan et al. 2017). Where the posterior has a single mode, they coincide.
        member_steps: The most L-BFGS steps of a randomised member, if `polish` is on; otherwise
            it runs `optimizer`. For hidden layers ``"auto"`` is a quarter of the rows and at least
            60, since a member that goes on fits its own noise, and the bands grow too wide.

    The other options are `MAP`'s.
    """

    members: Count | Auto = "auto"
    randomized: bool = True
    member_steps: Count | Auto = "auto"

    _defaults = defaults.ensemble

    @property
    def _count(self) -> int:
        return known(self.members)

    def _run(self, target: Target, generator: torch.Generator, progress: Progress) -> Draws:
        if not self.randomized:
            return PointEstimate._run(self, target, generator, progress)
        if why := self._why_plain(target):
            found = PointEstimate._run(self, target, generator, progress)
            return replace(found, notes=(*found.notes, _PLAIN.format(why)))
        (mode,), scales, history = self._find_modes(target, 1, generator, progress)
        # The diagnosis of a fit with `data` tests that its first point is a mode.
        members = [] if target.program.predicts else [mode[None]]
        optimizer, config = self._plan(target, generator, Progress(enabled=False))
        mode, curvature = mode.to(target.x), self._curvature(target, mode)
        targets = member_targets(target, mode, generator)
        for _ in progress(range(len(members), self._count), "fitting members"):
            own = next(targets)
            start = _newton_step(own, mode, curvature) if curvature else mode[None]
            if self.polish:
                end = lbfgs_steps(own, start, config.mask(start), known(self.member_steps))
            else:
                end = optimizer(replace(config, target=own), start).positions
            members.append(end.to(target.program.output_dtype))
        notes = (_NOTES[can_simulate(target)],)
        positions = torch.cat(members)[None]
        return Draws(positions, kind="points", scales=scales, history=history, notes=notes)

    def _why_plain(self, target: Target) -> str | None:
        program = target.program
        if self.early_stopping:
            return "they stop early"
        if limits.is_wide(target.dim):  # A draw of so wide a prior swamps what the rows determine.
            return f"the model has over {limits.WIDE:,} parameters"
        if not program.network and target.dim > defaults.LARGEST_FULL:
            return f"the function has over {defaults.LARGEST_FULL:,} parameters"
        is_whole = program.needs_all_rows or "independent rows" in program.unmet
        if is_whole and not can_simulate(target):
            return "the model's rows can be neither simulated nor resampled"
        return None

    def _curvature(self, target: Target, mode: Tensor) -> Dense | None:
        """Return the curvature of a small model without hidden layers, if it is to be polished."""
        size, traits = len(target.program.linear), Traits.of(target)
        is_wanted = self.polish and not traits.depth and size <= LARGEST_TO_POLISH
        is_wanted = is_wanted and "curvature" not in target.program.unmet
        return Curvature(target, mode).dense(size) if is_wanted else None


def _newton_step(target: Target, mode: Tensor, curvature: Dense) -> Tensor:
    """Take a Newton step if it gains. In raw units, L-BFGS alone would stall in a narrow valley."""
    linear, (value, gradient) = target.program.linear, target.one_value_and_grad(mode)
    moved = mode.index_add(0, linear, curvature.solve(gradient[linear].double()).to(mode))
    return (moved if target.one_value_and_grad(moved)[0] > value else mode)[None]
