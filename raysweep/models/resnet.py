"""The ResNet of He et al. (2016) for small images: three stages of n basic blocks, depth 6n + 2."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from raysweep.models.precision import make_autocast


def _build_convolution(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride=stride, padding=1, bias=False)
    nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.extra_channels = out_channels - in_channels
        self.first = _build_convolution(in_channels, out_channels, stride=2 if self.extra_channels else 1)
        self.second = _build_convolution(out_channels, out_channels)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.second(self.first(hidden).relu_())
        if self.extra_channels:
            hidden = functional.pad(hidden[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.extra_channels))
        return output.add_(hidden).relu_()


class ResNet(nn.Module):
    """Takes uint8 [batch, height, width, 3] images. The input normalization is part of the weights."""

    mean: Tensor
    spread: Tensor
    """The standard deviation per channel. Attribute names are keys of checkpoints and exported weights."""

    def __init__(self, *, depth: int, class_count: int) -> None:
        super().__init__()
        widths = [16] + [width for width in (16, 32, 64) for _ in range((depth - 2) // 6)]
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("spread", torch.ones(3))
        self.stem = _build_convolution(3, 16)
        self.blocks = nn.Sequential(*map(BasicBlock, widths, widths[1:]))
        self.head = nn.Linear(64, class_count)
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> Tensor:
        hidden = ((pixels - self.mean) / self.spread).permute(0, 3, 1, 2)
        hidden = self.blocks(self.stem(hidden).relu_())
        with make_autocast(hidden.device, None):  # 16-bit logits would cause ties between classes.
            logits: Tensor = self.head(hidden.float().mean((2, 3)))
        return logits
