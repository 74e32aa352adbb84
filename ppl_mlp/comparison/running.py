"""Running a comparison."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.warning import UnreliableFitWarning, public, warn
from ppl_mlp.adapters import adapter_for
from ppl_mlp.adapters.base import Preparation
from ppl_mlp.adapters.table import encoded
from ppl_mlp.backends.cuda.placement import find_device
from ppl_mlp.comparison import scoring
from ppl_mlp.comparison.baselines import BASELINES, Baseline
from ppl_mlp.comparison.jobs import Job, Setup, Workers, attempt, shared_work
from ppl_mlp.comparison.methods import Methods, choose_reference, label_methods, parse_methods
from ppl_mlp.comparison.reference import measure
from ppl_mlp.comparison.result import Comparison, comparison_of
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.comparison.splitting import Splitting
from ppl_mlp.comparison.store import Store
from ppl_mlp.density.program import Model
from ppl_mlp.encoding.options import RowEncoding, WeightType
from ppl_mlp.fitting.problem import PREPARATION, prepare
from ppl_mlp.fitting.running import Gradient, RunOptions
from ppl_mlp.fitting.tuning import Grow, Search
from ppl_mlp.fitting.until import Until
from ppl_mlp.rows import OPTIONS, with_row_options
from ppl_mlp.rows.alignment import refuse_reordered_pair
from ppl_mlp.rows.frames import scalar

_UNLISTED = ("model", "X", "y", "data", "methods", "rows", "folder", "n_jobs", "client", "progress")
"""The report's list of options leaves out these arguments."""


@public
@with_row_options(*OPTIONS)
def compare(
    model: Model | Mapping[str, Model],
    X: Any = None,
    y: Any = None,
    *,
    data: Mapping[str, Any] | None = None,
    methods: Methods = "auto",
    weight_type: WeightType = "auto",
    test: float | tuple[Any, Any] = 0.2,
    folds: int | None = None,
    repeats: int = 1,
    shuffle: bool = True,
    reference: str | None = "auto",
    check: bool = False,
    baselines: bool = False,
    seed: int = 0,
    folder: str | Path | None = None,
    version: str | int | None = None,
    n_jobs: int | None = None,
    client: Any = None,
    standardize: bool | None = None,
    whiten: bool = False,
    squash: bool | None = None,
    validation: float | tuple[Any, Any] = 0.2,
    tune: Search | Grow | None = None,
    until: Until | None = None,
    device: str = "cpu",
    gradient: Gradient = "auto",
    progress: bool = True,
    **rows: Any,
) -> Comparison:
    """Fit every method on the same training rows, and score it on the same test rows.

    Args:
        model: As in `fit`, or ``{label: model}`` for several.
        data: As in `fit`. Every method then sees all the data. They are ranked by LOO where the
            likelihood is pointwise, and each gets its distance to the reference. Of the other
            options, it takes `methods`, `reference`, `seed`, `folder`, `version`, `n_jobs`,
            `client`, `until`, `gradient` and `progress`.
        methods: Settings or names, or ``{label: method}``, so that one method can appear twice.
            ``"auto"`` is MAP, Laplace, SVI, NUTS and MCLMC. On a large table, SGHMC takes the
            place of the last two. Among other methods, ``"auto"`` is `fit`'s default sampler.
        test: The fraction of the rows to hold out, or ``(X_test, y_test)``.
        folds: Cross-validate over this many folds, in place of `test`.
        repeats: Do it all this many times, with the seeds `seed`, `seed + 1` and so on.
        groups: A label for each row. Rows of one group stay on one side of every split.
        shuffle: With False, the test rows follow the training rows, which keeps time order.
            Validation rows and `tune`'s folds obey `groups` and `shuffle` too.
        reference: The label of the method that the others are measured against, or None.
            ``"auto"`` takes SMC, else NUTS, else HMC, else another sampler, if untempered.
        check: Run the known-truth check on every fit, all with the same true functions, and add
            ``truth_coverage``. It decides the verdicts if no reference is sound, and takes about
            four times as long.
        baselines: Add a constant, a linear model and boosted trees as rows.
        seed: Seeds the split and every fit.
        folder: Keeps each finished fit, so that a rerun does only what is missing.
        version: Vouches for your own function or method, whose fits are otherwise not kept.
            Change it whenever their code changes.
        n_jobs: The processes that fit at once, on one thread each. -1 is one for each core.
        client: A Dask client, or the address of its scheduler, to fit on instead.

    The other options are `fit`'s; `until` applies to each sampler, and `tune` chooses one
    model for all the methods. The scores are weighted by `weights`, unless those are precisions.
    A method that fails gets a row that says why.
    """
    arguments = locals() | rows
    test, n_jobs = scalar(test), scalar(n_jobs)
    options, workers = RunOptions(seed, device, gradient, progress, until), Workers(n_jobs, client)
    splitting = Splitting(test=test, folds=folds, repeats=repeats, shuffle=shuffle)
    if client is None:
        find_device(device)
    given = parse_methods(methods)
    models = dict(model) if isinstance(model, Mapping) else {"": model}
    if not models:
        raise ValueError("Got no models; give at least one.")
    refuse_reordered_pair(test, "test")
    how, prepared = {name: arguments[name] for name in PREPARATION}, {}
    for name, each in models.items():
        adapter_for(each, data).check_arguments(compare, arguments)
        prepared[name] = prepare(
            each, X, y, data=data, weight_type=weight_type, test=test, **how, **rows
        )
    whole, shared = next(iter(prepared.values())), {}
    splits, labelled = splitting.splits(whole, seed), label_methods(given, whole.target())
    for name, problem in prepared.items():
        inputs = problem.encoding.inputs
        known: Any = {"left_out": inputs.left_out, "parse_options": inputs.parse_options}
        encoding = RowEncoding.of(rows, problem.encoding.rows.weight_type)
        preparation = Preparation(encoding, **how, **known)
        shared[name] = problem.adapter.for_every_split(problem), preparation
        if splitting.given_test:  # Refuse bad test rows before any work is done.
            encoded(problem.program, problem.encoding, splits[0].testing)
    splits = [split.as_counted_by(prepared.values()) for split in splits]
    accounts = (problem.account for problem in prepared.values())
    account = whole.account if whole.program.predicts else "\n".join(dict.fromkeys(accounts))
    reference = choose_reference(reference, labelled)
    if baselines and (taken := {each.name for each in BASELINES} & labelled.keys()):
        raise ValueError(f"The label {min(taken)!r} is a baseline's; give the method another.")
    Progress(progress).say(account)

    jobs, first = [], next(iter(labelled.values()))
    for split in splits:
        own = replace(options, seed=split.seed, progress=progress and workers.here)
        for name, (adapter, preparation) in shared.items():
            setup = Setup(adapter, split, preparation, own, tune, first, check)
            jobs += [Job(setup, f"{name}/{k}" if name else k, m, name) for k, m in labelled.items()]
        if baselines:
            plain = replace(jobs[-len(models) * len(labelled)].setup, tune=None, check=False)
            jobs += [Job(plain, baseline.name, baseline) for baseline in BASELINES]
    entries = _finish(jobs, workers, Store(folder, version, Progress(progress)), Progress(progress))
    for setup, group in itertools.groupby(zip(jobs, entries, strict=True), lambda p: p[0].setup):
        fits = [entry for job, entry in group if not isinstance(job.method, Baseline)]
        if fits and reference is not None:
            measure(fits, fits[list(labelled).index(reference)], setup.split.testing)
        if baselines:
            scoring.add_losses(fits, setup.split.testing)

    asked = {name: value for name, value in arguments.items() if name not in _UNLISTED}
    asked["reference"] = reference
    comparison = comparison_of(entries, splits, splitting.repeats_one_split, account, asked)
    _warn_of_distrust(comparison)
    return comparison


def _warn_of_distrust(comparison: Comparison) -> None:
    for what, table in (("fits", comparison.table), ("models", comparison.models)):
        if labels := table.index[table["verdict"].isin(["unreliable", "failed"])].tolist():
            which = "the model" if labels == ["model"] else f"these {what}: {', '.join(labels)}"
            warn(f"Do not trust {which}. The comparison says why.", UnreliableFitWarning)


def _finish(jobs: Sequence[Job], workers: Workers, store: Store, progress: Progress) -> list[Entry]:
    """Return each job's entry, loaded from the store or else computed by the workers."""
    paths = [store.path(job) for job in jobs]
    entries = {i: entry for i, job in enumerate(jobs) if (entry := store.get(job, paths[i]))}
    if entries:
        progress.say(f"Reusing {len(entries)} of {len(jobs)} fits from the folder.")
    unkept = (job.method for job, path in zip(jobs, paths, strict=True) if path is None)
    if store.folder and not all(isinstance(method, Baseline) for method in unkept):
        progress.say("Fits that run your own code are kept only if you give a `version`.")
    missing = [i for i in range(len(jobs)) if i not in entries]
    setups = dict.fromkeys(jobs[i].setup for i in missing)
    waiting = [setup for setup in setups if setup.tune is not None or setup.check]
    done = {waiting[i]: replace(waiting[i], **own) for i, own in workers.run(shared_work, waiting)}
    ready = [replace(jobs[i], setup=done.get(jobs[i].setup, jobs[i].setup)) for i in missing]
    # Fits in this process show bars of their own.
    counter = replace(progress, enabled=progress.enabled and not workers.here)(ready, "fits")
    next(counter, None)
    for position, entry in workers.run(attempt, ready):
        entries[missing[position]] = entry
        store.put(entry, paths[missing[position]])
        next(counter, None)
    return [replace(entries[i], model=job.model) for i, job in enumerate(jobs)]
