import subprocess
import sys
from dataclasses import dataclass, make_dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raysweep import (
    Experiment,
    LoopTask,
    SweepError,
    ViTConfig,
    ViTTask,
    choice,
    integer,
    loguniform,
    only_if,
    ordered,
    uniform,
)
from raysweep.config.options import Options, parse_duration
from raysweep.config.settings import parse_setting
from raysweep.experiments.vit_snacks import experiment as snacks


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("learning_rate", loguniform(1e-3, 1e-5), "learning_rate: low .* below high"),
        ("learning_rate", loguniform(0, 1), "learning_rate: a log range must start above 0"),
        ("learning_rate", uniform(0, 1), "learning_rate must be above 0"),
        ("weight_decay", uniform(0, float("nan")), "weight_decay: its bounds must be finite"),
        ("weight_decay", uniform(0, 1, step=2), "weight_decay: step"),
        ("batch_size", uniform(8, 64), "batch_size must be an integer"),
        ("batch_size", ordered(), "batch_size: it has no values"),
        ("batch_size", choice([8, 16]), "batch_size: give each value as its own argument"),
        ("batch_size", ordered(0, 8), "batch_size must be 1 or more"),
        ("batch_size", "8", "batch_size must be an integer"),
        ("warmup", only_if(uniform(0, 1), batch_sise=8), "Did you mean 'batch_size'"),
    ],
)
def test_an_invalid_space_fails_on_construction_and_names_the_field(field, value, message):
    with pytest.raises(SweepError, match=message):
        Experiment(task=ViTTask(), space=ViTConfig(**{field: value}))


def test_mypy_rejects_a_misspelled_name_and_a_wrong_type(tmp_path):
    lines = [
        "from raysweep import Experiment, ResNetConfig, ViTConfig, ViTTask, choice, loguniform, ordered",
        "ViTConfig(learning_rate=loguniform(1e-5, 1e-3), batch_size=ordered(8, 16))",
        "ResNetConfig(optimizer=choice('adam', 'momentum'))",
        "ViTConfig(learning_rat=loguniform(1e-5, 1e-3))",
        "ViTConfig(batch_size=loguniform(8, 64))",
        "ResNetConfig(optimizer=choice('adam', 'sdg'))",
        "Experiment(task=ViTTask(), space=ResNetConfig())",
    ]
    (tmp_path / "space.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", str(tmp_path / "space.py")]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    assert {line.split(":")[1] for line in output.splitlines() if ": error:" in line} == {"4", "5", "6", "7"}


@given(st.floats(0, 1))
def test_every_position_gives_a_value_in_range(position):
    assert 1e-5 <= loguniform(1e-5, 1e-3).from_unit(position) <= 1e-3
    assert uniform(0, 0.5, step=0.1).from_unit(position) in (0, 0.1, 0.2, 0.3, 0.4, 0.5)
    value = integer(1, 16, log=True).from_unit(position)
    assert type(value) is int
    assert 1 <= value <= 16


def test_a_narrow_range_keeps_its_resolution():
    values = {loguniform(0.9990, 0.9999).from_unit(position) for position in np.linspace(0, 1, 50)}
    assert len(values) == 50


def test_integers_are_equally_likely():
    values = [integer(2, 5).from_unit(position) for position in (np.arange(400) + 0.5) / 400]
    assert [values.count(number) for number in (2, 3, 4, 5)] == [100] * 4


@dataclass(frozen=True, kw_only=True)
class Heads:
    rate: float = 0.01
    optimizer: str = "adam"
    momentum: float = 0.9
    heads: int = 2
    head_width: int = 8

    @property
    def width(self) -> int:
        return self.heads * self.head_width


HEADS = Experiment(
    task=LoopTask(train=print, metric="loss", mode="min"),
    space=Heads(
        rate=loguniform(1e-3, 10),
        optimizer=choice("adam", "sgd"),
        momentum=only_if(uniform(0.5, 0.99), optimizer="sgd"),
        heads=ordered(1, 2, 4, 8, 16),
    ),
).search_space


def test_tables_show_derived_values_and_leave_inactive_ones_empty():
    display_config = HEADS.get_display_config(HEADS.from_unit([0.5, 0, 0, 1]))
    assert display_config == {
        "rate": 0.1,
        "optimizer": "adam",
        "momentum": None,
        "heads": 16,
        "head_width": 8,
        "width": 128,
    }


@pytest.mark.parametrize(("rate", "low", "high"), [(0.01, 0.003162, 0.03162), (0.001, 0.001, 0.01), (9.0, 1, 10)])
def test_narrowing_keeps_one_decade_and_the_best_optimizer(rate, low, high):
    narrow = HEADS.narrow_around([HEADS.complete_values({"rate": rate, "heads": 4})])
    assert list(narrow.domains) == ["rate", "heads"]
    assert (narrow.domains["rate"].low, narrow.domains["rate"].high) == pytest.approx((low, high), rel=1e-3)
    assert narrow.domains["heads"].values == (2, 4, 8)
    assert narrow.from_unit([0.3, 0.3])["optimizer"] == "adam"


def test_a_best_value_at_the_end_of_its_range_is_detected():
    assert HEADS.find_edge_names(HEADS.complete_values({"rate": 9.0, "heads": 16})) == ["rate", "heads"]
    assert HEADS.find_edge_names(HEADS.complete_values({"rate": 0.1, "heads": 4})) == []


def test_a_setting_pins_the_space_and_the_defaults_or_changes_the_task():
    changed = snacks.with_settings({"learning_rate": "1e-4", "trainable_blocks": "all", "image_size": "64"})
    assert list(changed.search_space.domains) == ["batch_size", "weight_decay"]
    assert (changed.default_values["learning_rate"], changed.search_space.base["trainable_blocks"]) == (1e-4, "all")
    assert changed.task.image_size == 64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"set": {"learning_rat": "1"}}, "Did you mean 'learning_rate'"),
        ({"set": {"trainable_blocks": "some"}}, "an integer or 'all'"),
        ({"set": {"keep_tokens": "2"}}, "keep_tokens must be above 0 and at most 1"),
        ({"set": {"learning_rate": "nan"}}, "learning_rate must be a number"),
        ({"searcher": "hyperpot"}, "Did you mean 'hyperopt'"),
        ({"trials": 0}, "trials must be 1 or more"),
        ({"epochs": float("inf")}, "epochs must be"),
        ({"budget": "45"}, "with a unit"),
        ({"gpus_per_trial": 1.5}, "--gpus-per-trial"),
    ],
)
def test_an_invalid_option_is_named(options, message):
    with pytest.raises(SweepError, match=message):
        Options(**options).apply_to(snacks)


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 99))
def test_duration_terms_are_summed(hours, minutes, seconds):
    assert parse_duration(f"{hours}h{minutes}m {seconds}S") == 3600 * hours + 60 * minutes + seconds


@given(st.floats(allow_nan=False), st.integers(), st.text())
def test_a_setting_round_trips_through_text(number, count, text):
    assert parse_setting("a", repr(number), float) == number
    assert parse_setting("a", str(count), int | None) == count
    assert parse_setting("a", text, str) == text


@pytest.mark.parametrize("name", ["loss", "seed"])
def test_a_hyperparameter_cannot_use_a_reserved_column_name(name):
    config = make_dataclass("Config", [(name, int, 1)])()
    with pytest.raises(SweepError, match=f"{name!r} is reserved"):
        Experiment(task=LoopTask(train=print, metric="loss", mode="min"), space=config)
