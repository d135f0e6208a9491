"""The standard torchvision DataLoader loop for a CIFAR ResNet."""

import os
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

from raysweep import ResNetConfig
from raysweep.tasks.resnet.loaded import LoadedResNetTask

CONFIG = ResNetConfig()
SAMPLE_COUNT = 10**7
"""More than any timing uses, so that the workers never restart at the end of an epoch."""


class AugmentedDataset(Dataset[tuple[Tensor, int]]):
    """Returns items as torchvision.datasets.CIFAR10 does."""

    def __init__(self, pixels: np.ndarray, labels: np.ndarray) -> None:
        self.pixels, self.labels = pixels, labels
        augmentations = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
        self.transform = transforms.Compose(
            [*augmentations, transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[row])), int(self.labels[row])


def build_training_loop(task: LoadedResNetTask, device: torch.device) -> Callable[[int], None]:
    """Use raysweep's layers in float32 and the default memory format, with one loader worker per core, up to 16."""
    network = task.build_model(CONFIG)
    layers = [network.get_submodule("stem"), nn.ReLU(), network.get_submodule("blocks")]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), network.get_submodule("head"))
    model.to(device).to(memory_format=torch.contiguous_format)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=CONFIG.momentum, weight_decay=CONFIG.weight_decay)
    rows = task.images.splits["train"]
    dataset = AugmentedDataset(task.images.pixels.open_memmap()[rows], task.images.labels[rows])
    torch.backends.cudnn.benchmark = True
    worker_count, pin_memory = min(os.cpu_count() or 1, 16), device.type == "cuda"
    sampler = RandomSampler(dataset, num_samples=SAMPLE_COUNT)
    batches = iter(
        DataLoader(dataset, CONFIG.batch_size, sampler=sampler, num_workers=worker_count, pin_memory=pin_memory)
    )

    def train_steps(steps: int) -> None:
        for _, (pixels, labels) in zip(range(steps), batches, strict=False):
            optimizer.zero_grad()
            loss = functional.cross_entropy(
                model(pixels.to(device, non_blocking=True)), labels.to(device, non_blocking=True)
            )
            loss.backward()
            optimizer.step()
        loss.item()

    return train_steps
