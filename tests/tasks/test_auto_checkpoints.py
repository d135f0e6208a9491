"""The download of the pinned checkpoints, with a mock of the Hub client."""

from unittest.mock import Mock

import huggingface_hub.constants
import pytest

from raysweep import SweepError
from raysweep.tasks.image.auto_checkpoints import (
    AUTO_CHECKPOINTS,
    PUBLISHED_CHECKPOINT,
    fetch_pinned_checkpoint,
    find_download_bytes,
)


@pytest.fixture(autouse=True)
def empty_hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_offline_mode_gives_an_error_that_names_the_checkpoint():
    assert find_download_bytes(PUBLISHED_CHECKPOINT, is_pinned=True) > 0
    with pytest.raises(SweepError, match=f"Can't fetch the checkpoint '{PUBLISHED_CHECKPOINT}'.*offline"):
        fetch_pinned_checkpoint(PUBLISHED_CHECKPOINT)


def test_a_failed_transfer_gives_an_error_that_names_the_checkpoint(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", Mock())
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=RuntimeError("CAS service error")))
    with pytest.raises(SweepError, match=f"Can't fetch the checkpoint '{PUBLISHED_CHECKPOINT}': CAS service error"):
        fetch_pinned_checkpoint(PUBLISHED_CHECKPOINT)


def test_a_cached_revision_is_used_offline(tmp_path):
    revision = AUTO_CHECKPOINTS[PUBLISHED_CHECKPOINT].revision
    snapshot = tmp_path / f"models--{PUBLISHED_CHECKPOINT.replace('/', '--')}" / "snapshots" / revision
    snapshot.mkdir(parents=True)
    for name in ("config.json", "preprocessor_config.json", "model.safetensors"):
        (snapshot / name).touch()
    assert fetch_pinned_checkpoint(PUBLISHED_CHECKPOINT) == str(snapshot)
    assert find_download_bytes(PUBLISHED_CHECKPOINT, is_pinned=True) is None
