"""The class trainable, called directly. PyTorch's meta device replaces a GPU."""

from types import SimpleNamespace

import torch
from tiny import load_task

from raysweep import ViTConfig, ViTTask
from raysweep.data import device_cache
from raysweep.storage.store import Store
from raysweep.storage.trial_log import TrialLog
from raysweep.training.resources import TrialResources
from raysweep.tuning import trainable
from raysweep.tuning.worker_actor import SweepWorker


def test_out_of_memory_evicts_device_cache_before_failing_trial(tiny_vit, shapes, monkeypatch, tmp_path):
    monkeypatch.setattr(device_cache, "get_memory_limit_bytes", lambda device: 1e9)
    monkeypatch.setattr(trainable, "build_tune_result", lambda report, start_time: report)
    config = ViTConfig()
    loaded_task = load_task(ViTTask(checkpoint=tiny_vit), shapes, config)

    def raise_out_of_memory(*args, **kwargs):
        device_cache.get_device_array(loaded_task.images.pixels, torch.device("meta"))
        raise torch.OutOfMemoryError

    monkeypatch.setattr(trainable, "TrialRunner", raise_out_of_memory)
    resources = TrialResources(cpus=torch.get_num_threads())
    context = SimpleNamespace(
        loaded_task=loaded_task, prepare_trial=lambda _: config, resources=resources, get_trial_settings=lambda _: None
    )
    metadata = {"trial": 0, "key": "", "epochs": 1, "seed": 0}
    instance = SimpleNamespace(context=context, runner=None, config={"raysweep": metadata})
    with TrialLog(Store.from_location(tmp_path), 0) as log:
        outcomes = [trainable.TrainerTrainable._run_step(instance, log).get("outcome") for _ in range(2)]
    assert outcomes == [None, "failed"]
    assert "OutOfMemoryError" in (tmp_path / "logs/0.log").read_text()
    assert device_cache.get_device_cache_bytes() == 0


def test_evicted_array_is_cached_again_in_next_stage(tiny_vit, shapes, monkeypatch):
    monkeypatch.setattr(device_cache, "get_memory_limit_bytes", lambda device: 1e9)
    monkeypatch.setattr(device_cache, "_device_arrays", {})
    monkeypatch.setattr(device_cache, "_evicted_arrays", set())
    pixels, device = load_task(ViTTask(checkpoint=tiny_vit), shapes, ViTConfig()).images.pixels, torch.device("meta")
    device_cache.get_device_array(pixels, device)
    device_cache.evict_device_cache()
    assert device_cache.get_device_array(pixels, device).device == device_cache.CPU
    SweepWorker(TrialResources()).start_trainable(SimpleNamespace, {})
    assert device_cache.get_device_array(pixels, device).device == device
