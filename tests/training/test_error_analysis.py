import numpy as np

from raysweep.targets.spec import TargetSpec
from raysweep.training.error_analysis import analyze_errors


def test_surrogates_in_example_names_are_escaped():
    example = ("caf\udce9.png", np.zeros((8, 8, 3), np.uint8))
    spec = TargetSpec(problem_type="classification", classes=("a", "b"))
    analysis = analyze_errors(spec, lambda *_: example, "test", np.array([[1.0, 0.0]]), np.array([1]))
    assert [entry["name"] for entry in analysis["samples"] + analysis["mistakes"]] == [r"caf\udce9.png"] * 2
