"""An attention implementation for transformers that is faster in bfloat16 training on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

IMPLEMENTATION_NAME = "raysweep"


def _compute_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if not (mask is None and module.training and query.device.type == "cpu" and query.dtype == torch.bfloat16):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    # In this case PyTorch's fused kernel takes over twice as long as two matrix products, mostly in its backward pass.
    weights = ((query * options["scaling"]) @ key.transpose(2, 3)).softmax(-1)
    return (functional.dropout(weights, options["dropout"]) @ value).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION_NAME, _compute_attention)


def enable_fast_attention(model: nn.Module) -> None:
    """Modify the `config` of the attention modules in `model`. It must not be shared with another model."""
    for module in model.modules():
        if hasattr(module, "q_proj") and hasattr(module, "config"):
            module.config._attn_implementation = IMPLEMENTATION_NAME  # type: ignore[union-attr]
