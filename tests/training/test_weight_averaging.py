import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import load_task, make_trainer
from torch import nn

from raysweep import ResNetConfig, ResNetTask
from raysweep.data.device_cache import CPU
from raysweep.training.trainer import predict_split
from raysweep.training.weight_averaging import get_snapshot_steps, refresh_batch_norm_statistics

CONFIG = ResNetConfig(batch_size=8)


@pytest.fixture(scope="module")
def resnet(shapes):
    return load_task(ResNetTask(depth=8, image_size=8, shift=0, flip=False, precision="float32"), shapes, CONFIG)


def copy_parameters(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("previous_evaluation_step", "evaluation_step", "expected"),
    [(0, 3, []), (0, 10, [10, 9]), (98, 100, [100, 99]), (0, 80, [80, 78, 76, 74, 72, 70, 68, 66])],
)
def test_snapshots_span_the_last_fifth_of_training_since_the_last_evaluation(
    previous_evaluation_step, evaluation_step, expected
):
    assert list(get_snapshot_steps(previous_evaluation_step, evaluation_step)) == expected


def test_an_intermediate_evaluation_scores_and_saves_the_averaged_weights(resnet):
    reference, averaged, snapshots = make_trainer(resnet, CONFIG, epochs=5), make_trainer(resnet, CONFIG, epochs=5), []
    for step in (13, 14, 15):
        reference.train_until(step)
        snapshots.append(copy_parameters(reference.model))
    averaged.train_until(15, average_weights=True)
    _, metrics = averaged.evaluate_model()
    for name in snapshots[0]:
        torch.testing.assert_close(averaged.best_weights[name], sum(weights[name] for weights in snapshots) / 3)
    model = resnet.build_model(CONFIG)
    model.load_state_dict(averaged.best_weights)
    assert resnet.target_spec.compute_metrics(*predict_split(resnet, CONFIG, model, "validation", CPU)) == metrics


def test_evaluation_does_not_affect_training_and_the_final_weights_are_not_averaged(resnet):
    reference, averaged = make_trainer(resnet, CONFIG, epochs=5), make_trainer(resnet, CONFIG, epochs=5)
    reference.train_until(reference.total_steps)
    for step in (15, averaged.total_steps):
        averaged.train_until(step, average_weights=True)
        metrics = averaged.evaluate_model()[1]
    torch.testing.assert_close(copy_parameters(averaged.model), copy_parameters(reference.model), atol=0, rtol=0)
    assert metrics == reference.evaluate_model()[1]


def test_batchnorm_statistics_come_from_training_examples_at_the_evaluated_weights(resnet):
    config = replace(CONFIG, batch_size=48, learning_rate=1.0)
    trainer = make_trainer(resnet, config)
    trainer.train_until(trainer.total_steps)
    trainer.evaluate_model()
    inputs, _ = resnet.get_batch(config, "train", np.arange(48), CPU)
    with torch.no_grad():
        expected = copy.deepcopy(trainer.model).train()(*inputs)
        torch.testing.assert_close(trainer.model.eval()(*inputs), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("frozen_by", ["train", "forward", "momentum", "unused"])
def test_a_frozen_batchnorm_keeps_its_statistics_and_dropout_does_not_affect_the_others(frozen_by):
    class PartlyFrozenModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen = nn.BatchNorm1d(2, momentum=0 if frozen_by == "momentum" else 0.1)
            self.dropout, self.trainable = nn.Dropout(), nn.BatchNorm1d(2)

        def train(self, mode=True):
            super().train(mode)
            self.frozen.train(mode and frozen_by != "train")
            return self

        def forward(self, first, second):
            if frozen_by == "forward":
                self.frozen.eval()
            return (first if frozen_by == "unused" else self.frozen(first)) + self.trainable(self.dropout(second))

    model, batches = PartlyFrozenModel(), 3 + torch.randn(3, 64, 2)
    model.frozen.running_mean.fill_(7)
    model.trainable.running_var.fill_(100)
    refresh_batch_norm_statistics(model, [(values, values) for values in batches])
    assert model.frozen.running_mean.tolist() == [7, 7]
    torch.testing.assert_close(model.trainable.running_var, batches.var(1).mean(0))
    assert model.trainable.momentum == 0.1
