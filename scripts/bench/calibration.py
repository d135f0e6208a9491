"""Measure the calibration of a finished run's winner on its test split, before and after temperature scaling.

python scripts/bench/calibration.py RUN [--data PATH] [--default-epochs N...]

The temperature is fitted on validation, as in a sweep. With a warm cache, no frozen block runs. RUN is only read.
--default-epochs also trains the run's default configuration for each given length, and measures it.
"""

import argparse
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.metrics import log_loss

import raysweep
from raysweep.cli.terminal import Terminal
from raysweep.inference.predictor import select_device
from raysweep.storage.checkpoints import get_weights_name
from raysweep.sweep.task_reloading import reload_task
from raysweep.tasks.interface import SavedTrial
from raysweep.training.state import deserialize_weights
from raysweep.training.trainer import Trainer, predict_split
from raysweep.training.workers import InProcessWorkers

BIN_COUNT = 15
BOOTSTRAP_SAMPLE_COUNT = 2000


def compute_calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Return the expected calibration error of the top class, over confidence bins of equal width."""
    confidences = probabilities.max(1)
    bins = np.minimum((confidences * BIN_COUNT).astype(int), BIN_COUNT - 1)
    return float(np.abs(np.bincount(bins, (probabilities.argmax(1) == labels) - confidences)).sum() / len(labels))


def print_calibration(model_name: str, temperature: float, logits: np.ndarray, labels: np.ndarray) -> None:
    print(f"{model_name}: temperature {temperature:.3f}, {len(labels)} test examples")
    before, after = (softmax(logits.astype(np.float64) / divisor, axis=1) for divisor in (1, temperature))
    for name, probabilities in (("Before", before), ("After", after)):
        accuracy = np.mean(probabilities.argmax(1) == labels)
        print(
            f"  {name}: expected calibration error {compute_calibration_error(probabilities, labels):.2%}, "
            f"cross-entropy {log_loss(labels, probabilities, labels=range(logits.shape[1])):.4f}, "
            f"mean confidence {probabilities.max(1).mean():.2%}, accuracy {accuracy:.2%}"
        )
    changes = [
        compute_calibration_error(after[rows], labels[rows]) - compute_calibration_error(before[rows], labels[rows])
        for rows in np.random.default_rng(0).integers(len(labels), size=(BOOTSTRAP_SAMPLE_COUNT, len(labels)))
    ]
    low, high = 100 * np.percentile(changes, [2.5, 97.5])
    print(f"  Change in the calibration error, 95% bootstrap interval: {low:+.2f} to {high:+.2f} points", flush=True)


def train_trial(trainer: Trainer[Any]) -> None:
    """Train with an evaluation after each epoch, and load the weights of the best one."""
    while trainer.step < trainer.total_steps:
        trainer.train_until(min(trainer.step + trainer.steps_per_epoch, trainer.total_steps), average_weights=True)
        trainer.evaluate_model()
    trainer.model.load_state_dict(trainer.best_weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--data", help="the run's data, if it has moved")
    parser.add_argument("--default-epochs", type=float, nargs="+", default=[], metavar="N")
    arguments = parser.parse_args()
    run = raysweep.load(arguments.run)
    summary = run.read_summary()
    if summary is None or "test" not in run.metadata.data.sizes:
        parser.error("RUN must be finished and have a test split")
    best = next(record for record in run.records if record.trial == summary.best.trial)
    workers = InProcessWorkers(device := select_device(None))
    with Terminal() as terminal:
        task, config = reload_task(run, best.config, terminal, data=arguments.data, source=None)
        defaults = type(config)(**run.metadata.experiment.defaults)
        configs = [config, defaults] if arguments.default_epochs else [config]
        task.prepare_shared_data(configs, workers, terminal.update_progress)
    trials = [SavedTrial(config, run.store, best.checkpoint_key)]
    _, stored_temperature = deserialize_weights(run.store.read_bytes(get_weights_name(best.checkpoint_key)))
    validation, test = (
        (outputs * stored_temperature, targets)
        for split in ("validation", "test")
        for outputs, targets in task.predict_trials(trials, split, workers)
    )
    print_calibration("The winner", task.fit_temperature(*validation), *test)
    for epochs in arguments.default_epochs:
        trainer = Trainer(task, defaults, objective=run.objective, epochs=epochs, seed=best.seed, device=device)
        train_trial(trainer)
        outputs = predict_split(task, defaults, trainer.model, "test", device)
        print_calibration(f"The defaults, {epochs:g} epochs", trainer.best_temperature, *outputs)


if __name__ == "__main__":
    main()
