"""The tables of every metric: one for the trials, and one for the exported model and the baselines."""

from raysweep.config.columns import get_column_name
from raysweep.report.formatting import VALIDATION_LABEL, format_exported_model
from raysweep.report.table import DisplayCell, DisplayRow, DisplayTable, build_metric_cells
from raysweep.report.trials import get_reported_status, get_status_category, list_varying_names
from raysweep.storage.reader import StoredRun
from raysweep.storage.records import TrialRecord
from raysweep.storage.summary import RunSummary


def build_trials_table(run: StoredRun, best_trial: int | None, *, is_live: bool) -> DisplayTable:
    objective, records, has_epochs = run.objective, run.records, not run.is_one_shot
    config_names = list_varying_names([record.display_config for record in records], run.metadata.experiment.space)
    metrics_by_trial = {record.trial: record.get_best_metrics(objective) for record in records}
    reported_names = dict.fromkeys(name for metrics in metrics_by_trial.values() for name in metrics)
    other_metrics = [name for name in reported_names if name != objective.metric]

    def build_row(record: TrialRecord) -> DisplayRow:
        metrics, status = metrics_by_trial[record.trial], get_reported_status(record, is_live=is_live)
        cells = [
            *map(DisplayCell.from_value, (record.trial, record.group.label, status)),
            DisplayCell.from_score(metrics.get(objective.metric), objective),
            *(DisplayCell.from_value(record.display_config.get(name)) for name in config_names),
            DisplayCell.from_value(record.epochs if has_epochs else None),
            DisplayCell.from_seconds(record.seconds),
            *build_metric_cells(metrics, other_metrics),
            *map(DisplayCell.from_value, (record.origin, record.seed, record.error)),
        ]
        return DisplayRow(cells, "winner" if record.trial == best_trial else get_status_category(record))

    config_columns = map(get_column_name, config_names)
    columns = ["trial", "stage", "status", objective.metric, *config_columns, "epochs", "time", *other_metrics]
    return DisplayTable([*columns, "origin", "seed", "error"], list(map(build_row, records))).drop_empty_columns()


def build_model_table(summary: RunSummary) -> DisplayTable:
    best = summary.best
    metric_names = list(dict.fromkeys([summary.metric, *best.validation]))
    entries = [
        (format_exported_model(best), VALIDATION_LABEL, best.validation),
        (format_exported_model(best), "test", best.test),
        *((model, split, metrics) for model, splits in summary.baselines.items() for split, metrics in splits.items()),
    ]
    rows = [
        DisplayRow([DisplayCell(model), DisplayCell(split), *build_metric_cells(metrics, metric_names)])
        for model, split, metrics in entries
        if metrics
    ]
    return DisplayTable(["model", "split", *metric_names], rows)
