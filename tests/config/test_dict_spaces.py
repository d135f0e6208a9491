from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import torch
from loop_runs import make_experiment
from ray import tune
from tiny import load_task
from torch import nn

import raysweep
from raysweep import Experiment, LoopTask, SweepError, ViTTask, choice, loguniform, only_if, ordered, uniform
from raysweep.config.dict_config import convert_to_dict
from raysweep.config.domains import Choice, Range
from raysweep.config.options import Options
from raysweep.tasks.loop.function import build_function_experiment

TASK = LoopTask(train=lambda config: 0, metric="loss", mode="min")


def get_config(experiment, position):
    space = experiment.search_space
    return space.build_config(space.from_unit([position] * len(space.domains)))


@pytest.mark.parametrize(
    ("domain", "expected"),
    [
        (tune.uniform(0, 1), Range(0, 1)),
        (tune.loguniform(1e-4, 1), Range(1e-4, 1, log=True)),
        (tune.quniform(0, 1, 0.25), Range(0, 1, step=0.25)),
        (tune.qloguniform(0.1, 1, 0.1), Range(0.1, 1, log=True, step=0.1)),
        (tune.randint(2, 9), Range(2, 8, step=1)),
        (tune.lograndint(1, 65), Range(1, 64, log=True, step=1)),
        (tune.qrandint(1, 12, 4), Range(4, 12, step=4)),
        (tune.choice(np.array([8, 16, 16])), Choice((8, 16), ordered=True)),
        (tune.grid_search(["b", "a"]), Choice(("b", "a"))),
        (("adam", "sgd"), Choice(("adam", "sgd"))),
    ],
)
def test_a_foreign_domain_has_the_same_values(domain, expected):
    assert Experiment(task=TASK, space={"x": domain}).search_space.domains == {"x": expected}


def test_a_function_receives_the_structure_and_the_objects_of_its_space():
    data = np.zeros(3)
    space = {
        "lambda": tune.randint(1, 4),
        "epochs": 7,
        "loss": choice("l1", "l2"),
        "model": {"hidden": choice((8,), (8, 4)), "activation": tune.choice([nn.ReLU, nn.Tanh])},
        "widths": [ordered(1, 2), 5],
        "betas": [0.9, 0.99],
        "data": data,
    }
    experiment = Experiment(task=TASK, space=space)
    config = convert_to_dict(get_config(experiment, 1))
    assert config.pop("data") is data
    assert config == {
        "lambda": 3,
        "epochs": 7,
        "loss": "l2",
        "model": {"hidden": (8, 4), "activation": nn.Tanh},
        "widths": [2, 5],
        "betas": [0.9, 0.99],
    }
    columns = experiment.search_space.from_unit([1] * 5)
    assert [columns[name] for name in ("config/loss", "model/hidden", "model/activation")] == ["l2", "(8, 4)", "Tanh"]


def test_a_typed_space_accepts_tuples_tunes_domains_and_fields_without_defaults():
    @dataclass(frozen=True, kw_only=True)
    class Config:
        learning_rate: float
        hidden: tuple[int, ...] = (4,)
        optimizer: str = "adam"

    space = Config(learning_rate=tune.loguniform(0.01, 1), hidden=choice((8,), (8, 4)), optimizer=("adam", "sgd"))
    experiment = Experiment(task=TASK, space=space)
    assert get_config(experiment, 1) == Config(learning_rate=1.0, hidden=(8, 4), optimizer="sgd")
    assert experiment.baseline_values is None
    assert experiment.with_settings({}).baseline_values is None
    pinned = experiment.with_settings({"learning_rate": "0.5"})
    assert pinned.search_space.build_config(pinned.baseline_values) == Config(learning_rate=0.5)


def test_defaults_of_a_dict_space_must_cover_the_searched_keys():
    space = {"kind": ("a", "b"), "inner": {"x": only_if(tune.uniform(0, 1), kind="a")}, "fixed": 1}
    experiment = Experiment(task=TASK, space=space, defaults={"kind": "b", "inner": {"x": 0.5}})
    assert experiment.baseline_values == {"kind": "b", "inner/x": 0.5, "fixed": 1}
    with pytest.raises(SweepError, match="lacks inner/x"):
        Experiment(task=TASK, space=space, defaults={"kind": "b"})


@pytest.mark.parametrize(
    ("domain", "message"),
    [
        (tune.sample_from(lambda config: 1), "x uses tune.sample_from"),
        (tune.randn(), "x uses tune.randn"),
        (tune.choice([{"a": tune.uniform(0, 1)}, {}]), "choice for x contains a domain"),
        (uniform(1, 0), "Invalid range for x"),
        (choice([1, 2]), "give each value as its own argument"),
    ],
)
def test_an_unusable_domain_is_named(domain, message):
    with pytest.raises(SweepError, match=message):
        Experiment(task=TASK, space={"x": domain})


def test_a_domain_in_a_task_setting_is_named():
    with pytest.raises(SweepError, match="image_size is a setting of ViTTask"):
        ViTTask(image_size=ordered(64, 128))


def test_other_data_in_the_space_or_in_with_parameters_changes_the_digests():
    def compute_digests(constant, parameter):
        function = tune.with_parameters(lambda config, data: 0, data=np.full(2, parameter))
        experiment = make_experiment(function, {"x": loguniform(0.1, 1), "data": np.full(2, constant)})
        return load_task(experiment.task, None, get_config(experiment, 0)).input_digests

    assert compute_digests(0, 0) == compute_digests(0, 0)
    assert compute_digests(1, 0) != compute_digests(0, 0) != compute_digests(0, 1)


@pytest.mark.parametrize(
    ("options", "label"),
    [
        ((Path("a"), Path("data/b")), "data/b"),
        (tuple(Enum("Kind", ["A", "B"])), "Kind.B"),
        ((torch.float32, torch.float16), "torch.float16"),
    ],
)
def test_the_label_of_an_option_identifies_it(options, label):
    experiment = Experiment(task=TASK, space={"x": options})
    assert experiment.search_space.from_unit([1]) == {"x": label}
    assert vars(get_config(experiment, 1)) == {"x": options[1]}


def test_the_constraint_of_a_dict_space_receives_the_dict():
    declared = {"model": {"width": (1, 2)}, "epochs": 1}
    space = make_experiment(lambda c: 0, declared, constraint=lambda c: c["model"]["width"] > c["epochs"]).search_space
    assert [space.is_allowed(space.from_unit([position])) for position in (0, 1)] == [False, True]


def test_a_grid_and_with_resources_carry_over():
    function = tune.with_resources(lambda config: 0, {"cpu": 2, "gpu": 0.5})
    space = {"x": tune.grid_search([1, 2]), "nested": {"y": tune.grid_search([1, 2])}, "z": tune.grid_search([1])}
    experiment, options = build_function_experiment(function, {"space": space}, Options(mode="min"))
    assert (experiment.searcher, options.cpus_per_trial, options.gpus_per_trial) == ("grid", 2, 0.5)


def test_misplaced_arguments_of_run_are_named():
    with pytest.raises(SweepError, match="needs space, mode"):
        raysweep.run(lambda config: 0, space={"x": uniform(0, 1)})
    with pytest.raises(SweepError, match="'space' applies only to a training function"):
        raysweep.run("vit", space={})
