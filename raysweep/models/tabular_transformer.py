"""A transformer with one token per feature, which learns the residuals of a fixed linear model."""

from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from raysweep.data.tables.encoding import NO_CATEGORY

INITIAL_STD = 0.3
FREQUENCY_GAIN = 2
"""At initialization, a typical period is at least as long as the range of a standardized feature."""
PHASE_GAIN = 10
"""At initialization, phases cover the whole range from 0 to 2 pi."""


class TransformerShape(Protocol):
    """The hyperparameters that define the architecture."""

    @property
    def nhead(self) -> int: ...

    @property
    def layers(self) -> int: ...

    @property
    def d_model(self) -> int: ...

    @property
    def dim_feedforward(self) -> int: ...

    @property
    def dropout(self) -> float: ...


class FeatureEmbedding(nn.Module):
    """One token per feature. Half of its channels are linear in the feature's value, and half are periodic in it.

    Periodic channels learn nonlinear functions faster. Linear channels distinguish the values of a long tail.
    """

    def __init__(self, *, feature_count: int, code_count: int, width: int) -> None:
        super().__init__()
        self.slopes = nn.Parameter(torch.randn(feature_count, width) * INITIAL_STD)
        self.offsets = nn.Parameter(torch.randn(feature_count, width) * INITIAL_STD)
        self.categories = nn.Embedding(code_count, width, padding_idx=NO_CATEGORY)
        self.categories.weight.data.mul_(INITIAL_STD)

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        linear, angles = (numbers[..., None] * self.slopes).tensor_split(2, dim=2)
        offsets, phases = self.offsets.tensor_split(2, dim=1)
        periodic = 0.5 * torch.sin(FREQUENCY_GAIN * angles + PHASE_GAIN * phases)
        tokens: Tensor = torch.cat([linear + offsets, periodic], dim=2) + self.categories(codes)
        return tokens


class EncoderBlock(nn.Module):
    """A pre-norm encoder layer. Dropout on the attention weights would disable PyTorch's fused CPU kernel."""

    def __init__(self, config: TransformerShape) -> None:
        super().__init__()
        width, self.head_count = config.d_model, config.nhead
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(config.dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, config.dim_feedforward),
            nn.GELU(),
            nn.Linear(config.dim_feedforward, width),
            nn.Dropout(config.dropout),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.project(tokens).unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        output: Tensor = tokens + self.feed_forward(tokens)
        return output


class TabularTransformer(nn.Module):
    """Maps the output of `encode_features` to float64 logits [rows, class_count].

    If `class_count` is 0, the outputs are predictions [rows] in the target's units.
    """

    number_weights: Tensor
    code_weights: Tensor
    intercept: Tensor
    target_scale: Tensor

    def __init__(self, config: TransformerShape, *, feature_count: int, code_count: int, class_count: int = 0) -> None:
        super().__init__()
        # The linear path, in the units of the outputs. It is fitted beforehand and not trained.
        output_shape = (class_count,) if class_count else ()
        self.register_buffer("number_weights", torch.zeros((feature_count, *output_shape), dtype=torch.float64))
        self.register_buffer("code_weights", torch.zeros((code_count, *output_shape), dtype=torch.float64))
        self.register_buffer("intercept", torch.zeros(output_shape, dtype=torch.float64))
        self.register_buffer("target_scale", torch.ones((), dtype=torch.float64))

        width = config.d_model
        self.embedding = FeatureEmbedding(feature_count=feature_count, code_count=code_count, width=width)
        self.blocks = nn.Sequential(*(EncoderBlock(config) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, class_count or 1)
        # Training starts from the linear model's predictions.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, numbers: Tensor, codes: Tensor) -> Tensor:
        linear = numbers.double() @ self.number_weights + self.code_weights[codes].sum(1) + self.intercept
        residual: Tensor = self.head(self.norm(self.blocks(self.embedding(numbers, codes))).mean(1))
        return linear + residual.view_as(linear).double() * self.target_scale

    def scale_outputs(self, factor: float) -> None:
        """Multiply every output by `factor`, in place."""
        for buffer in (self.number_weights, self.code_weights, self.intercept, self.target_scale):
            buffer.mul_(factor)
