"""The comparison of several runs: their results, the settings that differ, and whether their scores are comparable."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from raysweep.config.objective import Objective
from raysweep.config.trial_length import DICT_EPOCHS_NAME
from raysweep.report.formatting import format_assignments, format_list, format_split_sizes
from raysweep.report.run import Run
from raysweep.report.table import DisplayCell, DisplayRow, DisplayTable
from raysweep.report.trials import list_varying_names
from raysweep.storage.records import exclude_confirmation, rank_trials
from raysweep.storage.summary import RunSummary

RESULT_COLUMNS = ["run", "status", "metric", "validation", "test", "95% interval", "seeds", "trials", "time"]
CONFIG_COLUMN = "best configuration"


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """The winner of a finished run, or the best trial so far of an unfinished one."""

    run: Run
    summary: RunSummary | None
    validation_score: float | None
    config: Mapping[str, object]

    @staticmethod
    def from_run(run: Run) -> "RunResult":
        if summary := run.read_final_summary():
            winner = summary.winning_candidate
            scores = winner.validation.scores if winner and winner.validation else []
            score = fmean(scores) if scores else summary.best.validation[summary.metric]
            return RunResult(run=run, summary=summary, validation_score=score, config=summary.best.config)
        ranking = rank_trials(exclude_confirmation(run.records), run.objective)
        if not ranking or ranking[0].has_error:
            return RunResult(run=run, summary=None, validation_score=None, config={})
        score = ranking[0].get_score(run.objective)
        return RunResult(run=run, summary=None, validation_score=score, config=ranking[0].display_config)


def build_results_table(results: Sequence[RunResult]) -> DisplayTable:
    """Return a row per run. A configuration shows the searched values and those that differ between the runs."""
    configs = [result.config for result in results]
    differing_names = list_varying_names([config for config in configs if config])
    rows = []
    for result in results:
        run, summary, objective = result.run, result.summary, result.run.objective
        test = summary.headline if summary and summary.headline.split == "test" else None
        bounds = [bound for bound in (test.low, test.high) if bound is not None] if test else []
        field_names = {name for record in run.records for name in record.config}  # Excludes derived values.
        names = [*run.metadata.experiment.space, *(name for name in differing_names if name in field_names)]
        cells = [
            DisplayCell(run.location),
            DisplayCell("finished" if summary else "running" if run.is_live else "unfinished"),
            DisplayCell(objective.metric),
            DisplayCell.from_score(result.validation_score, objective),
            DisplayCell.from_score(test.mean if test else None, objective),
            DisplayCell(" to ".join(map(objective.format_score, bounds))),
            DisplayCell.from_value(len(summary.headline.scores) if summary else None),
            DisplayCell.from_value(len(exclude_confirmation(run.records))),
            DisplayCell.from_seconds(summary.seconds if summary else run.recorded_seconds),
            DisplayCell(" ".join(format_assignments({name: result.config.get(name) for name in names}))),
        ]
        rows.append(DisplayRow(cells))
    return DisplayTable([*RESULT_COLUMNS, CONFIG_COLUMN], rows).drop_empty_columns()


def build_settings_table(runs: Sequence[Run]) -> DisplayTable:
    """Return a column per run, and a row per setting that differs."""
    settings = [_get_settings(run) for run in runs]
    rows = [
        DisplayRow([DisplayCell(name), *(DisplayCell(values.get(name, "")) for values in settings)])
        for name in list_varying_names(settings)
    ]
    return DisplayTable(["setting", *(run.location for run in runs)], rows)


def _get_settings(run: Run) -> dict[str, str]:
    metadata, experiment, progress = run.metadata, run.metadata.experiment, run.metadata.progress
    has_shared_length = not run.is_one_shot and DICT_EPOCHS_NAME not in experiment.space
    general = {
        "task": experiment.task_type,
        "data": experiment.data,
        "examples": format_split_sizes(metadata.example_counts),
        "objective": _format_objective(run.objective),
        "epochs": f"{progress.size.epochs:g}" if progress.size and has_shared_length else None,
        "searcher": experiment.searcher,
        "seed": metadata.seed,
        "warm start": progress.warm_start and progress.warm_start.location,
    }
    values = general | experiment.task_settings | experiment.fixed | experiment.space
    return {name: str(value) for name, value in values.items() if value not in (None, "")}


def list_comparability_warnings(runs: Sequence[Run]) -> list[str]:
    warnings = []
    if len(groups := _group_runs(runs, lambda run: _format_objective(run.objective))) > 1:
        details = "; ".join(f"{objective} in {locations}" for objective, locations in groups.items())
        warnings.append(f"The scores are not comparable, because the metric differs: {details}.")
    if len(groups := _group_runs(runs, _get_data_digest)) > 1:
        details = "; ".join(f"dataset {index} in {locations}" for index, locations in enumerate(groups.values(), 1))
        has_seed_difference = len({run.metadata.seed for run in runs if run.metadata.data.sizes}) > 1
        warnings.append(
            f"The scores are not comparable, because the data or its splits differ: {details}."
            + (" Splits that raysweep draws depend on --seed." if has_seed_difference else "")
        )
    elif len(groups := _group_runs(runs, _format_held_out_counts)) > 1:
        details = "; ".join(f"{counts} in {locations}" for counts, locations in groups.items())
        warnings.append(f"The scores are from different samples, because of a small --budget: {details}.")
    elif len({_get_code_key(run) for run in runs if not run.metadata.data.sizes}) > 1:
        warnings.append(
            "The runs' code differs. Their scores are comparable only if it computes the same metric on the same data."
        )
    return warnings


def _group_runs(runs: Sequence[Run], get_key: Callable[[Run], Hashable]) -> dict[Hashable, str]:
    """Return the formatted locations of the runs with each key."""
    return {key: format_list([run.location for run in runs if get_key(run) == key]) for key in map(get_key, runs)}


def _get_data_digest(run: Run) -> str:
    """The fingerprint of a run with the user's own loop covers only the path of its data."""
    data = run.metadata.data
    return data.fingerprint if data.sizes else (run.metadata.input_digests or {}).get("--data", data.fingerprint)


def _get_code_key(run: Run) -> Hashable:
    return frozenset((run.metadata.input_digests or {}).items()), run.metadata.scoring_digest


def _format_held_out_counts(run: Run) -> str:
    return format_split_sizes(
        {split: count for split, count in run.metadata.example_counts.items() if split != "train"}
    )


def _format_objective(objective: Objective) -> str:
    return f"{objective.metric} ({objective.mode})"
