"""Locating an exported model, and the settings that all kinds of model have."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from raysweep.config.errors import SweepError
from raysweep.models.serialization import (
    MODEL_FORMAT_VERSION,
    SETTINGS_FILE,
    WEIGHTS_FILE,
    ModelKind,
    check_model_files,
)
from raysweep.storage.reader import StoredRun
from raysweep.storage.store import Store
from raysweep.targets.spec import TargetSpec

ModelSource = str | os.PathLike[str] | StoredRun
"""A run, or the path or URI of a run directory or a model directory."""


@dataclass(frozen=True)
class ExportedModel:
    directory: Path
    settings: dict[str, Any]

    @property
    def kind(self) -> ModelKind:
        kind: ModelKind = self.settings["kind"]
        return kind

    @property
    def spec(self) -> TargetSpec:
        return TargetSpec.from_settings(self.settings)

    def convert_outputs(self, outputs: Tensor) -> Tensor:
        """Convert the network's outputs to probabilities [batch, classes] or, for regression, to values [batch]."""
        if self.spec.is_regression:
            return outputs.reshape(-1)
        return torch.sigmoid(outputs) if self.spec.problem_type == "multilabel" else outputs.softmax(1)


@contextmanager
def open_exported_model(source: ModelSource) -> Iterator[ExportedModel]:
    """Yield the validated model. The files of a remote model are downloaded, and deleted on exit."""
    store = source.store if isinstance(source, StoredRun) else Store.from_location(source)
    prefix, settings = _read_settings(store)
    with tempfile.TemporaryDirectory(prefix="raysweep-") as download_directory:
        directory = Path(store.get_path(prefix) if store.is_local else download_directory)
        if not store.is_local:
            for name in store.list_names(prefix):
                (directory / name).write_bytes(store.read_bytes(prefix + name))
        check_model_files(directory, [WEIGHTS_FILE])
        yield ExportedModel(directory, settings)


def _read_settings(store: Store) -> tuple[str, dict[str, Any]]:
    """Return the prefix of the model's file names in `store`, and the content of its settings file."""
    prefix = next((prefix for prefix in ("model/", "") if store.has_entry(prefix + SETTINGS_FILE)), None)
    if prefix is None:
        raise SweepError(f"There is no exported model in {store.location}. Pass a finished run or its model directory.")
    settings = store.read_json(prefix + SETTINGS_FILE)
    if not isinstance(settings, dict) or not isinstance(settings.get("format_version"), int):
        raise SweepError(f"{store.get_path(prefix + SETTINGS_FILE)} is damaged. Copy or download the model again.")
    if settings["format_version"] > MODEL_FORMAT_VERSION:
        raise SweepError(f"The model in {store.location} was written by a newer raysweep. Upgrade to use it.")
    if settings.get("kind") not in get_args(ModelKind):
        raise SweepError(f"The model in {store.location} has the unknown kind {settings.get('kind')!r}.")
    if settings["kind"] == "pytorch":
        raise SweepError(
            f"{store.location} holds your own model, whose code isn't part of the export. Build it, then call "
            f"model.load_state_dict(safetensors.torch.load_file('{prefix}{WEIGHTS_FILE}'))."
        )
    return prefix, settings
