"""The load step."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from raysweep.config.experiment import Experiment
from raysweep.config.options import Options
from raysweep.sweep.reporter import Reporter

if TYPE_CHECKING:
    from raysweep.tasks.interface import LoadedTask


def load_task(
    experiment: Experiment[Any], options: Options, reporter: Reporter, *, target: str | None
) -> tuple[Experiment[Any], "LoadedTask[Any]"]:
    """Return the experiment, adapted to its data, and its loaded task.

    A run that a built-in experiment started with another default model keeps that model.
    """
    field = experiment.task.model_field
    is_default_model = field and target == experiment.name and field not in options.set
    for model, locations in (_find_earlier_models(experiment, options) if is_default_model else {}).items():
        from raysweep.sweep.run_metadata import build_metadata, get_default_directory

        earlier, task = _load_and_adapt(experiment.with_settings({str(field): model}), options, reporter)
        if (
            options.out
            or get_default_directory(build_metadata(earlier, options, task, target=target, start_time=0)) in locations
        ):
            reporter.print_line(f"This run started with {field}={model}, which it keeps.")
            return earlier, task
    return _load_and_adapt(experiment, options, reporter)


def _load_and_adapt(
    experiment: Experiment[Any], options: Options, reporter: Reporter
) -> tuple[Experiment[Any], "LoadedTask[Any]"]:
    if experiment.data and (downloads := experiment.task.describe_downloads()):
        reporter.print_line(downloads)
    defaults = experiment.search_space.build_config(experiment.default_values)
    task = experiment.task.load(
        experiment.data, defaults=defaults, seed=options.seed, progress=reporter.update_progress
    )
    from raysweep.storage.reader import read_metadata
    from raysweep.storage.store import Store
    from raysweep.sweep.run_metadata import build_metadata, get_default_directory, keep_stored_metric

    experiment = keep_stored_metric(experiment, options, task)
    if earlier_task := task.build_format_1_task():
        earlier = earlier_task.adapt_experiment(experiment)
        metadata = build_metadata(earlier, options, earlier_task, target=None, start_time=0)
        stored = read_metadata(Store.from_location(options.out or get_default_directory(metadata)))
        if stored and stored.identity["the model"] == earlier_task.model_name:
            reporter.print_line("This run keeps training the layers that raysweep 0.1.0 selected.")
            return earlier, earlier_task
    return task.adapt_experiment(experiment), task


def _find_earlier_models(experiment: Experiment[Any], options: Options) -> dict[str, list[str]]:
    """Return the locations of the runs that this command may continue, by their model, if that was another default."""
    from raysweep.storage.reader import read_metadata
    from raysweep.storage.store import Store

    field = str(experiment.task.model_field)
    locations_by_model: dict[str, list[str]] = {}
    for location in [options.out] if options.out else Path("runs").glob(f"{experiment.name}-*"):
        if (metadata := read_metadata(Store.from_location(location))) is None:
            continue
        stored = metadata.experiment
        model = stored.task_settings.get(field)
        was_default = (
            metadata.command.split()[:3] == ["raysweep", "run", experiment.name] and f"{field}=" not in metadata.command
        )
        was_default = was_default and stored.name == experiment.name and model != getattr(experiment.task, field)
        if model and was_default and (options.out or (stored.data, metadata.seed) == (experiment.data, options.seed)):
            locations_by_model.setdefault(model, []).append(str(location))
    return locations_by_model
