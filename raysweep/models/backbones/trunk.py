"""The trunk: a backbone's frozen embeddings and lower blocks, optimized for inference."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from raysweep.data.device_cache import CPU
from raysweep.models.backbones.int8 import quantize_linear_layers
from raysweep.models.precision import make_autocast


class MlpPaths(NamedTuple):
    """The module paths, within a block, of a linear layer and of the activation function that follows it."""

    linear: str
    activation: str
    gelu_approximation: Literal["none", "tanh"] = "none"


class Trunk:
    """Converts its modules in place. The residual stream stays float32, and matrix products use `dtype`."""

    def __init__(
        self,
        embeddings: nn.Module,
        blocks: Sequence[nn.Module],
        *,
        device: torch.device,
        dtype: torch.dtype | None,
        gelu_paths: MlpPaths | None,
        can_pack_weights: bool,
    ) -> None:
        self.device, self.autocast_dtype = device, None if dtype == torch.int8 else dtype
        self.embeddings = embeddings.to(device)
        self.blocks = [block.to(device) for block in blocks]
        for block in self.blocks:
            if dtype == torch.int8:
                quantize_linear_layers(block)
            elif dtype is not None:
                _convert_linear_layers(
                    block, dtype, pack_weights=can_pack_weights and device == CPU, gelu_paths=gelu_paths
                )

    @torch.no_grad()
    def __call__(self, pixels: Tensor, depths: Sequence[int]) -> list[Tensor]:
        """Return the float16 activations after `depth` blocks, for each of `depths`."""
        outputs: dict[int, Tensor] = {}
        max_value = torch.finfo(torch.float16).max
        with make_autocast(self.device, None):
            hidden = self.embeddings(pixels)
        with make_autocast(self.device, self.autocast_dtype):
            for depth, block in enumerate(self.blocks[: max(depths)], start=1):
                hidden = block(hidden)
                if depth in depths:
                    outputs[depth] = hidden.float().clamp(-max_value, max_value).half().contiguous()
        return [outputs[depth] for depth in depths]


def _convert_linear_layers(
    block: nn.Module, dtype: torch.dtype, *, pack_weights: bool, gelu_paths: MlpPaths | None
) -> None:
    """Cast and pack the weights once. Otherwise autocast casts them, and oneDNN reorders them, for every batch."""
    for path, layer in list(block.named_modules()):
        if isinstance(layer, nn.Linear):
            layer.to(dtype)
            if pack_weights and gelu_paths and path == gelu_paths.linear:
                block.set_submodule(path, PackedLinear(layer, gelu_paths.gelu_approximation))
                block.set_submodule(gelu_paths.activation, nn.Identity(), strict=True)
            elif pack_weights:
                block.set_submodule(path, PackedLinear(layer, None))


class PackedLinear(nn.Module):
    """A linear layer with weights in oneDNN's layout. A fused GELU runs while the output is still in the CPU cache."""

    def __init__(self, layer: nn.Linear, gelu_approximation: str | None) -> None:
        """`gelu_approximation` is that of `nn.GELU`, or None for no activation function."""
        super().__init__()
        self.dtype, self.bias = layer.weight.dtype, layer.bias
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach())
        self.post_op: tuple[str, list[float], str] = (
            ("gelu", [], gelu_approximation) if gelu_approximation else ("none", [], "")
        )

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs.to(self.dtype), self.packed_weight, self.bias, *self.post_op
        )
        return outputs
