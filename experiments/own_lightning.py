"""Your own training loop, here Lightning's. One call makes it report, pause and resume.

pip install lightning
raysweep run experiments/own_lightning.py
"""

from dataclasses import dataclass

import lightning
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from raysweep import Experiment, LoopTask, Trial, add_trial_callback, choice, loguniform, only_if, uniform


@dataclass(frozen=True, kw_only=True)
class Config:
    learning_rate: float = 1e-3
    optimizer: str = "adam"
    momentum: float = 0.9


class Classifier(lightning.LightningModule):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.config.optimizer == "sgd":
            return torch.optim.SGD(self.parameters(), self.config.learning_rate, self.config.momentum)
        return torch.optim.Adam(self.parameters(), self.config.learning_rate)


def train(config: Config, trial: Trial) -> None:
    pixels, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels))
    train_set, validation_set = random_split(digits, [0.8, 0.2], torch.Generator().manual_seed(0))
    trainer = lightning.Trainer(
        max_epochs=trial.epochs,
        accelerator=trial.device,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    add_trial_callback(trainer)
    trainer.fit(Classifier(config), DataLoader(train_set, 64, shuffle=True), DataLoader(validation_set, 512))


experiment = Experiment(
    task=LoopTask(train=train, metric="loss", mode="min"),
    space=Config(
        learning_rate=loguniform(1e-4, 1.0),
        optimizer=choice("adam", "sgd"),
        momentum=only_if(uniform(0.5, 0.99), optimizer="sgd"),
    ),
    epochs=9,
)
