"""A folder of finished fits, each named by a digest of all that it depends on."""

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Mapping
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import pydantic
import torch

from ppl_mlp._internal.progress import Progress
from ppl_mlp._internal.warning import warn
from ppl_mlp.adapters.saving import read_fit, write_fit
from ppl_mlp.comparison.baselines import Baseline
from ppl_mlp.comparison.figures import Figures
from ppl_mlp.comparison.jobs import Job, Setup
from ppl_mlp.comparison.scoring import Entry
from ppl_mlp.fitting.running import checker
from ppl_mlp.inference.mcmc.sampler import Sampler
from ppl_mlp.io.writing import check_writable
from ppl_mlp.posterior import Posterior
from ppl_mlp.rows.frames import unwrapped
from ppl_mlp.storage.labels import kind_of

_DEEPEST = 8
"""Hashing follows a user's own objects this deep, a heuristic bound that also ends cycles."""
_FIGURES = pydantic.TypeAdapter(Figures)
_CONTAINERS = (Mapping, tuple, list)
_OPTIONS = (str, int, float, tuple, np.ndarray, torch.Tensor)


class Store:
    """Caches finished fits in `folder`. With no folder, it keeps nothing."""

    def __init__(self, folder: str | Path | None, version: object, progress: Progress) -> None:
        self.folder = None if folder is None else Path(folder)
        self._version, self._progress = version, progress
        self._of_setup = functools.cache(_of_setup)
        if self.folder is not None:
            check_writable(self.folder / "study.fit")

    def path(self, job: Job) -> Path | None:
        """Return the file for a job's fit, or None if the fit is not to be kept.

        A fit that runs a user's code is kept only with a version to tell if that code changed.
        """
        if self.folder is None or isinstance(job.method, Baseline):
            return None
        until = job.setup.options.until if isinstance(job.method, Sampler) else None
        own, shared = _Digest(job.method, until), self._of_setup(job.setup)
        versioned = own.has_code or shared.has_code
        if versioned and self._version is None:
            return None
        digest = _Digest(own.hex, shared.hex, (self._version, job.label) if versioned else None)
        return self.folder / f"{digest.hex[:32]}.fit"

    def get(self, job: Job, path: Path | None) -> Entry | None:
        if path is None or not path.exists():
            return None
        try:
            parts = read_fit(path, job.setup.adapter.model)
            log_probs, stored = parts["scores"]["log_probs"], parts["scores"]["figures"]
            figures = _FIGURES.validate_python(stored)
        except (ValueError, KeyError) as error:
            self._progress.say(f"Fitting {job.label} again: {error}")
            return None
        problem = job.setup.problem()
        if parts["tuning"] is not None:
            problem = problem.changed(hidden=parts["model"].hidden, prior=parts["model"].prior)
        parts["state"] = problem.state(parts["approximation"], parts["gradient_path"])
        parts |= {"method": job.method, "checker": checker(problem, job.setup.options)}
        entry = Entry(job.label, job.method, Posterior._of(parts), file=path, reused=True)
        return replace(entry, log_probs=log_probs, figures=figures)

    def put(self, entry: Entry, path: Path | None) -> None:
        if path is not None and entry.posterior is not None:
            scores = {"log_probs": entry.log_probs, "figures": dataclasses.asdict(entry.figures)}
            try:
                write_fit(path, entry.posterior._parts() | {"scores": scores})
                entry.file = path
            except ValueError as error:  # The result is still in hand.
                warn(f"{entry.label} was not stored. {error}")


def _of_setup(setup: Setup) -> "_Digest":
    options, split = setup.options, setup.split
    return _Digest(
        metadata.version("ppl-mlp"),
        setup.adapter,
        split.training,
        split.testing,
        setup.preparation,
        setup.tune and (setup.tune, setup.tuning_method),
        (options.seed, str(options.device), options.gradient, setup.check),
    )


def _named(value: object) -> object:
    return value if inspect.isroutine(value) or inspect.isclass(value) else type(value)


def _is_ours(value: object) -> bool:
    return str(getattr(_named(value), "__module__", "")).partition(".")[0] in ("ppl_mlp", "pyro")


class _Digest:
    """Hashes data and settings by their content, and code by its name and its options."""

    def __init__(self, *values: object) -> None:
        self._hash, self.has_code = hashlib.sha256(), False
        self._add(values, 0)
        self.hex = self._hash.hexdigest()

    def _write(self, *texts: object) -> None:
        self._hash.update(repr(texts).encode())

    def _add(self, value: object, depth: int) -> None:
        self._write(type(value := unwrapped(value)).__name__)
        if isinstance(value, str | bytes | int | float | np.generic | None) or kind_of(value):
            self._write(value)
        elif isinstance(value, pd.DataFrame | pd.Series | pd.Index | pd.Categorical):
            frame = pd.DataFrame(value).reset_index(drop=True)
            self._write(frame.columns.tolist(), frame.dtypes.astype(str).tolist())
            self._hash.update(pd.util.hash_pandas_object(frame).to_numpy().tobytes())
            # The hash is of the cells' text, and leaves out what else a table declares.
            for _, column in frame.select_dtypes(["object", "string", "category"]).items():
                self._write(sorted({type(cell).__name__ for cell in column.unique()}))
                if column.dtype == "category":
                    self._write(column.cat.ordered, column.cat.categories.tolist())
            self._add(getattr(value, "attrs", None), depth)
        elif isinstance(value, np.ndarray | torch.Tensor):
            array = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
            self._write(array.shape)
            self._add(pd.Series(array.ravel()), depth)
        elif depth < _DEEPEST:
            parts = self._parts(value)
            self._write(len(parts))
            is_deeper = not (_is_ours(value) or isinstance(value, _CONTAINERS))
            for part in parts:
                self._add(part, depth + is_deeper)

    def _parts(self, value: object) -> list[object]:
        if isinstance(value, Mapping):
            return [part for pair in value.items() for part in pair]
        if isinstance(value, tuple | list):
            return list(value)
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        named = _named(value)
        self.has_code |= not _is_ours(value)
        self._write(getattr(named, "__qualname__", ""))
        if isinstance(value, torch.nn.Module):  # Its weights may lie deeper than hashing goes.
            self.has_code, frozen = True, [not each.requires_grad for each in value.parameters()]
            own = [each for each in vars(value).values() if isinstance(each, _OPTIONS)]
            return [repr(value), value.state_dict(), frozen, own]
        if inspect.isfunction(value):
            held = inspect.getclosurevars(value).nonlocals.values()
            options = [each for each in held if isinstance(each, _OPTIONS)]
            return [value.__defaults__, value.__kwdefaults__, options]
        if dataclasses.is_dataclass(value) and named is not value:
            return [getattr(value, each.name) for each in dataclasses.fields(value)]
        return [] if named is value else [getattr(value, "__dict__", None)]
