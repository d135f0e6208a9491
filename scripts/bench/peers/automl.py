"""AutoGluon MultiModal on a directory of images. It runs in its own environment, and imports nothing from raysweep.

python -m peers.automl DATA OUTPUT_DIRECTORY PRESET SECONDS
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd
from autogluon.multimodal import MultiModalPredictor
from autogluon.multimodal.utils.presets import get_presets


def list_images(directory: Path) -> pd.DataFrame:
    files = sorted(directory.glob("*/*.jpg"))
    return pd.DataFrame({"image": [str(file) for file in files], "label": [file.parent.name for file in files]})


def main(data: Path, output_directory: Path, preset: str, seconds: int) -> None:
    train, validation, test = (list_images(data / split) for split in ("train", "validation", "test"))
    start_time = time.time()
    predictor = MultiModalPredictor(label="label", presets=preset, path=str(output_directory / "model"))
    predictor.fit(train, tuning_data=validation, time_limit=seconds)
    result = {
        "seconds": time.time() - start_time,
        "backbone": get_presets("default", preset)[0]["model.timm_image.checkpoint_name"],
        "correct": (predictor.predict(test[["image"]]) == test["label"]).tolist(),
    }
    (output_directory / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
