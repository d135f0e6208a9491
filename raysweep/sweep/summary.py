"""Building a run's summary from the selected trials and their test outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from raysweep.config.objective import CLASS_AVERAGED_METRICS
from raysweep.report.baseline_comparison import format_baseline_comparison
from raysweep.report.confirmation import CandidateResult, summarize_scores
from raysweep.report.formatting import SELECTION_NOTE
from raysweep.report.intervals import ScoreSample, compute_gain, compute_score_interval
from raysweep.report.model_selection import describe_probe_gain, describe_untuned_probe
from raysweep.report.verdict import (
    NO_VERDICT,
    describe_seed_average,
    format_baseline_warning,
    format_gain,
    format_verdict,
)
from raysweep.storage.checkpoints import SplitOutputs, read_outputs
from raysweep.storage.records import REFERENCE_GROUP, TrialRecord
from raysweep.storage.summary import BaselineScores, BestTrial, Headline, HeldOutSplit, RunSummary, ScalingGain
from raysweep.storage.writer import RunWriter
from raysweep.sweep.selection import Selection
from raysweep.tasks.interface import LoadedTask


def build_summary(
    writer: RunWriter,
    task: LoadedTask[Any],
    selection: Selection,
    test_outputs: Mapping[str, SplitOutputs],
    *,
    is_finished: bool,
) -> RunSummary:
    """`test_outputs` is keyed by checkpoint key. If it is empty, the summary uses validation scores."""
    objective, best, winner = writer.objective, selection.best, selection.winner
    split: HeldOutSplit = "test" if test_outputs else "validation"
    test_metrics = {key: task.compute_metrics(outputs) for key, outputs in test_outputs.items()}
    groups, example_count = task.summary.test_groups if test_outputs else None, task.summary.sizes.get(split)

    def list_scores(records: Sequence[TrialRecord]) -> list[float]:
        if not test_outputs:
            return [record.get_score(objective) for record in records]
        return [test_metrics[record.checkpoint_key][objective.metric] for record in records]

    def build_sample(records: Sequence[TrialRecord]) -> ScoreSample:
        if not test_outputs:
            # The effective sample size of a class-averaged metric is smaller than that of the split.
            is_mean = objective.metric not in CLASS_AVERAGED_METRICS
            return ScoreSample(seed_scores=list_scores(records), example_count=example_count if is_mean else None)
        return task.build_score_sample([test_outputs[r.checkpoint_key] for r in records], objective, groups)

    def build_candidate_sample(result: CandidateResult) -> ScoreSample:
        return replace(build_sample(result.tested_records), is_last_seed_selected=result.reused_record is not None)

    exported_key = selection.exported_key
    winner_sample = headline_sample = build_candidate_sample(winner) if winner else build_sample([best])
    if task.can_profile and not task.has_test_split and (stored := read_outputs(writer.store, exported_key)):
        # Only the headline uses the validation outputs. They were used for selection, so a gain has no interval.
        headline_sample = replace(task.build_score_sample([stored], objective), seed_scores=winner_sample.seed_scores)
    if example_count is None and winner_sample.example_count:
        example_count = int(winner_sample.example_count)
    low, high = compute_score_interval(headline_sample, objective) or (None, None)
    scores = summarize_scores(winner_sample.seed_scores)
    headline = Headline(**asdict(scores), split=split, low=low, high=high, example_count=example_count)

    tuning_gain = scaling_gain = None
    model_selection = writer.metadata.progress.selection
    if defaults := selection.find_result("defaults"):
        defaults_sample = winner_sample if defaults is winner else build_candidate_sample(defaults)
        if winner and winner.candidate.kind == "finalist":
            tuning_gain = compute_gain(winner_sample, defaults_sample, objective)
        if initial_defaults := selection.find_result("initial_defaults"):
            gain = compute_gain(defaults_sample, build_candidate_sample(initial_defaults), objective)
            sentence = f"Apart from tuning, more depth or epochs gave {format_gain(gain, objective, split)}."
            scaling_gain = ScalingGain(**asdict(gain), sentence=sentence)
    if tuning_gain:
        verdict = format_verdict(tuning_gain, objective, split)
    elif is_finished and model_selection and len(writer.records) == 1:
        verdict = describe_untuned_probe(model_selection, writer.metadata.data.sizes)
    else:
        has_defaults = bool(writer.metadata.experiment.defaults) or not writer.metadata.experiment.space
        verdict = _describe_missing_gain(selection, split, is_finished=is_finished, has_defaults=has_defaults)
    if tuning_gain and task.scoring_digest and winner_sample.example_scores is None:
        verdict += " For an interval, return one score per example from the test function."
    backbone_gain = None
    backbone_sentence = describe_probe_gain(model_selection, objective) if model_selection else None
    reference = [r for r in writer.get_group_records(REFERENCE_GROUP) if r.checkpoint_key in test_outputs]
    untuned = selection.find_result("initial_defaults") or defaults
    if model_selection and reference and untuned and untuned.candidate.epochs == reference[0].max_epochs:
        backbone_gain = compute_gain(build_candidate_sample(untuned), build_sample(reference), objective)
        backbone_sentence = (
            f"With the defaults, the backbone {model_selection.winner} gave "
            f"{format_gain(backbone_gain, objective, split)} over {model_selection.reference}."
        )

    baselines = task.score_baselines() if is_finished else _select_validation_scores(task.score_baselines())
    baseline_samples = {
        name: task.build_score_sample([SplitOutputs(outputs, test_outputs[exported_key].targets)], objective, groups)
        if test_outputs
        else ScoreSample(seed_scores=[baselines[name][split][objective.metric]])
        for name, outputs in task.predict_compared_baselines(split).items()
    }
    comparison = format_baseline_comparison(winner_sample, baseline_samples, objective, split)
    baseline_warning = format_baseline_warning(headline, baselines, objective)
    tested = selection.tested_results if test_outputs else []
    average = selection.average
    exported = BestTrial(
        trial=best.trial,
        config=best.display_config,
        epochs=best.max_epochs if task.can_profile else best.epochs,  # A user's loop decides its own length.
        seed=best.seed,
        validation=average.validation if average else best.get_best_metrics(objective),
        test=test_metrics.get(exported_key),
        is_probe=best.is_probe,
        averaged_trials=average.trials if average else [],
    )
    sentences = [verdict, describe_seed_average(exported, objective), backbone_sentence, baseline_warning, comparison]
    return RunSummary(
        metric=objective.metric,
        mode=objective.mode,
        finished=is_finished,
        verdict=" ".join(filter(None, sentences)),
        headline=headline,
        gain=tuning_gain if test_outputs else None,
        scaling_gain=scaling_gain,
        backbone_gain=backbone_gain,
        best=exported,
        winner=winner.candidate.label if winner else None,
        confirmation=[
            result.build_summary(objective, list_scores(result.tested_records) if result in tested else ())
            for result in selection.results
        ],
        baselines=baselines,
        seconds=writer.get_elapsed_seconds(),
        request=writer.metadata.request,
    )


def _select_validation_scores(baselines: BaselineScores) -> BaselineScores:
    return {name: {"validation": splits["validation"]} for name, splits in baselines.items() if "validation" in splits}


def _describe_missing_gain(selection: Selection, split: HeldOutSplit, *, is_finished: bool, has_defaults: bool) -> str:
    if not is_finished:
        return "The run was interrupted, so this is only the best trial so far, and its score is optimistic."
    if selection.best.is_probe:
        reason = "Tuning did not beat the linear probe on validation, so the probe is exported"
    elif not has_defaults:
        reason = "The searched hyperparameters have no defaults, so there is no baseline to compare with"
    elif (winner := selection.winner) is None:
        reason = "Without confirmation on new seeds, it is unknown whether tuning helped"
    elif winner.candidate.kind != "finalist":
        finding = "Tuning gave no measurable gain" if split == "test" else NO_VERDICT
        reason = f"{finding}: the defaults had the best mean validation score"
    else:
        reason = "The defaults diverged or failed on every new seed, so the gain cannot be measured"
    return f"{reason}." if split == "test" else f"{reason}. Validation was {SELECTION_NOTE}, so it is optimistic."
