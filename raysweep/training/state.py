"""Training state as safetensors, which can be read without unpickling."""

import json
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from raysweep.models.serialization import Weights

_LAYOUT_KEY = "layout"
_TEMPERATURE_KEY = ".temperature"
"""No key of a `state_dict` starts with a dot."""


def serialize_state(state: Any) -> bytes:
    """Serialize nested dicts and lists of scalars and tensors."""
    tensors: dict[str, Tensor] = {}

    def encode_value(value: Any) -> Any:
        if isinstance(value, Tensor):
            name = str(len(tensors))
            tensors[name] = value.detach().cpu().contiguous()
            return {"tensor": name}
        if isinstance(value, dict):
            return {"items": [[key, encode_value(item)] for key, item in value.items()]}
        return [encode_value(item) for item in value] if isinstance(value, list | tuple) else value

    layout = json.dumps(encode_value(state)).encode()
    return safetensors.torch.save(tensors | {_LAYOUT_KEY: torch.frombuffer(bytearray(layout), dtype=torch.uint8)})


def deserialize_state(content: bytes) -> Any:
    tensors = safetensors.torch.load(content)

    def decode_value(value: Any) -> Any:
        if isinstance(value, dict) and "tensor" in value:
            return tensors[value["tensor"]]
        if isinstance(value, dict):
            return {key: decode_value(item) for key, item in value["items"]}
        return [decode_value(item) for item in value] if isinstance(value, list) else value

    return decode_value(json.loads(tensors[_LAYOUT_KEY].numpy().tobytes()))


def attach_temperature(weights: Weights, temperature: float) -> dict[str, Any]:
    """Return the content of a completed trial's weights file."""
    return weights if temperature == 1 else {**weights, _TEMPERATURE_KEY: temperature}


def deserialize_weights(content: bytes) -> tuple[Weights, float]:
    """Return the uncalibrated weights in a completed trial's weights file, and their temperature."""
    weights = deserialize_state(content)
    return weights, weights.pop(_TEMPERATURE_KEY, 1.0)


def restore_layout(saved: Tensor, parameter: Tensor) -> Tensor:
    """Copy a deserialized tensor, which is contiguous and on the CPU, to the strides and device of `parameter`."""
    return torch.empty_like(parameter).copy_(saved)
