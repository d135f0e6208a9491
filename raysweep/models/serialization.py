"""The export format: safetensors weights, and one JSON file with the settings that inference needs."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from raysweep.config.errors import SweepError, get_first_line

Weights = dict[str, Tensor]
ModelKind = Literal["transformers", "resnet", "tabular", "pytorch"]
"""Selects the code that loads an exported model."""

MODEL_FORMAT_VERSION = 2
"""The newest version that can be read. A model is written in the oldest version that describes it."""
SETTINGS_FILE = "raysweep.json"
WEIGHTS_FILE = "model.safetensors"


def save_model(directory: Path, kind: ModelKind, weights: Weights, settings: dict[str, Any]) -> None:
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, directory / WEIGHTS_FILE)
    save_settings(directory, kind, settings)


def save_settings(directory: Path, kind: ModelKind, settings: dict[str, Any]) -> None:
    _write_settings(directory, {"format_version": 1, "kind": kind} | settings)


def update_settings(directory: Path, changes: dict[str, Any]) -> None:
    _write_settings(directory, read_settings(directory) | changes)


def read_settings(directory: Path) -> dict[str, Any]:
    """Return the settings of the model in `directory`, or an empty dict if it has no settings file."""
    path = directory / SETTINGS_FILE
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _write_settings(directory: Path, content: dict[str, Any]) -> None:
    (directory / SETTINGS_FILE).write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding="utf-8")


def check_model_files(directory: Path, required_names: Sequence[str] = ()) -> None:
    """Raise `SweepError` naming the first JSON or safetensors file in `directory` that is missing or damaged."""
    paths = {*directory.glob("*.json"), *directory.glob("*.safetensors"), *map(directory.joinpath, required_names)}
    for path in sorted(paths):
        try:
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            else:
                safe_open(path, "pt")
        except (OSError, ValueError, SafetensorError) as error:
            reason = get_first_line(error).rstrip(".")
            raise SweepError(f"{path} is missing or damaged ({reason}). Copy or download the model again.") from error
