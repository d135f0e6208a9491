"""The published training augmentation: random resized crop, flip, and sharpness 5 with probability 0.5."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms import RandomResizedCrop

from raysweep.data.device_cache import copy_to_device

SHARPNESS = 5


def augment_images(pixels: Tensor, aspect_ratios: np.ndarray) -> Tensor:
    """Augment [batch, 3, height, width] images in 0..255. `aspect_ratios` are width over height before resizing."""
    boxes = torch.tensor([_sample_crop_box(pixels.shape[2], float(aspect_ratio)) for aspect_ratio in aspect_ratios])
    is_flipped, is_sharpened = torch.rand(2, len(pixels)) < 0.5
    crops = crop_and_flip(pixels, boxes, is_flipped)
    return torch.where(copy_to_device(is_sharpened, pixels.device).view(-1, 1, 1, 1), sharpen_images(crops), crops)


def _sample_crop_box(height: int, aspect_ratio: float) -> list[float]:
    """Sample the box at the original `aspect_ratio`, so that resizing adds no distortion to the crop."""
    width = max(round(height * aspect_ratio), 1)
    image = torch.empty(3, height, width, device="meta")
    top, left, box_height, box_width = RandomResizedCrop.get_params(image, [0.08, 1.0], [3 / 4, 4 / 3])
    return [top / height, left / width, max(box_height, 1) / height, max(box_width, 1) / width]


def crop_and_flip(pixels: Tensor, boxes: Tensor, is_flipped: Tensor) -> Tensor:
    """Resize each image's box (top, left, height and width, as fractions) to the full image size, in one operation."""
    top, left, box_height, box_width = boxes.T
    zeros = torch.zeros_like(top)
    x_row = [box_width * (1 - 2 * is_flipped), zeros, 2 * left + box_width - 1]
    y_row = [zeros, box_height, 2 * top + box_height - 1]
    matrices = torch.stack(x_row + y_row, dim=1)
    grid = functional.affine_grid(
        copy_to_device(matrices.view(-1, 2, 3), pixels.device), list(pixels.shape), align_corners=False
    )
    return functional.grid_sample(pixels.float(), grid, padding_mode="border", align_corners=False)


def sharpen_images(pixels: Tensor) -> Tensor:
    """Equals torchvision's `adjust_sharpness`, without its blocking copy of the kernel to the device."""
    interior = pixels[..., 1:-1, 1:-1]
    blurred = (9 * functional.avg_pool2d(pixels, 3, stride=1) + 4 * interior) / 13
    return (pixels + functional.pad((SHARPNESS - 1) * (interior - blurred), (1, 1, 1, 1))).clamp(0, 255)
