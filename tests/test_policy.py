import dataclasses
from datetime import timedelta

import pytest

import safestep


def test_an_argument_wins_over_the_variable_which_wins_over_the_default(monkeypatch):
    monkeypatch.setenv("SAFESTEP_MAX_CONSECUTIVE_SKIPS", "3")
    monkeypatch.setenv("SAFESTEP_ON_INVALID", " Raise ")
    monkeypatch.setenv("SAFESTEP_LOCATE", "1")
    monkeypatch.setenv("SAFESTEP_TIMEOUT", "")
    policy = safestep.Policy(max_consecutive_skips=10)
    assert (policy.max_consecutive_skips, policy.on_invalid, policy.locate) == (10, "raise", True)
    assert (policy.on_bad_index, policy.timeout, policy.log_dir) == ("raise", None, "safestep-logs")


def test_a_policy_is_frozen_and_takes_a_timedelta():
    policy = safestep.Policy(timeout=timedelta(hours=1))
    assert policy.timeout == 3600
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.timeout = 1


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("on_invalid", "ignore", "one of 'skip', 'drop', 'raise'"),
        ("on_bad_index", "drop", "one of 'raise', 'skip'"),
        ("max_consecutive_skips", "-1", "a whole number, 0 or more"),
        ("max_consecutive_skips", "2.5", "a whole number, 0 or more"),
        ("max_skip_rate", "25", "a number from 0 to 1"),
        ("max_skip_rate", "nan", "a number from 0 to 1"),
        ("timeout", "30m", "a number of seconds"),
        ("spike_factor", "1", "a number above 1"),
        ("locate", "maybe", "true or false"),
    ],
)
def test_a_wrong_value_is_named_with_the_valid_ones(name, value, advice, monkeypatch):
    with pytest.raises(safestep.PolicyError, match=f"{name}='{value}' is not valid. Use {advice}"):
        safestep.Policy(**{name: value})
    monkeypatch.setenv(f"SAFESTEP_{name.upper()}", value)
    with pytest.raises(safestep.PolicyError, match=f"SAFESTEP_{name.upper()}=.* Use {advice}"):
        safestep.Policy()


def test_an_unknown_option_lists_the_known_ones():
    with pytest.raises(safestep.PolicyError, match=r"no option 'on_nan'. Use on_invalid, on_bad"):
        safestep.patch_all(on_nan="skip")


def test_a_misspelt_variable_is_refused_and_a_foreign_one_is_not(monkeypatch):
    monkeypatch.setenv("SAFESTEP_SERVICE_PORT", "80")
    safestep.Policy()
    monkeypatch.setenv("SAFESTEP_MAX_SKIPS", "3")
    with pytest.raises(safestep.PolicyError, match="SAFESTEP_MAX_SKIPS is not a setting"):
        safestep.Policy()
