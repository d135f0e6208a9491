"""Record learning curves of one of raysweep's experiments, as a task for scripts/bench/replay.py.

    python scripts/bench/record_curves.py EXPERIMENT CURVES_DIR [--data DIRECTORY] [--points 128] [--set KEY=VALUE ...]

Trains Sobol points of the experiment's space in full, on one thread. The length and the warm-up are searched too: from
a half to one and a half times the experiment's epochs, and from 0 to half of a trial. The experiment's defaults are the
first configuration. The tables of all experiments in CURVES_DIR form the family `raysweep`.
"""

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from prepared_task import prepare_task

from raysweep.config.discovery import find_experiment
from raysweep.config.domains import Choice, Domain, Range
from raysweep.search.searchers.designs import sample_sobol_points
from raysweep.training.device import configure_device
from raysweep.training.resources import TrialResources
from raysweep.training.trainer import DivergenceError, Trainer

MIN_EVALUATIONS = 9
"""The number of evaluations of a trial of the experiment's length, unless that has more epochs."""
MAX_WARMUP = 0.5


def describe_domain(domain: Domain, default: Any) -> dict[str, Any]:
    if isinstance(domain, Choice):
        return {"type": "ordinal" if domain.ordered else "categorical", "choices": domain.values, "default": default}
    return {"type": "float", "low": domain.low, "high": domain.high, "log": domain.log, "default": default}


def iter_scores(trainer: Trainer[Any], interval_epochs: float, evaluation_count: int) -> Iterator[float]:
    """Yield the validation score after each interval. NaN ends a diverged trial."""
    try:
        for index in range(1, evaluation_count + 1):
            if (step := trainer.get_step_at_epoch(index * interval_epochs)) > trainer.step:
                trainer.train_until(step, average_weights=True)
                score = trainer.evaluate_model()[1][trainer.objective.metric]
            yield score
    except DivergenceError:
        yield math.nan


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment")
    parser.add_argument("curves", type=Path, metavar="CURVES_DIR")
    parser.add_argument("--data")
    parser.add_argument("--points", type=int, default=128)
    parser.add_argument("--epochs", type=float, help="instead of the experiment's")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args(argv)
    experiment = find_experiment(arguments.experiment).with_settings(dict(text.split("=", 1) for text in arguments.set))
    device = configure_device(TrialResources(cpus=1))
    experiment, task = prepare_task(experiment, arguments.data, device)
    space, objective = experiment.search_space, experiment.objective
    default_warmup = task.get_warmup(space.build_config(experiment.default_values))

    default_epochs = arguments.epochs or experiment.epochs
    default_count = max(round(default_epochs), MIN_EVALUATIONS)
    interval_epochs = default_epochs / default_count
    lengths = Range(default_count // 2, default_count + default_count // 2, step=1)
    domains = space.domains | {"epochs": lengths, "warmup": Range(0, MAX_WARMUP)}
    defaults: dict[str, Any] = experiment.default_values | {"epochs": default_count, "warmup": default_warmup}
    samples: list[dict[str, Any]] = [
        {name: domain.from_unit(position) for (name, domain), position in zip(domains.items(), point, strict=True)}
        for point in sample_sobol_points(len(domains), arguments.points, seed=0)[: arguments.points - 1]
    ]
    rows = []
    for config_id, values in enumerate([{name: defaults[name] for name in domains}, *samples]):
        config = space.build_config(space.complete_values({name: values[name] for name in space.domains}))
        evaluation_count = round(values["epochs"])
        epochs = evaluation_count * interval_epochs
        trainer = Trainer(task, config, objective=objective, epochs=epochs, seed=0, device=device)
        trainer.training_config = replace(trainer.training_config, warmup=values["warmup"])
        for index, score in enumerate(iter_scores(trainer, interval_epochs, evaluation_count), start=1):
            rows.append({"config_id": config_id, **values, "epoch": index, objective.metric: score})
        print(f"{config_id + 1} of {arguments.points}: {objective.metric} {score:.5g}", flush=True)

    directory = arguments.curves / experiment.name / "raysweep"
    directory.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).to_parquet(directory / f"{experiment.name}.parquet")
    description = {
        "metric": objective.metric,
        "mode": objective.mode,
        "hyperparameters": {name: describe_domain(domain, defaults[name]) for name, domain in domains.items()},
        "notes": f"`epoch` and `epochs` count intervals of {interval_epochs:.4g} epochs.",
    }
    (directory / "space.json").write_text(json.dumps(description, indent=1))


if __name__ == "__main__":
    main()
