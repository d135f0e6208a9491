from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import MAXIMIZE, simulate_stage
from tiny import load_task, train_and_evaluate

from raysweep import ResNetTask, ViTTask
from raysweep.config.discovery import find_experiment, list_built_in_names
from raysweep.data.device_cache import CPU


@pytest.fixture(scope="module", params=list_built_in_names())
def built_in_experiment(request, shapes, tiny_vit):
    experiment = find_experiment(request.param)
    space, task, data = experiment.search_space, experiment.task, shapes
    if isinstance(task, ViTTask):
        task = replace(task, checkpoint=tiny_vit)
    elif isinstance(task, ResNetTask):
        task = replace(task, depth=8, image_size=8)
    else:
        data = experiment.data or "sklearn:diabetes"
    return experiment, load_task(task, data, space.build_config(experiment.default_values))


@pytest.mark.parametrize("searcher", ["hyperopt", "random", "grid", "kriging"])
@settings(max_examples=2, deadline=None)
@given(seed=st.integers(0, 2**31 - 1))
def test_every_proposal_is_in_range_and_builds_a_valid_model(built_in_experiment, searcher, seed):
    experiment, loaded_task = built_in_experiment
    space, generator = experiment.search_space, np.random.default_rng(seed)
    records = simulate_stage(
        lambda record, epoch: generator.random(),
        trials=12,
        searcher=searcher,
        seed=seed,
        space=space,
        objective=MAXIMIZE,
    )
    assert len(records) == 12 or searcher == "grid"
    for record in records[1:]:
        assert record.config in space
        (config := space.build_config(record.config)).check()
        inputs, targets = loaded_task.get_batch(config, "train", np.arange(2), CPU)
        assert loaded_task.compute_loss(config, loaded_task.build_model(config)(*inputs), targets).isfinite()


def test_every_searched_parameter_changes_the_result(built_in_experiment):
    experiment, loaded_task = built_in_experiment
    space = experiment.search_space
    base_point = [0.3] * len(space.domains)
    points = [base_point] + [[*base_point[:index], 0.65, *base_point[index + 1 :]] for index in range(len(base_point))]
    results = [
        train_and_evaluate(
            loaded_task, space.build_config(space.from_unit(point)), objective=experiment.objective, epochs=3
        )
        for point in points
    ]
    assert [name for name, result in zip(space.domains, results[1:], strict=True) if result == results[0]] == []
