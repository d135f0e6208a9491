"""Convert a model to ONNX, and compare ONNX Runtime with the float32 PyTorch model on real images.

python scripts/bench/onnx_agreement.py RUN IMAGE_DIRECTORY [--images 32]
"""

import argparse

import numpy as np
import torch

from raysweep.data.device_cache import CPU
from raysweep.data.images.dataset import list_image_files
from raysweep.inference.exported_model import open_exported_model
from raysweep.inference.image_inputs import load_pixels
from raysweep.inference.images import ImageModel
from raysweep.inference.onnx_export import convert_to_onnx
from raysweep.inference.onnx_graphs import build_inference_graph


def compare_outputs(run: str, image_directory: str, image_count: int) -> str:
    onnx_model = convert_to_onnx(run)
    import onnxruntime  # `convert_to_onnx` has disabled its telemetry.

    with open_exported_model(run) as exported:
        module, image_model = build_inference_graph(exported).module, ImageModel(exported, CPU, None)
    all_files = list_image_files([image_directory])
    files = [all_files[index] for index in np.random.default_rng(0).permutation(len(all_files))[:image_count]]
    intensity_range = exported.settings.get("intensity_range")
    pixels = np.stack([load_pixels(file, image_model.resize, intensity_range) for file in files])
    (actual,) = onnxruntime.InferenceSession(onnx_model.content).run(None, {"pixels": pixels})
    with torch.no_grad():
        expected = module(torch.from_numpy(pixels)).numpy()
    return (
        f"Largest difference of ONNX Runtime on {len(files)} images: {np.abs(actual - expected).max():.1e} from "
        f"PyTorch, {np.abs(actual - image_model.predict_rows(files)[1]).max():.1e} from Predictor"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("image_directory")
    parser.add_argument("--images", type=int, default=32)
    arguments = parser.parse_args()
    print(compare_outputs(arguments.run, arguments.image_directory, arguments.images))


if __name__ == "__main__":
    main()
