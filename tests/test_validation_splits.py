"""Every split of the training rows keeps groups whole and, if asked, time order."""

import numpy as np
import pytest
from cases import quiet_fit

from ppl_mlp import MAP, MLP, Grow, Search, compare
from ppl_mlp.density.validation import Validation

ROW = np.arange(60.0)
Y = np.sin(ROW / 9)
STOPPING = MAP(steps=10, early_stopping=True)
USERS = {
    "early stopping": None,
    "search": Search(hidden=[1, 2]),
    "folds": Search(hidden=[1, 2], by="cross_validation", folds=3),
    "grow": Grow(largest=2),
}


@pytest.fixture
def cuts(monkeypatch):
    """The row numbers on the two sides of every cut that is made."""
    found, split, folds = [], Validation.split, Validation.folds

    def noted(pairs):
        found.extend([batch.x[:, 0].numpy() for batch in pair] for pair in pairs)
        return pairs

    monkeypatch.setattr(Validation, "split", lambda *given: noted([split(*given)])[0])
    monkeypatch.setattr(Validation, "folds", lambda *given: noted(folds(*given)))
    return found


def run(entry, tune, **options):
    model, options = MLP((2,), prior="normal"), options | {"tune": tune, "standardize": False}
    if entry == "fit":
        quiet_fit(model, ROW, Y, STOPPING, **options)
    else:
        study = compare(model, ROW, Y, methods=[STOPPING], progress=False, **options)
        assert study.runs["error"].isna().all()


@pytest.mark.parametrize("entry", ["fit", "compare"])
@pytest.mark.parametrize("user", USERS)
def test_groups_stay_whole(cuts, entry, user):
    run(entry, USERS[user], groups=[f"g{row % 15}" for row in ROW])
    assert cuts
    for training, held in cuts:
        assert len(held) and not set(training % 15) & set(held % 15)


@pytest.mark.parametrize("entry", ["fit", "compare"])
@pytest.mark.parametrize("user", USERS)
def test_time_order_is_kept(cuts, entry, user):
    run(entry, USERS[user], shuffle=False)
    assert cuts
    for training, held in cuts:
        assert training.max() < held.min()


def test_a_single_group_cannot_be_split():
    with pytest.raises(ValueError, match="single group"):
        run("fit", None, groups=np.zeros(60))
