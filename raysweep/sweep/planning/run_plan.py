"""Planning one invocation of a new or resumed run."""

from dataclasses import replace
from statistics import fmean
from typing import Any

from raysweep.config.experiment import Experiment
from raysweep.config.options import Options
from raysweep.config.size import SweepSize
from raysweep.report.formatting import format_duration
from raysweep.storage.records import SEARCH_GROUP
from raysweep.storage.writer import RunWriter, make_mismatch_error
from raysweep.sweep.planning.cost_estimator import CostEstimator
from raysweep.sweep.planning.planner import BudgetPlanner
from raysweep.sweep.reporter import Reporter


def plan_run(
    experiment: Experiment[Any], options: Options, costs: CostEstimator, writer: RunWriter, reporter: Reporter
) -> BudgetPlanner:
    """Return a planner with the stored size if the request is unchanged, and otherwise with a newly fitted size."""
    requested, fixed_fields = SweepSize.from_experiment(experiment), set(options.explicit_sizes)
    if experiment.search_space.epochs_field:
        # The lengths are the user's, so a budget must not scale them. Their mean determines the rungs and estimates.
        stage = writer.metadata.progress.find_stage(SEARCH_GROUP)
        mean_epochs = float(f"{fmean(experiment.search_space.list_epochs(requested.epochs)):.3g}")
        requested = replace(requested, epochs=stage.epochs if stage else mean_epochs)
        fixed_fields.add("epochs")
    elif search_records := writer.get_group_records(SEARCH_GROUP):
        epochs = search_records[0].max_epochs
        if options.epochs not in (None, epochs):
            raise make_mismatch_error(writer.store, [f"epochs was {epochs:g}, now {options.epochs:g}"])
        requested = replace(requested, epochs=epochs)
        fixed_fields.add("epochs")
    planner = BudgetPlanner(
        experiment,
        costs,
        writer.records,
        budget_seconds=options.budget_seconds,
        fixed_fields=fixed_fields,
        clock=writer.get_elapsed_seconds,
    )
    is_full_grid = experiment.searcher == "grid" and options.trials is None
    trial_count = planner.max_trial_count if is_full_grid else min(requested.trials, planner.max_trial_count)
    requested = replace(requested, trials=trial_count)

    progress = writer.metadata.progress
    if progress.size and progress.planned_request == writer.metadata.request:
        planner.size = progress.size
        return planner
    planner.fit_size(requested)
    progress.size, progress.planned_request, progress.notes = planner.size, writer.metadata.request, []
    if changes := planner.size.describe_changes(requested):
        budget = options.budget_seconds
        limit = "about an hour" if budget is None else f"the budget of {format_duration(budget)}"
        progress.notes.append(f"To fit {limit}, changed {changes}.")
        reporter.print_line(progress.notes[0])
    return planner
