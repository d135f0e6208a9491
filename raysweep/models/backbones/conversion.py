"""Converting the image encoders of SigLIP, SigLIP 2 and CLIP to timm's Vision Transformer.

The classifiers that transformers has for them average the tokens, and discard the pooled output on which the encoders
were pretrained. Its timm wrapper keeps that output, and `transformers.pipeline` loads it without remote code.
"""

from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor
from transformers.initialization import no_init_weights

from raysweep.models.serialization import Weights

ENCODER_CLASS_NAMES = {
    "siglip": "SiglipVisionModel",
    "siglip_vision_model": "SiglipVisionModel",
    "siglip2": "Siglip2VisionModel",
    "siglip2_vision_model": "Siglip2VisionModel",
    "clip": "CLIPVisionModel",
    "clip_vision_model": "CLIPVisionModel",
}
"""The class of the image encoder, by the `model_type` in config.json. "siglip2" is the NaFlex variant."""

_ACTIVATION_NAMES = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_RENAMED_MODULES = {
    "embeddings.patch_embedding.": "patch_embed.proj.",
    "pre_layrnorm.": "norm_pre.",
    "encoder.layers.": "blocks.",
    ".layer_norm1.": ".norm1.",
    ".layer_norm2.": ".norm2.",
    ".self_attn.out_proj.": ".attn.proj.",
    ".self_attn.": ".attn.",
    "post_layernorm.": "norm.",
    "head.probe": "attn_pool.latent",
    "head.attention.out_proj.": "attn_pool.proj.",
    "head.attention.": "attn_pool.",
    "head.layernorm.": "attn_pool.norm.",
    "head.mlp.": "attn_pool.mlp.",
}


@torch.no_grad()
def convert_encoder(encoder: Any, height: int, width: int) -> Any:
    """Return a `TimmWrapperForImageClassification` whose uninitialized classifier reads the pooled output."""
    with no_init_weights(), torch.random.fork_rng(devices=[]):
        model = transformers.TimmWrapperForImageClassification(_convert_config(encoder.config, height, width))
    weights = _convert_weights(encoder, height, width)
    model.timm_model.load_state_dict(weights | model.timm_model.head.state_dict(prefix="head."), assign=True)
    return model.eval()


def compute_pooled_output(encoder: Any, processor: Any, image: Image.Image, height: int, width: int) -> Tensor:
    """Return the encoder's own output for `image`, which `processor` resizes to `height` and `width`."""
    if _is_naflex(encoder):
        patch_size = encoder.config.patch_size
        patch_count = (height // patch_size) * (width // patch_size)
        outputs = encoder(**processor(images=image, max_num_patches=patch_count, return_tensors="pt"))
    else:
        outputs = encoder(**processor(images=image, return_tensors="pt"), interpolate_pos_encoding=True)
    pooled: Tensor = outputs.last_hidden_state.mean(1) if outputs.pooler_output is None else outputs.pooler_output
    return pooled


def _is_naflex(encoder: Any) -> bool:
    return bool(encoder.config.model_type == "siglip2_vision_model")


def _convert_config(config: Any, height: int, width: int) -> Any:
    mlp_ratio = config.intermediate_size / config.hidden_size
    if int(config.hidden_size * mlp_ratio) != config.intermediate_size:  # timm truncates this product.
        mlp_ratio = (config.intermediate_size + 0.5) / config.hidden_size
    model_args = {
        "img_size": [height, width],
        "patch_size": config.patch_size,
        "embed_dim": config.hidden_size,
        "depth": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        "mlp_ratio": mlp_ratio,
        "act_layer": _ACTIVATION_NAMES.get(config.hidden_act, config.hidden_act),
        "weight_init": "skip",
    }
    if not getattr(config, "vision_use_head", True):
        model_args |= {"global_pool": "avg", "fc_norm": False}
    # `model_args` overrides every size in the architecture's name.
    family = "clip" if config.model_type == "clip_vision_model" else "siglip"
    return transformers.TimmWrapperConfig(architecture=f"vit_base_patch16_{family}_224", model_args=model_args)


def _convert_weights(encoder: Any, height: int, width: int) -> Weights:
    config, weights = encoder.config, {}
    for name, tensor in encoder.state_dict().items():
        for old_text, new_text in _RENAMED_MODULES.items():
            name = name.replace(old_text, new_text)
        weights[name] = tensor
    for kind in ("weight", "bias"):
        for index in range(config.num_hidden_layers):
            projections = [weights.pop(f"blocks.{index}.attn.{letter}_proj.{kind}") for letter in "qkv"]
            weights[f"blocks.{index}.attn.qkv.{kind}"] = torch.cat(projections)
        if (projection := weights.pop(f"attn_pool.in_proj_{kind}", None)) is not None:
            query, key_value = projection.tensor_split([config.hidden_size])
            weights |= {f"attn_pool.q.{kind}": query, f"attn_pool.kv.{kind}": key_value}
    if (class_token := weights.pop("embeddings.class_embedding", None)) is not None:
        weights["cls_token"] = class_token.view(1, 1, -1)
    if _is_naflex(encoder):  # Its patch embedding is a linear layer over [row, column, channel].
        kernel = weights["patch_embed.proj.weight"].unflatten(1, (config.patch_size, config.patch_size, -1))
        weights["patch_embed.proj.weight"] = kernel.permute(0, 3, 1, 2).contiguous()
    del weights["embeddings.position_embedding.weight"]
    return weights | {"pos_embed": _interpolate_positions(encoder, height, width)}


def _interpolate_positions(encoder: Any, height: int, width: int) -> Tensor:
    """Return the position embeddings of shape [1, tokens, width], as the encoder itself interpolates them."""
    embeddings, patch_size = encoder.embeddings, encoder.config.patch_size
    rows, columns = height // patch_size, width // patch_size
    if _is_naflex(encoder):
        grid = embeddings.position_embedding.weight.unflatten(0, (embeddings.position_embedding_size, -1))
        positions: Tensor = embeddings.resize_positional_embeddings(
            grid, torch.tensor([[rows, columns]]), rows * columns
        )
    else:
        tokens = torch.empty(1, rows * columns + hasattr(embeddings, "class_embedding"), embeddings.embed_dim)
        positions = embeddings.interpolate_pos_encoding(tokens, height, width)
    return positions
