"""Run a multi-label sweep and a regression sweep on images composed from snacks, and load each model in transformers.

    python scripts/bench/problem_types.py SNACKS OUTPUT_DIRECTORY [--images 600] [--trials 8] [--set NAME=VALUE ...]

A multi-label image is a 2 by 2 collage of up to four classes. A regression image is one photo, whose target is the
angle by which it was rotated. Each split is composed from the same split of snacks.
"""

import argparse
import csv
import random
from collections.abc import Callable
from pathlib import Path

from PIL import Image

import raysweep

CLASSES = ("banana", "carrot", "grape", "hot dog", "popcorn", "strawberry")
SPLIT_FRACTIONS = {"train": 0.6, "validation": 0.2, "test": 0.2}
IMAGE_SIZE = 224
MAX_ANGLE_DEGREES = 40

Composer = Callable[[Path, random.Random], tuple[Image.Image, str]]


def sample_photo(class_directory: Path, generator: random.Random, size: int) -> Image.Image:
    return Image.open(generator.choice(sorted(class_directory.glob("*.jpg")))).convert("RGB").resize((size, size))


def compose_collage(split_directory: Path, generator: random.Random) -> tuple[Image.Image, str]:
    collage, tile_size = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "gray"), IMAGE_SIZE // 2
    names = generator.sample(CLASSES, generator.randint(1, 4))
    for name, tile in zip(names, generator.sample(range(4), len(names)), strict=True):
        position = (tile % 2 * tile_size, tile // 2 * tile_size)
        collage.paste(sample_photo(split_directory / name, generator, tile_size), position)
    return collage, ";".join(names)


def rotate_photo(split_directory: Path, generator: random.Random) -> tuple[Image.Image, str]:
    angle = generator.uniform(0, MAX_ANGLE_DEGREES)
    photo = sample_photo(split_directory / generator.choice(CLASSES), generator, IMAGE_SIZE)
    return photo.rotate(angle), f"{angle:.1f}"


def write_dataset(snacks_directory: Path, data_directory: Path, compose_image: Composer, image_count: int) -> None:
    data_directory.mkdir(parents=True, exist_ok=True)
    generator, rows = random.Random(0), [("file", "label", "split")]
    for split, fraction in SPLIT_FRACTIONS.items():
        for _ in range(round(fraction * image_count)):
            image, label = compose_image(snacks_directory / split, generator)
            image.save(data_directory / (name := f"{len(rows)}.jpg"), quality=90)
            rows.append((name, label, split))
    with (data_directory / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def main() -> None:
    import transformers

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("snacks_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--images", type=int, default=600)
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    arguments = parser.parse_args()
    settings = dict(assignment.split("=", 1) for assignment in arguments.set)
    for name, compose_image in {"multilabel": compose_collage, "regression": rotate_photo}.items():
        data_directory, run_directory = (arguments.output_directory / name / part for part in ("data", "run"))
        write_dataset(arguments.snacks_directory, data_directory, compose_image, arguments.images)
        raysweep.run("vit", data=data_directory, out=run_directory, trials=arguments.trials, set=settings)
        pipeline = transformers.pipeline("image-classification", str(run_directory / "model"))
        last_row = (data_directory / "labels.csv").read_text().splitlines()[-1]
        file = str(data_directory / last_row.split(",")[0])
        print(f"{last_row}\ntransformers: {pipeline(file)}\n{raysweep.predict(run_directory, file).to_string()}")


if __name__ == "__main__":
    main()
