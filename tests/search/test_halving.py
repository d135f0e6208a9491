import pytest

from raysweep.search.halving import list_advancing_names
from raysweep.storage.model_selection import Rung, RungScore


@pytest.mark.parametrize(
    ("squared_errors", "expected_names"),
    [
        ([0.16, 0.145, 0.14, 0.15], "acbd"),
        ([0.22, 0.155, 0.18, 0.145], "adb"),
        ([0.10, 0.145, 0.14, 0.15], "ac"),
        ([0.18, 0.08, 0.15, 0.17], "ab"),
    ],
)
def test_a_tied_model_advances_only_if_it_beats_the_preferred_one(squared_errors, expected_names):
    scores = [
        RungScore(name=name, metrics={}, squared_error=error, standard_error=0.02)
        for name, error in zip("abcd", squared_errors, strict=True)
    ]
    assert list_advancing_names(Rung(example_count=256, scores=scores)) == list(expected_names)
