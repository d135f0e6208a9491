"""report.html: an offline page, built from the records of a finished or unfinished run."""

from collections.abc import Sequence

from raysweep.report.formatting import SELECTION_NOTE
from raysweep.report.html.backbones import build_backbones_section
from raysweep.report.html.charts import format_hover_label
from raysweep.report.html.effects import build_effects_sections
from raysweep.report.html.error_analysis import build_error_analysis_section
from raysweep.report.html.learning_curves import build_learning_curve_charts
from raysweep.report.html.overview import build_overview_section
from raysweep.report.html.parallel import build_parallel_coordinates_chart
from raysweep.report.html.rendering import render_page
from raysweep.report.html.run_details import build_run_details_section
from raysweep.report.html.score_tables import build_model_table, build_trials_table
from raysweep.report.html.thumbnails import Thumbnail, delete_thumbnails_except, write_thumbnails
from raysweep.report.html.timeline import build_timeline_chart
from raysweep.report.pruning import describe_pruning_savings
from raysweep.storage.reader import ERROR_ANALYSIS_FILE, REPORT_FILE, StoredRun


def write_report(run: StoredRun, *, is_live: bool = False) -> None:
    """Write the page and its images. `is_live` is whether a process is still running the unfinished trials."""
    page, thumbnails = render_report(run, is_live=is_live)
    write_thumbnails(run.store, thumbnails)
    run.store.write_bytes(REPORT_FILE, page)
    delete_thumbnails_except(run.store, thumbnails)


def render_report(run: StoredRun, *, is_live: bool) -> tuple[bytes, Sequence[Thumbnail]]:
    """Return the page and the images that it refers to."""
    summary, has_epochs = run.read_final_summary(), not run.is_one_shot
    # Without a final summary, an existing mistakes.json describes the model of an earlier invocation.
    analysis = run.store.read_json(ERROR_ANALYSIS_FILE) if summary else None
    error_analysis = build_error_analysis_section(analysis) if analysis else None
    page = render_page(
        "report.html",
        experiment_name=run.metadata.experiment.name,
        metric=run.objective.metric,
        selection_note=SELECTION_NOTE,
        overview=build_overview_section(run, summary, is_live=is_live),
        backbones=build_backbones_section(run),
        timeline_chart=build_timeline_chart(run),
        learning_curve_charts=build_learning_curve_charts(run),
        pruning_savings=describe_pruning_savings(run.records),
        parallel_chart=build_parallel_coordinates_chart(run),
        effects_sections=build_effects_sections(run),
        model_table=build_model_table(summary) if summary else None,
        error_analysis=error_analysis,
        trials_table=build_trials_table(run, summary.best.trial if summary else None, is_live=is_live),
        run_details=build_run_details_section(run),
        hover_labels={r.trial: format_hover_label(r, run, is_live=is_live, has_epochs=has_epochs) for r in run.records},
        script_names=["parallel.js", "report.js", *(["reload.js"] if is_live and not summary else [])],
    )
    return page, error_analysis.thumbnails if error_analysis else []
