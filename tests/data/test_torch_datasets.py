import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.transforms import v2

from raysweep import Splits
from raysweep.config.progress import ignore_progress
from raysweep.tasks.torch.datasets import prepare_subsets

IMAGES = torch.rand(100, 3, 8, 8, generator=torch.Generator().manual_seed(0))
OVERSAMPLED_ROWS = np.array([*range(80), *np.repeat(range(80, 100), 4)])


class TransformedImages(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return self.transform(IMAGES[index]), int(index >= 80)


def prepare(**datasets):
    return prepare_subsets(Splits(**datasets), problem_type=None, seed=0, progress=ignore_progress)


def read_inputs(subset):
    return subset.get_batch(np.arange(len(subset.rows)))[0]


def add_noise(image):
    return image + torch.randn_like(image)


@pytest.mark.parametrize("transform", [torch.clone, transforms.RandomCrop(8, padding=2), add_noise])
def test_oversampled_copies_stay_in_one_split(transform):
    subsets, summary = prepare(train=Subset(TransformedImages(transform), OVERSAMPLED_ROWS))
    assert sum(summary.sizes.values()) == len(OVERSAMPLED_ROWS)
    assert sum(len(set(OVERSAMPLED_ROWS[subset.rows])) for subset in subsets.values()) == 100


def test_oversampled_copies_of_test_examples_are_dropped():
    images = TransformedImages(torch.clone)
    _, summary = prepare(train=Subset(images, OVERSAMPLED_ROWS), test=Subset(images, range(95, 100)))
    assert summary.sizes["train"] + summary.sizes["validation"] == len(OVERSAMPLED_ROWS) - 5 * 4


@pytest.mark.parametrize("shape", [(), (3,), (6,)])
def test_categorical_inputs_are_all_kept(shape):
    inputs = torch.randint(0, 4, (3000, *shape), generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(inputs, inputs.reshape(3000, -1).sum(dim=1) % 2)
    _, summary = prepare(train=Subset(dataset, range(2500)), test=Subset(dataset, range(2500, 3000)))
    assert summary.sizes == {"train": 2000, "validation": 500, "test": 500}


@pytest.mark.parametrize("module", [transforms, v2])
def test_sampled_splits_are_not_augmented(module):
    steps = [module.RandomResizedCrop(8), module.RandomHorizontalFlip(), module.ColorJitter(0.5)]
    dataset = TransformedImages(module.Compose([*steps, module.Normalize([0.5], [0.5])]))
    subsets, _ = prepare(train=ConcatDataset([dataset]))
    for split in "validation", "test":
        torch.testing.assert_close(read_inputs(subsets[split]), IMAGES[subsets[split].rows] * 2 - 1)
    assert not torch.equal(read_inputs(subsets["train"]), read_inputs(subsets["train"]))


def test_custom_augmentation_of_sampled_splits_is_fixed_and_reported():
    subsets, summary = prepare(train=TransformedImages(add_noise))
    inputs = read_inputs(subsets["validation"])
    assert torch.equal(subsets["validation"].get_batch(np.array([3]))[0], inputs[3:4])
    assert "one fixed augmentation per example" in summary.notes[-1]
