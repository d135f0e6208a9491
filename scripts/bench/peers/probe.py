"""Logistic regression on a frozen ViT's class tokens. To score it on a whole dataset, from raysweep's trunk cache:

cd scripts/bench && python -m peers.probe DIRECTORY
"""

import sys
from typing import Any

from sklearn.linear_model import LogisticRegression

C_VALUES = (0.01, 0.1, 1.0, 10.0, 100.0)


def fit_linear_probe(train: tuple[Any, Any], validation: tuple[Any, Any]) -> LogisticRegression:
    """Return the fit whose regularization parameter C has the best validation accuracy."""
    fits = (LogisticRegression(C=c_value, max_iter=1000).fit(*train) for c_value in C_VALUES)
    return max(fits, key=lambda fit: fit.score(*validation))


def main(data: str) -> None:
    from raysweep import ViTConfig, ViTTask
    from raysweep.config.progress import ignore_progress
    from raysweep.data.device_cache import CPU
    from raysweep.training.trainer import predict_split
    from raysweep.training.workers import InProcessWorkers

    config = ViTConfig(keep_tokens=1.0)
    task = ViTTask().load(data, defaults=config, seed=0, progress=ignore_progress)
    task.prepare_shared_data([config], InProcessWorkers(), ignore_progress)
    model = task.build_model(config)
    model.forward = model.compute_features
    splits = {split: predict_split(task, config, model, split, CPU) for split in task.summary.sizes}
    fit = fit_linear_probe(splits.pop("train"), splits["validation"])
    print(f"C = {fit.C:g}:", ", ".join(f"{split} {fit.score(*pair):.2%}" for split, pair in splits.items()))


if __name__ == "__main__":
    main(sys.argv[1])
