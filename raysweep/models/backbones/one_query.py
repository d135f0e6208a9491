"""Exact multi-head attention for a single query, without projecting the other tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class KeyValueWeights(NamedTuple):
    """The key bias is omitted: it is equal for every token, so it cancels in the softmax."""

    key_weight: Tensor
    value_weight: Tensor
    value_bias: Tensor | None


class _ValueProjection(torch.autograd.Function):
    """Maps [batch, heads, width] to [batch, heads, head width].

    The backward pass of `bmm` would compute one of its gradients transposed, which is several times slower on a CPU.
    """

    @staticmethod
    def forward(context: Any, pooled: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(pooled, weight)
        return torch.bmm(weight, pooled.permute(1, 2, 0)).permute(2, 0, 1).contiguous()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (pooled, weight), gradient = context.saved_tensors, gradient.transpose(0, 1).contiguous()
        return torch.bmm(gradient, weight).transpose(0, 1), torch.bmm(gradient.mT, pooled.transpose(0, 1))


def attend_with_one_query(
    query: Tensor, tokens: Tensor, norm: nn.LayerNorm, weights: KeyValueWeights, *, head_count: int, dropout: float
) -> Tensor:
    """Return the concatenated heads' outputs for the scaled `query` of shape [batch or 1, width] over `norm(tokens)`.

    With one query, the key weights can be folded into that query and the value weights applied after
    pooling, so no other token is multiplied by a weight matrix. The layer norm's scale and shift are folded
    in too, so the cached tokens need no gradient.
    """
    width, device_type = tokens.shape[-1], tokens.device.type
    if tokens.dtype == torch.float16 and not torch.is_autocast_enabled(device_type):
        tokens = tokens.float()
    standardized = functional.layer_norm(tokens, (width,), eps=norm.eps)
    if torch.is_autocast_enabled(device_type):
        standardized = standardized.to(torch.get_autocast_dtype(device_type))

    query = query.unflatten(1, (head_count, -1)).transpose(0, 1)
    folded_query = torch.bmm(query, weights.key_weight.view(head_count, -1, width)).transpose(0, 1) * norm.weight
    scores = torch.bmm(folded_query.expand(len(tokens), -1, -1), standardized.transpose(1, 2))
    probabilities = functional.dropout(scores.float().softmax(-1), dropout)
    probability_sum = probabilities.sum(-1, keepdim=True)  # 1, except under dropout.
    pooled = torch.bmm(probabilities, standardized) * norm.weight + probability_sum * norm.bias
    value_weight = weights.value_weight.view(head_count, -1, width).to(standardized.dtype)
    values: Tensor = _ValueProjection.apply(pooled.to(standardized.dtype), value_weight)
    if weights.value_bias is not None:
        values = values + probability_sum * weights.value_bias.view(head_count, -1)
    return values.flatten(1)


def attend_from_class_token(attention: Any, norm: nn.LayerNorm, tokens: Tensor) -> Tensor:
    """Return `attention(norm(tokens))` for the first token only, for the attention of transformers' ViT family."""
    values = attend_with_one_query(
        attention.q_proj(norm(tokens[:, 0].float())) * attention.scaling,
        tokens,
        norm,
        KeyValueWeights(attention.k_proj.weight, attention.v_proj.weight, attention.v_proj.bias),
        head_count=attention.num_attention_heads,
        dropout=attention.attention_dropout if attention.training else 0.0,
    )
    output: Tensor = attention.o_proj(values)
    return output
