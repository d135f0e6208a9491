"""The pipeline of a run: load, select, plan, prepare, search, refine, deepen, confirm, export, report.

Each step does only the work that the trial records lack, so resuming a run is running the pipeline again. A
signal or the budget's deadline raises KeyboardInterrupt, but only inside `shutdown.allow_interrupts()`.
"""

import os
from contextlib import ExitStack, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from raysweep.config.discovery import find_experiment
from raysweep.config.experiment import Experiment
from raysweep.config.imports import pause_garbage_collection
from raysweep.config.options import Options
from raysweep.sweep.deadline import BudgetDeadline
from raysweep.sweep.loading import load_task
from raysweep.sweep.reporter import Reporter
from raysweep.sweep.shutdown import ShutdownController

if TYPE_CHECKING:
    from raysweep.report.run import Run
    from raysweep.sweep.planning.forecast import Forecast


def run_pipeline(
    source: Experiment[Any] | str | os.PathLike[str],
    options: Options,
    reporter: Reporter,
    shutdown: ShutdownController,
    *,
    start_time: float,
) -> "Run | Forecast":
    """Run or resume the experiment `source`. With `options.dry_run`, return its forecast instead."""
    target = None if isinstance(source, Experiment) else os.fspath(source)
    deadline = BudgetDeadline(shutdown, None if options.dry_run else options.budget_seconds)

    with ExitStack() as stack:
        # Load, while the workers start.
        ray_stack = stack.enter_context(ExitStack())
        with deadline.limit_loading(start_time), shutdown.allow_interrupts():
            experiment = options.apply_to(
                source if isinstance(source, Experiment) else find_experiment(os.fspath(source))
            )
            with pause_garbage_collection():
                from raysweep.tuning.early_start import enter_ray_session, start_early_workers
            early_workers = start_early_workers(ray_stack, experiment, options)
            experiment, task = load_task(experiment, options, reporter, target=target)
        reporter.print_data_summary(task.summary)
        if description := task.describe_training(experiment.search_space.build_config(experiment.default_values)):
            reporter.print_line(description)

        # These imports take seconds, so they follow the validation of the options and the data.
        with pause_garbage_collection():
            from raysweep.report.html import write_report
            from raysweep.report.html.refresh import refresh_report
            from raysweep.report.run import Run
            from raysweep.storage.store import Store
            from raysweep.storage.writer import open_run_writer
            from raysweep.sweep import finalize
            from raysweep.sweep.confirmation import Confirmation
            from raysweep.sweep.model_selector import ModelSelector
            from raysweep.sweep.planning.cost_estimator import CostEstimator
            from raysweep.sweep.planning.forecast import build_forecast, plan_first_depth_step
            from raysweep.sweep.planning.planner import BudgetTooSmallError
            from raysweep.sweep.planning.run_plan import plan_run
            from raysweep.sweep.reference_run import score_reference, train_reference
            from raysweep.sweep.run_metadata import build_metadata, get_default_directory
            from raysweep.sweep.scoring_workers import select_scoring_workers
            from raysweep.sweep.seed_averaging import select_seed_average
            from raysweep.sweep.stage_runner import StageRunner
            from raysweep.sweep.stages import SweepStages
            from raysweep.sweep.warm_start import attach_warm_start
            from raysweep.tuning.code_upload import share_user_code
            from raysweep.tuning.resources import create_worker_pool

        # Open the run directory.
        metadata = build_metadata(experiment, options, task, target=target, start_time=start_time)
        location = options.out or get_default_directory(metadata, options.warm_start)
        writer = stack.enter_context(open_run_writer(Store.from_location(location), metadata, dry_run=options.dry_run))
        attach_warm_start(writer, options.warm_start)
        if not options.dry_run and writer.read_final_summary():
            reporter.print_line("This run is already finished. Raise --trials or --budget to extend it.")
            write_report(writer)  # A kill after the export leaves the previous report, or none.
            reporter.print_result(writer)
            return Run.from_location(location)
        if writer.records:
            finished_count = sum(record.is_finished for record in writer.records)
            reporter.print_line(f"Resuming from {finished_count} finished trials in {writer.location}.")
            deadline.limit_training(writer.time_origin)

        selector = ModelSelector(experiment, task, options, writer, reporter, deadline)
        try:
            with shutdown.allow_interrupts():
                stack.enter_context(share_user_code(task, experiment.search_space))
                stack.enter_context(ray_stack.pop_all())  # Ray stops before the run directory is unlocked.
                enter_ray_session(stack, experiment, options)
                pool = stack.enter_context(
                    create_worker_pool(experiment, task, options, writer.store, reporter.print_line, early_workers)
                )
                if not options.dry_run:
                    pool.start_workers(experiment.trials)

                # Select a pretrained model, and fit its linear probe.
                if options.dry_run:
                    experiment, task = selector.prepare_expected_model()
                elif selector.is_required:
                    experiment, task = selector.run(pool)
                    if pool.resources.gpus and selector.allows_sweep and selector.has_changed_model:
                        pool.worker_group.kill_workers()  # Each trial's share of a GPU depends on the model.
                        pool = stack.enter_context(
                            create_worker_pool(experiment, task, options, writer.store, reporter.print_line)
                        )

                # Plan. If no sweep fits in the budget, the probe is the result.
                planner = depth_step = forecast = None
                with suppress(BudgetTooSmallError) if selector.can_replace_sweep else nullcontext():
                    if selector.allows_sweep:
                        planner = plan_run(experiment, options, CostEstimator(experiment, task, pool), writer, reporter)
                        depth_step = plan_first_depth_step(planner)
                        forecast = build_forecast(planner, depth_step)
                if options.dry_run:
                    forecast = selector.extend_forecast(forecast, pool)
                    reporter.print_line(str(forecast))
                    return forecast
                if forecast:
                    reporter.print_line(str(forecast))
                    progress = writer.metadata.progress
                    progress.forecast_seconds = progress.forecast_seconds or forecast.seconds
                elif not selector.is_required:
                    experiment, task = selector.run(pool)
                writer.save_metadata()
                deadline.limit_training(writer.time_origin)

                runner = StageRunner(experiment=experiment, task=task, pool=pool, writer=writer, reporter=reporter)
                with finalize.write_tables_on_error(writer), refresh_report(writer):
                    if planner:
                        # Prepare. One pass over the data serves the defaults and the expected depth step.
                        defaults = experiment.default_values
                        runner.prepare_configs([defaults, *([defaults | depth_step.step.depth] if depth_step else [])])
                        train_reference(selector, runner, planner)

                        # Search, refine, deepen and confirm.
                        stages = SweepStages(runner, planner)
                        best = stages.run_search()
                        if planner.size.refine_trials:
                            best = stages.run_refine(best)
                        if planner.can_deepen:
                            best = stages.run_depth_steps(best)
                            stages.search_remaining_budget(best)
                        Confirmation(runner, planner).run()

                    # Average the winner's seeds, and score.
                    selection = finalize.select_exportable_model(runner)
                    deadline.limit_scoring(writer.time_origin)
                    model_count = len(selection.tested_records) if task.has_test_split else 1
                    is_local = options.address is None and task.can_profile  # A loop's code runs only on workers.
                    with select_scoring_workers(pool, model_count, is_local=is_local) as workers:
                        selection = select_seed_average(runner, selection, workers)
                        test_outputs = finalize.score_held_out_split(runner, selection, workers)
                    test_outputs |= score_reference(selector, runner)
        except KeyboardInterrupt:
            # Saving needs no worker, and precedes Ray's shutdown, which blocks if the signal has stopped a cluster.
            is_expired = deadline.is_expired
            if not options.dry_run:
                finalize.save_stopped_run(*selector.get_selected(), writer, reporter, deadline if is_expired else None)
            if not is_expired:
                raise
        else:
            # Export and report.
            with finalize.write_tables_on_error(writer):
                summary = finalize.export_selection(experiment, task, writer, selection, test_outputs, is_finished=True)
            finalize.delete_unneeded_weights(writer, selection)
            finalize.write_result_files(writer, summary)
        reporter.print_result(writer)
    return Run.from_location(location)
