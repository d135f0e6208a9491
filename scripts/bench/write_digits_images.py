"""Save scikit-learn's Digits with one directory per class, as an image dataset that differs from photos.

python scripts/bench/write_digits_images.py DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits


def main() -> None:
    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        directory = Path(sys.argv[1], str(label))
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.rint(pixels * 255 / 16).astype(np.uint8)).save(directory / f"{index:04d}.png")


if __name__ == "__main__":
    main()
