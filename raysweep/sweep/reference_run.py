"""The defaults with the published pretrained model, against which the gain from the selection is measured."""

from dataclasses import replace

from raysweep.config.errors import ComputationError
from raysweep.report.model_selection import describe_skipped_model
from raysweep.search.candidates import list_confirmation_seeds
from raysweep.search.stage import Proposal, Stage
from raysweep.storage.checkpoints import SplitOutputs, get_outputs_name
from raysweep.storage.records import REFERENCE_GROUP
from raysweep.sweep.finalize import predict_checkpoints
from raysweep.sweep.model_selector import ModelSelector
from raysweep.sweep.planning.planner import BudgetPlanner
from raysweep.sweep.stage_runner import StageRunner

MAX_REFERENCE_SHARE = 0.25
"""The maximum share of the remaining time. The reference also gets no time that the planned sweep needs."""


def train_reference(selector: ModelSelector, runner: StageRunner, planner: BudgetPlanner) -> None:
    """Train the reference on the confirmation's seeds, if it was started before or if there is time."""
    writer, size = runner.writer, planner.size
    stage = writer.metadata.progress.find_stage(REFERENCE_GROUP)
    if stage.completed_request if stage else not _is_affordable(selector, runner, planner):
        return
    try:
        runner = _make_reference_runner(selector, runner)
    except ComputationError as error:
        entry = selector.state.get_entry(str(selector.state.reference))
        entry.skip_reason = f"Its trunk pass for the reference trials failed: {error}"
        writer.save_metadata()
        runner.reporter.print_line(describe_skipped_model(entry))
        return
    space, values = runner.experiment.search_space, runner.experiment.default_values
    seeds = list_confirmation_seeds(writer.metadata.seed, size.seeds)
    epochs = space.get_epochs(values, size.epochs)
    required = [Proposal(values=values, origin="defaults", seed=seed, epochs=epochs) for seed in seeds]
    runner.run_stage(Stage(group=REFERENCE_GROUP, space=space, epochs=epochs, required=required))


def score_reference(selector: ModelSelector, runner: StageRunner) -> dict[str, SplitOutputs]:
    """Return the test outputs of the reference's completed trials, by checkpoint key."""
    store = runner.writer.store
    records = [record for record in runner.writer.get_group_records(REFERENCE_GROUP) if record.status == "completed"]
    if not records:
        return {}
    unscored = [record for record in records if not store.has_entry(get_outputs_name(record.checkpoint_key))]
    if lost := [record for record in unscored if runner.task.needs_retraining(store, record.checkpoint_key)]:
        records = [record for record in records if record not in lost]
    if len(unscored) > len(lost):
        runner = _make_reference_runner(selector, runner)
    return predict_checkpoints(runner, {r.checkpoint_key: r.config for r in records}, "test", runner.pool)


def _is_affordable(selector: ModelSelector, runner: StageRunner, planner: BudgetPlanner) -> bool:
    state, size, sizes = selector.state, planner.size, selector.sizes
    if state.reference is None or state.reference == state.winner or "test" not in sizes or not size.seeds:
        return False
    entry = state.get_entry(state.reference)
    if entry.latency_seconds is None or entry.skip_reason:
        return False
    durations = planner.costs.durations
    space, defaults = runner.experiment.search_space, runner.experiment.default_values
    trial_seconds = planner.costs.estimate_cost(defaults).estimate_trial(space.get_epochs(defaults, size.epochs))
    seconds = entry.latency_seconds * sum(sizes.values()) / durations.slot_count
    seconds += durations.estimate_makespan([trial_seconds] * size.seeds)
    surplus = planner.remaining_seconds - planner.estimator.estimate_remaining(size).total
    return seconds <= min(MAX_REFERENCE_SHARE * planner.remaining_seconds, surplus)


def _make_reference_runner(selector: ModelSelector, runner: StageRunner) -> StageRunner:
    assert selector.state.reference is not None
    experiment, task = selector.prepare_model(selector.state.reference)
    runner = replace(runner, experiment=experiment, task=task)
    runner.prepare_configs([experiment.default_values])
    return runner
