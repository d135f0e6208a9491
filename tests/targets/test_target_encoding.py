"""Inference of the problem type, and encoding of labels."""

import numpy as np
import pytest

from raysweep.config.errors import SweepError
from raysweep.targets.encoding import UnknownClassError, encode_targets


def encode_labels(labels, problem_type=None, **options):
    return encode_targets(labels, range(len(labels)), problem_type=problem_type, **options)


@pytest.mark.parametrize(
    "labels",
    [
        ["hot dog", "ice cream", "apple"],
        ["very good", "good", "bad", "very bad"],
        ["red apple", "green apple", "red pear", "green pear", "red grape", "green grape"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "crane"],
        ["strongly agree", "somewhat agree", "agree", "neither agree nor disagree", "disagree", "somewhat disagree"],
        ["[0, 10)", "[10, 20)"],
        [("a",), ("b",)],
        [0.0, 1.0, 2.0],
        ["0.5", "1.5"],
    ],
)
def test_single_labels_are_classes(labels):
    spec, targets, _ = encode_labels(labels)
    assert (spec.problem_type, len(spec.classes)) == ("classification", len(labels))
    assert sorted(targets) == list(range(len(labels)))


@pytest.mark.parametrize(
    "labels",
    [
        ["a", "b", "a b", "b c", "c"],
        ["a", "b", "a;b", "b; c", "c"],
        ["a", "b", "b|a", "b|c", "c"],
        ["a", "b", "a, b", "b,c", "c"],
        ["['a']", "b", "['a', 'b']", '["b", "c"]', "['c']"],
        ["['a']", "['b']", "['a' 'b']", "['b' 'c']", "['c']"],
        [("a",), ("b",), ("a", "b"), ("b", "c"), ("c",)],
    ],
)
def test_lists_of_labels_are_multilabel(labels):
    spec, targets, notes = encode_labels(labels)
    assert (spec.problem_type, spec.classes) == ("multilabel", ("a", "b", "c"))
    assert targets.tolist() == [[1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 1, 1], [0, 0, 1]]
    assert "--set problem_type=classification" in notes[0]


def test_delimited_labels_keep_their_spaces():
    assert encode_labels(["hot dog", "apple", "apple;hot dog"]).spec.classes == ("apple", "hot dog")


@pytest.mark.parametrize("labels", [["0.5", "1.5", "-2e3"], [float(value) for value in range(11)] * 5])
def test_measurements_are_regression(labels):
    spec, targets, notes = encode_labels(labels)
    assert spec.problem_type == "regression"
    assert targets.tolist() == list(map(float, labels))
    assert "The problem type is regression, because" in notes[0]


def test_setting_overrides_inference():
    assert encode_labels(["1", "2", "3"], "regression").targets.tolist() == [1, 2, 3]
    assert encode_labels(["a", "b", "a b"], "classification").spec.classes == ("a", "a b", "b")
    assert encode_labels(["a b", "c d"], "multilabel").spec.classes == ("a", "b", "c", "d")


@pytest.mark.parametrize(
    ("labels", "problem_type", "message"),
    [
        (["1", "n/a"], "regression", "a target is 'n/a'"),
        (["1", "inf"], "regression", "finite numbers"),
        (["1", "1.0"], "regression", "the same target"),
        ([("a", "b"), ("a",)], "classification", "problem_type=multilabel"),
    ],
)
def test_labels_that_contradict_the_setting_are_rejected(labels, problem_type, message):
    with pytest.raises(SweepError, match=message):
        encode_labels(labels, problem_type)


def test_only_training_rows_determine_the_classes():
    with pytest.raises(UnknownClassError, match="'a b'"):
        encode_targets(["a", "b", None, "a b"], [0, 1, 2], problem_type=None)


def test_multilabel_stratum_is_the_rarest_label():
    spec, targets, _ = encode_labels([("a",), ("a",), ("a", "b"), ()])
    assert spec.get_strata(targets, np.arange(4)).tolist() == [0, 0, 1, 2]


def test_ambiguous_delimited_labels_have_a_note_on_the_alternative():
    spec, _, (note,) = encode_labels(["2", "3", "1 2", "1 3", "1 2 3"])
    assert spec.problem_type == "classification"
    assert note.endswith("'1 2' can be class names. To change it, pass --set problem_type=multilabel.")
    assert encode_labels(["hot dog", "ice cream", "apple"]).notes == []
