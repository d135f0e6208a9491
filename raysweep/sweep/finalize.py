"""The end of a finished or interrupted run: test scores, the exported model and the result files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from raysweep.config.errors import SweepError
from raysweep.config.experiment import Experiment
from raysweep.config.space import Values
from raysweep.inference.export import export_model
from raysweep.report.dataframes import write_trials_csv
from raysweep.report.html import write_report
from raysweep.storage.checkpoints import (
    SplitOutputs,
    delete_checkpoints_except,
    get_model_name,
    get_outputs_name,
    get_weights_name,
    read_outputs,
    write_outputs,
)
from raysweep.storage.reader import ERROR_ANALYSIS_FILE, METADATA_FILE
from raysweep.storage.records import TrialRecord, exclude_confirmation, rank_completed
from raysweep.storage.store import Store
from raysweep.storage.summary import RunSummary
from raysweep.storage.writer import RunWriter
from raysweep.sweep.deadline import BudgetDeadline
from raysweep.sweep.reporter import Reporter
from raysweep.sweep.selection import Selection, select_model, select_searched_model
from raysweep.sweep.stage_runner import StageRunner
from raysweep.sweep.summary import build_summary
from raysweep.tasks.interface import LoadedTask, SavedTrial
from raysweep.training.workers import Workers


def select_exportable_model(runner: StageRunner) -> Selection:
    """Select the model, retraining trials whose weights were deleted. On a GPU, that can change the selection."""
    while selection := select_model(runner.writer):
        runner.prepare_configs([record.config for record in selection.tested_records if not record.is_probe])
        records = _find_trials_to_retrain(runner.task, runner.writer.store, selection)
        if not records:
            return selection
        runner.retrain_trials(records)
    raise SweepError("The best trial diverged or failed when it was retrained. Rerun the command to resume.")


def score_held_out_split(runner: StageRunner, selection: Selection, workers: Workers) -> dict[str, SplitOutputs]:
    """Write the error analysis of the exported model, and return the test outputs by checkpoint key, if any."""
    task, store = runner.task, runner.writer.store
    split = "test" if task.has_test_split else "validation"
    configs = {record.checkpoint_key: record.config for record in selection.tested_records if split == "test"}
    outputs = predict_checkpoints(runner, configs | {selection.exported_key: selection.best.config}, split, workers)
    if outputs:
        store.write_json(ERROR_ANALYSIS_FILE, task.analyze_errors(split, outputs[selection.exported_key]))
    return outputs if split == "test" else {}


def predict_checkpoints(
    runner: StageRunner, configs: Mapping[str, Values], split: str, workers: Workers
) -> dict[str, SplitOutputs]:
    """Return the outputs on `split`, and store those that had to be computed. Both mappings are by checkpoint key."""
    store, space = runner.writer.store, runner.experiment.search_space
    outputs = {key: stored for key in configs if (stored := read_outputs(store, key)) is not None}
    trials = [SavedTrial(space.build_config(configs[key]), store, key) for key in configs if key not in outputs]
    for trial, computed in zip(trials, runner.task.predict_trials(trials, split, workers), strict=False):
        write_outputs(store, trial.checkpoint_key, computed)
        outputs[trial.checkpoint_key] = computed
    return outputs


def export_selection(
    experiment: Experiment[Any],
    task: LoadedTask[Any],
    writer: RunWriter,
    selection: Selection,
    test_outputs: dict[str, SplitOutputs],
    *,
    is_finished: bool,
) -> RunSummary:
    """Replace model/ and summary.json with those of the selected model, and return the summary."""
    summary = build_summary(writer, task, selection, test_outputs, is_finished=is_finished)
    config = experiment.search_space.build_config(selection.best.config)
    export_model(task, SavedTrial(config, writer.store, selection.exported_key), writer.metadata, summary)
    return summary


def save_stopped_run(
    experiment: Experiment[Any],
    task: LoadedTask[Any],
    writer: RunWriter,
    reporter: Reporter,
    expired_deadline: BudgetDeadline | None,
) -> None:
    """Write the tables, the report and the best model so far, after a signal or at `expired_deadline`."""
    writer.reload_records()  # Discards a change that was interrupted before it was saved.
    progress = writer.metadata.progress
    if expired_deadline is None:
        reporter.print_line("Interrupted. Saving the tables and the best model so far.")
    elif (note := expired_deadline.describe_expiry("before the run finished")) not in progress.notes:
        progress.notes.append(note)
    if writer.store.has_entry(METADATA_FILE):
        summary = None
        try:
            summary = _export_best_trial(experiment, task, writer)
        finally:
            write_result_files(writer, summary)
    if expired_deadline is None:
        reporter.print_line(f"Rerun the command to resume. The run is in {writer.location}.")
    elif (stored := writer.read_summary()) is None:
        raise SweepError(expired_deadline.describe_expiry("before any trial completed"))
    else:
        result = "that of the last finished run" if stored.finished else "the best so far"
        reporter.print_line(f"{note} The result below is {result}.")


def _export_best_trial(experiment: Experiment[Any], task: LoadedTask[Any], writer: RunWriter) -> RunSummary | None:
    """Export the best trial so far without reading the test split, unless a finished run's model exists."""
    selection, previous = select_searched_model(writer), writer.read_summary()
    if selection is None or (previous and previous.finished) or _find_trials_to_retrain(task, writer.store, selection):
        return None
    return export_selection(experiment, task, writer, selection, {}, is_finished=False)


@contextmanager
def write_tables_on_error(writer: RunWriter) -> Iterator[None]:
    try:
        yield
    except SweepError:
        writer.reload_records()
        write_result_files(writer, None)
        raise


def delete_unneeded_weights(writer: RunWriter, selection: Selection) -> None:
    """Keep what an extension of the run is likely to need: the best weights and all test outputs."""
    records = [selection.best, *rank_completed(exclude_confirmation(writer.records), writer.objective)[:1]]
    records += [record for record in writer.records if record.is_probe]
    weights = [get_model_name(record) for record in records]
    outputs = [get_outputs_name(record.checkpoint_key) for record in writer.records]
    if selection.average:
        weights.append(get_weights_name(selection.exported_key))
        outputs.append(get_outputs_name(selection.exported_key))
    delete_checkpoints_except(writer.store, weights + outputs)


def write_result_files(writer: RunWriter, summary: RunSummary | None) -> None:
    write_trials_csv(writer)
    writer.save_metadata()
    if summary is not None:
        writer.save_summary(summary)
    write_report(writer)


def _find_trials_to_retrain(task: LoadedTask[Any], store: Store, selection: Selection) -> list[TrialRecord]:
    """Return the selected trials whose weights are needed but were deleted when the run last finished."""
    has_test = task.has_test_split
    return [
        record
        for record in selection.tested_records
        if (record is selection.best or (has_test and not store.has_entry(get_outputs_name(record.checkpoint_key))))
        and not has_model_files(task, store, record)
    ]


def has_model_files(task: LoadedTask[Any], store: Store, record: TrialRecord) -> bool:
    """Return whether the completed `record` can be scored and exported without retraining it."""
    lacks_loop_files = record.has_files and not store.has_entry(get_model_name(record))
    return not (lacks_loop_files or task.needs_retraining(store, record.checkpoint_key))
