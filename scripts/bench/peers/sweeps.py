"""Run one peer's sweep: search, score the test split, and write `model/` and `evaluations.json`.

    python -m peers.sweeps NAME DATA OUT TRIALS EPOCHS

Each peer searches the space of vit_snacks from its defaults. It runs one trial per core, or with Ray on GPUs, four
trials per GPU, whose data loaders share all the cores.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from peers import hf_trainer
from raysweep.config.domains import Choice
from raysweep.experiments.vit_snacks import experiment

DOMAINS = experiment.search_space.domains
DEFAULTS = {name: experiment.default_values[name] for name in DOMAINS}
REDUCTION_FACTOR = 4
STARTUP_TRIALS = 4
TRIALS_PER_GPU = 4

SweepResult = tuple[Any, list[dict[str, float]]]


@dataclass(frozen=True)
class SweepJob:
    data: Path
    temp_directory: Path
    trials: int
    epochs: int

    @property
    def classes(self) -> list[str]:
        return hf_trainer.load_dataset(self.data / "train").classes

    def train_trial(
        self,
        config: dict[str, Any],
        should_continue: Callable[[int, float], bool],
        *,
        frozen: bool,
        loader_worker_count: int = 0,
    ) -> None:
        callback = hf_trainer.EvaluationRecorder(self.temp_directory, should_continue)
        hf_trainer.train_model(
            config,
            self.data,
            frozen=frozen,
            epochs=self.epochs,
            loader_worker_count=loader_worker_count,
            callback=callback,
        )


def run_ray_tune(job: SweepJob, *, frozen: bool) -> SweepResult:
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.hyperopt import HyperOptSearch

    from raysweep.tuning.runtime import ray_session

    def report_epoch(epoch: int, accuracy: float) -> bool:
        tune.report({"epoch": epoch, "accuracy": accuracy})
        return True

    def convert_domain(domain: Any) -> Any:
        if isinstance(domain, Choice):
            return tune.choice(domain.values)
        bounds = domain.low, domain.high
        return tune.loguniform(*bounds) if domain.log else tune.quniform(*bounds, domain.step)

    core_count, gpu_count = os.cpu_count() or 1, torch.cuda.device_count()
    slot_count = min(TRIALS_PER_GPU * gpu_count or core_count, core_count)
    resources = {"cpu": core_count // slot_count, "gpu": 1 / TRIALS_PER_GPU if gpu_count else 0}
    loader_worker_count = core_count // slot_count if gpu_count else 0

    def run_trial(config: dict[str, Any]) -> None:
        job.train_trial(config, report_epoch, frozen=frozen, loader_worker_count=loader_worker_count)

    with ray_session():  # Starts faster than ray.init(), and uses loopback only.
        results = tune.Tuner(
            tune.with_resources(run_trial, resources),
            param_space={name: convert_domain(domain) for name, domain in DOMAINS.items()},
            tune_config=tune.TuneConfig(
                metric="accuracy",
                mode="max",
                num_samples=job.trials,
                max_concurrent_trials=slot_count,
                reuse_actors=frozen or gpu_count > 0,
                scheduler=ASHAScheduler(time_attr="epoch", max_t=job.epochs, reduction_factor=REDUCTION_FACTOR),
                search_alg=HyperOptSearch(
                    points_to_evaluate=[DEFAULTS], n_initial_points=STARTUP_TRIALS, random_state_seed=0
                ),
            ),
            run_config=tune.RunConfig(storage_path=str(job.temp_directory / "tune"), verbose=0),
        ).fit()
    if results.errors:
        raise results.errors[0]
    return hf_trainer.load_best_model(job.temp_directory, job.classes)


def _load_study(job: SweepJob, seed: int) -> Any:
    import optuna
    from optuna.storages import JournalStorage, journal

    return optuna.create_study(
        study_name="sweep",
        direction="maximize",
        load_if_exists=True,
        storage=JournalStorage(journal.JournalFileBackend(str(job.temp_directory / "study.log"))),
        sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=STARTUP_TRIALS),
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=REDUCTION_FACTOR),
    )


def _run_optuna_trial(job: SweepJob, number: int) -> None:
    import optuna

    def run_objective(trial: optuna.Trial) -> float:
        scores = []

        def report_epoch(epoch: int, accuracy: float) -> bool:
            scores.append(accuracy)
            trial.report(accuracy, epoch)
            return not trial.should_prune()

        config = {
            name: trial.suggest_categorical(name, domain.values)
            if isinstance(domain, Choice)
            else trial.suggest_float(name, domain.low, domain.high, log=domain.log, step=domain.step)
            for name, domain in DOMAINS.items()
        }
        job.train_trial(config, report_epoch, frozen=True)
        if len(scores) < job.epochs:
            raise optuna.TrialPruned
        return max(scores)

    torch.set_num_threads(1)
    _load_study(job, seed=number).optimize(run_objective, n_trials=1)


def run_optuna(job: SweepJob) -> SweepResult:
    _load_study(job, seed=0).enqueue_trial(DEFAULTS)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        list(pool.map(partial(_run_optuna_trial, job), range(job.trials)))
    return hf_trainer.load_best_model(job.temp_directory, job.classes)


def run_logistic_regression(job: SweepJob) -> SweepResult:
    from peers.probe import fit_linear_probe

    train, validation = (hf_trainer.load_dataset(job.data / split) for split in ("train", "validation"))
    train.transform = hf_trainer.RESIZE_TRANSFORM
    model = hf_trainer.create_model(job.classes)
    head, model.classifier = model.classifier, torch.nn.Identity()
    start_time = time.time()
    train_tokens = hf_trainer.compute_logits(model, train).numpy()
    train_end_time = time.time()
    validation_tokens = hf_trainer.compute_logits(model, validation).numpy()
    probe = fit_linear_probe((train_tokens, train.labels), (validation_tokens, validation.labels))
    head.load_state_dict({"weight": torch.tensor(probe.coef_), "bias": torch.tensor(probe.intercept_)})
    model.classifier = head
    evaluation = {
        "time": time.time(),
        "accuracy": probe.score(validation_tokens, validation.labels),
        "train_seconds": train_end_time - start_time,
        "validation_seconds": time.time() - train_end_time,
    }
    return model, [evaluation]


PEER_SWEEPS: dict[str, Callable[[SweepJob], SweepResult]] = {
    "ray-all": partial(run_ray_tune, frozen=False),
    "ray-frozen": partial(run_ray_tune, frozen=True),
    "optuna-frozen": run_optuna,
    "logistic": run_logistic_regression,
}


def main(name: str, data: str, output_directory: str, trials: str, epochs: str) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        model, evaluations = PEER_SWEEPS[name](SweepJob(Path(data), Path(temp_directory), int(trials), int(epochs)))
    test = hf_trainer.load_dataset(Path(data, "test"))
    predictions = hf_trainer.compute_logits(model, test).argmax(1).numpy()
    print(f"{name}: test accuracy {(predictions == test.labels).mean():.2%}")
    model.save_pretrained(Path(output_directory, "model"))
    Path(output_directory, "evaluations.json").write_text(json.dumps(evaluations))


if __name__ == "__main__":
    main(*sys.argv[1:])
