import gc
import json
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tiny import RecordingWorkers, load_task, make_checkpoint, train_and_evaluate

from raysweep import ViTConfig, ViTTask
from raysweep.config.progress import ignore_progress
from raysweep.data import cache
from raysweep.models import activation_cache

CONFIG = ViTConfig(learning_rate=3e-3, batch_size=8)


@pytest.fixture
def float32_task(tiny_vit):
    return ViTTask(checkpoint=tiny_vit, precision="float32", augment=False)


def test_the_trunk_is_cached_by_content_and_resumes(float32_task, shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSWEEP_CACHE", str(tmp_path / "cache"))

    def raise_interrupt(label, completed, total):
        if completed == 32:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load_task(float32_task, shapes, CONFIG, prepare=False).prepare_shared_data(
            [CONFIG], RecordingWorkers(), raise_interrupt
        )
    moved_task = replace(
        float32_task, checkpoint=str(shutil.copytree(float32_task.checkpoint, tmp_path / "moved checkpoint"))
    )
    moved_images = shutil.copytree(shapes, tmp_path / "moved images")
    for expected in (range(32, 96), []):
        load_task(moved_task, moved_images, CONFIG, prepare=False).prepare_shared_data(
            [CONFIG], workers := RecordingWorkers(), ignore_progress
        )
        assert [row for chunk in workers.items for row in chunk] == list(expected)

    settings = Path(moved_task.checkpoint, "preprocessor_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"image_mean": [0.1, 0.2, 0.3]}))
    load_task(moved_task, moved_images, CONFIG, prepare=False).prepare_shared_data(
        [CONFIG], workers := RecordingWorkers(), ignore_progress
    )
    assert len(workers.items) == 3


def test_one_pass_saves_several_depths(float32_task, shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSWEEP_CACHE", str(tmp_path))
    loaded_task = load_task(float32_task, shapes, CONFIG, prepare=False)
    loaded_task.prepare_shared_data(
        [CONFIG, replace(CONFIG, trainable_blocks=2)], workers := RecordingWorkers(), ignore_progress
    )
    assert len(workers.items) == 3
    assert len(list(tmp_path.glob("trunk-*.array"))) == 2


def test_without_disk_space_trials_run_uncached_with_the_same_result(float32_task, shapes, tmp_path, monkeypatch):
    cached = train_and_evaluate(load_task(float32_task, shapes, CONFIG), CONFIG)
    monkeypatch.setenv("RAYSWEEP_CACHE", str(tmp_path))
    loaded_task = load_task(float32_task, shapes, CONFIG, prepare=False)
    monkeypatch.setattr(cache, "RESERVED_DISK_BYTES", 2**60)
    (note,) = loaded_task.prepare_shared_data([CONFIG], RecordingWorkers(), ignore_progress)
    assert "uncached" in note
    assert train_and_evaluate(loaded_task, CONFIG) == pytest.approx(cached, abs=1e-4)
    assert not list(tmp_path.glob("trunk-*"))


@pytest.mark.parametrize("architecture", ["vit with a head", "dinov2", "resnet"])
def test_the_mixed_precision_trunk_stays_close_to_float32(architecture, shapes, tmp_path):
    task = ViTTask(checkpoint=make_checkpoint(tmp_path, architecture))
    mixed, full = (
        load_task(replace(task, precision=precision), shapes, CONFIG)
        .get_cached_arrays(CONFIG)[1]
        .open_memmap()
        .astype(float)
        for precision in ("mixed", "float32")
    )
    assert np.linalg.norm(mixed - full) < 0.03 * np.linalg.norm(full)


def test_a_trunk_is_freed_with_its_task(float32_task, shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSWEEP_CACHE", str(tmp_path))
    task = load_task(float32_task, shapes, CONFIG)
    (trunk,) = map(weakref.ref, activation_cache._trunks[task.checkpoint].values())
    task = load_task(float32_task, shapes, CONFIG)  # As on a worker that receives the next stage's copy.
    task.build_model(CONFIG)
    gc.collect()
    assert trunk() is None
