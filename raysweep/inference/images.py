"""Predictions of an exported image model."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from warnings import warn

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from raysweep.config.errors import SweepError
from raysweep.data.host_limits import count_usable_cpus
from raysweep.data.images.decode import Resize, make_square_resize
from raysweep.inference.exported_model import ExportedModel
from raysweep.inference.image_inputs import ImageInput, iter_images, load_pixels
from raysweep.models.precision import get_autocast_dtype, make_autocast
from raysweep.models.resnet import ResNet
from raysweep.models.serialization import SETTINGS_FILE, WEIGHTS_FILE
from raysweep.report.formatting import escape_surrogates, format_count, format_list

MAX_BATCH_PIXELS = {"cpu": 8 * 224 * 224, "cuda": 64 * 224 * 224}
MAX_BATCH_SIZE = 256

PendingBatch = list[tuple[str, Future[np.ndarray]]]
"""The name and the future pixels of each image."""


class ImageNetwork(NamedTuple):
    resize: Resize
    compute_outputs: Callable[[Tensor], Tensor]
    """Takes uint8 images of shape [batch, height, width, 3]."""


def load_resnet(exported: ExportedModel) -> ResNet:
    model = ResNet(depth=exported.settings["depth"], class_count=exported.spec.output_width)
    try:
        model.load_state_dict(load_file(exported.directory / WEIGHTS_FILE))
    except RuntimeError as error:
        raise SweepError(f"{exported.directory / WEIGHTS_FILE} doesn't match the model in {SETTINGS_FILE}.") from error
    return model.eval()


def load_transformers_model(exported: ExportedModel) -> tuple[Any, Any]:
    """Return the `Backbone` and the transformers classifier."""
    # Importing transformers takes seconds, and other model kinds do not need it.
    from raysweep.models.backbones.preprocessing import load_preprocessing
    from raysweep.models.backbones.registry import load_backbone

    return load_backbone(str(exported.directory), load_preprocessing(str(exported.directory), None))


def _load_network(exported: ExportedModel, device: torch.device, dtype: torch.dtype | None) -> ImageNetwork:
    if exported.kind == "resnet":
        return ImageNetwork(make_square_resize(exported.settings["image_size"]), load_resnet(exported).to(device))
    # Running all blocks but the last as a trunk is faster than the unmodified model.
    backbone, model = load_transformers_model(exported)
    depth = backbone.count_frozen_blocks(trainable_blocks=1)
    last_layers = backbone.build_trainable_model(model, frozen_blocks=depth, keep_tokens=None).to(device).eval()
    trunk = backbone.build_trunk(model, device, dtype) if depth else None

    def compute_outputs(pixels: Tensor) -> Tensor:
        inputs = backbone.preprocessing.normalize_pixels(pixels.permute(0, 3, 1, 2))
        outputs: Tensor = last_layers(trunk(inputs, [depth])[0] if trunk else inputs)
        return outputs

    return ImageNetwork(backbone.preprocessing.make_resize(), compute_outputs)


class ImageModel:
    def __init__(self, exported: ExportedModel, device: torch.device, batch_size: int | None) -> None:
        self.exported, self.device = exported, device
        self.dtype = get_autocast_dtype(exported.settings["precision"], device)
        self.resize, self.compute_outputs = _load_network(exported, device, self.dtype)
        fitting_count = MAX_BATCH_PIXELS[device.type] // (self.resize.height * self.resize.width)
        self.batch_size = batch_size or min(max(fitting_count, 1), MAX_BATCH_SIZE)

    def predict_rows(self, inputs: Any) -> tuple[list[str], np.ndarray]:
        """A file is named by its path, and an image in memory by its row number."""
        names: list[str] = []
        errors: list[str] = []
        results: dict[int, np.ndarray] = {}
        with ThreadPoolExecutor(count_usable_cpus()) as executor:
            for batch in self._iter_batches(inputs, executor):
                pixels = {}
                for row, (name, future) in enumerate(batch, len(names)):
                    names.append(name)
                    try:
                        pixels[row] = future.result()
                    except (SweepError, OSError) as error:
                        errors.append(f"{name} ({error})")
                if pixels:
                    results |= zip(pixels, self._predict_batch(np.stack(list(pixels.values()))), strict=True)
        if errors and not results:
            raise SweepError(f"Can't read {format_count(len(errors), 'image')}: {format_list(errors)}.")
        if errors:
            count_text = format_count(len(errors), "unreadable image")
            warn(f"Left the prediction empty for {count_text}: {format_list(errors)}.", stacklevel=3)
        class_count = len(self.exported.spec.classes)
        values = np.full((len(names), class_count) if class_count else len(names), np.nan)
        for row, result in results.items():
            values[row] = result
        return names, values

    def _iter_batches(self, inputs: Any, executor: ThreadPoolExecutor) -> Iterator[PendingBatch]:
        """Submit each batch before yielding the previous one, so that decoding overlaps with the forward pass."""
        submitted = (self._submit_image(row, image, executor) for row, image in enumerate(iter_images(inputs)))
        batch = list(islice(submitted, self.batch_size))
        while batch:
            next_batch = list(islice(submitted, self.batch_size))
            yield batch
            batch = next_batch

    def _submit_image(
        self, row: int, image: ImageInput, executor: ThreadPoolExecutor
    ) -> tuple[str, Future[np.ndarray]]:
        future = executor.submit(load_pixels, image, self.resize, self.exported.settings.get("intensity_range"))
        if isinstance(image, Path):
            return escape_surrogates(str(image)), future
        # An iterator may close or overwrite its image when it is advanced, and PIL's lazy loading isn't thread-safe.
        future.exception()
        return str(row), future

    def _predict_batch(self, pixels: np.ndarray) -> np.ndarray:
        with torch.no_grad(), make_autocast(self.device, self.dtype):
            outputs = self.compute_outputs(torch.from_numpy(pixels).to(self.device))
        return self.exported.convert_outputs(outputs.cpu().double()).numpy()
