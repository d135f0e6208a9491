"""Synthetic runs for the report and terminal tests, with markup in every string that a user controls."""

import base64
import io
import math
import time
from dataclasses import asdict, replace

import numpy as np
from PIL import Image

from raysweep.config.domains import Choice, Range
from raysweep.report.confirmation import get_candidate_results, summarize_scores
from raysweep.storage.data_summary import DataSummary
from raysweep.storage.metadata import (
    Candidate,
    ConfirmationPlan,
    ExperimentMetadata,
    RunMetadata,
    RunProgress,
    StageMetadata,
)
from raysweep.storage.reader import SUMMARY_FILE, StoredRun
from raysweep.storage.records import CONFIRM_GROUP, SEARCH_GROUP, Evaluation, Segment, TrialRecord, rank_completed
from raysweep.storage.serialization import dump_dataclass
from raysweep.storage.store import Store
from raysweep.storage.summary import BestTrial, Gain, Headline, RunSummary
from raysweep.storage.writer import RunWriter

SCRIPT, LINK = "<script>x</script>", "<a href='//x'>y</a>"
MARKUP_NAMES = [SCRIPT, "=1+1", "<b>", LINK, "%{x} &amp;"]
SPACE = {
    "learning_rate": Range(1e-5, 1e-1, log=True),
    "batch_size": Choice((8, 16, 32, 64), ordered=True),
    "kind": Choice((SCRIPT, "<b>", None)),
    "momentum": Range(0.0, 0.9),
}
DEFAULTS = {"learning_rate": 0.0, "batch_size": 128, "kind": "<b>", "momentum": 0.5, "blocks": 1}
"""`learning_rate` and `batch_size` are outside their domains, which is valid for defaults."""
VERDICT = "Tuning beat the defaults: +1.00 points of test accuracy (95% interval +0.50 to +1.50)."
MAX_EPOCHS = 9


def add_trial(run, config, *, group=SEARCH_GROUP, epochs=MAX_EPOCHS, seed=0, origin=None):
    trial, objective, metadata = len(run.records), run.objective, run.metadata
    rungs = (1 / 9, 1 / 3, 1.0) if group == SEARCH_GROUP else (1.0,)
    stage = StageMetadata(group=group, rungs=rungs, epochs=MAX_EPOCHS, space=metadata.experiment.space)
    metadata.progress.set_stage(stage)
    loss = 0.05 + 0.02 * (math.log10(config["learning_rate"] or 1e-4) + 3) ** 2 + 0.002 * (trial % 5)
    history = [
        Evaluation(
            epochs=epoch,
            examples=None,
            seconds=epoch,
            clock=10 * trial + epoch,
            train_loss=None,
            metrics={objective.metric: (objective.mode == "max") - objective.sign * (loss + 0.1 / epoch), "loss": loss},
        )
        for epoch in range(1, epochs + 1)
    ]
    inactive_values = {} if config["kind"] == "<b>" else {"momentum": None}
    record = TrialRecord(
        trial=trial,
        group=group,
        origin=origin or ("initial" if trial < 10 else "model"),
        config=config,
        display_config=config | {"steps": 640 // config["batch_size"]} | inactive_values,
        seed=seed,
        max_epochs=MAX_EPOCHS,
        status="completed" if epochs == MAX_EPOCHS else "pruned",
        rung=(epochs > 1) + (epochs > 3),
        epochs=epochs,
        seconds=epochs,
        history=history,
        segments=[Segment(start=10 * trial, end=10 * trial + epochs, node="node", pid=1, gpus=[])],
    )
    run.records.append(record)
    return record


def mark_failed(record):
    record.status, record.history, record.epochs, record.error = "failed", [], 0, f"ValueError: {SCRIPT}"


def create_run(directory, trial_count=20, *, metric="accuracy", mode="max", space=SPACE, classes=MARKUP_NAMES):
    """Return a run whose search stage has ended."""
    metadata = RunMetadata(
        experiment=ExperimentMetadata(
            name="<b>",
            task_type="Task",
            task_settings={},
            data=None,
            metric=metric,
            mode=mode,
            space=space,
            fixed={"blocks": 1},
            defaults=DEFAULTS,
            searcher="hyperopt",
            budget_seconds=None,
        ),
        seed=0,
        data=DataSummary(
            fingerprint="",
            sizes={"train": 90, "validation": 9, "test": 9} if classes else {},
            classes=classes,
            notes=[LINK],
        ),
        command="raysweep run x.py",
        versions={},
        identity={},
        request="current",
        progress=RunProgress(start_time=0.0),
    )
    run = StoredRun(store=Store.from_location(directory), metadata=metadata, records=[])
    generator = np.random.default_rng(0)
    for trial in range(trial_count):
        sampled = {"learning_rate": 10 ** generator.uniform(-5, -1), "momentum": 0.9 * generator.random()}
        sampled |= {name: SPACE[name].values[generator.integers(3)] for name in ("batch_size", "kind")}
        record = add_trial(
            run,
            DEFAULTS | (sampled if trial and space else {}),
            epochs=MAX_EPOCHS if trial % 9 == 0 else 3 if trial % 3 == 0 else 1,
            origin=None if trial else "defaults",
        )
        if trial % 11 == 7:
            mark_failed(record)
    return run


def add_confirmation(run):
    best = rank_completed(run.records, run.objective)[0]
    finalist_values = best.config | {"learning_rate": 1e-3}
    candidates = [
        Candidate(kind="finalist", values=finalist_values, epochs=MAX_EPOCHS, source_trial=best.trial),
        Candidate(kind="defaults", values=DEFAULTS, epochs=MAX_EPOCHS),
    ]
    plan = run.metadata.progress.confirmation = ConfirmationPlan(seeds=[1, 2, 3], candidates=candidates)
    for candidate in candidates:
        for seed in plan.seeds:
            add_trial(run, candidate.values, group=CONFIRM_GROUP, seed=seed, origin="carried")
    return run


def finalize_run(run, *, has_test_split=True, **summary_overrides):
    """Write summary.json and, if the run has classes, mistakes.json. The first candidate is the winner."""
    objective, results = run.objective, get_candidate_results(run)
    test_scores = [0.91, 0.92, 0.93] if has_test_split else []
    best = results[0].records[0] if results else rank_completed(run.records, objective)[0]
    metrics = best.get_best_metrics(objective)
    headline_scores = summarize_scores(test_scores if results and has_test_split else [best.get_score(objective)])
    summary = RunSummary(
        metric=objective.metric,
        mode=objective.mode,
        finished=True,
        verdict=VERDICT,
        headline=Headline(split="test", low=0.85, high=0.97, example_count=100, **asdict(headline_scores))
        if has_test_split
        else Headline(split="validation", **asdict(headline_scores)),
        gain=Gain(gain=0.01, low=0.005, high=0.015) if results else None,
        scaling_gain=None,
        best=BestTrial(
            trial=best.trial,
            config=best.display_config,
            epochs=MAX_EPOCHS,
            seed=best.seed,
            validation=metrics,
            test=metrics if has_test_split else None,
        ),
        winner=results[0].candidate.label if results else None,
        confirmation=[result.build_summary(objective, test_scores) for result in results],
        baselines={},
        seconds=300,
        request=run.metadata.request,
    )
    run.store.write_json(SUMMARY_FILE, dump_dataclass(replace(summary, **summary_overrides)))
    if classes := run.metadata.data.classes:
        run.store.write_json("mistakes.json", build_error_analysis(classes))
    return run


def save_run(run):
    writer = RunWriter(**vars(run), time_origin=time.time())
    writer.save_metadata()
    for record in run.records:
        writer.save_record(record)
    return run


def build_error_analysis(classes):
    Image.new("RGB", (8, 8), "teal").save(buffer := io.BytesIO(), "JPEG")
    example = {"name": f'">{SCRIPT}', "jpeg": base64.b64encode(buffer.getvalue()).decode(), "label": 0}
    labels = range(len(classes))
    class_scores = np.linspace(1, 0.5, len(classes)).tolist()
    diagonal = [[label, label, 9] for label in labels]
    return {
        "split": "test",
        "classes": classes,
        "samples": [example],
        "confusion": diagonal + [[label, label + 1, 1 + label % 3] for label in labels[:-1]],
        "per_class": dict.fromkeys(("precision", "recall", "f1"), class_scores) | {"support": [10] * len(classes)},
        "mistakes": [
            example | {"predicted": 1, "probability": 0.9},
            example | {"predicted": 2, "probability": 0.8, "jpeg": None},
        ],
    }
