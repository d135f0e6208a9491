import copy
from dataclasses import replace

import pytest
import torch
from tiny import load_task, make_trainer
from torch import nn

from raysweep import ViTConfig, ViTTask
from raysweep.training import low_rank
from raysweep.training.optimizers import make_optimizer
from raysweep.training.state import deserialize_state, serialize_state

pytestmark = [
    pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="Only x86 CPUs factor gradients."),
    pytest.mark.usefixtures("single_thread"),
]

CONFIG = ViTConfig(learning_rate=1e-2, weight_decay=0.5, warmup=0)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(low_rank, "MIN_WEIGHT_ELEMENTS", 1)
    monkeypatch.setattr(low_rank, "TILE_ELEMENTS", 100)


@pytest.fixture(scope="module")
def vit(shapes, tiny_vit):
    return load_task(ViTTask(checkpoint=tiny_vit, precision="float32"), shapes, CONFIG)


def make_dense_trainer(vit, config):
    task = copy.copy(vit)
    task.build_optimizer = lambda model, _: make_optimizer(
        "adamw", model, learning_rate=config.learning_rate, weight_decay=config.weight_decay
    )
    return make_trainer(task, config)


def resume_trainer(trainer, source):
    trainer.load_state_dict(deserialize_state(serialize_state(source.state_dict())))
    return trainer


def assert_same_state(trainer, expected, **tolerances):
    for name in ("weights", "optimizer", "losses"):
        torch.testing.assert_close(trainer.state_dict()[name], expected.state_dict()[name], **tolerances)


@pytest.mark.parametrize("max_grad_norm", [None, 0.01, 1e6])
def test_training_matches_dense_adamw(vit, max_grad_norm):
    factored, dense = make_trainer(vit, CONFIG), make_dense_trainer(vit, CONFIG)
    for trainer in (factored, dense):
        trainer.training_config = replace(trainer.training_config, max_grad_norm=max_grad_norm)
        trainer.train_until(6)
    assert_same_state(factored, dense, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("batch_size", "dtype", "expected_count"), [(16, None, 5), (17, None, 0), (8, torch.bfloat16, 5)]
)
def test_only_small_batches_are_factored(vit, batch_size, dtype, expected_count):
    trainer, counts = make_trainer(vit, replace(CONFIG, batch_size=batch_size)), []
    trainer.dtype = dtype
    trainer.optimizer.register_step_pre_hook(lambda optimizer, *_: counts.append(len(optimizer.factors)))
    trainer.train_until(1)
    assert counts[0] == expected_count


def test_bfloat16_training_is_close_to_dense_adamw(vit):
    factored, dense = make_trainer(vit, CONFIG), make_dense_trainer(vit, CONFIG)
    for trainer in (factored, dense):
        trainer.dtype = torch.bfloat16
        trainer.train_until(6)
    torch.testing.assert_close(factored.losses, dense.losses, rtol=0.02, atol=0)


def test_a_resumed_trainer_equals_an_uninterrupted_one(vit):
    uninterrupted = make_trainer(vit, CONFIG)
    uninterrupted.train_until(3)
    resumed = resume_trainer(make_trainer(vit, CONFIG), uninterrupted)
    for trainer in (uninterrupted, resumed):
        trainer.train_until(6)
    assert_same_state(resumed, uninterrupted, rtol=0, atol=0)


def test_a_checkpoint_of_dense_adamw_resumes(vit):
    dense = make_dense_trainer(vit, CONFIG)
    dense.train_until(3)
    resumed = resume_trainer(make_trainer(vit, CONFIG), dense)
    for trainer in (dense, resumed):
        trainer.train_until(6)
    assert_same_state(resumed, dense, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    "forward",
    [
        lambda layer, inputs: layer(inputs),
        lambda layer, inputs: layer(layer(inputs)),
        lambda layer, inputs: layer(inputs) @ layer.weight,
    ],
    ids=["one use", "two calls", "tied weight"],
)
def test_the_norm_and_the_update_include_every_use_of_a_weight(forward):
    torch.manual_seed(0)
    inputs, dense_layer = torch.randn(2, 3, 12), nn.Linear(12, 12, bias=False)
    layer = copy.deepcopy(dense_layer)
    dense = make_optimizer("adamw", dense_layer, learning_rate=0.1, weight_decay=0.1)
    factored = make_optimizer("low_rank_adamw", layer, learning_rate=0.1, weight_decay=0.1)
    forward(dense_layer, inputs).square().sum().backward()
    with factored.factor_gradients():
        loss = forward(layer, inputs).square().sum()
    loss.backward()
    (norm,) = factored.compute_factored_norms() or [layer.weight.grad.norm()]
    torch.testing.assert_close(norm, dense_layer.weight.grad.norm())
    dense.step()
    factored.step()
    torch.testing.assert_close(factored.state[layer.weight], dense.state[dense_layer.weight])
    torch.testing.assert_close(layer.weight, dense_layer.weight)


def test_the_gradient_uses_the_value_of_an_input_parameter_before_its_update():
    torch.manual_seed(0)
    head = nn.ParameterDict({"query": torch.randn(1, 1, 12), "weight": torch.randn(12, 12)})
    expected_gradient = head["query"][0].detach().expand(12, 12).clone()
    optimizer = make_optimizer("low_rank_adamw", head, learning_rate=0.1, weight_decay=0)
    with optimizer.factor_gradients():
        nn.functional.linear(head["query"][0], head["weight"]).sum().backward()
    optimizer.step()
    torch.testing.assert_close(optimizer.state[head["weight"]]["exp_avg"], 0.1 * expected_gradient)
