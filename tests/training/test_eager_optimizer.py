import copy

import pytest
import torch

from raysweep.training import optimizers

NAMES = ["adamw", "adam", "momentum", "rmsprop", "adadelta", "adagrad", "adamax"]


def train_layer(layer, name):
    """Use a new optimizer for each step, which loads the state of the previous one."""
    state = None
    for _ in range(3):
        optimizer = optimizers.make_optimizer(name, layer, learning_rate=0.1, weight_decay=0.1)
        optimizer.load_state_dict(state or optimizer.state_dict())
        layer(torch.eye(4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        state = optimizer.state_dict()
    return layer.state_dict(), state["state"]


@pytest.mark.parametrize("name", NAMES)
def test_an_eager_optimizer_equals_that_of_torch(name, monkeypatch):
    layer = torch.nn.Linear(4, 2)
    actual = train_layer(copy.deepcopy(layer), name)
    monkeypatch.setattr(optimizers, "make_eager_class", lambda optimizer_class: optimizer_class)
    torch.testing.assert_close(actual, train_layer(layer, name), rtol=0, atol=0)
