"""The rule for trials without reports, on a simulated clock."""

from types import SimpleNamespace

import pytest

from raysweep import SweepError
from raysweep.tuning.stalls import TIMEOUT_VARIABLE, StallDetector, find_longest_interval

DAY_SECONDS = 86400


def simulate_stall(*, known_interval=None, own_interval=None, trained_seconds=0, poll_seconds=5):
    """Return the seconds after which a trial is stopped, or None, and the logged messages."""
    now, messages, record = 0, [], SimpleNamespace(trial=7, seconds=trained_seconds)
    detector = StallDetector(known_interval, messages.append, clock=lambda: now)
    detector.add_trial(record)
    if own_interval is not None:
        detector.record_report(record, own_interval)
    while now < DAY_SECONDS:
        now += poll_seconds
        if detector.poll_stalled_trials():
            return now, messages
    return None, messages


@pytest.mark.parametrize(
    ("arguments", "expected_seconds"),
    [
        ({"own_interval": 1}, 600),
        ({"own_interval": 900}, 18000),
        ({"known_interval": 900, "own_interval": 1}, 18000),
        ({"known_interval": 60, "own_interval": 60}, 1200),
        ({"known_interval": 60, "own_interval": 60, "trained_seconds": 7200}, 7200),
        ({"known_interval": 1}, 3600),
        ({"known_interval": 60}, 6000),
    ],
)
def test_the_timeout_scales_with_the_longest_interval(arguments, expected_seconds):
    assert simulate_stall(**arguments)[0] == expected_seconds


def test_a_late_report_is_logged_once_with_its_timeout():
    assert simulate_stall(own_interval=1)[1] == ["Trial 7 has not reported for 60 s. It is stopped after 10 min."]


def test_without_any_interval_a_trial_is_logged_but_not_stopped():
    assert simulate_stall() == (None, ["Trial 7 has not reported for 60 s."])


def test_time_in_which_the_driver_is_suspended_does_not_count():
    assert simulate_stall(own_interval=1, poll_seconds=DAY_SECONDS) == (None, [])


@pytest.mark.parametrize(("value", "expected_seconds"), [("30", 30), ("0", None)])
def test_the_environment_overrides_the_timeout(value, expected_seconds, monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, value)
    assert simulate_stall(own_interval=1)[0] == expected_seconds


def test_an_invalid_timeout_is_rejected(monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "1h")
    with pytest.raises(SweepError, match=r"whole number of seconds.*'1h'"):
        simulate_stall()


def test_the_longest_interval_includes_the_first_evaluation():
    records = [SimpleNamespace(history=[SimpleNamespace(seconds=s) for s in times]) for times in ([9, 10], [2, 7], [])]
    assert (find_longest_interval(records), find_longest_interval(records[2:])) == (9, None)
