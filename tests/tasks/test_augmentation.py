import numpy as np
import torch
from torchvision.transforms.v2 import functional

from raysweep.tasks.image.augmentation import crop_and_flip, sharpen_images
from raysweep.tasks.resnet.loaded import shift_and_flip


def test_batched_crops_and_sharpening_match_torchvision():
    pixels = 255 * torch.rand(2, 3, 32, 32)
    crops = crop_and_flip(pixels, torch.tensor([[4, 8, 16, 20], [0, 2, 30, 12]]) / 32, torch.tensor([False, True]))
    expected = torch.stack(
        [
            functional.resized_crop(pixels[0], 4, 8, 16, 20, [32, 32]),
            functional.resized_crop(pixels[1], 0, 2, 30, 12, [32, 32]).flip(2),
        ]
    )
    # At the edge of a box, torchvision repeats the last pixel, whereas the batched crop reads the adjacent one.
    torch.testing.assert_close(crops[..., 2:-2, 2:-2], expected[..., 2:-2, 2:-2], atol=0.01, rtol=0)
    torch.testing.assert_close(
        sharpen_images(pixels), 255 * functional.adjust_sharpness(pixels / 255, 5), atol=0.01, rtol=0
    )


def test_batched_augmentation_gives_each_image_its_own_shift_and_flip():
    torch.manual_seed(0)
    image = torch.arange(1, 49, dtype=torch.uint8).view(4, 4, 3)
    padded = torch.from_numpy(np.pad(image.numpy(), [(1, 1), (1, 1), (0, 0)], mode="reflect"))
    crops = [padded[top : top + 4, left : left + 4] for top in range(3) for left in range(3)]
    expected = {crop.numpy().tobytes() for crop in crops + [crop.flip(1) for crop in crops]}
    assert {crop.numpy().tobytes() for crop in shift_and_flip(image.expand(400, 4, 4, 3), 1, True)} == expected
