"""Building the metadata that describes one invocation of a run."""

import os
import shlex
from dataclasses import asdict, fields, replace
from importlib.metadata import version
from typing import Any

from raysweep.config.domains import Scalar, serialize_domain
from raysweep.config.experiment import Experiment
from raysweep.config.options import Options
from raysweep.config.settings import get_field_values
from raysweep.config.size import SweepSize
from raysweep.config.version import VERSION
from raysweep.data.cache import compute_digest
from raysweep.storage.metadata import ExperimentMetadata, RunMetadata, RunProgress
from raysweep.storage.reader import read_run
from raysweep.storage.store import Store
from raysweep.tasks.interface import LoadedTask

LIBRARIES = ("ray", "torch", "torchvision", "transformers", "hyperopt", "scikit-learn", "numpy")


def build_metadata(
    experiment: Experiment[Any], options: Options, task: LoadedTask[Any], *, target: str | None, start_time: float
) -> RunMetadata:
    """`target` is the experiment's name or file, or None if it was passed as an object."""
    space, objective = experiment.search_space, experiment.objective
    resolved = ExperimentMetadata(
        name=experiment.name,
        task_type=type(experiment.task).__name__,
        task_settings={
            name: value for name, value in get_field_values(experiment.task).items() if isinstance(value, Scalar)
        },
        data=experiment.data,
        metric=objective.metric,
        mode=objective.mode,
        space=space.domains,
        fixed={name: value for name, value in space.base.items() if name not in space.domains},
        defaults=experiment.baseline_values or {},
        searcher=experiment.searcher,
        budget_seconds=options.budget_seconds,
    )
    request = [
        asdict(SweepSize.from_experiment(experiment)),
        options.budget_seconds,
        experiment.searcher,
        {name: serialize_domain(domain) for name, domain in space.domains.items()},
        sorted(experiment.pinned),
        sorted(options.explicit_sizes),
        *filter(None, [task.scoring_digest]),
    ]
    return RunMetadata(
        experiment=resolved,
        seed=options.seed,
        data=task.summary,
        command=format_command(options, target),
        versions={"raysweep": VERSION} | {name: version(name) for name in LIBRARIES},
        identity=_build_identity(experiment, resolved, task, options.seed),
        input_digests=dict(task.input_digests),
        scoring_digest=task.scoring_digest,
        request=compute_digest(request),
        progress=RunProgress(start_time=start_time),
    )


def _build_identity(
    experiment: Experiment[Any], resolved: ExperimentMetadata, task: LoadedTask[Any], seed: int
) -> dict[str, Any]:
    """The keys are input to the digest in the default directory's name. Renaming one would orphan existing runs."""
    settings = dict(resolved.task_settings)
    # `model_name` covers the checkpoint's content, and the data's fingerprint covers the splits that `group` gives.
    # It also covers the targets that `problem_type` gives. No trial depends on `compare_baselines`.
    for name in ("checkpoint", "group", "problem_type", "compare_baselines"):
        settings.pop(name, None)
    return {
        "the task": resolved.task_type,
        "the data": task.summary.fingerprint,
        "the model": task.model_name,
        "the seed": seed,
        "the metric": f"{resolved.metric} ({resolved.mode})",
        "epochs": f"{experiment.epochs:g}",
        "pruning": experiment.prune,
        "patience": experiment.patience,
        **settings,
        **dict.fromkeys(resolved.space, "searched"),
        **resolved.fixed,
        **{
            f"the default {name}": value
            for name, value in resolved.defaults.items()
            if resolved.fixed.get(name, ...) != value
        },
    }


def keep_stored_metric(experiment: Experiment[Any], options: Options, task: LoadedTask[Any]) -> Experiment[Any]:
    """If the run in `options.out` optimizes accuracy on the same classes, keep that although they are imbalanced."""
    if experiment.metric is None and options.out and task.summary.classes:
        run = read_run(Store.from_location(options.out))
        if run and (run.objective.metric, run.metadata.data.fingerprint) == ("accuracy", task.summary.fingerprint):
            return replace(experiment, metric="accuracy")
    return experiment


def get_default_directory(metadata: RunMetadata, warm_start: str | os.PathLike[str] | None = None) -> str:
    """Return an output directory that is unique to the run's identity, so that the same command resumes it."""
    earlier_run = warm_start and os.path.normpath(warm_start)
    digest = compute_digest(*filter(None, [metadata.identity, metadata.input_digests, earlier_run]))
    return f"runs/{metadata.experiment.name}-{digest[:6]}"


def format_command(options: Options, target: str | None) -> str:
    """Return the command that reproduces the sweep, without the output directory and the cluster address."""
    arguments = {
        field.name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for field in fields(options)
        if field.name not in ("out", "address", "dry_run")
        and (value := getattr(options, field.name)) not in (field.default, {})
    }
    if target is None or callable(options.metric):
        keywords = [f"{name}={getattr(value, '__name__', None) or repr(value)}" for name, value in arguments.items()]
        return f"raysweep.run({', '.join(['experiment' if target is None else repr(target), *keywords])})"
    tokens = ["raysweep", "run", target]
    for name, value in arguments.items():
        if name == "set":
            texts = [f"{key}={item}" for key, item in value.items()]
        else:
            unit = "s" if name == "budget" and not isinstance(value, str) else ""
            texts = [(f"{value:g}" if isinstance(value, float) else str(value)) + unit]
        tokens += [token for text in texts for token in (f"--{name.replace('_', '-')}", text)]
    return shlex.join(tokens)
