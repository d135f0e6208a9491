"""The PyTorch module, example inputs and input description from which each kind of model is converted to ONNX."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from raysweep.data.device_cache import CPU
from raysweep.data.tables.encoding import NO_CATEGORY, Feature, list_code_offsets
from raysweep.inference.exported_model import ExportedModel
from raysweep.inference.images import load_resnet, load_transformers_model
from raysweep.inference.tables import TableModel

Inputs = dict[str, Tensor]

RESIZE_SETTINGS = (
    *("image_processor_type", "do_resize", "size", "resample", "do_center_crop", "crop_size", "crop_pct"),
    *("input_size", "interpolation", "crop_mode"),
)


class InferenceGraph(NamedTuple):
    module: nn.Module
    """Computes float32 probabilities or, for regression, values."""
    sample_inputs: Callable[[int], Inputs]
    """Returns a synthetic batch of the given size, by input name."""
    preprocessing: dict[str, Any]
    """Describes the steps that precede the graph."""


class _ConvertedOutputs(nn.Module):
    def __init__(self, network: nn.Module, exported: ExportedModel) -> None:
        super().__init__()
        self.network, self.exported = network, exported

    def forward(self, *inputs: Tensor) -> Tensor:
        outputs = self.exported.convert_outputs(self.network(*inputs))
        return outputs if self.exported.spec.is_regression else outputs.float()


class _NormalizedInputs(nn.Module):
    """Gives a transformers classifier the input of `ResNet`: uint8 [batch, height, width, 3]."""

    def __init__(self, model: nn.Module, normalize_pixels: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.normalize_pixels = model, normalize_pixels

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.model(pixel_values=self.normalize_pixels(pixels.permute(0, 3, 1, 2))).logits
        return logits


def build_inference_graph(exported: ExportedModel) -> InferenceGraph:
    graph = _build_table_graph(exported) if exported.kind == "tabular" else _build_image_graph(exported)
    return graph._replace(module=_ConvertedOutputs(graph.module, exported).eval())


def _build_image_graph(exported: ExportedModel) -> InferenceGraph:
    network: nn.Module
    if exported.kind == "resnet":
        network, height = load_resnet(exported), exported.settings["image_size"]
        width, steps = height, {"size": {"height": height, "width": height}, "resample": Image.Resampling.BILINEAR}
    else:
        backbone, model = load_transformers_model(exported)
        _disable_fused_attention(model)
        network = _NormalizedInputs(model, backbone.preprocessing.normalize_pixels)
        resize = backbone.preprocessing.make_resize()
        height, width, steps = resize.height, resize.width, _describe_resize(backbone.preprocessing.processor)
    preprocessing = {"height": height, "width": width, "resize": steps}
    if intensity_range := exported.settings.get("intensity_range"):
        preprocessing["intensity_range"] = intensity_range
    return InferenceGraph(network, partial(_sample_pixels, height, width), preprocessing)


def _disable_fused_attention(model: Any) -> None:
    """The exporter's decomposition of fused attention has other strides, on which views such as Swin's fail."""
    if model.config._attn_implementation == "sdpa":
        model.set_attn_implementation("eager")
    for module in model.modules():
        if getattr(module, "fused_attn", False):  # timm's setting.
            module.fused_attn = False


def _describe_resize(processor: Any) -> dict[str, Any]:
    """Return the image processor's settings without those of the normalization, which is in the graph."""
    settings = json.loads(processor.to_json_string())
    settings |= settings.pop("data_config", {})  # timm's settings.
    return {key: value for key, value in settings.items() if key in RESIZE_SETTINGS}


def _sample_pixels(height: int, width: int, batch_size: int) -> Inputs:
    """Return smooth color fields with noise. Noise alone would give every image nearly the same output."""
    generator = torch.Generator().manual_seed(batch_size)
    colors = functional.interpolate(
        torch.rand(batch_size, 3, 3, 3, generator=generator), (height, width), mode="bilinear"
    )
    pixels = 224 * colors + 31 * torch.rand(colors.shape, generator=generator)
    return {"pixels": pixels.permute(0, 2, 3, 1).to(torch.uint8).contiguous()}


def _build_table_graph(exported: ExportedModel) -> InferenceGraph:
    model = TableModel(exported, CPU, None)
    descriptions = _describe_features(model.features)

    def sample_rows(batch_size: int) -> Inputs:
        generator = np.random.default_rng(batch_size)
        numbers = generator.normal(size=(batch_size, len(descriptions))).astype(np.float32)
        codes = [generator.choice([NO_CATEGORY, *feature["codes"].values()], batch_size) for feature in descriptions]
        return {"numbers": torch.from_numpy(numbers), "codes": torch.from_numpy(np.stack(codes, 1)).long()}

    return InferenceGraph(model.network, sample_rows, {"features": descriptions})


def _describe_features(features: list[Feature]) -> list[dict[str, Any]]:
    descriptions = []
    for feature, code_offset in zip(features, list_code_offsets(features), strict=True):
        codes = {category: code for code, category in enumerate(feature.categories, code_offset)}
        description: dict[str, Any] = {"name": feature.column.name, "kind": feature.column.kind, "codes": codes}
        if feature.column.kind == "category":
            description["is_case_sensitive"] = feature.column.is_case_sensitive
        else:
            description |= {"mean": feature.mean, "scale": feature.scale, "clip_range": feature.clip_range}
        descriptions.append(description)
    return descriptions
