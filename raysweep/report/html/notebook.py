"""The display of a run in a notebook. It has no scripts, so it also works in untrusted and exported notebooks."""

from dataclasses import replace

from raysweep.report.html.overview import build_overview_section
from raysweep.report.html.rendering import render_template
from raysweep.report.html.score_tables import build_trials_table
from raysweep.storage.reader import REPORT_FILE, StoredRun
from raysweep.storage.records import exclude_confirmation, rank_trials

MAX_TRIAL_ROWS = 5


def render_notebook_summary(run: StoredRun, *, is_live: bool) -> str:
    best_records = rank_trials(exclude_confirmation(run.records), run.objective)[:MAX_TRIAL_ROWS]
    return render_template(
        "notebook.html",
        experiment_name=run.metadata.experiment.name,
        report_path=f"{run.location.rstrip('/')}/{REPORT_FILE}",
        overview=build_overview_section(run, run.read_final_summary(), is_live=is_live),
        trials_table=build_trials_table(replace(run, records=best_records), None, is_live=is_live),
    )
