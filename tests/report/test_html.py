"""The content of report.html for finished, unfinished and failed runs."""

import base64
import html
import json
import re
from dataclasses import replace

import pytest
from report_runs import (
    DEFAULTS,
    SCRIPT,
    SPACE,
    VERDICT,
    add_confirmation,
    add_trial,
    create_run,
    finalize_run,
    mark_failed,
)

from raysweep.config.objective import Objective
from raysweep.report.html import write_report
from raysweep.report.html.axes import HyperparameterAxis, ScoreAxis
from raysweep.report.pruning import describe_pruning_savings
from raysweep.storage.records import TrialGroup


def render_report(run):
    """Return the page's visible text and its charts' figures."""
    write_report(run)
    page = run.store.read_bytes("report.html").decode()
    body = page.partition("<body>")[2].partition('<script type="application/json" id')[0]
    figures = re.findall('<script type="application/json">(.*?)</script>', body)
    text = " ".join(html.unescape(re.sub("<script.*?</script>|<[^>]+>", " ", body)).split())
    return text, [json.loads(figure, parse_constant=pytest.fail) for figure in figures]


def test_confirmed_run_starts_with_verdict_and_mean_test_score(tmp_path):
    text, _ = render_report(finalize_run(add_confirmation(create_run(tmp_path))))
    expected_order = [
        VERDICT,
        "Mean test accuracy 92.00% 95% interval 85.00% to 97.00% on 100 examples; over 3 new seeds",
        "used for selection",
        "Winner: trial 0, retrained on a new seed as trial 20",
        "Confirmation",
        "time per run",
        "trial 0 (winner)",
        "Score over time",
        "Pruning stopped",
        "Learning curves",
        "Parallel",
        "Importance",
        "Slices",
        "Contours",
        "Confusion",
        "Most confident errors",
        "raysweep run x.py",
    ]
    offsets = [text.index(substring) for substring in expected_order]
    assert offsets == sorted(offsets)


@pytest.mark.parametrize("overrides", [{"finished": False}, {"request": "previous"}])
def test_non_final_summary_is_omitted(tmp_path, overrides):
    text, _ = render_report(finalize_run(create_run(tmp_path, 4), **overrides))
    assert "This run is unfinished" in text and "Best so far: trial 0" in text
    assert VERDICT not in text and "Confusion" not in text


def test_run_killed_during_confirmation_shows_partial_results(tmp_path):
    run = add_confirmation(create_run(tmp_path, 5))
    del run.records[-3:]
    run.records[-1].status, run.records[1].status = "running", "paused"
    mark_failed(run.records[-2])
    text, _ = render_report(run)
    assert "Confirmation so far" in text and "1 (1 diverged or failed)" in text and "interrupted" in text


def test_run_without_score_states_the_reason(tmp_path):
    text, figures = render_report(create_run(tmp_path, 0))
    assert "no trial has reported" in text and not figures
    run = create_run(tmp_path, 8)
    for record in run.records:
        mark_failed(record)
    assert f"8 of 8 trials diverged or failed. Trial 0 failed: ValueError: {SCRIPT}" in render_report(run)[0]


@pytest.mark.parametrize("space", [SPACE, {}])
def test_single_unconfirmed_trial_of_loop_task(tmp_path, space):
    text, _ = render_report(finalize_run(create_run(tmp_path, 1, space=space, classes=[]), has_test_split=False))
    assert "one seed, not confirmed; used for selection" in text
    assert "Parallel" not in text and "examples" not in text


def test_regression_with_depth_groups_and_baselines(tmp_path):
    run = create_run(tmp_path, 10, metric="mse", mode="min", classes=[])
    for blocks in (4, 4, "all"):
        group = TrialGroup(kind="deepen", depth=(("blocks", blocks),))
        add_trial(run, DEFAULTS | {"blocks": blocks, "learning_rate": 1e-3}, group=group, origin="carried")
    finalize_run(run, baselines={"ridge regression": {"test": {"mse": 2900.5}}})
    run.store.write_json("mistakes.json", {"split": "test", "targets": [1, 2], "predictions": [1.5, 2.5]})
    text, figures = render_report(run)
    for expected in (
        "ridge regression test 2900.5",
        "Predictions against targets",
        "curves: deepen, blocks=all",
        "too few for a reliable estimate",
    ):
        assert expected in text
    running_best = figures[0]["data"][0]["y"]
    assert running_best == sorted(running_best, reverse=True) and running_best[0] > running_best[-1]


@pytest.mark.parametrize(
    ("mode", "inliers", "outlier"), [("max", [0.96, 0.95, 0.94, 0.92], 0.05), ("min", [30, 31, 33, 40], 1e9)]
)
def test_score_axis_clips_outliers(mode, inliers, outlier):
    axis = ScoreAxis.from_scores([*inliers, outlier, outlier, None], Objective(metric="score", mode=mode))
    assert (axis.best, axis.worst) == (inliers[0], inliers[-1])
    low, high = axis.build_layout("")["range"]
    assert low < axis.clip_score(outlier) < high and axis.get_symbol(outlier).startswith("triangle")


def test_decades_are_evenly_spaced_on_log_axis():
    axis = HyperparameterAxis.from_records("learning_rate", [], SPACE["learning_rate"])
    assert [label for _, label in axis.list_ticks()] == ["1e-5", "1e-4", "1e-3", "1e-2", "1e-1"]
    assert [axis.to_unit(coordinate) for coordinate, _ in axis.list_ticks()] == pytest.approx([0, 0.25, 0.5, 0.75, 1])


def test_pruning_savings_count_only_epochs_skipped_by_pruning(tmp_path):
    sentence = describe_pruning_savings(add_confirmation(create_run(tmp_path, 4)).records)
    assert "3 of 4 trials" in sentence and "61%" in sentence and "14 epochs instead of 36, or about 22 s" in sentence


def test_images_are_files_beside_the_page(tmp_path):
    run = finalize_run(create_run(tmp_path, 4))
    encoded_image = run.store.read_json("mistakes.json")["samples"][0]["jpeg"]
    write_report(run)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    (source,) = set(re.findall('<img src="(report_images/.*?)"', page))
    assert encoded_image not in page
    assert (tmp_path / source).read_bytes() == base64.b64decode(encoded_image)

    (tmp_path / "report_images/mine.jpg").touch()
    write_report(finalize_run(run, request="previous"))
    assert run.store.list_names("report_images") == ["mine.jpg"]


def test_majority_baseline_is_beside_the_headline(tmp_path):
    run = finalize_run(create_run(tmp_path, 4), baselines={"majority class": {"test": {"accuracy": 0.9756}}})
    assert "Majority class 97.56% test accuracy" in render_report(run)[0].partition("Winner")[0]


def test_surrogates_are_escaped(tmp_path):
    run = create_run(tmp_path, 8)
    run.records[7].error = "OSError: caf\udce9.png"
    assert r"OSError: caf\udce9.png" in render_report(run)[0]


def test_a_one_shot_run_has_a_timeline_but_no_epochs(tmp_path):
    run = create_run(tmp_path, 0)
    run.metadata = replace(run.metadata, experiment=replace(run.metadata.experiment, task_type="LoopTask"))
    for rate in (1e-4, 1e-3, 1e-2):
        record = add_trial(run, DEFAULTS | {"learning_rate": rate}, epochs=1)
        record.status, record.max_epochs = "completed", 1
    text, figures = render_report(run)
    assert "Score over time" in text
    assert "epoch" not in text + json.dumps(figures)
