"""Findings are data: a diagnosis derives its words from them, and files keep them."""

import json
import string

import pandas as pd
import pytest
from cases import ROOT

from ppl_mlp import DataWarning, Diagnosis, FitWarning
from ppl_mlp.findings import Finding, catalogue, show
from ppl_mlp.storage.codec import decode, encode
from ppl_mlp.storage.container import read_container
from ppl_mlp.storage.migrations import _turn_prose_into_findings, migrate

CHAINS = pd.DataFrame({"r_hat": [1.0], "ess": [900.0]}, ["all"])
STUCK = Finding.fault("stuck", chains=(1, 3), shortfall=0.8, best=0)
DIVERGED = Finding.fault("divergences", grave=True, share=0.5, setting="target_accept=0.99")
APART = Finding.note("apart_away", r_hat=2.0)
FINE, PRIOR = "no fault found", "they rest on the prior"


def standing(diagnosis):
    return [line.rpartition(": ")[2].rstrip(".") for line in diagnosis._doubts_in_words()]


@pytest.mark.parametrize(
    ("records", "verdict", "headline", "doubts"),
    [
        ((), "good", "No fault found", [FINE, FINE, PRIOR]),
        ((APART,), "good", "No fault found", [FINE, FINE, "rough"]),
        ((STUCK,), "rough", "Use this fit with care", ["rough"] * 3),
        ((DIVERGED,), "unreliable", "Predictions of new", [FINE, "unreliable", "unreliable"]),
        ((STUCK, DIVERGED), "unreliable", "Do not trust", ["rough", "unreliable", "unreliable"]),
    ],
)
def test_the_verdict_and_headline_derive_from_the_findings(records, verdict, headline, doubts):
    diagnosis = Diagnosis(records, table=CHAINS)
    assert diagnosis.verdict == verdict and diagnosis.headline.startswith(headline)
    assert standing(diagnosis) == doubts
    assert len(diagnosis.findings) + len(diagnosis.notes) == len(records)
    assert Diagnosis(records).verdict == verdict.replace("good", "unchecked")


def test_a_finding_gets_its_scope_and_words_from_the_catalogue():
    assert (STUCK.scope, STUCK.affects) == ("method", "predictions")
    assert STUCK.text.startswith("Chains 1, 3 are stuck in a worse mode, up to 0.80 nats")
    assert DIVERGED.text.endswith("Take smaller steps, with target_accept=0.99.")
    assert Finding.note("verbatim", text="{braces} stay").text == "{braces} stay"
    with pytest.raises(ValueError, match="Unknown finding 'stuk'"):
        Finding.note("stuk")


def test_every_template_is_well_formed_and_every_phrase_is_used():
    parsed = (string.Formatter().parse(each.template) for each in catalogue.CATALOGUE.values())
    assert {name for fields in parsed for _, name, _, _ in fields} >= set(catalogue._PHRASES)


def test_a_conclusions_finding_is_a_warning_at_the_users_call():
    with pytest.warns(UserWarning) as caught:
        absent = Finding.fault("precisions_absent", option="above", weight=1.0)
        show(Finding.fault("warped_coefficients"), absent)
    assert [each.category for each in caught] == [FitWarning, DataWarning]
    assert {each.filename for each in caught} == {__file__}


def test_thinning_again_replaces_what_the_first_thinning_said():
    with pytest.warns(FitWarning, match="understate"):
        diagnosis = Diagnosis((APART,)).thinned(200).thinned(50).thinned(25)
    assert [each.code for each in diagnosis.records] == ["apart_away", "thinned", "few_draws"]
    assert diagnosis.notes[1].startswith("Thinned to 25 draws, which adds an error of about 0.20")


def test_findings_are_saved_as_data():
    diagnosis, arrays = Diagnosis((STUCK, DIVERGED, APART)), {}
    text = json.dumps(encode(diagnosis, arrays))
    assert "worse mode" not in text
    assert decode(json.loads(text), arrays).records == diagnosis.records


def assert_comes_back_whole(old, found):
    assert (found.verdict, [*found.findings], [*found.notes]) == (
        old["verdict"],
        old["findings"],
        old["notes"],
    )
    assert not old["health"] or list(found.health.findings) == old["health"]["findings"]
    if (doubts := old.get("doubts")) is not None:
        assert {k: v for k in ("predictions", "bands", "away") if (v := found._doubt(k))} == doubts
    elif found.findings:
        assert not found.only_bands_in_doubt


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests/saved").glob("*.v[123].fit")), ids=lambda path: path.stem
)
def test_an_older_files_diagnosis_comes_back_whole(path):
    version, text, arrays = read_container(path)
    found = decode(migrate(json.loads(text), arrays, version)["diagnosis"], arrays)
    assert_comes_back_whole(json.loads(text)["diagnosis"], found)


def test_prose_on_predictions_bands_and_health_is_told_apart():
    failed = "A predictive check failed (a (b): total): the rows give 3, and the fit expects 2."
    old = encode(Diagnosis(table=CHAINS), arrays := {})
    del old["records"]
    old |= {
        "verdict": "unreliable",
        "findings": [failed, STUCK.text, DIVERGED.text],
        "notes": [APART.text, "Unadjusted.", *Diagnosis().thinned(1000).notes],
        "doubts": {"predictions": "rough", "bands": "unreliable", "away": "unreliable"},
        "health": {"$": "health", "layers": None, "largest_eigenvalue": 1, "condition_number": 1},
    }
    old["health"]["findings"] = ["The curvature is ill conditioned."]
    _turn_prose_into_findings(tree := json.loads(json.dumps({"diagnosis": old})), arrays)
    assert_comes_back_whole(old, diagnosis := decode(tree["diagnosis"], arrays))
    assert [each.scope for each in diagnosis.faults] == ["model", "method", "method"]
    assert diagnosis.faults[0].figures["check"] == "a (b): total"
    assert len(diagnosis.thinned(500).notes) == 3
