"""Measure the test balanced accuracy of the default image sweep on an imbalanced subset of snacks.

    python scripts/bench/imbalance.py SNACKS OUTPUT_DIRECTORY [--raysweep COMMAND] [--seeds 0 1 2] [RUN OPTIONS]

The subset has the first 250 muffin, 25 cake and 8 cookie training images by file name, and all validation and test
images of these classes. `--raysweep` selects another installation to compare with. Finished runs are not repeated.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

CHECKPOINT = "google/vit-base-patch16-224-in21k"
TRAIN_COUNTS = {"muffin": 250, "cake": 25, "cookie": 8}


def write_subset(snacks_directory: Path, data_directory: Path) -> None:
    for split in ("train", "validation", "test"):
        for class_name, train_count in TRAIN_COUNTS.items():
            (class_directory := data_directory / split / class_name).mkdir(parents=True, exist_ok=True)
            files = sorted((snacks_directory / split / class_name).glob("*.jpg"))
            for file in files[:train_count] if split == "train" else files:
                shutil.copyfile(file, class_directory / file.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("snacks_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--raysweep", default=str(Path(sys.executable).with_name("raysweep")))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments, run_options = parser.parse_known_args()
    write_subset(arguments.snacks_directory, data_directory := arguments.output_directory / "data")

    scores = []
    for seed in arguments.seeds:
        run_directory = arguments.output_directory / f"seed-{seed}"
        options = [f"--data={data_directory}", f"--out={run_directory}", f"--seed={seed}", *run_options]
        command = [arguments.raysweep, "run", "vit", *options, "--set", f"checkpoint={CHECKPOINT}"]
        subprocess.run(command, check=True, stdout=sys.stderr)
        analysis = json.loads((run_directory / "mistakes.json").read_text())
        assert analysis["split"] == "test"
        recalls = dict(zip(analysis["classes"], analysis["per_class"]["recall"], strict=True))
        predicted_classes = {analysis["classes"][predicted] for _, predicted, _ in analysis["confusion"]}
        scores.append(fmean(recalls.values()))
        result = {"seed": seed, "balanced_accuracy": scores[-1], "recalls": recalls}
        print(json.dumps(result | {"never_predicted": sorted(recalls.keys() - predicted_classes)}), flush=True)
    print(f"Mean test balanced accuracy of the exported models: {fmean(scores):.2%}")


if __name__ == "__main__":
    main()
