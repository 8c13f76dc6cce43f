"""Only the values of `sample_fields` are shown, and users' text stays text."""

import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, default_collate

import safestep
from safestep import text
from safestep.events import log
from safestep.runtime import job_options
from tests.harm.entry_points import Loop, X, sgd
from tests.samples import programs
from tests.samples.programs import BAD, Clips, incidents, train

PRIVATE = {
    "patient_name": "Jane Roe",
    "api_key": "sk-made-up",
    "patient_id": 987654321,
    "scan": "jane-roe.dcm",
}
PUBLIC = {"uid": "u-1", "audio_path": "a.wav"}
FORGED = "\x1b[0m\nsafestep: forged\n  and more\u202e"
ESCAPED = "\\x1b[0m\\nsafestep: forged\\n  and more\\u202e"


def everything_said(caplog):
    """Alerts get what the incident log holds."""
    return caplog.text + json.dumps(incidents())


def fields_named():
    return incidents()[-1]["losses"][0]["samples"][0]["fields"]


def rows_with(columns):
    return [Clips(with_paths=False)[row] | columns for row in range(32)]


@pytest.mark.parametrize("source", ["batch", "list", "arrow"])
def test_by_default_only_ids_and_paths_are_shown(source, caplog):
    if source == "batch":
        train(Loop("patch_all"), DataLoader(rows_with(PRIVATE | PUBLIC), 4))
        assert fields_named() == PUBLIC
    else:  # Trainer removes these columns, so they come from the dataset
        rows = [row | PRIVATE | PUBLIC for row in programs.token_rows(4)]
        rows[1]["input_ids"][3] = 100_000
        if source == "arrow":
            rows = pytest.importorskip("datasets").Dataset.from_list(rows)
        with pytest.raises(safestep.BadIndexError) as raised:
            programs.hf_trainer(rows).train()
        assert "(id: 'doc-1', uid: 'u-1', audio_path: 'a.wav')" in str(raised.value)
    assert [each for each in PRIVATE.values() if str(each) in everything_said(caplog)] == []


@pytest.mark.parametrize(
    ("patterns", "shown"),
    [("patient_*", ["patient_name", "patient_id"]), (["scan"], ["scan"]), ((), []), (",", [])],
)
def test_the_option_chooses_the_fields(patterns, shown):
    train(Loop("protect", sample_fields=patterns), DataLoader(rows_with(PRIVATE | PUBLIC), 4))
    assert fields_named() == {name: PRIVATE[name] for name in shown}


def test_a_nested_field_goes_by_its_own_key_or_its_path():
    rows = rows_with({"meta": {"path": "a.wav", "site": "b", "who": "c"}, "user.id": "d"})
    train(Loop("protect", sample_fields="path,id,meta.site"), DataLoader(rows, 4))
    assert fields_named() == {"meta.path": "a.wav", "meta.site": "b"}


@pytest.mark.parametrize("later", [{}, {"sample_fields": ()}])
def test_a_later_policy_changes_the_fields_only_if_it_names_them(later, monkeypatch):
    monkeypatch.setenv("SAFESTEP_SAMPLE_FIELDS", "scan, uid")
    assert safestep.Policy().sample_fields == ("scan", "uid")
    safestep.patch_all(sample_fields="uid")
    model = nn.Linear(2, 1)
    safestep.protect(model, sgd(model), policy=safestep.Policy(**later))
    assert job_options().sample_fields == later.get("sample_fields", ("uid",))


def test_a_policy_that_was_pickled_before_the_option_existed_has_the_default():
    old = safestep.Policy(locate=True)
    del vars(old)["sample_fields"]
    assert pickle.loads(pickle.dumps(old)) == safestep.Policy(locate=True)


@pytest.mark.parametrize("fields", ["index", "path"])
def test_a_key_that_is_a_text_is_shown_as_the_field_index_is(fields, caplog):
    by_name = {f"person {row}": each for row, each in enumerate(rows_with({}))}
    loader = DataLoader(by_name, 4, sampler=list(by_name), collate_fn=default_collate)
    train(Loop("protect", sample_fields=fields), loader)
    assert (f"person {BAD}" in everything_said(caplog)) == (fields == "index")


def test_the_text_of_a_samples_error_stays_out_of_incidents(caplog):
    loop = Loop("patch_all", on_bad_sample="skip", max_consecutive_skips=1)
    with pytest.raises(safestep.SkipBudgetError, match="OSError"):
        train(loop, DataLoader(Clips(bad=(), unreadable=range(4, 32)), 4))
    assert {each["kind"] for each in incidents()} == {"sample", "step"}
    assert "truncated" not in json.dumps(incidents()) and "truncated" in caplog.text


@pytest.mark.parametrize("on_invalid", ["skip", "raise"])
def test_names_of_parameters_and_classes_stay_text(on_invalid, caplog):
    model = type(f"Net{FORGED}", (nn.Sequential,), {})(nn.ModuleDict({FORGED: nn.Linear(2, 1)}))
    optimizer = sgd(model)
    caplog.set_level("INFO", "safestep")
    safestep.protect(model, optimizer, policy=safestep.Policy(on_invalid=on_invalid))
    model[0][FORGED](X).sum().backward()
    model[0][FORGED].weight.grad[0] = torch.nan
    try:
        optimizer.step()
        said = caplog.text
    except safestep.InvalidStepError as error:
        said = f"{caplog.text}{error}"
    assert f"Net{ESCAPED}" in said and f"0.{ESCAPED}.weight" in said
    assert ESCAPED in incidents()[0]["message"] and "\x1b" not in said


@given(st.text(st.characters() | st.sampled_from("\n \x1b\udc80")))
def test_no_text_can_begin_a_message_or_steer_a_terminal(given_text):
    first, *others = text.as_message(given_text).split("\n")
    assert first.isprintable() and all(x.isprintable() and x.startswith("  ") for x in others)
    assert text.one_line(given_text).isprintable()
    assert text.as_message(text.as_message(given_text)) == text.as_message(given_text)


def test_the_log_escapes_whatever_it_is_given(caplog):
    for say in (log.warn, log.inform, log.log_fatal):
        say("a\x1b[2J\nb\n  c")
    assert caplog.messages == ["safestep: a\\x1b[2J\\nb\n  c"] * 3
