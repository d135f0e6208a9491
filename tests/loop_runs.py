"""Running a trial of a user's loop in this process, without Ray."""

from contextlib import ExitStack
from types import SimpleNamespace

from tiny import load_task

from raysweep.config.options import Options
from raysweep.data.device_cache import CPU
from raysweep.storage.store import Store
from raysweep.tasks.loop.function import build_function_experiment
from raysweep.tasks.loop.runner import LoopRunner
from raysweep.training.trial_runner import TrialSettings
from raysweep.tuning.compat import install_tune_session
from raysweep.tuning.loop_trainable import TuneSession

CHECKPOINT_KEY = "0007-0123abcd"


def make_experiment(function, space=None, *, metric="score", mode="max", epochs=None, **fields):
    options = Options(metric=metric, mode=mode, epochs=epochs)
    experiment, options = build_function_experiment(function, {"space": space or {"x": 1}, **fields}, options)
    return options.apply_to(experiment)


def run_trial(experiment, directory, *, pause_epoch=None):
    """Return the reports of one segment of the experiment's default configuration, which ends at `pause_epoch`."""
    config = experiment.search_space.build_config(experiment.default_values)
    settings = TrialSettings(
        objective=experiment.objective,
        rungs=(1.0,),
        patience=experiment.patience,
        store=Store.from_location(directory),
        is_length_explicit=experiment.is_length_explicit,
        overridden_epochs=experiment.epochs if experiment.search_space.epochs_field else None,
    )
    runner = LoopRunner(
        load_task(experiment.task, experiment.data, config),
        config,
        settings,
        trial_id=7,
        key=CHECKPOINT_KEY,
        epochs=experiment.search_space.get_epochs(experiment.default_values, experiment.epochs),
        seed=0,
        device=CPU,
        directory=directory / f"workspace-{pause_epoch}",
    )
    trainable = SimpleNamespace(trial_name="trial", trial_resources=None, config={"raysweep": {"stage": "search"}})
    with ExitStack() as stack:
        install_tune_session(stack, TuneSession(runner.trial, trainable))
        stack.callback(runner.stop_loop)
        reports = [runner.run_until_report()]
        while "outcome" not in reports[-1] and reports[-1]["epochs"] != pause_epoch:
            reports.append(runner.run_until_report())
        if pause_epoch:
            runner.save_state()
    return reports


def list_scores(reports, metric="score"):
    return [(report["epochs"], report["metrics"][metric]) for report in reports if "metrics" in report]
