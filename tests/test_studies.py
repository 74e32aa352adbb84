"""Many splits, a folder that survives interruption, and many workers."""

import os
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cases import QUICK, linear, quiet_fit, regression_function, sine

from ppl_mlp import MAP, MCLMC, MLP, Search, compare
from ppl_mlp.comparison import jobs
from ppl_mlp.inference.mcmc import runtime_estimate
from ppl_mlp.likelihoods import Gaussian
from ppl_mlp.rows.splits import Splitter

X, Y = sine(60)
BRIEF = MAP(steps=5, starts=1, rounds=1)
MODELS = {"line": MLP(()), "curve": MLP((4,))}
METHODS = {"mclmc": MCLMC(chains=2, warmup=20, draws=20, steps=8), "svi": QUICK["svi"]}


def study(model=MODELS, X=X, y=Y, **options):
    return compare(model, X, y, **{"methods": METHODS, "folds": 3, "progress": False} | options)


def figures(found):
    return found.runs.drop(columns=["seconds", "file", "reused", "method"])


@pytest.fixture(scope="module")
def plain():
    return study()


def test_errors_are_corrected_for_the_overlap_of_splits(plain):
    by_split = plain.runs.pivot(index="split", columns="label", values="lpd")
    gaps = by_split.sub(by_split[plain.table.index[0]], axis="index")
    factor = np.sqrt(1 / 3 + 20 / 40)
    expected = {"lpd": by_split.mean(), "lpd_se": factor * by_split.std()}
    expected |= {"lpd_diff": gaps.mean(), "lpd_diff_se": factor * gaps.std()}
    expected["rmse_se"] = factor * plain.runs.groupby("label")["rmse"].std()
    pd.testing.assert_frame_equal(plain.table[list(expected)].sort_index(), pd.DataFrame(expected))
    assert plain.table.index[0].startswith("curve")
    assert "3 splits" in plain.summary


def test_repeats_change_the_split_unless_it_is_given():
    options = {"model": MLP(()), "methods": [QUICK["mclmc"]], "folds": None, "repeats": 3}
    assert study(**options | {"repeats": 10}).runs["lpd"].std() > 0.05
    seeds = study(**options, test=sine(30, seed=1))
    assert 0 < seeds.runs["lpd"].std() < 0.05
    assert seeds.table["lpd_se"].item() == pytest.approx(seeds.runs["lpd_se"].mean(), rel=0.1)


def test_folds_keep_groups_whole_classes_even_and_time_in_order():
    groups, classes = np.arange(60) // 5, pd.Series(np.arange(60) < 12)
    for options in ({"groups": groups}, {"classes": classes}):
        tests = [test for _, test in Splitter(60, **options).folds(4, 0)]
        assert sorted(np.concatenate(tests)) == list(range(60))
    assert [classes[test].sum() for test in tests] == [3] * 4
    for train, test in Splitter(60, groups=groups, shuffle=False).folds(3, 0):
        assert groups[train].max() < groups[test].min()


def test_a_class_that_a_training_fold_lacks_is_still_scored():
    labels = np.where(X[:, 0] > 0, "up", np.where(np.arange(60) == X.argmin(), "rare", "down"))
    assert np.isfinite(study(MLP(()), y=labels, methods=[QUICK["mclmc"]]).runs["lpd"]).all()


def test_a_rerun_after_an_interruption_does_only_what_is_missing(plain, tmp_path, monkeypatch):
    run, ran = jobs.run, []

    def counted(*arguments):
        ran.append(1)
        if len(ran) == 6:
            raise KeyboardInterrupt
        return run(*arguments)

    monkeypatch.setattr(jobs, "run", counted)
    with pytest.raises(KeyboardInterrupt):
        study(folder=tmp_path)
    resumed = study(folder=tmp_path)
    assert (len(ran), resumed.runs["reused"].sum()) == (13, 5)
    pd.testing.assert_frame_equal(figures(resumed), figures(plain))
    assert "log_likelihood" in resumed.posteriors["line/svi"].to_arviz()
    resumed.runs["file"][0].write_bytes(b"cut short")
    assert study(folder=tmp_path).runs["reused"].tolist() == [False] + [True] * 11


def test_nothing_stale_is_reused(tmp_path):
    base = {"model": MLP(()), "methods": [MAP(steps=5, early_stopping=True)], "folds": None}

    def reused(**changes):
        return study(**base | changes, folder=tmp_path).runs["reused"].item()

    assert [reused(), reused(), reused(methods={"renamed": base["methods"][0]})] == [
        False,
        True,
        True,
    ]
    for change in [
        {"X": X + (np.arange(60) == 7)[:, None]},
        {"y": Y + 1e-9 * (np.arange(60) == 7)},
        {"model": MLP((), prior="normal")},
        {"methods": [MAP(steps=6, early_stopping=True)]},
        {"seed": 1},
        {"test": 0.3},
        {"squash": True},
        {"validation": 0.3},
        {"tune": Search(prior=["normal"])},
    ]:
        assert not reused(**change), change


@dataclass
class Mine:
    steps: int = 5

    def run(self, target, *, generator, progress):
        return MAP(steps=self.steps, optimizer="adam").run(
            target, generator=generator, progress=progress
        )


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (regression_function, BRIEF),
        (MLP((), prior="normal", likelihood=Gaussian(0.5)), Mine()),
    ],
)
def test_a_users_code_is_reused_only_under_a_version(model, method, tmp_path):
    def reused(version, method=method):
        options = {"methods": [method], "folds": None, "folder": tmp_path, "version": version}
        return study(model, *linear(), **options).runs["reused"].item()

    assert [reused(v) for v in (None, None, "a", "a", "b", None)] == [0, 0, 0, 1, 0, 0]
    assert not reused("a", replace(method, steps=6))


def test_functions_that_differ_only_in_what_they_close_over_are_kept_apart(tmp_path):
    def scaled(factor):
        return lambda x, y=None: regression_function(factor * x, y)

    options = {"methods": [BRIEF], "folds": None, "folder": tmp_path, "version": 1}
    runs = [study(scaled(factor), *linear(), **options).runs for factor in (1, 2, 1)]
    assert [each["reused"].item() for each in runs] == [False, False, True]


@pytest.mark.slow
def test_results_do_not_depend_on_the_number_of_processes(plain):
    pd.testing.assert_frame_equal(figures(study(n_jobs=2)), figures(plain), check_exact=True)


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_loses_no_fit(plain, tmp_path):
    distributed = pytest.importorskip("distributed")

    class Fatal:
        """Kills the first worker that runs it."""

        def run(self, target, *, generator, progress):
            try:
                Path(tmp_path, "killed").touch(exist_ok=False)
            except FileExistsError:
                return QUICK["svi"].run(target, generator=generator, progress=progress)
            os._exit(1)

    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
    ) as cluster:
        found = study(methods=METHODS | {"svi": Fatal()}, client=cluster.scheduler_address)
    assert (tmp_path / "killed").exists()
    pd.testing.assert_frame_equal(figures(found), figures(plain), check_exact=True)


def test_a_long_run_is_announced_first(monkeypatch):
    monkeypatch.setattr(runtime_estimate, "_WORTH_TIMING", 0)
    with pytest.raises(UserWarning, match=r"about [\d,]+ hours.*sghmc"), warnings.catch_warnings():
        warnings.filterwarnings("error", "MCLMC reads")
        quiet_fit(MLP((4,)), X, Y, MCLMC(steps=10**8))
