"""Writing a model with its model card to the run directory."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from raysweep.inference.model_card import RefitDetails, format_model_card, format_refit_card
from raysweep.models.serialization import SETTINGS_FILE, Weights, read_settings
from raysweep.storage.metadata import RunMetadata
from raysweep.storage.reader import REFIT_DIRECTORY, SUMMARY_FILE, StoredRun
from raysweep.storage.serialization import dump_dataclass
from raysweep.storage.store import Store, encode_json
from raysweep.storage.summary import RunSummary
from raysweep.tasks.interface import LoadedTask, SavedTrial
from raysweep.tasks.trainable import TrainableTask

CARD_FILE = "README.md"
MODEL_MANIFEST_FILE = "backup/model_files.json"


def export_model(task: LoadedTask[Any], trial: SavedTrial, metadata: RunMetadata, summary: RunSummary) -> None:
    """Replace the model's files and the summary that describes them together. Other files in model/ are kept."""
    with tempfile.TemporaryDirectory(prefix="raysweep-") as staging_directory:
        (model_directory := Path(staging_directory, "model")).mkdir()
        task.export_trial(trial, model_directory)
        is_trained_here = isinstance(task, TrainableTask)
        if any(model_directory.iterdir()) and not (model_directory / CARD_FILE).exists():
            temperature = read_settings(model_directory).get("temperature", 1.0) if is_trained_here else 1.0
            _write_card(model_directory, format_model_card(metadata, summary, temperature))
        (summary_file := Path(staging_directory, SUMMARY_FILE)).write_bytes(encode_json(dump_dataclass(summary)))
        files = filter(Path.is_file, model_directory.rglob("*"))
        model_files = {file.relative_to(staging_directory).as_posix(): file for file in files}
        trial.store.replace_files(model_files | {SUMMARY_FILE: summary_file})
        if not is_trained_here:
            _delete_previous_files(trial.store, list(model_files))


def _delete_previous_files(store: Store, current_names: list[str]) -> None:
    """Delete the files of an earlier winner. Those of a user's loop can have other names in every trial."""
    previous_names = store.read_json(MODEL_MANIFEST_FILE) or []
    for name in set(previous_names).difference(current_names):
        if name.startswith("model/") and ".." not in name.split("/"):
            store.delete_file(name)
            if store.is_local:
                with suppress(OSError):  # This removes only empty directories.
                    os.removedirs(Path(store.get_path(name)).parent)
    if previous_names != current_names:
        store.write_json(MODEL_MANIFEST_FILE, current_names)


def export_refit_model(
    task: TrainableTask[Any], config: Any, weights: Weights, run: StoredRun, summary: RunSummary, details: RefitDetails
) -> None:
    """Replace the model's files in refit/ together. Other files there are kept."""
    with tempfile.TemporaryDirectory(prefix="raysweep-") as staging_directory:
        task.export_weights(config, weights, details.temperature, directory := Path(staging_directory))
        _write_card(directory, format_refit_card(run.metadata, summary, details))
        run.store.replace_files({f"{REFIT_DIRECTORY}/{file.name}": file for file in directory.iterdir()})


def read_exported_temperature(store: Store) -> float:
    """Return the temperature that is folded into the run's model/."""
    return float((store.read_json(f"model/{SETTINGS_FILE}") or {}).get("temperature", 1.0))


def _write_card(directory: Path, card: str) -> None:
    (directory / CARD_FILE).write_text(card, encoding="utf-8", errors="backslashreplace")
