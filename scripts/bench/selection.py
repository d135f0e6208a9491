"""Replay the backbone selection over sampling seeds, and compare each winner with the best probe on all the data.

    python scripts/bench/selection.py --features DIRECTORY SNACKS BEANS sklearn:digits CIFAR10 [--max-images 5000]

The first invocation embeds each dataset's training and validation images with every candidate, on a GPU if there is
one, and saves the features in DIRECTORY. Later ones read only those. No test image is scored.
"""

import argparse
import math
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from raysweep import ViTConfig, ViTTask, choice
from raysweep.config.progress import ignore_progress
from raysweep.data.images.sources import open_source
from raysweep.data.sampling import order_examples
from raysweep.inference.predictor import select_device
from raysweep.search.halving import build_rung, iter_rungs, list_rung_sizes, select_winner
from raysweep.storage.model_selection import Rung
from raysweep.targets.spec import TargetSpec
from raysweep.tasks.image.catalog import CheckpointCatalog
from raysweep.training.linear_probe import compute_squared_errors, cross_validate_probe, fit_probe, predict_outputs
from raysweep.training.workers import InProcessWorkers

SPLITS = ("train", "validation")


def write_subset(source: str, max_images: int, directory: Path) -> str:
    """Return `source` or, if it has more training images than `max_images`, a directory with a random sample."""
    with open_source(source, ignore_progress) as listing:
        train_rows = [index for index, row in enumerate(listing.rows) if row.split == "train"]
        if len(train_rows) <= max_images:
            return source
        selected_rows = set(np.random.default_rng(0).choice(train_rows, max_images, replace=False).tolist())
        for index, content in enumerate(listing.iter_contents(0)):
            if index in selected_rows:
                path = directory / str(listing.rows[index].label) / f"{index}.jpg"
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)
    return str(directory)


def save_features(source: str, checkpoint: str, path: Path) -> None:
    # A sweep with this setting shares the cached activations, which take up to 0.4 MB per image and candidate.
    config = ViTConfig(trainable_blocks=1)
    task = ViTTask(checkpoint=checkpoint).load(source, defaults=config, seed=0, progress=ignore_progress)
    catalog, counts = CheckpointCatalog(task, seed=0), {split: task.summary.sizes[split] for split in SPLITS}
    arrays = {}
    for index, name in enumerate(catalog.names):
        print(f"Embedding {sum(counts.values()):,} images with {name}", flush=True)
        model = catalog.load_model(name)
        model.compute_features(counts, [], InProcessWorkers(select_device(None)), ignore_progress)
        for split, count in counts.items():
            arrays[f"{split}_{index}"], arrays[f"{split}_targets"] = model.read_examples(split, count)
    np.savez(path, allow_pickle=False, names=np.array(catalog.names), **arrays)


def replay_selection(path: Path, seed_count: int) -> None:
    arrays = dict(np.load(path))
    names, targets = arrays["names"].tolist(), arrays["train_targets"]
    classes = tuple(map(str, range(targets.max() + 1)))
    spec = TargetSpec(problem_type="classification", classes=classes).fit_statistics(targets)
    accuracies = {}
    for index, name in enumerate(names):
        train, validation = ((arrays[f"{split}_{index}"], arrays[f"{split}_targets"]) for split in SPLITS)
        outputs = predict_outputs(spec, fit_probe(spec, train, validation)[0], validation[0])
        accuracies[name] = spec.compute_metrics(outputs, validation[1])["accuracy"]
    best_accuracy = max(accuracies.values())
    standard_error = math.sqrt(best_accuracy * (1 - best_accuracy) / len(arrays["validation_targets"]))

    def select_backbone(seed: int) -> str:
        order = order_examples(len(targets), targets, seed)

        def evaluate_rung(rung_names: Sequence[str], size: int) -> Rung:
            rows, results = order[:size], {}
            for name in rung_names:
                outputs = cross_validate_probe(spec, (arrays[f"train_{names.index(name)}"][rows], targets[rows]))
                metrics = spec.compute_metrics(outputs, targets[rows])
                results[name] = metrics, compute_squared_errors(spec, outputs, targets[rows])
            return build_rung(size, results)

        *_, last_rung = iter_rungs(names, list_rung_sizes(len(names), len(targets), len(classes)), evaluate_rung)
        return select_winner(last_rung)

    win_counts = Counter(map(select_backbone, range(seed_count)))
    close_count = sum(count for name, count in win_counts.items() if accuracies[name] >= best_accuracy - standard_error)
    print(f"{path.stem}: within one standard error ({standard_error:.2%}) of the best in {close_count} of {seed_count}")
    for name, accuracy in accuracies.items():
        print(f"  {name}: validation accuracy {accuracy:.2%} on all the data, selected {win_counts[name]} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="+", metavar="DATA")
    parser.add_argument("--features", type=Path, required=True, metavar="DIRECTORY")
    parser.add_argument("--checkpoints", nargs="+", help="the candidates, instead of those of checkpoint=auto")
    parser.add_argument("--max-images", type=int, default=5000, help="a larger training split is sampled")
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    arguments.features.mkdir(parents=True, exist_ok=True)
    for source in arguments.sources:
        name = re.sub(r"\W", "_", Path(source).name)
        if not (path := arguments.features / f"{name}-{arguments.max_images}.npz").exists():
            with tempfile.TemporaryDirectory() as directory:
                checkpoint = choice(*arguments.checkpoints) if arguments.checkpoints else "auto"
                save_features(write_subset(source, arguments.max_images, Path(directory)), checkpoint, path)
        replay_selection(path, arguments.seeds)


if __name__ == "__main__":
    main()
