"""Approximate linear layers with 8-bit integer products, for inference on an x86 CPU."""

import math

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

from raysweep.data.device_cache import CPU

MAX_WEIGHT = 63
"""Without VNNI, oneDNN adds pairs of products in 16 bits, which 8-bit weights would saturate."""
MAX_INPUT, ZERO_POINT = 127, 128
MAX_ROTATED_CHANNELS = 64
MIN_SCALE = 1e-12


def supports_int8(device: torch.device) -> bool:
    return device == CPU and torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get("avx2"))


def quantize_linear_layers(block: nn.Module) -> None:
    for path, layer in list(block.named_modules()):
        if isinstance(layer, nn.Linear):
            block.set_submodule(path, Int8Linear(layer))


class Int8Linear(nn.Module):
    """Scales each token and each output channel separately, so an image's output doesn't depend on its batch.

    A few outlier channels would determine a token's scale. So groups of input channels are rotated by a Hadamard
    matrix, which spreads the outliers. The weights are rotated too, which leaves the exact product unchanged.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        size = math.gcd(layer.in_features, MAX_ROTATED_CHANNELS)
        # Without random signs, the first column would concentrate the mean of a group, as after a GELU.
        signs = 2 * torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) - 1
        self.rotation = signs * torch.tensor(hadamard(size), dtype=torch.float32) / math.sqrt(size)
        weight, scales = self._rotate_and_scale(layer.weight.detach(), MAX_WEIGHT)
        self.packed_weight = torch.ops.onednn.qlinear_prepack(weight.round().to(torch.int8), None)
        self.weight_scales, self.weight_zero_points = scales.flatten(), torch.zeros(len(weight), dtype=torch.int64)
        self.bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()

    def _rotate_and_scale(self, values: Tensor, max_value: int) -> tuple[Tensor, Tensor]:
        """Return the rotated rows, each divided by the scale that limits it to `max_value`, and those scales."""
        rows = (values.reshape(-1, len(self.rotation)) @ self.rotation).view(-1, values.shape[-1])
        magnitudes = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
        scales = (magnitudes / max_value).clamp(min=MIN_SCALE)
        return rows.div_(scales), scales

    def forward(self, inputs: Tensor) -> Tensor:
        tokens, scales = self._rotate_and_scale(inputs, MAX_INPUT)
        outputs = torch.ops.onednn.qlinear_pointwise(
            tokens.add_(ZERO_POINT + 0.5).to(torch.uint8),  # The conversion truncates.
            *(1.0, ZERO_POINT),
            *(self.packed_weight, self.weight_scales, self.weight_zero_points),
            None,  # The bias follows the token scales.
            *(1.0, 0, torch.float32),  # The output's scale, zero point and type.
            *("none", [], ""),  # No fused activation function.
        )
        return torch.addcmul(self.bias, outputs, scales, out=outputs).view(*inputs.shape[:-1], -1)
