import json

import pytest
from synthetic import simulate_stage

from raysweep.storage.migrations import migrate_record
from raysweep.storage.records import TrialGroup, TrialRecord
from raysweep.storage.serialization import dump_dataclass, parse_dataclass


@pytest.mark.parametrize(
    ("label", "stage", "expected"),
    [
        ("search", "search", TrialGroup(kind="search")),
        ("confirm", "confirm", TrialGroup(kind="confirm")),
        ("search, narrowed", "refine", TrialGroup(kind="search", narrowing_count=1)),
        ("refine, 0.3 epochs", "refine", TrialGroup(kind="refine", epochs=3 * 0.1)),
        ("refine, 0.3 epochs, narrowed", "refine", TrialGroup(kind="refine", epochs=3 * 0.1, narrowing_count=1)),
        ("4 blocks", "refine", TrialGroup(kind="deepen", depth=(("trainable_blocks", 4),))),
        (
            "all blocks, narrowed",
            "refine",
            TrialGroup(kind="deepen", depth=(("trainable_blocks", "all"),), narrowing_count=1),
        ),
    ],
)
def test_a_format_1_group_label_becomes_a_structured_group_that_round_trips(label, stage, expected):
    content = {"trial": 0, "stage": stage, "group": label, "origin": "initial", "seed": 0, "max_epochs": 3 * 0.1}
    record = parse_dataclass(TrialRecord, migrate_record(content | {"config": {"x": 1}, "shown": {"x": None}}))
    assert (record.group, record.stage, record.display_config) == (expected, stage, {"x": None})
    assert parse_dataclass(TrialRecord, migrate_record(json.loads(json.dumps(dump_dataclass(record))))) == record


def test_serialization_keeps_integer_epochs_and_config_types():
    (record,) = simulate_stage(lambda record, epoch: 0.5, trials=1)
    record.config = {"count": 1, "ratio": 1.0, "flag": True, "name": "1", "unset": None}
    restored = parse_dataclass(TrialRecord, json.loads(json.dumps(dump_dataclass(record))))
    assert repr((restored.max_epochs, restored.config)) == repr((9, record.config))
