from dataclasses import dataclass

import numpy as np
import pytest
import torch
from tiny import load_task, make_trainer, predict_validation, train_and_evaluate, train_model
from torch import nn
from torch.utils.data import TensorDataset, random_split

from raysweep import Splits, SweepError, TorchTask
from raysweep.training.state import deserialize_state, serialize_state

POINTS = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
SIGNS = (POINTS[:, 0] > 0).long()


@dataclass(frozen=True, kw_only=True)
class Config:
    learning_rate: float = 0.1
    batch_size: int = 16


def load_torch_task(splits, data=None, **options):
    options.setdefault("model", lambda config: nn.Linear(3, 2))
    task = TorchTask(data=splits if callable(splits) else lambda: splits, **options)
    return task, load_task(task, data, Config())


def test_missing_splits_are_sampled_without_overlap():
    _, loaded_task = load_torch_task(Splits(train=TensorDataset(POINTS, SIGNS), classes=["low", "high"]))
    assert loaded_task.summary.sizes == {"train": 120, "validation": 40, "test": 40}
    assert sorted(np.concatenate([subset.rows for subset in loaded_task.subsets.values()])) == list(range(200))
    assert train_and_evaluate(loaded_task, Config(), epochs=5)["accuracy"] > 0.9


def test_any_dataset_of_tuples_gives_the_same_result_as_tensors():
    items = [(point.double().numpy(), int(sign)) for point, sign in zip(POINTS, SIGNS, strict=True)]
    results = [
        train_and_evaluate(load_torch_task(Splits(train=data))[1], Config())
        for data in (items, TensorDataset(POINTS, SIGNS))
    ]
    assert results[0] == results[1]


def test_a_column_of_outputs_is_not_broadcast_against_the_targets():
    task, loaded_task = load_torch_task(
        Splits(train=TensorDataset(POINTS, POINTS.sum(1))), model=lambda _: nn.Linear(3, 1), regression=True
    )
    assert task.get_objective(None).mode == "min"
    assert train_and_evaluate(loaded_task, Config(), epochs=10, objective=task.get_objective(None))["mse"] < 0.01


def test_an_unseeded_split_is_the_same_when_a_run_resumes():
    def load_splits():
        train, validation = random_split(TensorDataset(POINTS, SIGNS), [0.8, 0.2])
        return Splits(train=train, validation=validation)

    assert load_torch_task(load_splits)[1].summary.fingerprint == load_torch_task(load_splits)[1].summary.fingerprint


def test_labels_affect_the_fingerprint_and_the_model_affects_model_name():
    first = load_torch_task(Splits(train=TensorDataset(POINTS, SIGNS)))[1]
    second = load_torch_task(
        Splits(train=TensorDataset(POINTS, 1 - SIGNS)), model=lambda _: nn.Linear(3, 2, bias=False)
    )[1]
    assert first.summary.fingerprint != second.summary.fingerprint
    assert first.model_name != second.model_name


@pytest.mark.parametrize(
    ("splits", "data", "message"),
    [
        (Splits(train=TensorDataset(POINTS, SIGNS.float())), None, "set problem_type"),
        (Splits(train=TensorDataset(POINTS, SIGNS + 1), classes="ab"), None, "label 2, but the classes are 0 to 1"),
        (Splits(train=[{"x": 1}]), None, "needs its target"),
        (Splits(train=[]), None, "at least one example"),
        (Splits(train=TensorDataset(POINTS, SIGNS)), "somewhere", "--data can't be used"),
        (lambda: TensorDataset(POINTS, SIGNS), None, "must return raysweep.Splits"),
    ],
)
def test_invalid_data_raises_a_specific_error(splits, data, message):
    with pytest.raises(SweepError, match=message):
        load_torch_task(splits, data)


def test_a_module_that_the_model_function_closes_over_is_copied_for_every_trial():
    shared = nn.Linear(3, 2)
    _, loaded_task = load_torch_task(
        Splits(train=TensorDataset(POINTS, SIGNS), classes=np.array(["a", "b"])), model=lambda _: shared
    )
    assert train_and_evaluate(loaded_task, Config()) == train_and_evaluate(loaded_task, Config())


def test_categorical_inputs_are_not_dropped_as_duplicates():
    signs = TensorDataset((POINTS > 0).float(), SIGNS)
    assert load_torch_task(Splits(train=signs, validation=signs, test=signs))[1].summary.sizes["train"] == 200


@pytest.mark.parametrize(
    ("model", "message"), [(nn.Linear(3, 9), r"\(2, 2\) .* not \(2, 9\)"), (nn.RNN(3, 2), "not a tuple")]
)
def test_outputs_of_the_wrong_shape_or_type_are_rejected_before_training(model, message):
    with pytest.raises(SweepError, match=message):
        load_torch_task(Splits(train=TensorDataset(POINTS, SIGNS)), model=lambda _: model)


class SqueezedLinear(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).squeeze()


@pytest.mark.parametrize(("regression", "expected_shape"), [(True, (33,)), (False, (33, 2))])
def test_a_squeezed_batch_of_one_keeps_its_row(regression, expected_shape):
    targets = POINTS.sum(1) if regression else SIGNS
    splits = Splits(train=TensorDataset(POINTS[33:], targets[33:]), validation=TensorDataset(POINTS[:33], targets[:33]))
    task, loaded_task = load_torch_task(
        splits, model=lambda _: SqueezedLinear(3, 2 - regression), regression=regression
    )
    loaded_task.evaluation_batch_size = 16
    trainer = train_model(loaded_task, Config(batch_size=1), epochs=1, objective=task.get_objective(None))
    expected = trainer.model(POINTS[:33]).detach().numpy()
    assert expected.shape == expected_shape
    np.testing.assert_allclose(predict_validation(trainer), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_model_with_weight_norm_trains():
    splits = Splits(train=TensorDataset(POINTS, SIGNS))
    _, loaded_task = load_torch_task(splits, model=lambda _: nn.utils.weight_norm(nn.Linear(3, 2)))
    assert train_and_evaluate(loaded_task, Config(), epochs=10)["accuracy"] > 0.85


class CountingSGD(torch.optim.SGD):
    """Divides the learning rate by a step count that it keeps in its parameter groups."""

    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["lr"] /= group["count"]
        super().step()


def test_optimizer_state_in_parameter_groups_survives_a_pause():
    splits = Splits(train=TensorDataset(POINTS, SIGNS))
    _, loaded_task = load_torch_task(splits, optimizer=lambda model, _: CountingSGD(model.parameters(), lr=1.0))
    uninterrupted, resumed = (make_trainer(loaded_task, Config()) for _ in range(2))
    uninterrupted.train_until(3)
    resumed.load_state_dict(deserialize_state(serialize_state(uninterrupted.state_dict())))
    for trainer in (uninterrupted, resumed):
        trainer.train_until(6)
    assert torch.equal(resumed.model.weight, uninterrupted.model.weight)


def test_loading_twice_gives_equal_digests_if_the_data_function_sets_a_global():
    settings = {}

    def load_splits():
        settings["class_count"] = 2
        return Splits(train=TensorDataset(POINTS, SIGNS))

    first, second = (
        load_torch_task(load_splits, model=lambda _: nn.Linear(3, settings["class_count"]))[1] for _ in range(2)
    )
    assert first.input_digests == second.input_digests
