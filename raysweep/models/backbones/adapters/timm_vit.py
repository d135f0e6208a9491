"""timm's Vision Transformer, to which SigLIP and CLIP are converted. An attention-pooling head is the last block."""

from collections.abc import Sequence
from typing import Any, cast

from timm.layers import GELU, Attention, AttentionPoolLatent, GELUTanh, Mlp
from timm.models.vision_transformer import Block, VisionTransformer, global_pool_nlc
from torch import Tensor, nn

from raysweep.models.backbones.adapters.timm_wrapper import PartialModel, TimmBackbone
from raysweep.models.backbones.one_query import KeyValueWeights, attend_with_one_query
from raysweep.models.backbones.preprocessing import Preprocessing
from raysweep.models.backbones.trunk import MlpPaths


class TimmViTBackbone(TimmBackbone):
    pooling_paths = ("norm", "fc_norm", "head_drop")
    prefix_token_count: int

    def __init__(self, model: Any, preprocessing: Preprocessing) -> None:
        super().__init__(model.config, preprocessing)
        vit = model.timm_model
        self.layer_count, self.pooling_type = len(vit.blocks), vit.global_pool
        self.prefix_token_count = vit.num_prefix_tokens
        self.first_pooled_token = 0 if vit.pool_include_prefix else vit.num_prefix_tokens
        self.mlp_paths = _find_gelu_paths(vit.blocks[0].mlp)

    @staticmethod
    def supports_model(timm_model: Any) -> bool:
        return (
            type(timm_model) is VisionTransformer
            and timm_model.global_pool in ("token", "map", "avg", "max", "avgmax")
            and all(type(block) is Block and type(block.attn) is Attention for block in timm_model.blocks)
        )

    def list_block_paths(self) -> list[str]:
        paths = [f"blocks.{index}" for index in range(self.layer_count)]
        return [*paths, "attn_pool"] if self.pooling_type == "map" else paths

    def get_embeddings(self, model: Any) -> nn.Module:
        removed_paths = ["blocks", "attn_pool", "head", *self.pooling_paths]
        return PartialModel(model.timm_model, "forward_features", removed_paths)

    def describe_trainable_layers(self, frozen_blocks: int) -> str:
        if self.pooling_type != "map" or not frozen_blocks:
            return super().describe_trainable_layers(frozen_blocks)
        if frozen_blocks == self.layer_count:
            return "the attention-pooling head"
        return f"the attention-pooling head and the last {self.layer_count - frozen_blocks} blocks before it"

    def pool_features(self, last_block: Any, pooling: Sequence[Any], hidden: Tensor) -> Tensor:
        norm, pooled_norm, dropout = pooling
        if self.pooling_type == "map":
            pooled = _pool_with_attention(last_block, norm, hidden[:, self.first_pooled_token :])
        elif self.pooling_type == "token" and _can_fold_attention(last_block):
            pooled = norm(_compute_class_token(last_block, hidden))
        else:
            pooled = global_pool_nlc(norm(last_block(hidden.float())), self.pooling_type, self.first_pooled_token)
        features: Tensor = dropout(pooled_norm(pooled))
        return features


def _find_gelu_paths(mlp: Any) -> MlpPaths | None:
    if type(mlp) is not Mlp or not isinstance(mlp.act, nn.GELU | GELU | GELUTanh):
        return None
    is_tanh = isinstance(mlp.act, GELUTanh) or getattr(mlp.act, "approximate", None) == "tanh"
    return MlpPaths(linear="mlp.fc1", activation="mlp.act", gelu_approximation="tanh" if is_tanh else "none")


def _is_affine_layer_norm(norm: nn.Module) -> bool:
    return isinstance(norm, nn.LayerNorm) and norm.bias is not None


def _can_fold_attention(block: Any) -> bool:
    """Normalized keys are not linear in the tokens, so their weights cannot be folded into the query."""
    attention = block.attn
    has_plain_keys = isinstance(attention.k_norm, nn.Identity)
    return has_plain_keys and getattr(attention, "gate", None) is None and _is_affine_layer_norm(block.norm1)


def _compute_class_token(block: Any, tokens: Tensor) -> Tensor:
    """Return `block(tokens)[:, 0]`."""
    attention, token = block.attn, tokens[:, 0].float()
    query_weight, key_weight, value_weight = attention.qkv.weight.chunk(3)
    query_bias, _, value_bias = [None] * 3 if attention.qkv.bias is None else attention.qkv.bias.chunk(3)
    values = attend_with_one_query(
        nn.functional.linear(block.norm1(token), query_weight, query_bias) * attention.scale,
        tokens,
        block.norm1,
        KeyValueWeights(key_weight, value_weight, value_bias),
        head_count=attention.num_heads,
        dropout=attention.attn_drop.p if attention.training else 0.0,
    )
    token = token + block.drop_path1(block.ls1(attention.proj_drop(attention.proj(attention.norm(values)))))
    output: Tensor = token + block.drop_path2(block.ls2(block.mlp(block.norm2(token))))
    return output


def _pool_with_attention(head: AttentionPoolLatent, norm: nn.LayerNorm, tokens: Tensor) -> Tensor:
    """Return `head(norm(tokens))`."""
    if not _is_affine_layer_norm(norm):
        return cast(Tensor, head(norm(tokens.float())))
    key_weight, value_weight = head.kv.weight.chunk(2)
    values = attend_with_one_query(
        head.q(head.latent[0]) * head.scale,
        tokens,
        norm,
        KeyValueWeights(key_weight, value_weight, head.kv.bias.chunk(2)[1]),
        head_count=head.num_heads,
        dropout=0.0,
    )
    pooled = head.proj_drop(head.proj(values)).float()
    output: Tensor = pooled + head.mlp(head.norm(pooled))
    return output
