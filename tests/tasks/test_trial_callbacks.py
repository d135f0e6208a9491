import zipfile

import lightning
import pytest
import torch
import transformers
from loop_runs import CHECKPOINT_KEY, list_scores, make_experiment, run_trial
from torch.utils.data import DataLoader

from raysweep import SweepError, add_trial_callback
from raysweep.storage.checkpoints import get_files_name

# The weight passes the validation target in the second epoch, so that the best model is not the last one.
TRAIN_ROWS, VALIDATION_ROWS = [{"labels": 10.0}] * 4, [{"labels": 1.0}]


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, labels):
        return {"loss": (self.weight - labels).abs().mean()}

    def training_step(self, batch):
        return self(batch["labels"])["loss"]

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.25)


def train_with_lightning(config, trial):
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=trial.epochs, accelerator="cpu", **options)
    add_trial_callback(trainer)
    trainer.fit(Regressor(), DataLoader(TRAIN_ROWS, 2), DataLoader(VALIDATION_ROWS))
    assert trainer.global_step == 8


def train_with_transformers(config, trial):
    arguments = transformers.TrainingArguments(
        trial.workspace.root / "unused",
        num_train_epochs=trial.epochs,
        learning_rate=0.25,
        lr_scheduler_type="constant",
        per_device_train_batch_size=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(Regressor(), arguments, train_dataset=TRAIN_ROWS, eval_dataset=VALIDATION_ROWS)
    add_trial_callback(trainer)
    assert arguments.seed == torch.initial_seed() == trial.seed
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("pause_epoch", [1, 3, 4])
@pytest.mark.parametrize("train", [train_with_lightning, train_with_transformers])
def test_a_trainer_resumes_its_curve_and_keeps_its_best_model(train, pause_epoch, tmp_path):
    experiment = make_experiment(train, metric="loss", mode="min", epochs=4)
    first = run_trial(experiment, tmp_path, pause_epoch=pause_epoch)
    assert first[-1]["can_pause"]
    epochs, losses = zip(*list_scores(first + run_trial(experiment, tmp_path), "loss"), strict=True)
    assert epochs == (1, 2, 3, 4)
    assert losses == pytest.approx([0.5, 0, 0.5, 1], abs=1e-3)
    with zipfile.ZipFile(tmp_path / get_files_name(CHECKPOINT_KEY)) as archive:
        if train is train_with_lightning:
            assert torch.load(archive.open("model.ckpt"))["global_step"] == 4
        else:
            assert "model.safetensors" in archive.namelist()


def test_the_callback_does_nothing_outside_a_trial_and_names_another_object():
    trainer = lightning.Trainer(logger=False)
    callbacks = list(trainer.callbacks)
    add_trial_callback(trainer)
    assert trainer.callbacks == callbacks
    with pytest.raises(SweepError, match="not a str"):
        add_trial_callback("trainer")
